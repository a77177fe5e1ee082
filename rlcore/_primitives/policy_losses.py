"""The losses of PPO, GRPO and DPG, and the statistics of PPO's ratios."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import MAX_LOG_RATIO

from .._array_ops import clamp, weighted
from .._reduce import reduce, zero_invalid
from .outputs import like_first

_SERIES_BELOW = 0.02  # where five terms of k3's series are exact to float64's last few digits


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def surrogate(
    be: Backend, ratios: Array, advantages: Array, lower: Array, upper: Array, *, divisor: int
) -> tuple[Array]:
    """Return PPO's loss for each step, over `divisor`. A ratio of exactly 1 is never clipped."""
    xp = be.xp
    # Of PPO's two terms, the minimum is the one clipped from above where the advantage is positive,
    # and the one clipped from below where it is negative.
    lowered = xp.where(ratios <= 1 + upper, ratios, 1 + upper)
    raised = xp.where(ratios >= 1 - lower, ratios, 1 - lower)
    clipped = xp.where(xp.isnan(ratios), ratios, xp.where(advantages >= 0, lowered, raised))
    return (-advantages / divisor * clipped,)


def capped(be: Backend, log_ratios: Array) -> Array:
    """Limit log-ratios so that their exponentials stay finite."""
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


def k3(be: Backend, log_ratios: Array) -> Array:
    """Return ``exp(x) - 1 - x``, by its Taylor series where the subtraction would cancel."""
    xp = be.xp
    x = capped(be, log_ratios)
    is_small = xp.abs(x) < _SERIES_BELOW
    small_x = xp.where(is_small, x, 0.0)
    series = 0.0
    for order in range(6, 1, -1):
        series = series * small_x + 1 / math.factorial(order)
    return xp.where(is_small, series * small_x * small_x, xp.expm1(x) - x)


@primitive(like_first, differentiable=True, slopes=2, eager_only=True)
def token_losses(
    be: Backend,
    log_ratios: Array,
    log_probs: Array,
    ref_log_probs: Array,
    advantages: Array,
    weights: Array,
    valid: Array,
    lower: Array,
    upper: Array,
    dual: Array,
    kl_coef: Array,
    *,
    cispo: int,
    has_reference: int,
) -> tuple[Array]:
    """Return PPO's or CISPO's loss times `weights`, plus `kl_coef` times `k3`, and 0 if not valid.

    `dual` caps the ratios of negative advantages in PPO's. The weights must not be negative.
    Without `has_reference`, `kl_coef` must be 0, and `ref_log_probs` is not read.
    """
    xp = be.xp
    has_weight = valid & (weights != 0)
    ratios = xp.exp(capped(be, zero_invalid(be, has_weight, log_ratios)))
    advantages = zero_invalid(be, has_weight, weights * advantages)
    floor, ceiling = 1 - lower, 1 + upper
    if not cispo:
        floor = xp.where(advantages >= 0, 0.0, floor)
        ceiling = xp.where(advantages >= 0, ceiling, dual)
    has_nan_clip = xp.isnan(floor) | xp.isnan(ceiling)
    losses = 0 - advantages * xp.where(has_nan_clip, math.nan, clamp(be, ratios, floor, ceiling))
    if cispo:
        losses = weighted(be, be.stop_gradient(losses), log_probs)
    if has_reference:
        gaps = zero_invalid(be, valid & (kl_coef != 0), ref_log_probs - log_probs)
        losses = losses + weighted(be, kl_coef, k3(be, gaps))
    return (zero_invalid(be, valid, losses),)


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
