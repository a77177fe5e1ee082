"""Distributions over vectors of real actions."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve, tree_node
from rlcore_kernels.shared import NORMAL

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, cast_to, clamp, never_negative
from .._compile import fused
from .._keys import draw, single_key
from .._primitives.policy import (
    LOG_SQRT_TAU,
    centre_and_radius,
    gaussian_log_densities,
    into_bounds,
    squashed_log_densities,
    squashed_sample,
)
from ._base import Distribution


def _noise(be: Backend, key: Array, mean: Array, shape: Shape) -> Array:
    return cast_to(be, draw(be, key, shape=(*shape, *mean.shape), form=NORMAL), mean.dtype)


@fused
def _sample(
    be: Backend, key: Array, mean: Array, std: Array, *, shape: Shape
) -> tuple[Array, Array]:
    noise = _noise(be, key, mean, shape)
    return mean + std * noise, be.sum_last(gaussian_log_densities(be, noise, std))


@fused
def _log_prob(be: Backend, x: Array, mean: Array, std: Array) -> Array:
    return be.sum_last(gaussian_log_densities(be, (x - mean) / std, std))


@fused
def _kl(be: Backend, mean: Array, std: Array, other_mean: Array, other_std: Array) -> Array:
    log_variance_ratio = 2 * be.xp.log(std / other_std)
    gap = (mean - other_mean) / other_std
    terms = be.xp.expm1(log_variance_ratio) - log_variance_ratio + gap * gap
    return never_negative(be, 0.5 * be.sum_last(terms))


def _per_dimension(be: Backend, name: str, x: Array, mean: Array) -> Array:
    """Broadcast a parameter that is a scalar, one row for all, or of the mean's rank."""
    if x.ndim == mean.ndim:
        return _checks.broadcast(be, name, x, mean.shape, " like mean")
    if x.ndim:
        row = (*[1] * (min(x.ndim, mean.ndim) - 1), mean.shape[-1])
        is_one_row = x.ndim == 1 or x.shape == row
        _checks.has_shape(name, x, row if is_one_row else mean.shape, " like mean")
    with be.scope():
        return be.xp.broadcast_to(x, mean.shape)


