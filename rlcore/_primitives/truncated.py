"""The Gaussian truncated to ``[low, high]``, entry by entry. All arrays have one shape.

Differences of the Gaussian's distribution function round to 0 a few deviations from the mean, and
lose their digits when the deviation dwarfs the interval. So the density is integrated numerically,
from its mode outwards on each side. At `t` deviations from the mode, it has fallen by a factor of
``exp(t * (offset + t / 2))``, where `offset` is the mode's own distance from the mean. That
exponent is called the *drop*.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import (
    GAUSSIAN_DEPTH,
    QUADRATURE_POINTS,
    QUADRATURE_WEIGHTS,
    QUANTILE_STEPS,
    UNIFORM_STEPS,
)

from .._array_ops import clamp, magnitude, never_negative
from .outputs import like_first, two_like_first


class _Shape(NamedTuple):
    """The mode, and in deviations: how far it is above the mean, and the length of each side."""

    mode: Array
    offset: Array
    below: Array
    above: Array


def _drop(offset: Array, t: Array) -> Array:
    return t * (offset + 0.5 * t)


def _reach(be: Backend, offset: Array) -> Array:
    """Return the distance at which the drop is `GAUSSIAN_DEPTH`. What lies beyond is left out."""
    offset = be.stop_gradient(offset)
    return 2 * GAUSSIAN_DEPTH / (be.xp.sqrt(offset * offset + 2 * GAUSSIAN_DEPTH) + offset)


def _shape(be: Backend, mean: Array, std: Array, low: Array, high: Array) -> _Shape:
    mode = clamp(be, mean, low, high)
    offset = (mode - mean) / std
    reach = _reach(be, be.xp.abs(offset)) * be.stop_gradient(std)
    below, above = (clamp(be, side, high=reach) / std for side in (mode - low, high - mode))
    return _Shape(mode, offset, below, above)


def _rule(be: Backend, like: Array) -> tuple[Array, ...]:
    """Return the points and weights, made on the device: a CUDA graph cannot copy from the host."""
    rule = be.xp.stack([be.full((), x, like.dtype) for x in QUADRATURE_POINTS + QUADRATURE_WEIGHTS])
    return be.unstack(be.reshape(rule, (2, -1, *[1] * like.ndim)))


def _masses(
    be: Backend, rule: tuple[Array, ...], offset: Array, length: Array
) -> tuple[Array, Array]:
    """Return points up to `length` from the mode, along a new first axis, and the mass at each."""
    points, weights = rule
    t = points * length
    return t, weights * length * be.xp.exp(-_drop(offset, t))


def _both_sides(be: Backend, shape: _Shape) -> tuple[Array, Array, Array]:
    """Return signed points along a new first axis, their probabilities, and the whole log-mass.

    The unit of mass is the deviation times the density at the mode.
    """
    xp, rule, offset = be.xp, _rule(be, shape.mode), magnitude(be, shape.offset)
    down, lower_masses = _masses(be, rule, offset, shape.below)
    up, upper_masses = _masses(be, rule, offset, shape.above)
    masses = xp.concat([lower_masses, upper_masses])
    total = xp.sum(masses, axis=0)
    return xp.concat([-down, up]), masses / total, xp.log(total)


@primitive(like_first, differentiable=True, slopes=3, eager_only=True)
def truncated_log_density(
    be: Backend, mean: Array, std: Array, x: Array, low: Array, high: Array
) -> tuple[Array]:
    shape, outside = _shape(be, mean, std, low, high), (x < low) | (x > high)
    _, _, log_mass = _both_sides(be, shape)
    t = be.xp.where(outside, 0.0, x - shape.mode) / std
    return (be.xp.where(outside, -math.inf, -_drop(shape.offset, t) - log_mass - be.xp.log(std)),)


@primitive(like_first, differentiable=True, slopes=2, eager_only=True)
def truncated_entropy(
    be: Backend, mean: Array, std: Array, low: Array, high: Array
) -> tuple[Array]:
    shape = _shape(be, mean, std, low, high)
    t, probs, log_mass = _both_sides(be, shape)
    return (be.xp.sum(probs * _drop(shape.offset, t), axis=0) + log_mass + be.xp.log(std),)


def truncated_kl(
    be: Backend,
    mean: Array,
    std: Array,
    other_mean: Array,
    other_std: Array,
    low: Array,
    high: Array,
) -> Array:
    p, q = _shape(be, mean, std, low, high), _shape(be, other_mean, other_std, low, high)
    (t, probs, log_mass), (_, _, other_log_mass) = _both_sides(be, p), _both_sides(be, q)
    other_t = (p.mode - q.mode) / other_std + t * (std / other_std)
    drops = be.xp.sum(probs * (_drop(q.offset, other_t) - _drop(p.offset, t)), axis=0)
    return never_negative(be, drops + (other_log_mass - log_mass) + be.xp.log(other_std / std))


def _hazard(be: Backend, offset: Array) -> Array:
    """Return the Gaussian's density at `offset` over its mass beyond, to within 6%."""
    return (offset + be.xp.sqrt(offset * offset + 8 / math.pi)) / 2


@primitive(two_like_first, differentiable=True, slopes=2, num_outputs=2, eager_only=True)
def truncated_sample(
    be: Backend, mean: Array, std: Array, low: Array, high: Array, uniforms: Array
) -> tuple[Array, Array]:
    """Return the quantiles of `uniforms`, and the log-density at each before it is rounded."""
    xp, shape, rule = be.xp, _shape(be, mean, std, low, high), _rule(be, mean)

    def mass(offset: Array, length: Array) -> Array:
        length = clamp(be, length, high=_reach(be, offset))
        return xp.sum(_masses(be, rule, offset, length)[1], axis=0)

    offset, u = magnitude(be, shape.offset), uniforms + 0.5 / UNIFORM_STEPS
    lower_mass, upper_mass = mass(offset, shape.below), mass(offset, shape.above)
    is_below = u * (lower_mass + upper_mass) <= lower_mass
    tail = xp.where(is_below, u, 1 - u) * (lower_mass + upper_mass)  # the mass beyond the draw
    length = xp.where(is_below, shape.below, shape.above)

    # The first guess takes the log of the mass beyond a point to be a parabola.
    share = tail / xp.where(is_below, lower_mass, upper_mass)
    depth = -xp.log(share + (1 - share) * xp.exp(-_drop(offset, length)))
    hazard = _hazard(be, offset)
    t = 2 * depth / (hazard + xp.sqrt(hazard * hazard + 1.6 * depth))
    for step in range(QUANTILE_STEPS):  # Newton's method, on a density taken to be exponential
        if step <= QUANTILE_STEPS - 2:  # two steps from the root give right second derivatives
            t = be.stop_gradient(clamp(be, t, 0.0, length))
        excess = tail * xp.exp(_drop(offset, t)) - mass(offset + t, length - t)
        hazard = _hazard(be, offset + t)
        t = t - xp.log1p(clamp(be, hazard * excess, -0.9)) / hazard
    log_densities = -_drop(offset, t) - xp.log(lower_mass + upper_mass) - xp.log(std)
    return clamp(be, shape.mode + std * xp.where(is_below, -t, t), low, high), log_densities
