"""Values as classification targets, and invertible squashings of values."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, magnitude
from .._compile import fused
from .._primitives.projection import mean_of_bins, two_hot, two_hot_on_bins


def _increases(x: Array) -> bool:
    return bool(x[0] > -math.inf) and np.count_nonzero(x[1:] > x[:-1]) == x.size - 1


def check_atoms(be: Backend, name: str, atoms: Array) -> Array:
    if atoms.ndim != 1 or atoms.shape[0] == 0:
        raise ValueError(f"{name} must be a vector of atoms, got shape {tuple(atoms.shape)}")
    known = be.known(atoms)
    if known is not None and not _increases(known):
        previous = np.concatenate([(-np.inf,), known[:-1]])
        _checks.require(name, known, known > previous, "strictly increasing")
    return atoms


def _check_given_bins(be: Backend, bins: ArrayLike, like: Array, *even_bins: Any) -> Array:
    if any(option is not None for option in even_bins):
        raise ValueError("bins replaces min_value, max_value and num_bins, so give only one kind")
    bins = check_atoms(be, "bins", _checks.array(be, "bins", bins, like.dtype))
    if bins.shape[0] < 2:
        raise ValueError(f"bins must have at least 2 entries, got {bins.shape[0]}")
    return be.stop_gradient(bins)


def _check_bins(
    min_value: Any, max_value: Any, num_bins: Any, min_bins: int
) -> tuple[float, float, int]:
    low = _checks.number("min_value", min_value, -math.inf)
    high = _checks.number("max_value", max_value, -math.inf)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"max_value must be finite and above min_value, got {low} and {high}")
    return low, high, _checks.count("num_bins", num_bins, min_bins)


def _expectation(probs: ArrayLike, first: float, step: float, bins: int) -> Array:
    """Return the mean of `probs` over the points ``first, first + step, ...``."""
    be = resolve(probs)
    (probs,) = _checks.floats(be, probs=probs)
    _checks.ends_with("probs", probs, (bins,), "which is num_bins")
    with be.scope():
        return be.xp.sum(probs * (first + step * be.arange(bins, probs.dtype)), axis=-1)


@fused
def _two_hot(be: Backend, x: Array, low: Array, bins_per_unit: Array, *, bins: int) -> Array:
    return two_hot(be, x, low, bins_per_unit, bins=bins)[0]


@fused
def _two_hot_on_bins(be: Backend, x: Array, bins: Array) -> Array:
    return two_hot_on_bins(be, x, bins)[0]


def transform_to_2hot(
    scalar: ArrayT,
    min_value: float | None = None,
    max_value: float | None = None,
    num_bins: int | None = None,
    *,
    bins: ArrayLike = None,
) -> ArrayT:
    """Split each value between the nearest two of some points (Schrittwieser et al. 2020).

    The two shares sum to 1, and their mean position is the value.

    Parameters
    ----------
    scalar
        Values of any shape ``(...)``. They carry gradient.
    min_value, max_value
        Python numbers: the first and last of the evenly spaced points. Values are clipped to them.
    num_bins
        At least 2.
    bins
        Instead of those three: a vector of any increasing points, such as Dreamer's
        ``signed_expm1(arange(-127, 128) * (20 / 127))``. They carry no gradient.

    Returns
    -------
    probs
        Shape ``(..., num_bins)``.

    Examples
    --------
    >>> rlcore.losses.transform_to_2hot(0.25, -1, 1, 3)
    array([0.  , 0.75, 0.25], dtype=float32)
    """
    be = resolve(scalar, bins)
    (x,) = _checks.floats(be, scalar=scalar)
    if bins is not None:
        points = _check_given_bins(be, bins, x, min_value, max_value, num_bins)
        return be.asarray(_two_hot_on_bins(be, x, points), _checks.result_dtype(be, scalar))
    low, high, count = _check_bins(min_value, max_value, num_bins, min_bins=2)
    # The range goes in as arrays, so that moving it during training compiles nothing anew.
    first_point = be.full((), low, x.dtype)
    bins_per_unit = be.full((), (count - 1) / (high - low), x.dtype)
    probs = _two_hot(be, x, first_point, bins_per_unit, bins=count)
    return be.asarray(probs, _checks.result_dtype(be, scalar))


@fused
def _mean_of_bins(be: Backend, probs: Array, bins: Array) -> Array:
    return mean_of_bins(be, probs, bins)[0]


def transform_from_2hot(
    probs: ArrayT,
    min_value: float | None = None,
    max_value: float | None = None,
    num_bins: int | None = None,
    *,
    bins: ArrayLike = None,
) -> ArrayT:
    """Return the mean of `probs` over the points of `transform_to_2hot`.

    Parameters
    ----------
    probs
        Probabilities, not logits, of shape ``(..., num_bins)``. They carry gradient.
    min_value, max_value, num_bins, bins
        As for `transform_to_2hot`. If `bins` and `probs` are symmetric, the result is exactly 0.
        The points of a `linspace` may not be, by a rounding error.

    Returns
    -------
    scalar
        ``sum(probs * points)``, of shape ``(...)``.
    """
    if bins is None:
        low, high, count = _check_bins(min_value, max_value, num_bins, min_bins=2)
        return _expectation(probs, low, (high - low) / (count - 1), count)
    be = resolve(probs, bins)
    (masses,) = _checks.floats(be, probs=probs)
    bins = _check_given_bins(be, bins, masses, min_value, max_value, num_bins)
    return _mean_of_bins(be, _checks.ends_with("probs", masses, bins.shape, "like bins"), bins)


def _histogram(be: Backend, x: Array, sigma: Array, *, low: float, high: float, bins: int) -> Array:
    # Not fused: that would send small tensors to NumPy, whose erf is a Python loop.
    edges = low + (high - low) / bins * be.arange(bins + 1, x.dtype)
    cdf = be.erf((edges - clamp(be, x, low, high)[..., None]) / (sigma * math.sqrt(2)))
    return clamp(be, cdf[..., 1:] - cdf[..., :-1], 0.0) / (cdf[..., -1:] - cdf[..., :1])


def transform_to_hl_gauss(
    scalar: ArrayT, min_value: float, max_value: float, num_bins: int, sigma: ArrayLike = None
) -> ArrayT:
    """Return the histogram of a Gaussian around each value (Farebrother et al. 2024).

    Each bin gets the Gaussian's mass between its edges, divided by the mass in all the bins.

    Parameters
    ----------
    scalar
        Values of any shape ``(...)``. They carry gradient.
    min_value, max_value
        Python numbers: the range that `num_bins` equal bins cover. Values are clipped to it.
    sigma
        The Gaussian's standard deviation, a positive scalar. By default 0.75 of a bin's width.

    Returns
    -------
    probs
        Shape ``(..., num_bins)``.

    Examples
    --------
    >>> rlcore.losses.transform_to_hl_gauss(0.0, -1, 1, 2)
    array([0.5, 0.5], dtype=float32)
    """
    be = resolve(scalar, sigma)
    low, high, bins = _check_bins(min_value, max_value, num_bins, min_bins=1)
    (x,) = _checks.floats(be, scalar=scalar)
    sigma = 0.75 * (high - low) / bins if sigma is None else sigma
    sigma = _checks.setting(be, "sigma", sigma, x.dtype, positive=True)
    with be.scope():
        probs = _histogram(be, x, sigma, low=low, high=high, bins=bins)
    return be.asarray(probs, _checks.result_dtype(be, scalar))


def transform_from_hl_gauss(
    probs: ArrayT, min_value: float, max_value: float, num_bins: int
) -> ArrayT:
    """Return the mean of `probs` over the centres of the bins of `transform_to_hl_gauss`.

    Parameters
    ----------
    probs
        Probabilities, not logits, of shape ``(..., num_bins)``. They carry gradient.
    min_value, max_value, num_bins
        As for `transform_to_hl_gauss`.

    Returns
    -------
    scalar
        Shape ``(...)``.
    """
    low, high, bins = _check_bins(min_value, max_value, num_bins, min_bins=1)
    width = (high - low) / bins
    return _expectation(probs, low + width / 2, width, bins)


def _signed(be: Backend, size: Array, like: Array) -> Array:
    """Give `size` the sign of `like`. Multiplying by ``sign(like)`` would have slope 0 at 0."""
    return be.xp.where(like < 0, -size, size)


def signed_logp1(x: ArrayT) -> ArrayT:
    """Return symlog, ``sign(x) * log(1 + abs(x))`` (Hafner et al. 2023). Its slope at 0 is 1.

    `x` has any shape, which the result keeps, and carries gradient.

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
    """Return symexp, ``sign(x) * (exp(abs(x)) - 1)``, the inverse of `signed_logp1`.

    `x` has any shape, which the result keeps, and carries gradient.
    """
    be = resolve(x)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return _signed(be, be.xp.expm1(magnitude(be, values)), values)


