"""How each step continues the one before it, and observations that share their frames.

With shared frames, a step's slot holds the newest frame of its `next_obs`, and the `history` slots
before it hold its `obs`. An episode starts by writing the whole of its first `obs`, into slots
that are never drawn. So any padding of a stack comes back as it was, and no episode loses its last
observation.
"""

import functools
import operator
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees

from ..._array_ops import delayed
from ..._compile import fused
from .options import Options
from .state import State, Step, take


class Tail(NamedTuple):
    """Where each environment's steps so far leave off. The flags are as in `State`."""

    obs: Any
    running: Array
    resetting: Array


class Breaks(NamedTuple):
    """Flags for new steps, by time and environment."""

    stored: Array  # it is a transition, and its frames can be shared
    starts: Array  # it is stored, and continues no step, so its whole `obs` needs slots
    jumps: Array  # it is within an episode, yet its `obs` is not the previous `next_obs`
    bad_stacks: Array  # its `next_obs` is not its `obs` moved on by one frame


def observations(be: Backend, options: Options, state: State, slots: Array, before: int) -> Any:
    """Return the observations whose newest frames lie `before` positions before `slots`."""
    if options.frame_stack is None:
        rows = (slots - before * options.envs) % options.slots
    else:
        offsets = be.arange(options.history, slots.dtype) - (options.history - 1 + before)
        rows = (slots[..., None] + offsets * options.envs) % options.slots
    return take(be, rows, state.steps.next_obs)[0]


@fused
def tail_of(be: Backend, state: State, *, options: Options) -> Tail:
    slots = state.cursor % options.length * options.envs + be.arange(options.envs, be.xp.int32)
    return Tail(observations(be, options, state, slots, 1), state.running, state.resetting)


def is_transition(be: Backend, options: Options, resetting: Array, done: Array) -> Array:
    """Flag all steps but the resets of next-step autoreset."""
    if options.autoreset != "next_step":
        return be.xp.ones_like(done)
    return ~delayed(be, done, resetting)


def _equal(be: Backend, first: Any, first_part: Any, second: Any, second_part: Any) -> Array:
    """Compare parts of two observations at each time and environment. NaN equals NaN."""

    def equal(a: Array, b: Array) -> Array:
        xp, a, b = be.xp, a[*first_part, ...], b[*second_part, ...]
        same = a == b
        if "float" in be.dtype_name(a.dtype):
            same = same | (xp.isnan(a) & xp.isnan(b))
        return xp.all(same, axis=tuple(range(2, same.ndim))) if same.ndim > 2 else same

    return functools.reduce(operator.and_, trees.leaves(trees.map(equal, first, second)))


@fused
def find_breaks(be: Backend, tail: Tail | None, steps: Step, *, options: Options) -> Breaks:
    """Compare each of `steps` with the one before it. Without a `tail`, they start an episode."""
    xp, obs, next_obs = be.xp, steps.obs, steps.next_obs
    every, later, earlier = slice(None), slice(1, None), slice(-1)
    done = steps.terminated | steps.truncated
    if tail is None:
        idle = xp.zeros_like(done[0, :])
        tail = Tail(trees.map(lambda x: x[0, ...], obs), idle, idle)
    transition = is_transition(be, options, tail.resetting, done)
    bad_stacks = xp.zeros_like(done)
    if options.history > 1:
        moved_on = _equal(be, obs, (every, every, later), next_obs, (every, every, earlier))
        bad_stacks = transition & ~moved_on
        if options.autoreset == "same_step":  # a termination needs no final_obs: nothing bootstraps
            bad_stacks = bad_stacks & ~steps.terminated
    stored = transition & ~bad_stacks
    running, follows = tail.running[None, :], _equal(be, obs, (slice(1),), tail.obs, (None,))
    if done.shape[0] > 1:
        running = xp.concat([running, (stored & ~done)[:-1, :]])
        follows = xp.concat([follows, _equal(be, obs, (later,), next_obs, (earlier,))])
    return Breaks(
        stored=stored,
        starts=stored & ~(running & follows),
        jumps=transition & running & ~follows,
        bad_stacks=bad_stacks,
    )
