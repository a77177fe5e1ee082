"""Gaussians, plain and squashed."""

from typing import Any, ClassVar

from rlcore_backends import Array, Backend, Shape, resolve, tree_node
from rlcore_kernels.shared import NORMAL

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, cast_to, clamp, frozen, never_negative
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
from ._base import Readable
from ._continuous import Bounded, Continuous, rounded_inside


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


class Gaussian(Continuous[ArrayT]):
    """A distribution that is made from a Gaussian's mean and deviation."""

    _child_names: tuple[str, ...] = ("_mean", "_std")
    _parameter_names: ClassVar[tuple[str, ...]] = ("mean", "std")

    def _set_mean_and_std(self, be: Backend, mean: ArrayLike, std: ArrayLike) -> None:
        self._set_up(be, mean, std)
        dtype = _checks.working_dtype(be, mean, std)
        self._mean = _checks.classes("mean", _checks.array(be, "mean", mean, dtype))
        std = _checks.setting(be, "std", std, dtype, positive=True, shape=None)
        self._std = self._per_dimension(be, "std", std)

    @Readable
    def mean(self) -> ArrayT:
        """The Gaussian's mean, before any squashing or truncation, of shape ``(..., D)``."""
        return self._mean

    @Readable
    def std(self) -> ArrayT:
        """The Gaussian's deviation, before any squashing or truncation, of shape ``(..., D)``."""
        return self._std


@tree_node
class DiagonalGaussian(Gaussian[ArrayT]):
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

    # Whether draws are scored as `log_prob` scores them, to the last bit, and not from their noise.
    _rescores = False

    def __init__(self, mean: ArrayT, std: ArrayLike) -> None:
        self._set_mean_and_std(resolve(mean, std), mean, std)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their log-densities too."""
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)
        mean, std = self._parameters(be)
        x, log_prob = _sample(be, single_key(be, rng), mean, std, shape=shape)
        x = frozen(be, self._in_given_dtype(be, x), not reparameterize)
        if self._rescores or not reparameterize:
            log_prob = _log_prob(be, be.asarray(x, mean.dtype), mean, std)
        return x, log_prob

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density at `x`, which may have extra leading axes."""
        be = resolve(self._mean, x)
        return _log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Return the differential entropy."""
        be = resolve(self._std)
        with be.scope():
            return be.sum_last(be.xp.log(self._std) + (0.5 + LOG_SQRT_TAU))

    def kl(self, other: "DiagonalGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``."""
        be, parameters = self._both_parameters(other, DiagonalGaussian)
        return _kl(be, *parameters)

    def mode(self) -> ArrayT:
        """Return the mean."""
        be = resolve(self._mean)
        with be.scope():
            return self._in_given_dtype(be, self._mean + 0)  # a copy


@fused
def _squash(be: Backend, u: Array, low: Array, high: Array, *, dtype_name: str) -> Array:
    return rounded_inside(be, into_bounds(be, be.xp.tanh(u), low, high), low, high, dtype_name)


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
    return rounded_inside(be, actions, low, high, dtype_name), be.sum_last(log_densities)


@fused
def _detached_squashed_sample(
    be: Backend, key: Array, *parameters: Array, shape: Shape, dtype_name: str
) -> tuple[Array, Array]:
    """Like `_squashed_sample`, where `u` is a constant and its log-density the score function's."""
    mean, std, low, high = parameters
    noise = _noise(be, key, mean, shape)
    constant_mean, constant_std = be.stop_gradients(mean, std)
    u = constant_mean + constant_std * noise
    # This is (u - mean) / std, without the rounding of `u`.
    noise = noise * (constant_std / std) + (constant_mean - mean) / std
    log_densities = squashed_log_densities(be, u, std, noise, low, high)
    actions = _squash(be, u, low, high, dtype_name=dtype_name)
    return be.stop_gradient(actions), be.sum_last(log_densities)


@fused
def _squashed_log_prob(
    be: Backend, x: Array, mean: Array, std: Array, low: Array, high: Array
) -> Array:
    edge = 1 - float(be.xp.finfo(x.dtype).eps)
    centre, radius = centre_and_radius(low, high)
    u = be.xp.atanh(clamp(be, (x - centre) / radius, -edge, edge))
    return be.sum_last(squashed_log_densities(be, u, std, (u - mean) / std, low, high))


@tree_node
class SquashedGaussian(Gaussian[ArrayT], Bounded[ArrayT]):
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
    _parameter_names = ("mean", "std", "low", "high")

    def __init__(
        self, mean: ArrayT, std: ArrayLike, *, low: ArrayLike = -1.0, high: ArrayLike = 1.0
    ) -> None:
        be = resolve(mean, std, low, high)
        self._set_mean_and_std(be, mean, std)
        self._set_bounds(be, low, high)

    @Readable
    def base(self) -> DiagonalGaussian[ArrayT]:
        """The `DiagonalGaussian` of `u`.

        PPO should draw `u` from it, store `u`, and act with `squash`. The ratio of two policies'
        densities is then that of their bases, and is exact where tanh has rounded to 1.
        """
        base = DiagonalGaussian(self._mean, self._std)
        base._rescores = True
        return base

    def squash(self, u: ArrayLike) -> ArrayT:
        """Return the actions of draws `u` from `base`, which may have extra leading axes."""
        be = resolve(self._mean, u)
        _, _, low, high = self._parameters(be)
        return _squash(be, self._check_actions(be, u, "u"), low, high, dtype_name=self._dtype)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw as `sample` does, and return the log-densities too: exact, even at a bound."""
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)
        sample = _squashed_sample if reparameterize else _detached_squashed_sample
        key = single_key(be, rng)
        return sample(be, key, *self._parameters(be), shape=shape, dtype_name=self._dtype)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density at `x`, after clamping it to just inside the bounds."""
        be = resolve(self._mean, x)
        return _squashed_log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Raise, because there is no closed form."""
        raise TypeError(
            "a SquashedGaussian's entropy has no closed form; "
            "estimate it as minus the log-density from sample_and_log_prob"
        )

    def kl(self, other: "SquashedGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)`` for equal bounds, which is that of the Gaussians inside."""
        be, parameters = self._both_parameters(other, SquashedGaussian)
        return self._within_same_bounds(be, other, _kl(be, *parameters))

    def mode(self) -> ArrayT:
        """Return the squashed mean: the usual deterministic action, and each dimension's median."""
        be = resolve(self._mean)
        _, _, low, high = self._parameters(be)
        return _squash(be, self._mean, low, high, dtype_name=self._dtype)
