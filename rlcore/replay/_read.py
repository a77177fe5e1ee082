"""Drawing steps. n-step returns and sequences are both windows of consecutive ids."""

import math
from typing import Any

from rlcore_backends import Array, Backend

from .._keys import below
from .._ops import along, cast_to, clamp, fused
from .._primitives.tree import tree_draw
from ._fields import apply
from ._frames import observations
from ._priorities import count_true
from ._spec import Spec
from ._state import Batch, Sequences, State


@fused
def size(be: Backend, state: State) -> Array:
    return be.xp.sum(state.sizes, dtype=be.index)


def _draw(
    be: Backend, spec: Spec, state: State, key: Array, beta: Array, count: int
) -> tuple[Array, Array]:
    """Return slots and their weights, which are NaN if there is nothing to draw."""
    xp = be.xp
    if not spec.has_tree:
        filled = state.sizes[:1] * spec.envs
        return below(be, key, filled, (count,)), xp.where(
            filled > 0, be.full((count,), 1, xp.float32), math.nan
        )
    stratified = int(spec.priority is not None)
    slots, values = tree_draw(
        be, state.tree, key, capacity=spec.slots, count=count, stratified=stratified
    )
    if spec.priority != "proportional":
        return slots, values / values
    # The number of steps and the total priority cancel out of (len * P)**-beta over its maximum.
    if state.least is None:
        return slots, (xp.min(values) / values) ** beta
    return be.after(slots, state.least[0]), (state.least[0] / values) ** beta


def _take(be: Backend, tree: Any, slots: Array) -> Any:
    return apply(lambda x: be.take(x, slots), tree)


def _observations(
    be: Backend, spec: Spec, state: State, first: Array, last: Array
) -> tuple[Any, Any]:
    if spec.history:
        return observations(be, spec, state, first, 1), observations(be, spec, state, last, 0)
    return _take(be, state.steps.obs, first), _take(be, state.steps.next_obs, last)


def _unbroken(be: Backend, breaks: Array) -> Array:
    return be.xp.cumulative_sum(be.xp.astype(breaks, be.xp.int32), axis=0) == 0


def _window(
    be: Backend, spec: Spec, state: State, ids: Array, before: int, length: int
) -> tuple[Array, Array]:
    """Return the slots around `ids`, time first, and which hold steps of the same episodes."""
    xp, steps = be.xp, state.steps
    wanted = (
        ids + (be.arange(before + length, xp.int32)[:, None] - before) * spec.envs
    ) % spec.period
    slots = wanted % spec.slots
    missing = be.take(state.ids, slots) != wanted
    ends = be.take(steps.terminated, slots) | be.take(steps.truncated, slots)
    previous_ended = xp.concat([xp.zeros_like(ends[:1, :]), ends[before:-1, :]])
    valid = _unbroken(be, missing[before:, :] | previous_ended)
    if before:
        earlier = _unbroken(be, xp.flip((missing | ends)[:before, :], axis=0))
        valid = xp.concat([xp.flip(earlier, axis=0), valid])
    return slots, valid


@fused
def sample(be: Backend, state: State, key: Array, beta: Array, *, spec: Spec, count: int) -> Batch:
    xp, steps = be.xp, state.steps
    slots, weights = _draw(be, spec, state, key, beta, count)
    ids, last, discount = be.take(state.ids, slots), slots, spec.gamma
    if spec.n_step == 1:
        reward = be.take(steps.reward, slots)
    else:
        window, valid = _window(be, spec, state, ids, 0, spec.n_step)
        powers = spec.gamma ** be.arange(spec.n_step + 1, steps.reward.dtype)
        reward = xp.sum(
            xp.where(valid, be.take(steps.reward, window), 0.0) * powers[:-1, None], axis=0
        )
        taken = clamp(be, count_true(be, valid, 0), 1)
        last = (cast_to(be, slots, xp.int32) + (taken - 1) * spec.envs) % spec.slots
        discount = be.take(powers, taken)
    obs, next_obs = _observations(be, spec, state, slots, last)
    terminated = be.take(steps.terminated, last)
    discount = xp.astype(~terminated, reward.dtype) * discount
    action, extras = _take(be, steps.action, slots), _take(be, steps.extras, slots)
    return Batch(obs, action, reward, next_obs, discount, terminated, extras, ids, weights)


@fused
def sample_sequences(
    be: Backend,
    state: State,
    key: Array,
    beta: Array,
    *,
    spec: Spec,
    count: int,
    length: int,
    burn_in: int,
) -> Sequences:
    xp = be.xp
    first, weights = _draw(be, spec, state, key, beta, count)
    ids = be.take(state.ids, first)
    slots, valid = _window(be, spec, state, ids, burn_in, length)
    obs, next_obs = _observations(be, spec, state, slots, slots)
    steps = _take(be, state.steps._replace(obs=None, next_obs=None), slots)
    obs, action, reward, next_obs, terminated, truncated, extras = apply(
        lambda x: xp.where(along(be, valid, x), x, be.full((), 0, x.dtype)),
        steps._replace(obs=obs, next_obs=next_obs),
    )
    discount = xp.astype(valid & ~terminated, reward.dtype) * spec.gamma
    return Sequences(
        obs, action, reward, next_obs, discount, terminated, truncated, valid, extras, ids, weights
    )
