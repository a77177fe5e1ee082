"""The truncated Gaussian, with slopes. The portable definitions explain the method and its words.

Up to a constant, the log-density's slope is ``t / std`` by the mean, and ``2 * drop / std`` by the
deviation. So every slope is a mean or a covariance of `t` and the drop, from the same quadrature.
"""

import math
from typing import Any

import numpy as np

from ..shared import (
    GAUSSIAN_DEPTH,
    QUADRATURE_POINTS,
    QUADRATURE_WEIGHTS,
    QUANTILE_STEPS,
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
    repeated,
    sqrt,
    store,
    where,
)
from ._series import joined, split

_POINTS, _WEIGHTS = tuple(map(split, QUADRATURE_POINTS)), tuple(map(split, QUADRATURE_WEIGHTS))
_TWO, _TWICE_THE_DEPTH, _HALF_STEP = map(np.float32, (2, 2 * GAUSSIAN_DEPTH, 0.5 / UNIFORM_STEPS))
_HAZARD_CONSTANT, _CURVATURE, _LONGEST_STEP = map(np.float32, (8 / math.pi, 1.6, -0.9))


@helper
def _clamp(x: Any, low: Any, high: Any) -> Any:
    return where(x < low, low, where(x > high, high, x))


@helper
def _drop(offset: Any, t: Any) -> Any:
    return t * (offset + HALF * t)


@helper
def _within_reach(offset: Any, length: Any) -> Any:
    reach = _TWICE_THE_DEPTH / (sqrt(offset * offset + _TWICE_THE_DEPTH) + offset)
    return where(length > reach, reach, length)


@helper
def _integrals(array: Any, offset: Any, length: Any) -> Any:
    """Integrate the density on one side, times 1, `t`, the drop, their product and its square."""
    mass = of_t = of_drop = of_product = of_square = repeated(array, ZERO)
    length = _within_reach(offset, length)
    for i in range(len(_POINTS)):
        t = joined(array, _POINTS[i]) * length
        drop = _drop(offset, t)
        part = joined(array, _WEIGHTS[i]) * length * exp(ZERO - drop)
        mass, of_t, of_drop = mass + part, of_t + part * t, of_drop + part * drop
        of_product, of_square = of_product + part * drop * t, of_square + part * drop * drop
    return mass, of_t, of_drop, of_product, of_square


@helper
def _both_sides(array: Any, mean: Any, std: Any, low: Any, high: Any) -> Any:
    """Return the mode, the masses below and above it, and the means of the other `_integrals`."""
    mode = _clamp(mean, low, high)
    down = _integrals(array, absolute(mode - mean) / std, (mode - low) / std)
    up = _integrals(array, absolute(mode - mean) / std, (high - mode) / std)
    mass = down[0] + up[0]
    means = (
        (up[1] - down[1]) / mass,
        (up[2] + down[2]) / mass,
        (up[3] - down[3]) / mass,
        (up[4] + down[4]) / mass,
    )
    return mode, down[0], up[0], means


@helper
def _log_density(t: Any, mean: Any, std: Any, summary: Any) -> Any:
    """Return the log-density at a signed `t`, and its slopes by `mean`, `std` and the action.

    `summary` is from `_both_sides`.
    """
    mode, lower_mass, upper_mass, (mean_t, mean_drop, _, _) = summary
    offset = (mode - mean) / std
    value = ZERO - _drop(offset, t) - log(lower_mass + upper_mass) - log(std)
    by_std = _TWO * (_drop(offset, t) - mean_drop) / std
    return value, (t - mean_t) / std, by_std, ZERO - (offset + t) / std


@loop
def _truncated_log_density(
    start: int,
    stop: int,
    means: Any,
    stds: Any,
    actions: Any,
    lows: Any,
    highs: Any,
    values: Any,
    by_mean: Any,
    by_std: Any,
    by_action: Any,
) -> None:
    for i in packs(start, stop):
        mean, std = load(means, i, stop, ZERO), load(stds, i, stop, ONE)
        low, high = load(lows, i, stop, ZERO), load(highs, i, stop, ONE)
        x, summary = load(actions, i, stop, ZERO), _both_sides(means, mean, std, low, high)
        density = _log_density((x - summary[0]) / std, mean, std, summary)
        outside = (x < low) | (x > high)
        store(values, i, stop, where(outside, -INF, density[0]))
        store(by_mean, i, stop, where(outside, ZERO, density[1]))
        store(by_std, i, stop, where(outside, ZERO, density[2]))
        store(by_action, i, stop, where(outside, ZERO, density[3]))


