"""The Beta distribution on ``[low, high]``, entry by entry. All arrays have one shape.

The textbook formulas subtract log-gamma values that are far larger than the result, and in float32
lose three digits at parameters of 1000. Here those values' leading terms are cancelled on paper,
so that only the small remainders of Stirling's formula are computed.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import (
    DIGAMMA_SERIES,
    GAMMA_BOOST,
    GAMMA_QUANTILE,
    LOG_GAMMA_SERIES,
    STIRLING_FROM,
    UNIFORM_STEPS,
)

from .._array_ops import clamp, magnitude, never_negative, polynomial
from .outputs import like_first


def _remainders(be: Backend, z: Array) -> tuple[Array, Array]:
    """Return what Stirling's formula lacks of ``log(gamma(z))``, and ``digamma(z) - log(z)``."""
    xp, is_small = be.xp, z < STIRLING_FROM
    small = xp.where(is_small, z, 1.0)
    shifted = xp.where(is_small, z + STIRLING_FROM, z)
    inverse = 1 / shifted
    log_gamma = inverse * polynomial(LOG_GAMMA_SERIES, inverse * inverse)
    digamma = -inverse * (0.5 + inverse * polynomial(DIGAMMA_SERIES, inverse * inverse))
    # A small `z` is brought back down by gamma(z + 1) = z * gamma(z).
    # The slope of (small + 1) * (small + 2) * ... over that product is the sum of the factors'
    # reciprocals, for which it saves the divisions.
    product, slope = small + 1, 1.0
    for i in range(2, STIRLING_FROM):
        product, slope = product * (small + i), slope * (small + i) + product
    reciprocals, log_ratio = 1 / small + slope / product, xp.log(shifted / small)
    log_product = xp.log(product * (1 / (small + STIRLING_FROM)) ** (STIRLING_FROM - 1))
    log_gamma_shift = (small + 0.5) * log_ratio - log_product - STIRLING_FROM
    return (
        log_gamma + xp.where(is_small, log_gamma_shift, 0.0),
        digamma + xp.where(is_small, log_ratio - reciprocals, 0.0),
    )


class _Summary(NamedTuple):
    """Of a Beta variable `y` on ``[0, 1]``, and of ``z = 1 - y``."""

    mean_y: Array
    mean_z: Array
    log_density_at_mean: Array
    log_gap_y: Array  # the mean of log(y), minus the log of its mean
    log_gap_z: Array


def _summary(be: Backend, alpha: Array, beta: Array) -> _Summary:
    xp, total = be.xp, alpha + beta
    log_gammas, digammas = map(be.unstack, _remainders(be, xp.stack([alpha, beta, total])))
    mean_y, mean_z = alpha / total, beta / total
    at_mean = 0.5 * (xp.log(total / math.tau) - xp.log(mean_y * mean_z))
    at_mean = at_mean - log_gammas[0] - log_gammas[1] + log_gammas[2]
    return _Summary(mean_y, mean_z, at_mean, digammas[0] - digammas[2], digammas[1] - digammas[2])


def _log_ratio(be: Backend, x: Array, mean: Array, difference: Array) -> Array:
    """Return ``log(x / mean)``, or 0 unless `x` is positive. `difference` is ``x - mean``."""
    xp, relative = be.xp, difference / mean
    is_near = xp.abs(relative) < 0.5
    far = xp.log(xp.where(x <= 0, mean, x) / mean)
    return xp.where(is_near, xp.log1p(xp.where(is_near, relative, 0.0)), far)


def _log_ratios(be: Backend, y: Array, z: Array, of: _Summary) -> tuple[Array, Array]:
    """Both come from one difference, whose rounding then cancels in a log-density."""
    difference = y * of.mean_z - z * of.mean_y
    return _log_ratio(be, y, of.mean_y, difference), _log_ratio(be, z, of.mean_z, -difference)