def signed_hyperbolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return ``sign(x) * (sqrt(abs(x) + 1) - 1) + eps * x`` (Pohlen et al. 2018).

    `x` has any shape, which the result keeps, and carries gradient. `eps` is a Python number of at
    least 0.

    Examples
    --------
    >>> rlcore.losses.signed_hyperbolic([-8.0, 3.0], eps=0)
    array([-2.,  1.], dtype=float32)
    """
    be = resolve(x)
    eps = _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    # (sqrt(a + 1) - 1) is written as a / (sqrt(a + 1) + 1), which keeps its precision near 0.
    with be.scope():
        return values / (be.xp.sqrt(magnitude(be, values) + 1) + 1) + eps * values


def signed_parabolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return the inverse of `signed_hyperbolic` with the same `eps`.

    `x` has any shape, which the result keeps, and carries gradient.
    """
    be = resolve(x)
    eps = _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    # s = sqrt(abs(result) + 1) - 1 solves eps * s**2 + b * s = abs(x). This form of the quadratic
    # formula subtracts nothing, so it keeps its precision for a small `eps`.
    b = 1 + 2 * eps
    with be.scope():
        abs_x = magnitude(be, values)
        s = 2 * abs_x / (b + be.xp.sqrt(b * b + 4 * eps * abs_x))
        return _signed(be, s * (s + 2), values)
