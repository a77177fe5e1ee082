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
    """All that a buffer holds. Treat it as opaque, apart from `rejected`."""

    # Arrays over slots have one more row, which takes the writes that are masked out. Where frames
    # are shared `obs` holds nothing, and `next_obs` only the newest frame.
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
    """Sampled transitions, for which the target is ``reward + discount * V(next_obs)``.

    Attributes
    ----------
    obs, action, extras
        Those of the step that was drawn.
    reward
        The discounted sum over the ``m <= n_step`` steps that follow within its episode.
    next_obs, terminated
        Those of the last of these steps.
    discount
        ``gamma**m``, or 0 after a termination. It has a 1 for each axis of `reward_shape`.
    ids
        For `get`, `update` and `update_priorities`. Opaque, but may be sliced.
    weights
        Importance weights, at most 1. All 1 for uniform and LAP replay.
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
    """Sampled windows of single steps, time first: ``(burn_in + length, batch_size, ...)``.

    Steps outside the episode, or outside what is stored, are zero and not `valid`. A window that
    runs out of stored steps has `truncated` on its last valid one. With `cross_episodes` all steps
    are valid. `ids` and `weights` are per window, and belong to the first step after the burn-in.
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
        """True at a window's first valid step, and after each episode's end."""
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
    positions = (state.cursor + offsets) % (options.id_period // options.envs)
    if options.envs == 1:
        return positions
    return positions * options.envs + be.arange(options.envs, be.xp.int32)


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
