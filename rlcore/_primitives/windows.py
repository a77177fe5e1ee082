"""The bookkeeping of replay's windows and episodes, which is many small steps in array code.

`stored` has the id of the step in each slot or -1, and then a spare row that takes dropped writes.
A step's slot is its id modulo the number of slots. Ids wrap round to 0 at `period`. With `envs`
parallel environments, the next step of the same environment has the id ``id + envs``.
"""

from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import FINAL, FIRST_GOAL_COUNTER, FUTURE, UNIFORM, UNIFORM_STEPS

from .._array_ops import along, clamp
from .outputs import like_first
from .threefry import threefry


def _until_first(be: Backend, flags: Array) -> Array:
    """Flag the times before the first at which `flags` holds."""
    return be.cumsum(be.xp.astype(flags, be.xp.int32), 0) == 0


def _slots_and_flags(be: Backend, ids: Array, *_: Array, **__: float) -> Any:
    return [(ids.shape, ids.dtype), (ids.shape, be.xp.bool)]


@primitive(_slots_and_flags, eager_only=True)
def valid_in_windows(
    be: Backend,
    windows: Array,
    crosses: Array,
    stored: Array,
    terminated: Array,
    truncated: Array,
    *,
    before: int,
) -> tuple[Array, Array]:
    """Return the slots of `windows` of ids, time first, and which of their steps are valid.

    The first `before` steps are burn-in. From the step after them, a window is valid in each
    direction until a step is not stored. It also stops at its episode's ends, unless its flag in
    `crosses` is set.
    """
    xp, slots = be.xp, windows % (stored.shape[0] - 1)
    missing = (be.take(stored, slots) != windows) | (windows < 0)
    done = (be.take(terminated, slots) | be.take(truncated, slots)) & ~crosses
    after_done = xp.concat([xp.zeros_like(done[:1, :]), done[before:-1, :]])
    valid = _until_first(be, missing[before:, :] | after_done)
    if before:
        earlier = _until_first(be, xp.flip((missing | done)[:before, :], axis=0))
        valid = xp.concat([xp.flip(earlier, axis=0), valid])
    return slots, valid


@primitive(None, eager_only=True)
def zero_invalid(be: Backend, x: Array, valid: Array) -> tuple[Array]:
    """Return `x` with zeros where `valid`, over its leading axes, is False. May overwrite `x`."""
    return (be.xp.where(along(be, valid, x), x, be.full((), 0, x.dtype)),)


@primitive(like_first, eager_only=True)
def rows_to_write(be: Backend, ids: Array, stored: Array) -> tuple[Array]:
    """Return the slots of `ids`. An id that is gone, or is repeated later, gets the spare row."""
    xp, spare = be.xp, stored.shape[0] - 1
    rows = xp.where((ids >= 0) & (be.take(stored, ids % spare) == ids), ids % spare, spare)
    order = xp.argsort(rows, stable=True)
    rows = be.take(rows, order)
    is_last = xp.concat([rows[:-1] != rows[1:], be.full((1,), True, xp.bool)])
    return (be.put(xp.zeros_like(rows), order, xp.where(is_last, rows, spare)),)


@primitive(_slots_and_flags, eager_only=True)
def draw_goals(
    be: Backend,
    ids: Array,
    key: Array,
    stored: Array,
    oldest: Array,
    episode_of: Array,
    firsts: Array,
    lasts: Array,
    *,
    strategy: int,
    ratio: float,
    period: int,
) -> tuple[Array, Array]:
    """For each of `ids`, draw the slot of a stored step in its episode, and whether to use it.

    The rows to use are evenly spaced from a random start, so their share is exactly `ratio`.

    `episode_of` gives a slot's row in `firsts` and `lasts`, the ids at the ends of its episode.
    If its first step has been overwritten, the episode starts at its environment's `oldest` id.
    """
    xp, slots, envs = be.xp, stored.shape[0] - 1, oldest.shape[0]
    counter, count = be.full((1,), FIRST_GOAL_COUNTER, xp.int32), ids.shape[0]
    uniforms = threefry(be, key[None, :], counter, count=count + 1, form=UNIFORM)[0][0, :]
    step, start = round(ratio * UNIFORM_STEPS), xp.astype(uniforms[-1:] * UNIFORM_STEPS, xp.int32)
    chosen = (be.arange(count, xp.int32) * step + start) & (UNIFORM_STEPS - 1) < step
    episodes = be.take(episode_of, ids % slots)
    last, earliest = be.take(lasts, episodes), ids
    if strategy == FINAL:
        return last % slots, chosen
    if strategy != FUTURE:
        first = be.take(firsts, episodes)
        first_is_stored = (be.take(stored, first % slots) == first) & (first >= 0)
        earliest = xp.where(first_is_stored, first, be.take(oldest, ids % envs))
    later = (last - earliest) % period // envs
    offsets = xp.astype(uniforms[:-1] * xp.astype(later + 1, uniforms.dtype), xp.int32)
    return (earliest + clamp(be, offsets, None, later) * envs) % slots, chosen
