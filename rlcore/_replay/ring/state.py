"""The trees of arrays that replay works on."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape, trees

from ..._primitives.take import take_rows
from .options import Options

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

    # Arrays over slots have one more row, which takes the writes that are masked out. With shared
    # frames `obs` is None, and `next_obs` holds only its newest frame.
    steps: Step
    ids: Array  # -1 where no step can be drawn
    cursor: Array  # each environment's next position; it stays >= `length` once the ring is full
    sizes: Array  # each environment's number of steps that can be drawn
    running: Array  # whether each environment is within an episode
    resetting: Array  # whether its next step is the reset of next-step autoreset
    tree: Array  # the sum-tree of priorities, which also keeps the largest so far; or None
    least: Array  # the tree of minima of priorities, or None
    rejected: Array  # bad values that were dropped where they could not be checked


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
        ``gamma**m``, or 0 after a termination.
    ids
        For `update_priorities`. Opaque, but may be sliced.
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
    runs out of stored steps has `truncated` on its last valid one. `ids` and `weights` are per
    window, and belong to the first step after the burn-in.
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


def slot_fields(options: Options, fields: Step) -> Step:
    """Return what one slot holds, given what one step has."""
    if not options.history:
        return fields
    stack_axes = int(options.frame_stack is not None)
    frames = trees.map(lambda field: Field(field.shape[stack_axes:], field.dtype), fields.next_obs)
    return fields._replace(obs=None, next_obs=frames)


def take(be: Backend, rows: Array, *tables: Any) -> tuple[Any, ...]:
    """Return ``table[rows]`` of each of `tables`, which are trees of arrays over slots."""
    if be.wraps_host_memory and math.prod(rows.shape) < _MANY_ROWS:
        of_table = functools.partial(be.take, rows=rows)
        return tuple([be.take(x, rows) if be.owns(x) else trees.map(of_table, x) for x in tables])
    if rows.ndim > 1:
        flat = take(be, be.xp.reshape(rows, (-1,)), *tables)
        return trees.map(lambda x: be.xp.reshape(x, (*rows.shape, *x.shape[1:])), flat)
    arrays = [x for tree in tables for x in ((tree,) if be.owns(tree) else trees.leaves(tree))]
    taken = iter(take_rows(be, rows, *arrays))
    return tuple(
        [next(taken) if be.owns(x) else trees.map(lambda _: next(taken), x) for x in tables]
    )