class _Gaussian(Distribution[ArrayT]):
    _child_names: tuple[str, ...] = ("_mean", "_std")

    def _set_mean_and_std(self, be: Backend, mean: ArrayLike, std: ArrayLike) -> None:
        self._set_up(be, mean, std)
        dtype = _checks.working_dtype(be, mean, std)
        self._mean = _checks.classes("mean", _checks.array(be, "mean", mean, dtype))
        std = _checks.setting(be, "std", std, dtype, positive=True, shape=None)
        self._std = _per_dimension(be, "std", std, self._mean)

    def _mean_and_std(self, be: Backend) -> tuple[Array, Array]:
        return be.asarray(self._mean), be.asarray(self._std)

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        x = _checks.array(be, "x", x, be.asarray(self._mean).dtype)
        if x.ndim == self._mean.ndim:
            return _checks.broadcast(be, "x", x, self._mean.shape, " like mean", exact=1)
        return _checks.ends_with("x", x, self._mean.shape, "like mean")

    def _gaussian_kl(self, other: Any) -> tuple[Backend, Array]:
        """Return the backend and the KL, if both are squashed or neither is."""
        if not isinstance(other, _Gaussian) or hasattr(self, "_low") != hasattr(other, "_low"):
            raise TypeError(
                f"other must be a {type(self).__name__} for a closed form, got "
                f"{type(other).__name__}; average the difference of log_prob over samples instead"
            )
        be = resolve(self._mean, other._mean)
        mean, std, other_mean, other_std = _checks.floats(
            be, mean=self._mean, std=self._std, other_mean=other._mean, other_std=other._std
        )
        mean, other_mean = _checks.both_ways(be, mean, "other's mean", other_mean)
        return be, _kl(be, mean, std, other_mean, other_std)

    def sample(self, rng: Any = None, shape: int | Shape = ()) -> ArrayT:
        """Draw actions, which carry gradient to the mean and `std` by reparameterisation.

        Parameters
        ----------
        rng
            A key, a generator, or None for the array library's global generator.
        shape
            How many to draw from each distribution. These axes come before the batch axes.
        """
        return self.sample_and_log_prob(rng, shape)[0]

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, and return their log-densities too."""
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        x, log_prob = _sample(be, single_key(be, rng), *self._mean_and_std(be), shape=shape)
        return self._in_given_dtype(be, x), log_prob


@tree_node
class DiagonalGaussian(_Gaussian[ArrayT]):
    """Independent normal distributions. Log-densities, entropy and KL sum over the last axis.

    Parameters
    ----------
    mean
        Shape ``(..., D)``.
    std
        Positive: a scalar, or of shape ``(D,)`` or ``(..., D)``.

    Examples
    --------
    >>> float(rlcore.distributions.DiagonalGaussian([0.0, 0.0], 1.0).entropy())
    2.8378...
    """

    def __init__(self, mean: ArrayT, std: ArrayLike) -> None:
        self._set_mean_and_std(resolve(mean, std), mean, std)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density at `x`, which may have extra leading axes."""
        be = resolve(self._mean, x)
        mean, std = self._mean_and_std(be)
        return _log_prob(be, self._check_actions(be, x), mean, std)

    def entropy(self) -> ArrayT:
        """Return the differential entropy."""
        be = resolve(self._std)
        with be.scope():
            return be.sum_last(be.xp.log(self._std) + (0.5 + LOG_SQRT_TAU))

    def kl(self, other: "DiagonalGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``."""
        _, divergence = self._gaussian_kl(other)
        return divergence

    def mode(self) -> ArrayT:
        """Return the mean."""
        be = resolve(self._mean)
        with be.scope():
            return self._in_given_dtype(be, self._mean + 0)  # a copy


def _rounded_inside(be: Backend, x: Array, low: Array, high: Array, dtype_name: str) -> Array:
    """Return actions in the named dtype. Rounding to half precision must not cross a bound."""
    xp, dtype = be.xp, be.dtype(dtype_name)
    if x.dtype == dtype:
        return x
    rounded = xp.astype(xp.astype(x, dtype), x.dtype)
    step = xp.abs(x) * xp.finfo(dtype).eps
    return xp.astype(
        xp.where(rounded > high, x - step, xp.where(rounded < low, x + step, x)), dtype
    )


@fused
def _squash(be: Backend, u: Array, low: Array, high: Array, *, dtype_name: str) -> Array:
    return _rounded_inside(be, into_bounds(be, be.xp.tanh(u), low, high), low, high, dtype_name)


@fused
def _squashed_sample(
    be: Backend, key: Array, *parameters: Array, shape: Shape, dtype_name: str
) -> tuple[Array, Array]:
    noise = _noise(be, key, parameters[0], shape)
    if shape:
        parameters = tuple(be.xp.broadcast_to(x, noise.shape) for x in parameters)
    mean, std, low, high = parameters
    constant_mean, constant_std = be.stop_gradients(mean, std)
    tanh_u = be.xp.tanh(constant_mean + constant_std * noise)
    actions, log_densities = squashed_sample(be, mean, std, noise, low, high, tanh_u)
    return _rounded_inside(be, actions, low, high, dtype_name), be.sum_last(log_densities)


@fused
def _squashed_log_prob(
    be: Backend, x: Array, mean: Array, std: Array, low: Array, high: Array
) -> Array:
    edge = 1 - float(be.xp.finfo(x.dtype).eps)
    centre, radius = centre_and_radius(low, high)
    u = be.xp.atanh(clamp(be, (x - centre) / radius, -edge, edge))
    return be.sum_last(squashed_log_densities(be, u, std, (u - mean) / std, low, high))


@tree_node
class SquashedGaussian(_Gaussian[ArrayT]):
    """A `DiagonalGaussian` squashed by tanh into ``[low, high]`` (Haarnoja et al. 2018).

    An action is ``(high + low) / 2 + (high - low) / 2 * tanh(u)``, for a Gaussian `u`. Densities
    are those of the action, so they include the slope of tanh and the width of the bounds.

    Parameters
    ----------
    mean, std
        Those of `u`, as for `DiagonalGaussian`. Both carry gradient.
    low, high
        Finite: scalars, or of shape ``(D,)`` or ``(..., D)``.

    Examples
    --------
    >>> policy = rlcore.distributions.SquashedGaussian([30.0], 1.0, low=0.0, high=2.0)
    >>> action, log_prob = policy.sample_and_log_prob(rlcore.random.key(0))
    >>> action, bool(np.isfinite(log_prob))
    (array([2.], dtype=float32), True)
    """

    _child_names = ("_mean", "_std", "_low", "_high")

    def __init__(
        self, mean: ArrayT, std: ArrayLike, *, low: ArrayLike = -1.0, high: ArrayLike = 1.0
    ) -> None:
        be = resolve(mean, std, low, high)
        self._set_mean_and_std(be, mean, std)
        if type(low) is type(high) is float and -1e30 < low <= 0 and 1e-30 < high < 1e30:
            # The usual bounds, which are finite and apart in float32 too.
            shape, dtype = self._mean.shape, self._mean.dtype
            self._low, self._high = be.full(shape, low, dtype), be.full(shape, high, dtype)
            return
        xp = be.xp
        low = _checks.array(be, "low", low, self._mean.dtype)
        high = _checks.array(be, "high", high, self._mean.dtype)
        self._low = _per_dimension(be, "low", low, self._mean)
        self._high = _per_dimension(be, "high", high, self._mean)
        known_low, known_high = be.known(low), be.known(high)
        if known_low is None or known_high is None:  # bad bounds cannot raise, so they give NaN
            with be.scope():
                good = xp.isfinite(self._low) & xp.isfinite(self._high) & (self._low < self._high)
                self._high = xp.where(good, self._high, math.nan)
        else:
            known_low, known_high = np.broadcast_arrays(known_low, known_high)
            _checks.require("low", known_low, np.isfinite(known_low), "finite")
            good = np.isfinite(known_high) & (known_high > known_low)
            _checks.require("high", known_high, good, "finite and above low")

    def _bounds(self, be: Backend) -> tuple[Array, Array]:
        return be.asarray(self._low), be.asarray(self._high)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, and return their log-densities, which are exact even at a bound."""
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        key, parameters = single_key(be, rng), (*self._mean_and_std(be), *self._bounds(be))
        return _squashed_sample(be, key, *parameters, shape=shape, dtype_name=self._dtype)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density at `x`, after clamping it to just inside the bounds."""
        be = resolve(self._mean, x)
        mean, std = self._mean_and_std(be)
        low, high = self._bounds(be)
        return _squashed_log_prob(be, self._check_actions(be, x), mean, std, low, high)

    def entropy(self) -> ArrayT:
        """Raise, because there is no closed form."""
        raise TypeError(
            "a SquashedGaussian's entropy has no closed form; "
            "estimate it as minus the log-density from sample_and_log_prob"
        )

    def kl(self, other: "SquashedGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)`` for equal bounds, which is that of the Gaussians inside."""
        be, divergence = self._gaussian_kl(other)
        low, high = self._bounds(be)
        other_low, other_high = other._bounds(be)
        with be.scope():
            same = be.xp.all((low == other_low) & (high == other_high), axis=-1)
            divergence = be.xp.where(same, divergence, math.nan)
        if (known := be.known(be.asarray(same))) is not None and not known.all():
            raise ValueError(
                "other must have the same low and high for a closed form; "
                "average the difference of log_prob over samples instead"
            )
        return divergence

    def mode(self) -> ArrayT:
        """Return the squashed mean: the usual deterministic action, and each dimension's median."""
        be = resolve(self._mean)
        low, high = self._bounds(be)
        return _squash(be, self._mean, low, high, dtype_name=self._dtype)
