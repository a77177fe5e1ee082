"""Windows of consecutive steps, as their ids. n-step returns and sequences are both windows.

The id of a window that runs across episodes has the bit `CROSSING` set, which no step's id has. So
a later write to the window knows how far to go.
"""

import math
from collections.abc import Callable

from rlcore_backends import Array, Backend
from rlcore_kernels.shared import CROSSING

from ..._array_ops import boundaries, clamp, delayed
from ..._keys import below
from .options import Options
from .state import State, ids_at, is_stored, take

#: Called as `in_ring_order` is, to find the steps before and after given ones.
Neighbours = Callable[[Backend, Options, State, Array, int, int], Array]


def in_ring_order(
    be: Backend, options: Options, state: State, ids: Array, before: int, length: int
) -> Array:
    """Return, time first, the ids of `before` earlier steps and of `length` from `ids` on."""
    offsets = be.arange(before + length, be.xp.int32)[:, None] - before
    return (ids + offsets * options.envs) % options.id_period


def _nearest_stored(
    be: Backend, options: Options, state: State, ids: Array, count: int, direction: int
) -> Array:
    """Return the `count` stored steps from `ids` on or back, or stale ids where they run out."""
    history = options.history
    # Each step may follow the first frames of its episode, and the oldest some evicted steps too.
    offsets = be.arange(count * (history + 1) + 2 * history, be.xp.int32)[:, None] * direction
    ids = (ids + offsets * options.envs) % options.id_period
    if not history:
        return ids
    missing = be.xp.astype(~is_stored(be, options, state, ids), be.xp.int8)
    return be.take_along(ids, be.xp.argsort(missing, axis=0, stable=True)[:count, :], axis=0)


def across_episodes(
    be: Backend, options: Options, state: State, ids: Array, before: int, length: int
) -> Array:
    """Like `in_ring_order`, but pass over the slots that hold only an episode's first frames."""
    if not options.history:
        return in_ring_order(be, options, state, ids, before, length)
    earlier = _nearest_stored(be, options, state, ids - options.envs, before, -1)
    later = _nearest_stored(be, options, state, ids + options.envs, length - 1, 1)
    return be.xp.concat([be.xp.flip(earlier, axis=0), ids[None, :], later])


def is_before_gap(be: Backend, options: Options, ids: Array) -> Array:
    """Flag the steps of windows whose next has its own first frames, and so starts an episode."""
    gaps = (ids[:-1, :] + options.envs) % options.id_period != ids[1:, :]
    return be.xp.concat([gaps, be.full((1, ids.shape[1]), False, be.xp.bool)])


def _until_first(be: Backend, flags: Array) -> Array:
    """Flag the times before the first at which `flags` holds."""
    return be.cumsum(be.xp.astype(flags, be.xp.int32), 0) == 0


def within_episode(
    be: Backend, options: Options, state: State, ids: Array, before: int, *tables: Array
) -> tuple[Array, ...]:
    """Return the slots of windows of `ids`, which of their steps are valid, and rows of `tables`.

    A step is valid if it is stored, and in the episode of the one at time `before`.
    """
    xp, steps, slots = be.xp, state.steps, ids % options.slots
    stored_ids, terminated, truncated, *rows = take(
        be, slots, state.ids, steps.terminated, steps.truncated, *tables
    )
    missing, done = stored_ids != ids, terminated | truncated
    after_done = xp.concat([xp.zeros_like(done[:1, :]), done[before:-1, :]])
    valid = _until_first(be, missing[before:, :] | after_done)
    if before:
        earlier = _until_first(be, xp.flip((missing | done)[:before, :], axis=0))
        valid = xp.concat([xp.flip(earlier, axis=0), valid])
    return slots, valid, *rows


def steps_of_windows(
    be: Backend, options: Options, state: State, ids: Array, valid: Array
) -> Array:
    """Return the ids in the windows of `ids`, with -1 where they have ended or are not `valid`."""
    steps, crossing = state.steps, (ids & CROSSING) != 0
    window = across_episodes(be, options, state, ids & ~CROSSING, 0, valid.shape[0])
    stored_ids, terminated, truncated = take(
        be, window % options.slots, state.ids, steps.terminated, steps.truncated
    )
    ends = terminated | truncated
    if options.history:
        ends = ends | is_before_gap(be, options, window)
    after_end = delayed(be, ends & ~crossing, be.full((), False, be.xp.bool))
    inside = _until_first(be, (stored_ids != window) | after_end) & (ids >= 0)
    return be.xp.where(inside & valid, window, -1)


def too_near_the_ends(
    be: Backend, options: Options, state: State, before: int, length: int
) -> Array:
    """Return the slots that cannot start a whole window: the oldest steps' and the newest's."""
    xp = be.xp
    newest = _nearest_stored(be, options, state, ids_at(be, options, state, -1), length - 1, -1)
    # A ring that has not wrapped has no steps ahead of its cursor, and its oldest at the start.
    ahead = ids_at(be, options, state, -options.length)
    has_wrapped = is_stored(be, options, state, _nearest_stored(be, options, state, ahead, 1, 1))
    start = ids_at(be, options, state, -(state.cursor % options.length))
    first = xp.where(has_wrapped[0, :], ahead, start)
    oldest = _nearest_stored(be, options, state, first, before, 1)
    return xp.reshape(xp.concat([newest, oldest]), (-1,)) % options.slots


def draw_whole_windows(
    be: Backend, options: Options, state: State, key: Array, count: int, before: int, length: int
) -> tuple[Array, Array]:
    """Draw starts uniformly, from rings without gaps. Their weights are NaN if there are none."""
    xp = be.xp
    ends = boundaries(be, clamp(be, state.sizes - (before + length - 1), 0))
    numbers = below(be, key, ends[-1:], (count,))
    envs = clamp(be, be.count_below(ends[1:], numbers + 1), None, options.envs - 1)
    positions = be.take(state.cursor - length + ends[:-1], envs) - numbers
    slots = be.asarray(positions % options.length, envs.dtype) * options.envs + envs
    return slots, xp.where(ends[-1:] > 0, be.full((count,), 1, xp.float32), math.nan)
