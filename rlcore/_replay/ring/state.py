"""The trees of arrays that replay works on."""

import collections
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve, trees

from ..._array_ops import delayed
from ..._primitives.take import take_rows
from .options import Options
from .stacking import Stacking, map_shared, plain_part

_MANY_ROWS = 512  # fewer do not repay an eager kernel launch on the host


@dataclasses.dataclass(frozen=True)
class Field:
    """The shape and dtype of one array of one step. A `Step` of these describes a buffer."""

    shape: Shape
    dtype: str


class Step(NamedTuple):
    """The fields of a transition. `obs`, `action` and `next_obs` may be dicts or tuples."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Any]


class State(NamedTuple):
    """All that a buffer of `rlcore.replay.pure` holds, as a tree of arrays.

    It comes from `init`, `load` or a write, and can be carried through `jax.lax.scan`, donated,
    mapped over and checkpointed like any named tuple. Only `rejected` is public.

    Attributes
    ----------
    rejected : int32 array ()
        How many non-finite TD errors and broken frame stacks were dropped, where values could not
        be checked: under a compiler, or on a GPU.

    Examples
    --------
    >>> replay = rlcore.replay.pure.make(100, prioritized=True)
    >>> state = replay.init({"obs": 0.0, "action": 0})
    >>> state = replay.add(state, 0.0, 1, 0.5, 1.0, False, td_error=2.0)
    >>> int(state.rejected)  # worth a look after a compiled run
    0
    """

    # Arrays over slots have a spare last row, which takes the writes that are masked out. Where
    # frames are shared, `obs` holds nothing, and `next_obs` only the newest frame.
    steps: Step
    ids: Array  # -1 where no step can be drawn
    cursor: Array  # each environment's next position; it stays >= `length` once the ring is full
    sizes: Array  # each environment's number of steps that can be drawn
    running: Array  # whether each environment is within an episode
    resetting: Array  # whether its next step is the reset of next-step autoreset
    tree: Array  # the sum-tree of priorities, which also keeps the largest so far; or None
    least: Array  # the tree of minima of priorities, or None
    rejected: Array  # bad values that were dropped where they could not be checked


COUNTERS = ("cursor", "sizes", "running", "resetting", "rejected")

#: A `State` that also keeps an index of its episodes, for hindsight. It is a class of its own, as a
#: checkpoint of a `State` can be restored only into a tree of the same fields.
IndexedState: Any = collections.namedtuple("IndexedState", [*State._fields, "episodes"])  # type: ignore[misc]


def with_index(state: State, episodes: Any) -> Any:
    return IndexedState._make((*state[: len(State._fields)], episodes))


class Batch(NamedTuple):
    """A named tuple of `B` n-step transitions, from `sample`, `get` or `epoch`.

    A transition spans `m` steps from the drawn step `t`. That is `n_step`, or fewer where the
    episode or the stored steps end::

        reward = r[t] + gamma * r[t + 1] + ... + gamma**(m - 1) * r[t + m - 1]
        discount = 0 if terminated else gamma**m
        target = reward + discount * V(next_obs)

    A truncation ends the sum and still bootstraps, from the episode's true last observation.

    Attributes
    ----------
    obs : array (B, ...), or dict or tuple of arrays
        The observation of the drawn step.
    action : array (B, ...), or dict or tuple of arrays
        The action of the drawn step.
    reward : array (B,)
        The discounted sum. With ``reward_shape=(K,)`` its shape is ``(B, K)``.
    next_obs : array (B, ...), or dict or tuple of arrays
        The observation after the last of the `m` steps.
    discount : array (B,)
        The factor of the bootstrapped value. With ``reward_shape=(K,)`` its shape is ``(B, 1)``.
    terminated : bool array (B,)
        Whether the last of the `m` steps was terminal. `discount` already accounts for it.
    extras : dict of arrays (B, ...)
        The extras of the drawn step.
    ids : int32 array (B,)
        For `get`, `update` and `update_priorities`. Their values mean nothing to the caller, but
        they may be sliced and reordered. A distributed buffer's have the shape ``(B, 2)``.
    weights : float32 array (B,)
        Importance weights for the loss, at most 1. They are all 1 for uniform and LAP replay.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(100, n_step=2, gamma=0.5)
    >>> buffer.add_episode([0, 1, 2, 3], [0, 0, 0], [1.0, 2.0, 4.0], terminated=True)
    >>> batch = buffer.get(buffer.ids())
    >>> batch.reward, batch.discount
    (array([2., 4., 4.], dtype=float32), array([0.25, 0.  , 0.  ], dtype=float32))
    >>> values = np.array([10.0, 20.0, 40.0, 80.0])
    >>> batch.reward + batch.discount * values[batch.next_obs]
    array([12.,  4.,  4.])
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    terminated: Any
    extras: dict[str, Any]
    ids: Any
    weights: Any


