"""Values as classification targets: two-hot and HL-Gauss, and their inverses."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp
from .._compile import fused
from .._primitives.projection import mean_of_bins, two_hot, two_hot_on_bins
from ._squashing import (  # noqa: F401  (released pickles look for them here)
    signed_expm1,
    signed_hyperbolic,
    signed_logp1,
    signed_parabolic,
)


def _increases(x: Array) -> bool:
    return bool(x[0] > -math.inf) and np.count_nonzero(x[1:] > x[:-1]) == x.size - 1


def check_atoms(be: Backend, name: str, atoms: Array) -> Array:
    """Return `atoms`, which must be a vector, and strictly increasing where values are known."""
    if atoms.ndim != 1 or atoms.shape[0] == 0:
        raise ValueError(f"{name} must be a vector of atoms, got shape {tuple(atoms.shape)}")
    known = be.known(atoms)
    if known is not None and not _increases(known):
        previous = np.concatenate([(-np.inf,), known[:-1]])
        _checks.require(name, known, known > previous, "strictly increasing")
    return atoms


def _check_given_bins(be: Backend, bins: ArrayLike, like: Array, *even_bins: Any) -> Array:
    """Return `bins` without gradient. The options for `even_bins` must then all be None."""
    if any(option is not None for option in even_bins):
        raise ValueError("bins replaces min_value, max_value and num_bins, so give only one kind")
    bins = check_atoms(be, "bins", _checks.array(be, "bins", bins, like.dtype))
    if bins.shape[0] < 2:
        raise ValueError(f"bins must have at least 2 entries, got {bins.shape[0]}")
    return be.stop_gradient(bins)


def _check_even_bins(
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
    """Split each value between its two nearest bins, as in MuZero (Schrittwieser et al. 2020).

    Between the bins `low` and `high`, the share of `high` is ``(value - low) / (high - low)``, and
    `low` gets the rest. So the mean of the result is the value. Values beyond the first or last bin
    are clipped. Give either `min_value`, `max_value` and `num_bins`, or `bins`.

    Gradients: `scalar` carries gradient. `bins` does not.

    Parameters
    ----------
    scalar : array (...)
        Values of any shape.
    min_value, max_value : float, default None
        The first and the last of evenly spaced bins, as Python numbers.
    num_bins : int, default None
        The number `N` of those bins, at least 2.
    bins : array (N,), default None
        Any strictly increasing positions, at least 2, such as Dreamer's
        ``signed_expm1(arange(-127, 128) * (20 / 127))``.

    Returns
    -------
    probs : array (..., N)
        Labels for `categorical_cross_entropy`, in the float dtype of `scalar`.

    Examples
    --------
    >>> rlcore.losses.transform_to_2hot(0.25, min_value=-1, max_value=1, num_bins=3)
    array([0.  , 0.75, 0.25], dtype=float32)
    """
    be = resolve(scalar, bins)
    (x,) = _checks.floats(be, scalar=scalar)
    if bins is not None:
        points = _check_given_bins(be, bins, x, min_value, max_value, num_bins)
        return be.asarray(_two_hot_on_bins(be, x, points), _checks.result_dtype(be, scalar))
    low, high, count = _check_even_bins(min_value, max_value, num_bins, min_bins=2)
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
    """Return the value that probabilities of bins stand for, which undoes `transform_to_2hot`.

    It is ``sum(probs * bins)``. Give either `min_value`, `max_value` and `num_bins`, or `bins`.

    Gradients: `probs` carries gradient. `bins` does not.

    Parameters
    ----------
    probs : array (..., N)
        Probabilities, not logits. The leading axes are batch axes.
    min_value, max_value : float, default None
        The first and the last of evenly spaced bins, as Python numbers.
    num_bins : int, default None
        The number `N` of those bins, at least 2.
    bins : array (N,), default None
        Any strictly increasing positions, at least 2. If they and `probs` are symmetric about 0,
        the result is exactly 0. The points of a `linspace` may not be, by a rounding error.

    Returns
    -------
    scalar : array (...)
        The mean of each distribution.

    Examples
    --------
    >>> float(rlcore.losses.transform_from_2hot([0.0, 0.75, 0.25], bins=[-10, 0, 10]))
    2.5
    """
    if bins is None:
        low, high, count = _check_even_bins(min_value, max_value, num_bins, min_bins=2)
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
    """Return the histogram of a Gaussian around each value: HL-Gauss (Farebrother et al. 2024).

    With `cdf` that of a Gaussian whose mean is the value, clipped to the range of the bins::

        probs[i] = (cdf(edges[i + 1]) - cdf(edges[i])) / (cdf(max_value) - cdf(min_value))

    Within about three `sigma` of either end, the histogram's mean lies further inside than the
    value. So leave that margin around the values that you expect.

    Gradients: `scalar` and `sigma` carry gradient.

    Parameters
    ----------
    scalar : array (...)
        Values of any shape.
    min_value, max_value : float
        The outer edges of the bins, as Python numbers.
    num_bins : int
        The number `N` of bins, all of one width.
    sigma : float, default None
        The Gaussian's standard deviation, positive. By default 0.75 of a bin's width.

    Returns
    -------
    probs : array (..., N)
        Labels for `categorical_cross_entropy`, in the float dtype of `scalar`.

    Examples
    --------
    >>> rlcore.losses.transform_to_hl_gauss(0.0, min_value=-2, max_value=2, num_bins=4).round(2)
    array([0.09, 0.41, 0.41, 0.09], dtype=float32)
    """
    be = resolve(scalar, sigma)
    low, high, bins = _check_even_bins(min_value, max_value, num_bins, min_bins=1)
    (x,) = _checks.floats(be, scalar=scalar)
    sigma = 0.75 * (high - low) / bins if sigma is None else sigma
    sigma = _checks.setting(be, "sigma", sigma, x.dtype, positive=True)
    with be.scope():
        probs = _histogram(be, x, sigma, low=low, high=high, bins=bins)
    return be.asarray(probs, _checks.result_dtype(be, scalar))


def transform_from_hl_gauss(
    probs: ArrayT, min_value: float, max_value: float, num_bins: int
) -> ArrayT:
    """Return the value that a histogram stands for, which undoes `transform_to_hl_gauss`.

    It is ``sum(probs * centres)``, with the centres of the bins.

    Gradients: `probs` carries gradient.

    Parameters
    ----------
    probs : array (..., N)
        Probabilities, not logits. The leading axes are batch axes.
    min_value, max_value : float
        The outer edges of the bins, as Python numbers.
    num_bins : int
        The number `N` of bins, all of one width.

    Returns
    -------
    scalar : array (...)
        The mean of each histogram.

    Examples
    --------
    >>> probs = rlcore.losses.transform_to_hl_gauss(3.3, -10, 10, 20)
    >>> round(float(rlcore.losses.transform_from_hl_gauss(probs, -10, 10, 20)), 3)
    3.3
    """
    low, high, bins = _check_even_bins(min_value, max_value, num_bins, min_bins=1)
    width = (high - low) / bins
    return _expectation(probs, low + width / 2, width, bins)
