"""How each step continues the one before it, and observations that share their frames.

With shared frames, a step's slot holds the newest frame of its `next_obs`, and the `history` slots
before it hold its `obs`. An episode starts by writing the whole of its first `obs`, into slots
that are never drawn. So any padding of a stack comes back as it was, and no episode loses its last
observation.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees

from ..._array_ops import delayed
from ..._compile import fused
from .options import Options
from .stacking import Stacking, map_parts
from .state import State, Step, ids_at, take


class Tail(NamedTuple):
    """Each environment's last `next_obs`, which its next step continues, and its `State` flags."""

    obs: Any
    running: Array
    resetting: Array


class Breaks(NamedTuple):
    """How new steps continue those before them, as flags by time and environment."""

    stored: Array  # it is a transition, and its frames can be shared
    starts: Array  # it is stored, and continues no step, so its whole `obs` needs slots
    jumps: Array  # it is within an episode, yet its `obs` is not the previous `next_obs`
    bad_stacks: Array  # its `next_obs` is not its `obs` moved on by one frame


def observed(
    be: Backend, options: Options, stacking: Stacking | None, tables: Any, slots: Array, before: int
) -> Any:
    """Gather one part of the `next_obs` at `slots` if `before` is 0, or of the `obs` if it is 1."""
    if stacking is None:
        return take(be, slots, tables)[0]
    if stacking.depth is None:
        return take(be, (slots - before * options.envs) % options.slots, tables)[0]
    offsets = be.arange(stacking.depth, slots.dtype) - (stacking.depth - 1 + before)
    (frames,) = take(be, (slots[..., None] + offsets * options.envs) % options.slots, tables)
    return trees.map(lambda x: stacking.join(be, x, slots.ndim), frames)


def observations(be: Backend, options: Options, state: State, slots: Array, before: int) -> Any:
    """Like `observed`, for whole observations. `before` may be 1 only if frames are shared."""
    steps, tables = state.steps, state.steps.next_obs
    if before and options.stacks_by_key:
        tables = {**tables, **steps.obs}
    return map_parts(
        options, lambda stacking, x: observed(be, options, stacking, x, slots, before), tables
    )


@fused
def tail_of(be: Backend, state: State, *, options: Options) -> Tail:
    newest = ids_at(be, options, state, -1) % options.slots
    return Tail(observations(be, options, state, newest, 0), state.running, state.resetting)


def is_transition(be: Backend, options: Options, resetting: Array, done: Array) -> Array:
    """Flag all steps but the resets of next-step autoreset."""
    if options.autoreset != "next_step":
        return be.xp.ones_like(done)
    return ~delayed(be, done, resetting)


def _equal(be: Backend, a: Array, b: Array) -> Array:
    """Compare two arrays at each time and environment. NaN equals NaN."""
    xp, same = be.xp, a == b
    if "float" in be.dtype_name(a.dtype):
        same = same | (xp.isnan(a) & xp.isnan(b))
    return xp.all(same, axis=tuple(range(2, same.ndim))) if same.ndim > 2 else same


def _all_arrays_pass(
    options: Options, test: Callable[..., Array], first: Any, second: Any
) -> Array:
    """Flag where ``test(stacking, a, b)`` holds for all arrays of two observations.

    If some arrays share frames, only those count. `test` may return None to leave one out.
    """

    def of_part(stacking: Stacking | None, a: Any, b: Any) -> Any:
        if stacking is None and options.history:
            return None
        return trees.map(functools.partial(test, stacking), a, b)

    return functools.reduce(operator.and_, trees.leaves(map_parts(options, of_part, first, second)))


@fused
def find_breaks(be: Backend, tail: Tail | None, steps: Step, *, options: Options) -> Breaks:
    """Compare each of `steps` with the one before it. Without a `tail`, they start an episode."""
    xp, obs, next_obs = be.xp, steps.obs, steps.next_obs

    def shifts_by_one(stacking: Stacking, a: Array, b: Array) -> Array:
        if (count := stacking.depth or 1) == 1:
            return None
        return _equal(be, stacking.frames(a, 1, count), stacking.frames(b, 0, count - 1))

    def matches(times: slice, other: Any, other_times: slice | None) -> Array:
        return _all_arrays_pass(
            options, lambda _, a, b: _equal(be, a[times, ...], b[other_times, ...]), obs, other
        )

    done = steps.terminated | steps.truncated
    if tail is None:
        idle = xp.zeros_like(done[0, :])
        tail = Tail(trees.map(lambda x: x[0, ...], obs), idle, idle)
    transition = is_transition(be, options, tail.resetting, done)
    bad_stacks = xp.zeros_like(done)
    if options.history > 1:
        bad_stacks = transition & ~_all_arrays_pass(options, shifts_by_one, obs, next_obs)
        if options.autoreset == "same_step":  # a termination needs no final_obs: nothing bootstraps
            bad_stacks = bad_stacks & ~steps.terminated
    stored = transition & ~bad_stacks
    running, follows = tail.running[None, :], matches(slice(1), tail.obs, None)
    if done.shape[0] > 1:
        running = xp.concat([running, (stored & ~done)[:-1, :]])
        follows = xp.concat([follows, matches(slice(1, None), next_obs, slice(-1))])
    return Breaks(
        stored=stored,
        starts=stored & ~(running & follows),
        jumps=transition & running & ~follows,
        bad_stacks=bad_stacks,
    )