def truncated_log_density(plan: Any, *arrays: Any) -> None:
    over_items(plan, _truncated_log_density, arrays[0].size, 30, arrays)


@loop
def _truncated_entropy(
    start: int,
    stop: int,
    means: Any,
    stds: Any,
    lows: Any,
    highs: Any,
    values: Any,
    by_mean: Any,
    by_std: Any,
) -> None:
    for i in packs(start, stop):
        mean, std = load(means, i, stop, ZERO), load(stds, i, stop, ONE)
        low, high = load(lows, i, stop, ZERO), load(highs, i, stop, ONE)
        _, lower_mass, upper_mass, moments = _both_sides(means, mean, std, low, high)
        mean_t, mean_drop, mean_product, mean_square = moments
        store(values, i, stop, mean_drop + log(lower_mass + upper_mass) + log(std))
        store(by_mean, i, stop, (mean_product - mean_drop * mean_t) / std)
        store(by_std, i, stop, _TWO * (mean_square - mean_drop * mean_drop) / std)


def truncated_entropy(plan: Any, *arrays: Any) -> None:
    over_items(plan, _truncated_entropy, arrays[0].size, 30, arrays)


@helper
def _hazard(offset: Any) -> Any:
    return HALF * (offset + sqrt(offset * offset + _HAZARD_CONSTANT))


@loop
def _truncated_sample(
    start: int,
    stop: int,
    means: Any,
    stds: Any,
    lows: Any,
    highs: Any,
    uniforms: Any,
    actions: Any,
    log_densities: Any,
    action_by_mean: Any,
    action_by_std: Any,
    log_density_by_mean: Any,
    log_density_by_std: Any,
) -> None:
    for i in packs(start, stop):
        mean, std = load(means, i, stop, ZERO), load(stds, i, stop, ONE)
        low, high = load(lows, i, stop, ZERO), load(highs, i, stop, ONE)
        summary = _both_sides(means, mean, std, low, high)
        mode, lower_mass, upper_mass, (mean_t, mean_drop, _, _) = summary
        offset, u = absolute(mode - mean) / std, load(uniforms, i, stop, HALF) + _HALF_STEP
        is_below = u * (lower_mass + upper_mass) <= lower_mass
        tail = where(is_below, u, ONE - u) * (lower_mass + upper_mass)
        length = _within_reach(offset, where(is_below, mode - low, high - mode) / std)

        share, hazard = tail / where(is_below, lower_mass, upper_mass), _hazard(offset)
        depth = ZERO - log(share + (ONE - share) * exp(ZERO - _drop(offset, length)))
        t = _TWO * depth / (hazard + sqrt(hazard * hazard + _CURVATURE * depth))
        for _ in range(QUANTILE_STEPS):
            t = _clamp(t, ZERO, length)
            excess = tail * exp(_drop(offset, t)) - _integrals(means, offset + t, length - t)[0]
            hazard = _hazard(offset + t)
            step = where(hazard * excess < _LONGEST_STEP, _LONGEST_STEP, hazard * excess)
            t -= where(absolute(step) < HALF, log1p(step), log(ONE + step)) / hazard

        # The mass beyond the draw is a fixed share of the whole. That gives the draw's slopes.
        mass, of_t, of_drop, _, _ = _integrals(means, offset + t, length - t)
        sign = where(is_below, repeated(means, -ONE), ONE)
        x = _clamp(mode + std * sign * t, low, high)
        by_mean = (t - sign * mean_t) * mass + of_t
        by_std = sign * _TWO * ((_drop(offset, t) - mean_drop) * mass + of_drop)
        store(actions, i, stop, x)
        store(action_by_mean, i, stop, by_mean)
        store(action_by_std, i, stop, by_std)

        density = _log_density(sign * t, mean, std, summary)
        store(log_densities, i, stop, density[0])
        store(log_density_by_mean, i, stop, density[1] + density[3] * by_mean)
        store(log_density_by_std, i, stop, density[2] + density[3] * by_std)


def truncated_sample(plan: Any, *arrays: Any) -> None:
    over_items(plan, _truncated_sample, arrays[0].size, 100, arrays)
