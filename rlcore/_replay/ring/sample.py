"""Drawing steps. n-step returns and sequences are both windows of an episode's ids."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees

from ..._array_ops import along, clamp, count_true
from ..._compile import fused
from ..._primitives.replay import discounts
from ..._primitives.threefry import uniform_draw
from ..._primitives.tree import tree_draw
from .frames import observations
from .options import Options
from .state import Batch, Sequences, State, Step, take

#: Called as `in_ring_order` is, to find the steps before and after given ones.
Neighbours = Callable[[Backend, Options, State, Array, int, int], Array]


class Request(NamedTuple):
    """The sizes of `Sequences` to draw, or without a `length` of a `Batch`."""

    batch_size: int
    length: int | None = None
    burn_in: int = 0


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
    be: Backend, options: Options, state: State, key: Array, beta: Any, count: int
) -> tuple[Array, Array]:
    """Return slots and their weights, which are NaN if there is nothing to draw."""
    if not options.has_tree:
        slots, weights = uniform_draw(be, key, state.sizes, count=count)
        return slots, weights
    slots, ratios = tree_draw(
        be,
        state.tree,
        key,
        state.least if options.has_minima else state.tree,
        capacity=options.slots,
        count=count,
        stratified=int(options.priority is not None),
        overall=int(options.has_minima),
    )
    return slots, importance_weights(options, ratios, beta)


def in_ring_order(
    be: Backend, options: Options, state: State, ids: Array, before: int, length: int
) -> Array:
    """Return, time first, the ids of `before` earlier steps and of `length` from `ids` on."""
    offsets = be.arange(before + length, be.xp.int32)[:, None] - before
    return (ids + offsets * options.envs) % options.id_period


def _until_first(be: Backend, flags: Array) -> Array:
    """Flag the times before the first at which `flags` holds."""
    return be.cumsum(be.xp.astype(flags, be.xp.int32), 0) == 0


def _window(
    be: Backend, options: Options, state: State, ids: Array, before: int
) -> tuple[Array, Array, Array]:
    """Return the slots of a window of `ids`, which of its steps are valid, and their rewards.

    A step is valid if it is stored, and in the episode of the one at time `before`.
    """
    xp, steps, slots = be.xp, state.steps, ids % options.slots
    stored_ids, terminated, truncated, reward = take(
        be, slots, state.ids, steps.terminated, steps.truncated, steps.reward
    )
    missing, done = stored_ids != ids, terminated | truncated
    after_done = xp.concat([xp.zeros_like(done[:1, :]), done[before:-1, :]])
    valid = _until_first(be, missing[before:, :] | after_done)
    if before:
        earlier = _until_first(be, xp.flip((missing | done)[:before, :], axis=0))
        valid = xp.concat([xp.flip(earlier, axis=0), valid])
    return slots, valid, xp.where(valid, reward, 0.0)


def _transitions(
    be: Backend, options: Options, state: State, slots: Array, weights: Array, around: Neighbours
) -> Batch:
    xp, steps = be.xp, state.steps
    from_first_step = state.ids, steps.obs, steps.action, steps.extras
    from_last_step = steps.terminated, None if options.history else steps.next_obs
    if options.n_step == 1:
        last_slots = slots
        ids, obs, action, extras, reward, terminated, next_obs = take(
            be, slots, *from_first_step, steps.reward, *from_last_step
        )
        (discount,) = discounts(be, reward, terminated, gamma=options.gamma)
    else:
        ids, obs, action, extras = take(be, slots, *from_first_step)
        window_ids = around(be, options, state, ids, 0, options.n_step)
        window_slots, valid, rewards = _window(be, options, state, window_ids, 0)
        powers = options.gamma ** be.arange(options.n_step + 1, rewards.dtype)
        taken = clamp(be, count_true(be, valid, 0), 1)
        reward = xp.sum(rewards * powers[:-1, None], axis=0)
        # A reduction, because with a gather here XLA copies the flags.
        is_last = be.arange(options.n_step, xp.int32)[:, None] == taken - 1
        last_slots = xp.max(xp.where(is_last, window_slots, 0), axis=0)
        terminated, next_obs = take(be, last_slots, *from_last_step)
        discount = be.asarray(~terminated, reward.dtype) * be.take(powers, taken)
    if options.history:
        obs = observations(be, options, state, slots, 1)
        next_obs = observations(be, options, state, last_slots, 0)
    return Batch(obs, action, reward, next_obs, discount, terminated, extras, ids, weights)


@fused
def sample(
    be: Backend,
    state: State,
    key: Array,
    beta: Any,
    *,
    options: Options,
    request: Request,
    around: Neighbours = in_ring_order,
) -> Any:
    """Draw the `Batch` or `Sequences` of `request`."""
    xp, (batch_size, length, burn_in) = be.xp, request
    first_slots, weights = _draw_slots(be, options, state, key, beta, batch_size)
    if length is None:
        return _transitions(be, options, state, first_slots, weights, around)

    (ids,) = take(be, first_slots, state.ids)
    window_ids = around(be, options, state, ids, burn_in, length)
    slots, valid, reward = _window(be, options, state, window_ids, burn_in)
    tables = state.steps._replace(reward=None)
    if options.history:
        steps = Step(*take(be, slots, *tables._replace(next_obs=None)))._replace(
            obs=observations(be, options, state, slots, 1),
            next_obs=observations(be, options, state, slots, 0),
        )
    else:
        steps = Step(*take(be, slots, *tables))
    obs, action, _, next_obs, terminated, truncated, extras = trees.map(
        lambda x: xp.where(along(be, valid, x), x, be.full((), 0, x.dtype)), steps
    )
    bootstraps = valid & ~terminated
    # Where the stored steps run out, a return must bootstrap rather than run on into the zeros.
    truncated = truncated | (bootstraps & ~xp.concat([valid[1:, :], valid[-1:, :]]))
    discount = xp.astype(bootstraps, reward.dtype) * options.gamma
    return Sequences(
        obs, action, reward, next_obs, discount, terminated, truncated, valid, extras, ids, weights
    )
