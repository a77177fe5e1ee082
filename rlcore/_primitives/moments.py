"""Means and variances that stay accurate however many samples they take in.

After 2**24 samples, one more would change nothing in float32. So each number comes with its
*residual*: the part of its true value that rounding has dropped, which the next update adds back.
"""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import VARIANCE_EPSILON

from .._array_ops import clamp
from .._reduce import zero_invalid
from .outputs import like_first


class Moments(NamedTuple):
    """A mean and a population variance, with their residuals."""

    mean: Array
    var: Array
    mean_residual: Array
    var_residual: Array


def added(value: Array, residual: Array, step: Array) -> tuple[Array, Array]:
    """Return ``value + step`` and its new residual (Kahan 1965)."""
    step = step + residual
    total = value + step
    return total, step - (total - value)


def of_batch(be: Backend, x: Array, valid: Array, like: Array) -> tuple[Moments, Array]:
    """Return the moments of samples that are each shaped `like`, and the number of valid ones.

    `valid` is None, or has the shape of `x` or that of its leading axes.
    """
    xp, rows = be.xp, math.prod(x.shape[: x.ndim - like.ndim])

    def by_feature(y: Array) -> Array:
        return be.reshape(y, (rows, math.prod(y.shape[x.ndim - like.ndim :]))).T

    count, samples = be.full((), rows, x.dtype), by_feature(zero_invalid(be, valid, x))
    if valid is not None:
        count = be.sum_last(xp.astype(by_feature(valid), x.dtype), keepdims=True)
    divisor = clamp(be, count, 1.0)
    mean = be.sum_last(samples / divisor, keepdims=True)
    deviations = (
        samples - mean if valid is None else xp.where(by_feature(valid), samples - mean, 0.0)
    )
    mean, residual = added(mean, 0.0, be.sum_last(deviations, keepdims=True) / divisor)
    deviations = samples - mean - residual
    squares = deviations**2 if valid is None else xp.where(by_feature(valid), deviations**2, 0.0)
    var = be.sum_last(squares / divisor, keepdims=True)
    moments = [be.reshape(y, like.shape) for y in (mean, var, residual, xp.zeros_like(var))]
    is_per_entry = valid is not None and valid.ndim == x.ndim
    return Moments(*moments), be.reshape(count, like.shape if is_per_entry else ())


def mixed(be: Backend, base: Moments, other: Moments, share: Array) -> Moments:
    """Return the moments of a mixture in which `other` has the weight `share`."""
    gap = (other.mean - base.mean) + (other.mean_residual - base.mean_residual)
    var_gap = (other.var - base.var) + (other.var_residual - base.var_residual)
    mean, mean_residual = added(base.mean, base.mean_residual, share * gap)
    var_step = share * var_gap + (share * gap) * ((1 - share) * gap)
    var, var_residual = added(base.var, base.var_residual, var_step)
    return Moments(mean, clamp(be, var, 0.0), mean_residual, var_residual)


def pooled(be: Backend, a: Moments, count_a: Array, b: Moments, count_b: Array) -> Moments:
    """Return the moments of two sets of samples together (Chan et al. 1979)."""
    xp, a_is_larger = be.xp, count_a >= count_b
    # Starting from the larger set, the step is the smaller part of the result, and so is its error.
    larger = Moments(*[xp.where(a_is_larger, x, y) for x, y in zip(a, b, strict=True)])
    smaller = Moments(*[xp.where(a_is_larger, y, x) for x, y in zip(a, b, strict=True)])
    share = xp.minimum(count_a, count_b) / clamp(be, count_a + count_b, 1.0)
    return mixed(be, larger, smaller, share)


def _like_the_state(be: Backend, x: Array, mean: Array, *others: Array) -> Any:
    return [(mean.shape, x.dtype), (mean.shape, x.dtype), ((), x.dtype)] * 2


@primitive(_like_the_state, eager_only=True)
def updated_moments(
    be: Backend,
    x: Array,
    mean: Array,
    var: Array,
    count: Array,
    mean_residual: Array,
    var_residual: Array,
    count_residual: Array,
    valid: Array = None,
) -> tuple[Array, ...]:
    """Return the six fields of a `RunningMoments` after an update with the `valid` samples."""
    batch, batch_count = of_batch(be, x, valid, mean)
    new = pooled(be, Moments(mean, var, mean_residual, var_residual), count, batch, batch_count)
    count, count_residual = added(count, count_residual, batch_count)
    return new.mean, new.var, count, new.mean_residual, new.var_residual, count_residual


def deviation(be: Backend, var: Array) -> Array:
    """Return the standard deviation as a divisor, which is never 0."""
    return be.xp.sqrt(var + VARIANCE_EPSILON)


@primitive(like_first, differentiable=True, eager_only=True)
def normalized_by(
    be: Backend, x: Array, mean: Array, var: Array, clip: Array = None
) -> tuple[Array]:
    """Standardise samples that are each shaped like `mean`, and limit them to `clip` in size."""
    x = (x - mean) / deviation(be, var)
    return (x if clip is None else be.xp.maximum(be.xp.minimum(x, clip), -clip),)
