"""The Beta distribution, with slopes. The portable definitions explain the formulas."""

import math
from typing import Any

import numpy as np

from ..shared import (
    DIGAMMA_SERIES,
    GAMMA_BOOST,
    GAMMA_QUANTILE,
    LOG_GAMMA_SERIES,
    STIRLING_FROM,
    UNIFORM_STEPS,
)
from ._platform import (
    HALF,
    INF,
    ONE,
    ZERO,
    absolute,
    exp,
    helper,
    load,
    log,
    log1p,
    loop,
    over_items,
    packs,
    real,
    repeated,
    sqrt,
    store,
    where,
)
from ._series import joined, polynomial, split

_LOG_GAMMA, _DIGAMMA = tuple(map(split, LOG_GAMMA_SERIES)), tuple(map(split, DIGAMMA_SERIES))
_TRIGAMMA = tuple(split(2 * (5 - i) * x) for i, x in enumerate(DIGAMMA_SERIES))
_P0, _P1, _P2, _P3 = (tuple(map(split, x)) for x in GAMMA_QUANTILE)
# In the slope of a draw by its boosted shape `a`, the term e^j / a^k has the factor j / 2 + k.
_Q0, _Q1, _Q2, _Q3 = (
    tuple(split(x * (j / 2 + k)) for j, x in reversed(list(enumerate(coefficients[::-1]))))
    for k, coefficients in enumerate(GAMMA_QUANTILE)
)
_LOG_TAU = split(math.log(math.tau))
_SHIFT, _BOOST, _HALF_STEP = map(np.float32, (STIRLING_FROM, GAMMA_BOOST, 0.5 / UNIFORM_STEPS))


@helper
def _remainders(array: Any, z: Any) -> Any:
    """Return the remainder of log-gamma, ``digamma(z) - log(z)``, and ``trigamma(z) - 1 / z``."""
    is_small = z < _SHIFT
    shifted = where(is_small, z + _SHIFT, z)
    inverse = ONE / shifted
    square = inverse * inverse
    log_gamma = inverse * polynomial(array, _LOG_GAMMA, square)
    digamma = ZERO - inverse * (HALF + inverse * polynomial(array, _DIGAMMA, square))
    trigamma = square * (HALF + inverse * polynomial(array, _TRIGAMMA, square))
    product, first, log_ratio = repeated(array, ONE), ONE / z, log(shifted / z)
    reciprocals, squares = first, first * first
    for i in range(1, STIRLING_FROM):
        reciprocal = ONE / (z + real(array, i))
        product *= (z + real(array, i)) * inverse
        reciprocals, squares = reciprocals + reciprocal, squares + reciprocal * reciprocal
    return (
        log_gamma + where(is_small, (z + HALF) * log_ratio - log(product) - _SHIFT, ZERO),
        digamma + where(is_small, log_ratio - reciprocals, ZERO),
        trigamma + where(is_small, squares + inverse - first, ZERO),
    )


@helper
def _summary(array: Any, alpha: Any, beta: Any) -> Any:
    """Return the log-density at the mean, `log_gap_y`, `log_gap_z`, and three trigamma remainders.

    The first three are as in the portable `_Summary`. The others are of alpha, beta and their sum.
    """
    total = alpha + beta
    a, b, s = _remainders(array, alpha), _remainders(array, beta), _remainders(array, total)
    logs = log(total) - joined(array, _LOG_TAU) - log((alpha / total) * (beta / total))
    return HALF * logs - a[0] - b[0] + s[0], a[1] - s[1], b[1] - s[1], a[2], b[2], s[2]


@helper
def _log_ratio(x: Any, mean: Any, difference: Any) -> Any:
    relative = difference / mean
    far = where(x <= ZERO, ZERO, log(x / mean))
    return where(absolute(relative) < HALF, log1p(relative), far)


@helper
def _log_ratios(y: Any, z: Any, alpha: Any, beta: Any) -> Any:
    mean_y, mean_z = alpha / (alpha + beta), beta / (alpha + beta)
    difference = y * mean_z - z * mean_y
    return _log_ratio(y, mean_y, difference), _log_ratio(z, mean_z, ZERO - difference)


