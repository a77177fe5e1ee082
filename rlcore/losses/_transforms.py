"""Values as classification targets, and invertible squashings of values."""

import math

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, magnitude
from .._compile import fused


def _range(
    min_value: float, max_value: float, num_bins: int, least: int
) -> tuple[float, float, int]:
    low = _checks.number("min_value", min_value, -math.inf)
    high = _checks.number("max_value", max_value, -math.inf)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"max_value must be finite and above min_value, got {low} and {high}")
    return low, high, _checks.count("num_bins", num_bins, least)


def _expectation(probs: ArrayLike, first: float, step: float, bins: int) -> Array:
    be = resolve(probs)
    (probs,) = _checks.floats(be, probs=probs)
    _checks.ends_with("probs", probs, (bins,), "which is num_bins")
    with be.scope():
        return be.xp.sum(probs * (first + step * be.arange(bins, probs.dtype)), axis=-1)


@fused
def _two_hot(be: Backend, x: Array, low: Array, bins_per_unit: Array, *, bins: int) -> Array:
    xp = be.xp
    place = clamp(be, (x[..., None] - low) * bins_per_unit, 0.0, bins - 1.0)
    lower, places = clamp(be, xp.floor(place), high=bins - 2.0), be.arange(bins, x.dtype)
    share = place - lower
    return xp.where(places == lower, 1 - share, xp.where(places == lower + 1, share, share * 0))


def transform_to_2hot(scalar: ArrayT, min_value: float, max_value: float, num_bins: int) -> ArrayT:
    """Split each value between the nearest two of `num_bins` evenly spaced points.

    The points run from `min_value` to `max_value`, to which values are clipped (Schrittwieser et
    al. 2020). The result has shape ``(..., num_bins)``.

    Examples
    --------
    >>> rlcore.losses.transform_to_2hot(0.25, -1, 1, 3)
    array([0.  , 0.75, 0.25], dtype=float32)
    """
    be, (low, high, bins) = resolve(scalar), _range(min_value, max_value, num_bins, 2)
    (x,) = _checks.floats(be, scalar=scalar)
    # As arrays, so that a range that moves during training compiles nothing anew.
    start, bins_per_unit = (be.full((), y, x.dtype) for y in (low, (bins - 1) / (high - low)))
    probs = _two_hot(be, x, start, bins_per_unit, bins=bins)
    return be.asarray(probs, _checks.result_dtype(be, scalar))


def transform_from_2hot(probs: ArrayT, min_value: float, max_value: float, num_bins: int) -> ArrayT:
    """Return the mean of `probs` over the points of `transform_to_2hot`."""
    low, high, bins = _range(min_value, max_value, num_bins, 2)
    return _expectation(probs, low, (high - low) / (bins - 1), bins)


def _histogram(be: Backend, x: Array, sigma: Array, *, low: float, high: float, bins: int) -> Array:
    # Not fused: that would send small tensors to NumPy, whose erf is a Python loop.
    edges = low + (high - low) / bins * be.arange(bins + 1, x.dtype)
    cdf = be.erf((edges - clamp(be, x, low, high)[..., None]) / (sigma * math.sqrt(2)))
    return clamp(be, cdf[..., 1:] - cdf[..., :-1], 0.0) / (cdf[..., -1:] - cdf[..., :1])


def transform_to_hl_gauss(
    scalar: ArrayT, min_value: float, max_value: float, num_bins: int, sigma: ArrayLike = None
) -> ArrayT:
    """Return the histogram of a Gaussian around each value (Farebrother et al. 2024).

    `num_bins` equal bins cover ``[min_value, max_value]``, to which values are clipped. `sigma`
    defaults to 0.75 of a bin's width. The result has shape ``(..., num_bins)``.

    Examples
    --------
    >>> rlcore.losses.transform_to_hl_gauss(0.0, -1, 1, 2)
    array([0.5, 0.5], dtype=float32)
    """
    be, (low, high, bins) = resolve(scalar, sigma), _range(min_value, max_value, num_bins, 1)
    (x,) = _checks.floats(be, scalar=scalar)
    sigma = 0.75 * (high - low) / bins if sigma is None else sigma
    sigma = _checks.setting(be, "sigma", sigma, x.dtype, positive=True)
    with be.scope():
        probs = _histogram(be, x, sigma, low=low, high=high, bins=bins)
    return be.asarray(probs, _checks.result_dtype(be, scalar))


def transform_from_hl_gauss(
    probs: ArrayT, min_value: float, max_value: float, num_bins: int
) -> ArrayT:
    """Return the mean of `probs` over the centres of the bins of `transform_to_hl_gauss`."""
    low, high, bins = _range(min_value, max_value, num_bins, 1)
    return _expectation(probs, low + (high - low) / bins / 2, (high - low) / bins, bins)


def _signed(be: Backend, size: Array, like: Array) -> Array:
    return be.xp.where(like < 0, -size, size)


def signed_logp1(x: ArrayT) -> ArrayT:
    """Return symlog, ``sign(x) * log(1 + abs(x))`` (Hafner et al. 2023). Its slope at 0 is 1.

    Examples
    --------
    >>> rlcore.losses.signed_expm1(rlcore.losses.signed_logp1([-3.0, 0.0]))
    array([-3.,  0.], dtype=float32)
    """
    be = resolve(x)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return _signed(be, be.xp.log1p(magnitude(be, values)), values)


def signed_expm1(x: ArrayT) -> ArrayT:
    """Return symexp, ``sign(x) * (exp(abs(x)) - 1)``, the inverse of `signed_logp1`."""
    be = resolve(x)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return _signed(be, be.xp.expm1(magnitude(be, values)), values)


def signed_hyperbolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return ``sign(x) * (sqrt(abs(x) + 1) - 1) + eps * x`` (Pohlen et al. 2018).

    Examples
    --------
    >>> rlcore.losses.signed_hyperbolic([-8.0, 3.0], eps=0)
    array([-2.,  1.], dtype=float32)
    """
    be, eps = resolve(x), _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return values / (be.xp.sqrt(magnitude(be, values) + 1) + 1) + eps * values


def signed_parabolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return the inverse of `signed_hyperbolic`."""
    be, eps = resolve(x), _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    # s = sqrt(abs(result) + 1) - 1 solves eps * s**2 + b * s = abs(x). This root cancels nothing.
    with be.scope():
        size, b = magnitude(be, values), 1 + 2 * eps
        s = 2 * size / (b + be.xp.sqrt(b * b + 4 * eps * size))
        return _signed(be, s * (s + 2), values)
