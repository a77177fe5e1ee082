"""Observations that share their frames.

A step's slot holds the newest frame of its `next_obs`, and the `history` slots before it hold its
`obs`. An episode starts by writing the whole of its first `obs`, into slots that are never drawn.
So any padding of a stack comes back as it was, and no episode loses its last observation.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, Backend

from .._array_ops import delayed
from .._compile import fused
from ._fields import apply, leaves, take
from ._spec import Spec
from ._state import State, Step


class Tail(NamedTuple):
    """Where each environment stands: all that the next steps must agree with."""

    obs: Any
    running: Array
    resetting: Array


class Links(NamedTuple):
    """Flags for steps, by time and environment."""

    kept: Array  # to be stored
    starts: Array  # stored with its whole `obs`
    jumps: Array  # within an episode, yet its `obs` is not the previous `next_obs`
    torn: Array  # its `next_obs` is not its `obs` moved on by one frame


def observations(be: Backend, spec: Spec, state: State, slots: Array, before: int) -> Any:
    """Return the observations whose newest frames lie `before` positions before `slots`."""
    if spec.frame_stack is None:
        rows = (slots - before * spec.envs) % spec.slots
    else:
        offsets = be.arange(spec.history, slots.dtype) - (spec.history - 1 + before)
        rows = (slots[..., None] + offsets * spec.envs) % spec.slots
    return take(be, rows, state.steps.next_obs)[0]


@fused
def tail_of(be: Backend, state: State, *, spec: Spec) -> Tail:
    slots = state.cursor % spec.length * spec.envs + be.arange(spec.envs, be.xp.int32)
    return Tail(observations(be, spec, state, slots, 1), state.running, state.resetting)


def real_steps(be: Backend, spec: Spec, resetting: Array, done: Array) -> Array:
    """Return which steps are transitions, as opposed to the resets of next-step autoreset."""
    if spec.autoreset != "next_step":
        return be.xp.ones_like(done)
    return ~delayed(be, done, resetting)


def _equal(be: Backend, first: Any, second: Any) -> Array:
    """Compare two observations at each time and environment. NaN equals NaN."""

    def equal(a: Array, b: Array) -> Array:
        xp, same = be.xp, a == b
        if "float" in be.dtype_name(a.dtype):
            same = same | (xp.isnan(a) & xp.isnan(b))
        return xp.all(same, axis=tuple(range(2, same.ndim))) if same.ndim > 2 else same

    return functools.reduce(operator.and_, leaves(apply(equal, first, second)))


@fused
def link(be: Backend, tail: Tail, steps: Step, *, spec: Spec) -> Links:
    xp, done, obs, next_obs = be.xp, steps.terminated | steps.truncated, steps.obs, steps.next_obs
    real = real_steps(be, spec, tail.resetting, done)
    torn = xp.zeros_like(real)
    if spec.history > 1:
        newer, older = (
            apply(lambda x: x[:, :, 1:, ...], obs),
            apply(lambda x: x[:, :, :-1, ...], next_obs),
        )
        torn = real & ~_equal(be, newer, older)
        if spec.autoreset == "same_step":  # a termination needs no final_obs, as nothing bootstraps
            torn = torn & ~steps.terminated
    kept, running = real & ~torn, tail.running[None, :]
    follows = _equal(be, apply(lambda x: x[:1, ...], obs), apply(lambda x: x[None, ...], tail.obs))
    if real.shape[0] > 1:
        later = _equal(be, apply(lambda x: x[1:, ...], obs), apply(lambda x: x[:-1, ...], next_obs))
        follows, running = xp.concat([follows, later]), xp.concat([running, (kept & ~done)[:-1, :]])
    return Links(kept, kept & ~(running & follows), real & running & ~follows, torn)


def check_links(be: Backend, spec: Spec, links: Links) -> None:
    """Refuse steps whose frames cannot be shared, where that is known."""
    problems = (
        (
            links.jumps,
            "obs must equal the previous next_obs to share its frames",
            "pass truncated=True on an episode's last step, or call end_episode after a reset",
        ),
        (
            links.torn,
            "next_obs must be obs with its oldest frame dropped and a new one last",
            "stack frames as Gymnasium's FrameStackObservation does",
        ),
    )
    for flags, rule, fix in problems:
        if (known := be.known(flags)) is not None and known.any():
            step, env = np.argwhere(known)[0]
            where = f"step {step}" + (f" of environment {env}" if spec.num_envs else "")
            raise ValueError(f"{rule}, but differs at {where} of this call; {fix}")