@loop
def _beta_log_density(
    start: int,
    stop: int,
    alphas: Any,
    betas: Any,
    actions: Any,
    lows: Any,
    highs: Any,
    values: Any,
    by_alpha: Any,
    by_beta: Any,
    by_action: Any,
) -> None:
    for i in packs(start, stop):
        alpha, beta = load(alphas, i, stop, ONE), load(betas, i, stop, ONE)
        x = load(actions, i, stop, HALF)
        low, high = load(lows, i, stop, ZERO), load(highs, i, stop, ONE)
        y, z = (x - low) / (high - low), (high - x) / (high - low)
        at_mean, gap_y, gap_z, _, _, _ = _summary(alphas, alpha, beta)
        log_y, log_z = _log_ratios(y, z, alpha, beta)
        value = at_mean + (alpha - ONE) * log_y + (beta - ONE) * log_z - log(high - low)
        vanishes = (
            (y < ZERO) | (z < ZERO) | ((y == ZERO) & (alpha > ONE)) | ((z == ZERO) & (beta > ONE))
        )
        diverges = ((y == ZERO) & (alpha < ONE)) | ((z == ZERO) & (beta < ONE))
        slope = where(y == ZERO, ZERO, (alpha - ONE) / y) - where(z == ZERO, ZERO, (beta - ONE) / z)
        store(values, i, stop, where(vanishes, -INF, where(diverges, INF, value)))
        store(by_alpha, i, stop, where(vanishes | diverges, ZERO, log_y - gap_y))
        store(by_beta, i, stop, where(vanishes | diverges, ZERO, log_z - gap_z))
        store(by_action, i, stop, where(vanishes | diverges, ZERO, slope / (high - low)))


def beta_log_density(plan: Any, *arrays: Any) -> None:
    over_items(plan, _beta_log_density, arrays[0].size, 25, arrays)


@loop
def _beta_entropy(
    start: int,
    stop: int,
    alphas: Any,
    betas: Any,
    lows: Any,
    highs: Any,
    values: Any,
    by_alpha: Any,
    by_beta: Any,
) -> None:
    for i in packs(start, stop):
        alpha, beta = load(alphas, i, stop, ONE), load(betas, i, stop, ONE)
        at_mean, gap_y, gap_z, of_alpha, of_beta, of_total = _summary(alphas, alpha, beta)
        log_width = log(load(highs, i, stop, ONE) - load(lows, i, stop, ZERO))
        store(values, i, stop, log_width - at_mean - (alpha - ONE) * gap_y - (beta - ONE) * gap_z)
        shared = (alpha + beta - ONE - ONE) * of_total - (ONE + ONE) / (alpha + beta)
        store(by_alpha, i, stop, shared + ONE / alpha - (alpha - ONE) * of_alpha)
        store(by_beta, i, stop, shared + ONE / beta - (beta - ONE) * of_beta)


def beta_entropy(plan: Any, *arrays: Any) -> None:
    over_items(plan, _beta_entropy, arrays[0].size, 20, arrays)


@loop
def _beta_kl(
    start: int,
    stop: int,
    alphas: Any,
    betas: Any,
    other_alphas: Any,
    other_betas: Any,
    values: Any,
    by_alpha: Any,
    by_beta: Any,
    by_other_alpha: Any,
    by_other_beta: Any,
) -> None:
    for i in packs(start, stop):
        alpha, beta = load(alphas, i, stop, ONE), load(betas, i, stop, ONE)
        other_alpha, other_beta = load(other_alphas, i, stop, ONE), load(other_betas, i, stop, ONE)
        at_mean, gap_y, gap_z, of_alpha, of_beta, of_total = _summary(alphas, alpha, beta)
        other_at_mean, other_gap_y, other_gap_z, _, _, _ = _summary(alphas, other_alpha, other_beta)
        total, more_alpha, more_beta = alpha + beta, alpha - other_alpha, beta - other_beta
        log_y, log_z = _log_ratios(alpha / total, beta / total, other_alpha, other_beta)
        other_at_mean += (other_alpha - ONE) * log_y + (other_beta - ONE) * log_z
        value = at_mean - other_at_mean + more_alpha * gap_y + more_beta * gap_z
        store(values, i, stop, where(value < ZERO, ZERO, value))
        shared = (more_alpha + more_beta) * (of_total + ONE / total)
        store(by_alpha, i, stop, more_alpha * (of_alpha + ONE / alpha) - shared)
        store(by_beta, i, stop, more_beta * (of_beta + ONE / beta) - shared)
        store(by_other_alpha, i, stop, other_gap_y - gap_y - log_y)
        store(by_other_beta, i, stop, other_gap_z - gap_z - log_z)


