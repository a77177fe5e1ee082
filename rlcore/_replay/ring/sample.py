"""Drawing steps, and reading given ones."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import CROSSING

from ..._array_ops import clamp, count_true
from ..._compile import fused
from ..._primitives.replay import discounts
from ..._primitives.threefry import uniform_draw
from ..._primitives.tree import first_leaf, tree_draw, tree_draw_without
from ..._primitives.windows import zero_invalid
from .frames import observations
from .hindsight import Relabelling, relabel
from .options import Options
from .state import Batch, Sequences, State, Step, is_stored, take
from .windows import (
    Neighbours,
    across_episodes,
    draw_whole_windows,
    in_ring_order,
    is_before_gap,
    too_near_the_ends,
    within_episode,
)


class Request(NamedTuple):
    """What to draw: `Sequences`, or without a `length` a `Batch`."""

    batch_size: int
    length: int | None = None
    burn_in: int = 0
    cross_episodes: bool = False
    n_step: int | None = None  # in place of the buffer's
    hindsight: Relabelling | None = None


@fused
def size(be: Backend, state: State) -> Array:
    return be.xp.sum(state.sizes, dtype=be.index)


def importance_weights(options: Options, ratios: Array, beta: Any) -> Array:
    """Return ``(len * P) ** -beta`` over its maximum, or 1 where priorities call for no weights.

    The length and the total priority cancel out, which leaves `ratios`: the smallest priority, in
    the batch or in the buffer, over each step's own.
    """
    return ratios**beta if options.priority == "proportional" else ratios * 0 + 1


def _draw_slots(
    be: Backend, options: Options, state: State, key: Array, beta: Any, request: Request
) -> tuple[Array, Array]:
    """Return slots and their weights, which are NaN if there is nothing to draw."""
    count, length, before = request[:3]
    needs_whole_window = request.cross_episodes and before + (length or 1) > 1
    if needs_whole_window and not options.has_tree:
        return draw_whole_windows(be, options, state, key, count, before, length or 1)
    if not options.has_tree:
        slots, weights = uniform_draw(be, key, state.sizes, count=count)
        return slots, weights
    arrays = state.tree, key, state.least if options.has_minima else state.tree
    settings = {
        "capacity": options.slots,
        "count": count,
        "stratified": int(options.priority is not None),
        "overall": int(options.has_minima),
    }
    if not needs_whole_window:
        slots, ratios = tree_draw(be, *arrays, **settings)
        return slots, importance_weights(options, ratios, beta)
    excluded = too_near_the_ends(be, options, state, before, length or 1)
    slots, ratios = tree_draw_without(be, excluded, *arrays, **settings)
    # With a beta of 0, the power would turn NaN into 1.
    return slots, be.xp.where(ratios <= 1, importance_weights(options, ratios, beta), math.nan)


def _like_rewards(be: Backend, options: Options, x: Array) -> Array:
    """Give `x` a 1 for each axis of `reward_shape`."""
    if not options.reward_shape:
        return x
    return be.reshape(x, (*x.shape, *[1] * len(options.reward_shape)))


def _transitions(
    be: Backend,
    options: Options,
    state: State,
    slots: Array,
    weights: Array,
    n_step: int | None,
    gamma: Any,
    neighbours: Neighbours,
    known_ids: Array = None,
) -> Batch:
    """Gather the n-step transitions that start at `slots`. `known_ids` saves reading their ids."""
    xp, steps, n_step = be.xp, state.steps, n_step or options.n_step
    plain_obs, plain_next_obs = (None, None) if options.history else (steps.obs, steps.next_obs)
    from_first_step = (
        state.ids if known_ids is None else None,
        plain_obs,
        steps.action,
        steps.extras,
    )
    from_last_step = steps.terminated, plain_next_obs
    if n_step == 1:
        last_slots = slots
        ids, obs, action, extras, reward, terminated, next_obs = take(
            be, slots, *from_first_step, steps.reward, *from_last_step
        )
        if gamma is None and not options.reward_shape:
            (discount,) = discounts(be, reward, terminated, gamma=options.gamma)
        else:
            gamma = options.gamma if gamma is None else gamma
            discount = be.asarray(~terminated, reward.dtype) * gamma
    else:
        ids, obs, action, extras = take(be, slots, *from_first_step)
        window = neighbours(be, options, state, ids if known_ids is None else known_ids, 0, n_step)
        window_slots, valid = within_episode(be, state, window, 0)
        (rewards,) = zero_invalid(be, take(be, window_slots, steps.reward)[0], valid)
        powers = (options.gamma if gamma is None else gamma) ** be.arange(n_step + 1, rewards.dtype)
        taken = clamp(be, count_true(be, valid, 0), 1)
        reward = xp.sum(rewards * _like_rewards(be, options, powers[:-1, None]), axis=0)
        # A reduction, because with a gather here XLA copies the flags.
        is_last = be.arange(n_step, xp.int32)[:, None] == taken - 1
        last_slots = xp.max(xp.where(is_last, window_slots, 0), axis=0)
        terminated, next_obs = take(be, last_slots, *from_last_step)
        discount = be.asarray(~terminated, reward.dtype) * be.take(powers, taken)
    if options.history:
        obs = observations(be, options, state, slots, 1)
        next_obs = observations(be, options, state, last_slots, 0)
    discount, ids = _like_rewards(be, options, discount), ids if known_ids is None else known_ids
    return Batch(obs, action, reward, next_obs, discount, terminated, extras, ids, weights)


def _steps_at(be: Backend, options: Options, state: State, slots: Array) -> Step:
    if not options.history:
        return Step(*take(be, slots, *state.steps))
    return Step(*take(be, slots, *state.steps._replace(obs=None, next_obs=None)))._replace(
        obs=observations(be, options, state, slots, 1),
        next_obs=observations(be, options, state, slots, 0),
    )


def _sequences(
    be: Backend,
    options: Options,
    state: State,
    slots: Array,
    weights: Array,
    request: Any,
    neighbours: Neighbours,
) -> Sequences:
    """Gather the windows whose drawn steps are at `slots`."""
    xp, (ids,) = be.xp, take(be, slots, state.ids)
    if request.cross_episodes:
        window = across_episodes(be, options, state, ids, request.burn_in, request.length)
        steps = _steps_at(be, options, state, window % options.slots)
        ids, valid = ids | CROSSING, xp.ones_like(steps.terminated)
        is_cut = is_before_gap(be, options, window) if options.history else ~valid
    else:
        window = neighbours(be, options, state, ids, request.burn_in, request.length)
        slots, valid = within_episode(be, state, window, request.burn_in)
        steps = _steps_at(be, options, state, slots)
        steps = trees.map(lambda x: zero_invalid(be, x, valid)[0], steps)
        # Where the stored steps run out, a return must bootstrap rather than run on into the zeros.
        is_cut = ~xp.concat([valid[1:, :], valid[-1:, :]])
    obs, action, reward, next_obs, terminated, truncated, extras = steps
    bootstraps = valid & ~terminated
    truncated = truncated | (bootstraps & is_cut)
    discount = _like_rewards(be, options, xp.astype(bootstraps, reward.dtype) * options.gamma)
    return Sequences(
        obs, action, reward, next_obs, discount, terminated, truncated, valid, extras, ids, weights
    )


@fused
def sample(
    be: Backend,
    state: State,
    key: Array,
    beta: Any,
    gamma: Any,
    *,
    options: Options,
    request: Request,
    neighbours: Neighbours = in_ring_order,
) -> Any:
    """Draw the `Batch`, `Sequences` or `Relabelled` of `request`. `gamma` may be None."""
    slots, weights = _draw_slots(be, options, state, key, beta, request)
    if request.length is not None:
        return _sequences(be, options, state, slots, weights, request, neighbours)
    batch = _transitions(be, options, state, slots, weights, request.n_step, gamma, neighbours)
    if request.hindsight is None:
        return batch
    n_step, gamma = request.n_step or options.n_step, options.gamma if gamma is None else gamma
    return relabel(be, options, state, key, batch, request.hindsight, n_step, gamma)


@fused
def get(
    be: Backend,
    state: State,
    ids: Array,
    gamma: Any,
    *,
    options: Options,
    n_step: int | None,
    neighbours: Neighbours = in_ring_order,
) -> Batch:
    """Return the steps of `ids`, of any shape. The weight is 1, or NaN if a step is not stored."""
    xp, flat = be.xp, be.reshape(ids & ~CROSSING, (math.prod(ids.shape),))
    weights = be.full(flat.shape, 1, xp.float32)
    batch = _transitions(
        be, options, state, flat % options.slots, weights, n_step, gamma, neighbours
    )
    batch = Batch(*batch[:-1], xp.where((batch.ids == flat) & (flat >= 0), weights, math.nan))
    if ids.ndim == 1:
        return batch
    return trees.map(lambda x: be.reshape(x, (*ids.shape, *x.shape[1:])), batch)


@fused
def get_stored(be: Backend, state: State, ids: Array, *, options: Options) -> Batch:
    """Like `get`, for a vector of ids that are known to be stored."""
    slots, weights = ids % options.slots, be.full(ids.shape, 1, be.xp.float32)
    return _transitions(be, options, state, slots, weights, None, None, in_ring_order, ids)


@fused
def priorities(be: Backend, state: State, ids: Array, *, options: Options) -> Array:
    """Return the priorities of `ids`, which are 1 in a uniform buffer, or NaN if not stored."""
    ids = ids & ~CROSSING
    if options.priority:
        leaves = be.take(state.tree, first_leaf(options.slots) + ids % options.slots)
    else:
        leaves = be.full(ids.shape, 1, be.xp.float32)
    return be.xp.where(is_stored(be, options, state, ids), leaves, math.nan)