@primitive(like_first, differentiable=True, slopes=3, eager_only=True)
def beta_log_density(
    be: Backend, alpha: Array, beta: Array, x: Array, low: Array, high: Array
) -> tuple[Array]:
    """Return the log-density at `x`. On a bound it is the limit from inside."""
    xp, width, summary = be.xp, high - low, _summary(be, alpha, beta)
    y, z = (x - low) / width, (high - x) / width
    log_y, log_z = _log_ratios(be, y, z, summary)
    value = summary.log_density_at_mean + (alpha - 1) * log_y + (beta - 1) * log_z - xp.log(width)
    vanishes = (y < 0) | (z < 0) | ((y == 0) & (alpha > 1)) | ((z == 0) & (beta > 1))
    diverges = ((y == 0) & (alpha < 1)) | ((z == 0) & (beta < 1))
    return (xp.where(vanishes, -math.inf, xp.where(diverges, math.inf, value)),)


@primitive(like_first, differentiable=True, slopes=2, eager_only=True)
def beta_entropy(be: Backend, alpha: Array, beta: Array, low: Array, high: Array) -> tuple[Array]:
    summary = _summary(be, alpha, beta)
    gaps = (alpha - 1) * summary.log_gap_y + (beta - 1) * summary.log_gap_z
    return (be.xp.log(high - low) - summary.log_density_at_mean - gaps,)


@primitive(like_first, differentiable=True, slopes=4, eager_only=True)
def beta_kl(
    be: Backend, alpha: Array, beta: Array, other_alpha: Array, other_beta: Array
) -> tuple[Array]:
    p, q = _summary(be, alpha, beta), _summary(be, other_alpha, other_beta)
    log_y, log_z = _log_ratios(be, p.mean_y, p.mean_z, q)
    q_at_mean_of_p = q.log_density_at_mean + (other_alpha - 1) * log_y + (other_beta - 1) * log_z
    gaps = (alpha - other_alpha) * p.log_gap_y + (beta - other_beta) * p.log_gap_z
    return (never_negative(be, p.log_density_at_mean - q_at_mean_of_p + gaps),)


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def log_gamma_draws(be: Backend, alpha: Array, normals: Array, uniforms: Array) -> tuple[Array]:
    """Return the logs of gamma variables. Nothing is rejected, so they are smooth in `alpha`."""
    xp, boosted = be.xp, alpha + GAMMA_BOOST
    e, correction = normals / xp.sqrt(boosted), 0.0
    for coefficients in GAMMA_QUANTILE[::-1]:
        correction = correction / boosted + polynomial(coefficients, e)
    draws = xp.log(boosted) + e + correction
    for i, log_uniforms in enumerate(be.unstack(xp.log(uniforms + 0.5 / UNIFORM_STEPS))):
        draws = draws + log_uniforms / (alpha + i)
    return (draws,)


@primitive(like_first, differentiable=True, slopes=2, eager_only=True)
def beta_sample(
    be: Backend,
    alpha: Array,
    beta: Array,
    low: Array,
    high: Array,
    normals: Array,
    uniforms: Array,
    epsilon: Array,
    tiny: Array,
) -> tuple[Array]:
    """Return draws that avoid each bound by `epsilon` times its size, and by at least `tiny`.

    `normals` have shape ``(2, ...)``, and `uniforms` ``(GAMMA_BOOST, 2, ...)``.
    """
    xp = be.xp
    (first,) = log_gamma_draws.portable(be, alpha, normals[0, ...], uniforms[:, 0, ...])
    (second,) = log_gamma_draws.portable(be, beta, normals[1, ...], uniforms[:, 1, ...])
    log_odds = first - second
    odds, bound = xp.exp(-magnitude(be, log_odds)), xp.where(log_odds < 0, low, high)
    margin = xp.minimum(xp.maximum(xp.abs(bound) * epsilon, tiny), (high - low) / 2)
    distance = clamp(be, (high - low) * (odds / (1 + odds)), margin)
    return (bound + xp.where(log_odds < 0, distance, -distance),)