def beta_kl(plan: Any, *arrays: Any) -> None:
    over_items(plan, _beta_kl, arrays[0].size, 40, arrays)


@helper
def _log_gamma_draw(alpha: Any, normals: Any, uniforms: Any, count: int, i: int, stop: int) -> Any:
    """Return the pack of log-gamma draws at `i`, of `count` in all, and its slopes by `alpha`."""
    inverse = ONE / (alpha + _BOOST)
    e = load(normals, i, stop, ZERO) * sqrt(inverse)
    value = polynomial(normals, _P3, e) * inverse + polynomial(normals, _P2, e)
    value = (value * inverse + polynomial(normals, _P1, e)) * inverse + polynomial(normals, _P0, e)
    slope = polynomial(normals, _Q3, e) * inverse + polynomial(normals, _Q2, e)
    slope = (slope * inverse + polynomial(normals, _Q1, e)) * inverse + polynomial(normals, _Q0, e)
    value, slope = log(alpha + _BOOST) + e + value, (ONE - HALF * e - slope) * inverse
    for j in range(GAMMA_BOOST):
        first, reciprocal = j * count, ONE / (alpha + real(normals, j))
        term = log(load(uniforms, first + i, first + stop, HALF) + _HALF_STEP) * reciprocal
        value, slope = value + term, slope - term * reciprocal
    return value, slope


@loop
def _log_gamma_draws(
    start: int,
    stop: int,
    alphas: Any,
    normals: Any,
    uniforms: Any,
    values: Any,
    slopes: Any,
    size: int,
) -> None:
    for i in packs(start, stop):
        value, slope = _log_gamma_draw(load(alphas, i, stop, ONE), normals, uniforms, size, i, stop)
        store(values, i, stop, value)
        store(slopes, i, stop, slope)


def log_gamma_draws(plan: Any, *arrays: Any) -> None:
    over_items(plan, _log_gamma_draws, arrays[0].size, 12, arrays, arrays[0].size)


@loop
def _beta_sample(
    start: int,
    stop: int,
    alphas: Any,
    betas: Any,
    lows: Any,
    highs: Any,
    normals: Any,
    uniforms: Any,
    epsilon: Any,
    tiny: Any,
    actions: Any,
    by_alpha: Any,
    by_beta: Any,
    size: int,
) -> None:
    for i in packs(start, stop):
        alpha, beta = load(alphas, i, stop, ONE), load(betas, i, stop, ONE)
        first, first_slope = _log_gamma_draw(alpha, normals, uniforms, 2 * size, i, stop)
        second, second_slope = _log_gamma_draw(
            beta, normals, uniforms, 2 * size, size + i, size + stop
        )
        low, high, is_low = load(lows, i, stop, ZERO), load(highs, i, stop, ONE), first < second
        odds, bound = exp(ZERO - absolute(first - second)), where(is_low, low, high)
        margin = absolute(bound) * epsilon[0]
        margin = where(margin < tiny[0], tiny[0], margin)
        margin = where(margin > HALF * (high - low), HALF * (high - low), margin)
        distance = (high - low) * (odds / (ONE + odds))
        slope = where(distance < margin, ZERO, distance / (ONE + odds))
        distance = where(distance < margin, margin, distance)
        store(actions, i, stop, where(is_low, low + distance, high - distance))
        store(by_alpha, i, stop, slope * first_slope)
        store(by_beta, i, stop, ZERO - slope * second_slope)


def beta_sample(plan: Any, *arrays: Any) -> None:
    over_items(plan, _beta_sample, arrays[0].size, 25, arrays, arrays[0].size)
