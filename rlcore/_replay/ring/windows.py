"""Windows of consecutive steps, as their ids. n-step returns and sequences are both windows.

The id of a window that runs across episodes has the bit `CROSSING` set, which no step's id has. So
a later write to the window knows how far to go.
"""

from collections.abc import Callable

from rlcore_backends import Array, Backend
from rlcore_kernels.shared import CROSSING

from ..._array_ops import clamp
from ..._primitives.threefry import uniform_draw
from ..._primitives.windows import valid_in_windows
from .options import Options
from .state import State, ids_at, is_stored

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
    """Return the first `count` stored steps from `ids`, going forward (`direction` 1) or back (-1).

    Where the stored steps run out, the ids are stale.
    """
    history = options.history
    # Up to `history` slots of first frames precede each step, and evicted slots the oldest step.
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
    """Flag the steps of windows that are followed by a gap in ids, where a new episode begins."""
    gaps = (ids[:-1, :] + options.envs) % options.id_period != ids[1:, :]
    return be.xp.concat([gaps, be.full((1, ids.shape[1]), False, be.xp.bool)])


def within_episode(
    be: Backend, state: State, ids: Array, before: int, crosses: Array = None
) -> tuple[Array, ...]:
    """Return the slots of windows of `ids`, and which of their steps are valid.

    A step is valid if it is stored and in the same episode as the step at time `before`. In the
    windows that `crosses` flags, it only has to be stored.
    """
    crosses = be.full(ids.shape[1:], False, be.xp.bool) if crosses is None else crosses
    tables = state.ids, state.steps.terminated, state.steps.truncated
    return valid_in_windows(be, ids, crosses, *tables, before=before)


def steps_of_windows(
    be: Backend, options: Options, state: State, ids: Array, length: int, valid: Array
) -> Array:
    """Return the ids in the windows of `ids`, with -1 where they have ended or are not `valid`."""
    xp, crosses, starts = be.xp, (ids & CROSSING) != 0, ids & ~CROSSING
    windows = in_ring_order(be, options, state, starts, 0, length)
    if options.history:
        windows = xp.where(crosses, across_episodes(be, options, state, starts, 0, length), windows)
    _, inside = within_episode(be, state, windows, 0, crosses)
    return xp.where(inside & (ids >= 0 if valid is None else valid & (ids >= 0)), windows, -1)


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
    """Draw uniformly the slots that start a whole window, in a ring that has no sum-tree.

    Also return their weights, which are NaN if no window fits.
    """
    starts = clamp(be, state.sizes - (before + length - 1), 0)
    offsets, weights = uniform_draw(be, key, starts, count=count)
    first = (state.cursor[:1] - state.sizes[:1] + before) % options.length * options.envs
    return (offsets + be.asarray(first, offsets.dtype)) % options.slots, weights
