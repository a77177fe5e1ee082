"""Epsilon-greedy and squashed Gaussian policies, and the losses of PPO and DPG."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import MAX_LOG_RATIO

from .._array_ops import clamp, magnitude, masked
from .._reduce import count_valid, reduce, zero_invalid
from .softmax import like_first, normalized, two_like_first

LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def greedy_logits(be: Backend, logits: Array) -> Array:
    """Return 0 for the best legal actions and -inf for the rest. A row with a NaN becomes NaN."""
    xp = be.xp
    logits = be.stop_gradient(logits)
    best = xp.max(logits, axis=-1, keepdims=True)
    greedy = xp.where((logits == best) & (best > -math.inf), xp.zeros_like(logits), -math.inf)
    return xp.where(xp.isnan(best), best, greedy)


def with_epsilon(be: Backend, log_probs: Array, legal: Array, epsilon: Array) -> Array:
    """Return the log of ``(1 - epsilon) * probs + epsilon * uniform``, over the legal actions."""
    xp = be.xp
    epsilon = epsilon[..., None]
    uniform_share = epsilon / count_valid(be, legal, log_probs, -1)[..., None]
    mixed = legal & (uniform_share != 0)
    probs = (1 - epsilon) * xp.exp(log_probs) + uniform_share
    return xp.where(mixed, xp.log(xp.where(mixed, probs, 1.0)), log_probs)


def _table_and_flags(be: Backend, scores: Array, *others: Array) -> Any:
    return [(scores.shape, scores.dtype), (scores.shape, be.xp.bool)]


@primitive(_table_and_flags, differentiable=True, eager_only=True)
def epsilon_greedy(
    be: Backend, scores: Array, epsilon: Array, mask: Array = None
) -> tuple[Array, Array]:
    """Return log-probabilities, and flags for the legal actions. `epsilon` may be one per row."""
    scores = masked(be, scores, mask)
    legal = scores != -math.inf
    return with_epsilon(be, normalized(be, greedy_logits(be, scores)), legal, epsilon), legal


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def surrogate(
    be: Backend, ratios: Array, advantages: Array, lower: Array, upper: Array, *, divisor: int
) -> tuple[Array]:
    """Return PPO's loss for each step, over `divisor`. A ratio of exactly 1 is never clipped."""
    xp = be.xp
    # Of PPO's two terms, the minimum is the one clipped from above where the advantage is positive,
    # and the one clipped from below where it is negative.
    capped = xp.where(ratios <= 1 + upper, ratios, 1 + upper)
    floored = xp.where(ratios >= 1 - lower, ratios, 1 - lower)
    clipped = xp.where(xp.isnan(ratios), ratios, xp.where(advantages >= 0, capped, floored))
    return (-advantages / divisor * clipped,)


def capped(be: Backend, log_ratios: Array) -> Array:
    return clamp(be, log_ratios, high=float(MAX_LOG_RATIO[be.dtype_name(log_ratios.dtype)]))


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def ppo_losses(
    be: Backend,
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    lower: Array,
    upper: Array,
    dual: Array,
    divisor: Array,
    valid: Array = None,
) -> tuple[Array]:
    """Like `surrogate`, from log-probabilities. `dual` caps the ratios of negative advantages."""
    xp = be.xp
    ratios = xp.exp(capped(be, zero_invalid(be, valid, log_probs - old_log_probs)))
    advantages = zero_invalid(be, valid, advantages)
    floor = xp.where(advantages >= 0, 0.0, 1 - lower)
    # A ratio above `safe` could overflow when it is multiplied by its advantage.
    safe = math.exp(MAX_LOG_RATIO[be.dtype_name(ratios.dtype)]) / clamp(be, xp.abs(advantages), 1.0)
    ceiling = clamp(be, xp.where(advantages >= 0, 1 + upper, dual), high=safe)
    clipped = xp.where(xp.isnan(floor + ceiling), math.nan, clamp(be, ratios, floor, ceiling))
    return (-advantages / divisor * clipped,)


def _two_scalars(be: Backend, log_probs: Array, *others: Array) -> Any:
    return [((), log_probs.dtype)] * 2