class Sequences(NamedTuple):
    """A named tuple of `B` windows of ``T = burn_in + length`` steps, from `sample_sequences`.

    Time comes first, and the drawn step is at time `burn_in`. Steps outside its episode, or
    outside what is stored, are zero in every array. With `cross_episodes` there are none such.

    Attributes
    ----------
    obs : array (T, B, ...), or dict or tuple of arrays
        The observation before each step.
    action : array (T, B, ...), or dict or tuple of arrays
        The action of each step.
    reward : array (T, B)
        The reward of each single step, with further axes if the buffer has a `reward_shape`.
    next_obs : array (T, B, ...), or dict or tuple of arrays
        The observation after each step.
    discount : array (T, B)
        `gamma`, or 0 at a termination. It has a further axis of 1 for each of `reward_shape`.
    terminated : bool array (T, B)
        Whether the step was terminal.
    truncated : bool array (T, B)
        Whether the episode was cut off there. It also holds on the last valid step of a window
        that runs out of stored steps, so that returns bootstrap there.
    valid : bool array (T, B)
        False for padding. Mask losses with it.
    extras : dict of arrays (T, B, ...)
        The extras of each step.
    ids : int32 array (B,)
        Those of the drawn steps, for `update_sequences` and `update_priorities`. A distributed
        buffer's have the shape ``(B, 2)``.
    weights : float32 array (B,)
        The importance weights of the drawn steps, at most 1.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(100)
    >>> buffer.add(7, 0, 1.0, 8, terminated=True)  # an episode of one step
    >>> windows = buffer.sample_sequences(1, 2, burn_in=1)
    >>> windows.obs[:, 0], windows.valid[:, 0]
    (array([0, 7, 0]), array([False,  True, False]))
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    terminated: Any
    truncated: Any
    valid: Any
    extras: dict[str, Any]
    ids: Any
    weights: Any

    @property
    def is_first(self) -> Any:
        """Where to load or reset a recurrent state, as a bool array ``(T, B)``.

        It is True at a window's first valid step, and at the first step after an episode's end.
        """
        be = resolve(self.valid)
        with be.scope():
            goes_on = self.valid & ~(self.terminated | self.truncated)
            return self.valid & ~delayed(be, goes_on, be.full((), False, be.xp.bool))


def slot_fields(options: Options, fields: Step) -> Step:
    """Return what one slot holds, given what one step has."""

    def frame(stacking: Stacking, field: Field) -> Field:
        return Field(stacking.frame_shape(field.shape), field.dtype)

    frames = map_shared(options, frame, fields.next_obs)
    return fields._replace(obs=plain_part(options, fields.obs), next_obs=frames)


def take(be: Backend, rows: Array, *tables: Any) -> tuple[Any, ...]:
    """Return ``table[rows]`` of each of `tables`, which are trees of arrays over slots."""
    if be.wraps_host_memory and math.prod(rows.shape) < _MANY_ROWS:
        of_table = functools.partial(be.take, rows=rows)
        return tuple([be.take(x, rows) if be.owns(x) else trees.map(of_table, x) for x in tables])
    arrays = [x for tree in tables for x in ((tree,) if be.owns(tree) else trees.leaves(tree))]
    if not arrays:
        return trees.map(lambda x: x, tables)
    if rows.ndim == 1:
        taken = iter(take_rows(be, rows, *arrays))
    else:
        flat = take_rows(be, be.reshape(rows, (-1,)), *arrays)
        taken = iter([be.reshape(x, (*rows.shape, *x.shape[1:])) for x in flat])
    return tuple(
        [next(taken) if be.owns(x) else trees.map(lambda _: next(taken), x) for x in tables]
    )


def ids_at(be: Backend, options: Options, state: State, offsets: Any) -> Array:
    """Return the ids at `offsets` from each environment's cursor, which is the last axis."""
    positions = (state.cursor + offsets) % options.position_period
    if options.envs == 1:
        return positions
    return positions * options.envs + be.arange(options.envs, be.xp.int32)


def wrapped_cursor(be: Backend, options: Options, cursor: Array) -> Array:
    """Keep `cursor` within int32, and still at least `length` if it has ever been."""
    period = options.position_period
    return be.xp.where(cursor < period + options.length, cursor, cursor - period)


def is_stored(be: Backend, options: Options, state: State, ids: Array) -> Array:
    """Flag the `ids` whose steps are still there."""
    return (ids >= 0) & (be.take(state.ids, ids % options.slots) == ids)


def rows_of(be: Backend, options: Options, ids: Array, wanted: Array) -> Array:
    """Return the flat slots of `ids`, with the spare row wherever they are not `wanted`."""
    slots = ids % options.slots
    rows = slots if wanted is None else be.xp.where(wanted, slots, options.slots)
    return be.xp.reshape(rows, (-1,))


def stored_ids(be: Backend, options: Options, state: State) -> Array:
    """Return, on the host, the ids of all steps that can be drawn, oldest first."""
    by_position = be.to_host(state.ids)[:-1].reshape(options.length, options.envs)
    columns = zip(by_position.T, be.to_host(state.cursor) % options.length, strict=True)
    ids = np.stack([np.roll(column, -cursor) for column, cursor in columns], axis=1).ravel()
    return ids if ids.min() >= 0 else ids[ids >= 0]
