"""Drawing steps. n-step returns and sequences are both windows of an episode's ids."""

import math
from collections.abc import Callable

from rlcore_backends import Array, Backend

from .._array_ops import along, clamp, count_true
from .._compile import fused
from .._keys import below
from .._primitives.tree import tree_draw
from ._fields import apply, take
from ._frames import observations
from ._spec import Spec
from ._state import Batch, Sequences, State, Step

Neighbours = Callable[[Backend, Spec, State, Array, int, int], Array]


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
    overall = spec.has_minima
    slots, ratios = tree_draw(
        be,
        state.tree,
        key,
        state.least if overall else state.tree,
        capacity=spec.slots,
        count=count,
        stratified=int(spec.priority is not None),
        overall=int(overall),
    )
    # The number of steps and the total priority cancel out of (len * P)**-beta over its maximum.
    return slots, ratios**beta if spec.priority == "proportional" else ratios * 0 + 1


def _unbroken(be: Backend, breaks: Array) -> Array:
    return be.cumsum(be.xp.astype(breaks, be.xp.int32), 0) == 0


def in_ring_order(
    be: Backend, spec: Spec, state: State, ids: Array, before: int, length: int
) -> Array:
    """Return, time first, the ids of `before` earlier steps and of `length` from `ids` on."""
    offsets = be.arange(before + length, be.xp.int32)[:, None] - before
    return (ids + offsets * spec.envs) % spec.period


def _window(
    be: Backend, spec: Spec, state: State, wanted: Array, before: int
) -> tuple[Array, Array, Array]:
    """Return the slots of a window of ids, which of them count, and their rewards."""
    xp, steps = be.xp, state.steps
    slots = wanted % spec.slots
    stored, terminated, truncated, reward = take(
        be, slots, state.ids, steps.terminated, steps.truncated, steps.reward
    )
    missing, ends = stored != wanted, terminated | truncated
    previous_ended = xp.concat([xp.zeros_like(ends[:1, :]), ends[before:-1, :]])
    valid = _unbroken(be, missing[before:, :] | previous_ended)
    if before:
        earlier = _unbroken(be, xp.flip((missing | ends)[:before, :], axis=0))
        valid = xp.concat([xp.flip(earlier, axis=0), valid])
    return slots, valid, xp.where(valid, reward, 0.0)


@fused
def sample(
    be: Backend,
    state: State,
    key: Array,
    beta: Array,
    *,
    spec: Spec,
    count: int,
    around: Neighbours = in_ring_order,
) -> Batch:
    xp, steps = be.xp, state.steps
    slots, weights = _draw(be, spec, state, key, beta, count)
    start = state.ids, steps.obs, steps.action, steps.extras
    if spec.n_step == 1:
        last, discount = slots, spec.gamma
        rows = take(
            be,
            slots,
            *start,
            steps.reward,
            steps.terminated,
            None if spec.history else steps.next_obs,
        )
        ids, obs, action, extras, reward, terminated, next_obs = rows
    else:
        ids, obs, action, extras = take(be, slots, *start)
        wanted = around(be, spec, state, ids, 0, spec.n_step)
        window, valid, rewards = _window(be, spec, state, wanted, 0)
        powers = spec.gamma ** be.arange(spec.n_step + 1, rewards.dtype)
        taken = clamp(be, count_true(be, valid, 0), 1)
        reward, discount = xp.sum(rewards * powers[:-1, None], axis=0), be.take(powers, taken)
        # A reduction, because with a gather here XLA copies the flags.
        is_last = be.arange(spec.n_step, xp.int32)[:, None] == taken - 1
        last = xp.max(xp.where(is_last, window, 0), axis=0)
        terminated, next_obs = take(
            be, last, steps.terminated, None if spec.history else steps.next_obs
        )
    if spec.history:
        obs, next_obs = (
            observations(be, spec, state, slots, 1),
            observations(be, spec, state, last, 0),
        )
    discount = xp.astype(~terminated, reward.dtype) * discount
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
    around: Neighbours = in_ring_order,
) -> Sequences:
    xp = be.xp
    first, weights = _draw(be, spec, state, key, beta, count)
    (ids,) = take(be, first, state.ids)
    wanted = around(be, spec, state, ids, burn_in, length)
    slots, valid, reward = _window(be, spec, state, wanted, burn_in)
    stored = state.steps._replace(reward=None)
    if spec.history:
        obs, next_obs = (observations(be, spec, state, slots, before) for before in (1, 0))
        steps = Step(*take(be, slots, *stored._replace(next_obs=None)))._replace(
            obs=obs, next_obs=next_obs
        )
    else:
        steps = Step(*take(be, slots, *stored))
    obs, action, _, next_obs, terminated, truncated, extras = apply(
        lambda x: xp.where(along(be, valid, x), x, be.full((), 0, x.dtype)), steps
    )
    discount = xp.astype(valid & ~terminated, reward.dtype) * spec.gamma
    return Sequences(
        obs, action, reward, next_obs, discount, terminated, truncated, valid, extras, ids, weights
    )