@primitive(_two_scalars, eager_only=True)
def ratio_means(
    be: Backend,
    log_probs: Array,
    old_log_probs: Array,
    lower: Array,
    upper: Array,
    valid: Array = None,
) -> tuple[Array, Array]:
    """Return the mean of ``ratio - 1 - log(ratio)``, and the share of ratios beyond the clips."""
    xp = be.xp
    log_ratios = capped(be, zero_invalid(be, valid, log_probs - old_log_probs))
    changes = xp.expm1(log_ratios)
    is_clipped = xp.astype((changes > upper) | (changes < -lower), changes.dtype)
    clip_fraction = xp.where(
        xp.isnan(lower + upper), math.nan, reduce(be, is_clipped, valid, "mean")
    )
    return reduce(be, changes - log_ratios, valid, "mean"), clip_fraction


def _within_norm(be: Backend, x: Array, limit: Array) -> Array:
    """Scale each vector on the last axis down to an L2 norm of at most `limit`."""
    xp = be.xp
    # Squares overflow from 1e19 on in float32, so they are taken in units of the vector's size.
    unit = be.sum_last(xp.abs(be.stop_gradient(x)), keepdims=True)
    squares = be.sum_last((x / xp.where(unit == 0, 1.0, unit)) ** 2, keepdims=True)
    norm = unit * xp.sqrt(xp.where(unit == 0, 1.0, squares))
    is_within = norm <= limit
    shrinking = xp.where(is_within, 0.0, limit) / xp.where(is_within, 1.0, norm)
    return x * xp.where(is_within, 1.0, shrinking)


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def dpg_losses(be: Backend, a_t: Array, dqda_t: Array, limit: Array = None) -> tuple[Array]:
    """Return ``dqda_t**2 / 2`` with the slope ``-dqda_t``, once no row's norm exceeds `limit`."""
    dqda_t = dqda_t if limit is None else _within_norm(be, dqda_t, limit)
    # Adding `a_t` to `dqda_t` and subtracting it again would round a small gradient away.
    errors = dqda_t - (a_t - be.stop_gradient(a_t))
    return (0.5 * errors * errors,)


def centre_and_radius(low: Array, high: Array) -> tuple[Array, Array]:
    # Halving comes first, as the sum or the difference of two bounds may overflow.
    return high / 2 + low / 2, high / 2 - low / 2


def into_bounds(be: Backend, x: Array, low: Array, high: Array) -> Array:
    """Map ``[-1, 1]`` to ``[low, high]``."""
    centre, radius = centre_and_radius(low, high)
    # This is `centre + radius * x`. In that plain form XLA fuses the multiply and the add
    # differently, which would change the last bit of a seed's draws.
    return clamp(be, 2 * (centre / 2 + radius / 2 * x), low, high)


def gaussian_log_densities(be: Backend, noise: Array, std: Array) -> Array:
    """Return each dimension's log-density at ``mean + std * noise``."""
    return -0.5 * noise * noise - be.xp.log(std) - LOG_SQRT_TAU


def squashed_log_densities(
    be: Backend, u: Array, std: Array, noise: Array, low: Array, high: Array
) -> Array:
    """Return each dimension's log-density where tanh and `into_bounds` take a Gaussian's `u`.

    `u` is ``mean + std * noise``. The result is exact even where tanh has rounded to 1.
    """
    xp = be.xp
    abs_u = magnitude(be, u)
    log_tanh_slope = 2 * (math.log(2) - abs_u - xp.log1p(xp.exp(-2 * abs_u)))
    _, radius = centre_and_radius(low, high)
    return gaussian_log_densities(be, noise, std) - xp.log(radius) - log_tanh_slope


@primitive(two_like_first, differentiable=True, slopes=2, num_outputs=2, eager_only=True)
def squashed_sample(
    be: Backend, mean: Array, std: Array, noise: Array, low: Array, high: Array, tanh_u: Array
) -> tuple[Array, Array]:
    """Return the actions that `noise` gives, and each dimension's log-density.

    All arrays have one shape. Only the kernel reads `tanh_u`, which is ``tanh(mean + std * noise)``
    as the library rounds it, so that a seed gives the same draws with and without the kernel.
    """
    u = mean + std * noise
    log_densities = squashed_log_densities(be, u, std, noise, low, high)
    return into_bounds(be, be.xp.tanh(u), low, high), log_densities
