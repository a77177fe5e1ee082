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
from ._base import OverridableProperty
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
    """The base of distributions that are made from a Gaussian's mean and standard deviation."""

    _child_names: tuple[str, ...] = ("_mean", "_std")
    _parameter_names: ClassVar[tuple[str, ...]] = ("mean", "std")

    def _set_mean_and_std(self, be: Backend, mean: ArrayLike, std: ArrayLike) -> None:
        self._set_up(be, mean, std)
        dtype = _checks.working_dtype(be, mean, std)
        self._mean = _checks.classes("mean", _checks.array(be, "mean", mean, dtype))
        std = _checks.setting(be, "std", std, dtype, positive=True, shape=None)
        self._std = self._per_dimension(be, "std", std)

    @OverridableProperty
    def mean(self) -> ArrayT:
        """The Gaussian's mean, before any squashing or truncation, of shape ``(..., D)``."""
        return self._mean

    @OverridableProperty
    def std(self) -> ArrayT:
        """The Gaussian's standard deviation, before squashing or truncation: shape ``(..., D)``."""
        return self._std


@tree_node
class DiagonalGaussian(Gaussian[ArrayT]):
    """A Gaussian over vectors, whose dimensions are independent.

    Log-densities, entropy and KL sum over the last axis::

        log_prob(x) = -sum(((x - mean) / std)**2 / 2 + log(std) + log(2 * pi) / 2)

    Gradients: `mean` and `std` carry gradient into every result that depends on them, through draws
    too unless ``reparameterize=False``. The actions `x` of `log_prob` carry gradient as well.

    Parameters
    ----------
    mean : array (..., D)
        The mean of each of the action's `D` dimensions, after any batch axes. A scalar action needs
        a last axis of length 1.
    std : float, or array (D,) or (..., D)
        Its standard deviation, which must be positive. This is not the logarithm.

    Examples
    --------
    >>> policy = rlcore.distributions.DiagonalGaussian(np.zeros((5, 2), np.float32), 1.0)
    >>> actions, log_probs = policy.sample_and_log_prob(rlcore.random.key(0))
    >>> actions.shape, log_probs.shape
    ((5, 2), (5,))
    >>> float(policy.entropy()[0])
    2.8378...
    """

    # If True, `sample_and_log_prob` scores its draws as `log_prob` does, not from their noise.
    # PPO's first ratios are then exactly 1.
    _rescores = False

    def __init__(self, mean: ArrayT, std: ArrayLike) -> None:
        self._set_mean_and_std(resolve(mean, std), mean, std)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, ``mean + std * noise``, and return their log-densities too.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True the actions carry gradient to the parameters, as SAC needs. If False they are
            constants, so that the gradient of their log-probability is the one that REINFORCE
            needs.

        Returns
        -------
        actions : array (*shape, *batch_shape, D)
            Vectors of `D` dimensions, in the dtype of the parameters.
        log_probs : array (*shape, *batch_shape)
            Their log-densities, summed over the dimensions.
        """
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)
        mean, std = self._parameters(be)
        x, log_prob = _sample(be, single_key(be, rng), mean, std, shape=shape)
        x = frozen(be, self._in_given_dtype(be, x), not reparameterize)
        if self._rescores or not reparameterize:
            log_prob = _log_prob(be, be.asarray(x, mean.dtype), mean, std)
        return x, log_prob

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density of actions.

        Parameters
        ----------
        x : array (..., *batch_shape, D)
            Actions of `D` dimensions, with any extra leading axes.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            Summed over the dimensions.
        """
        be = resolve(self._mean, x)
        return _log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Return the differential entropy, ``sum(log(std) + log(2 * pi * e) / 2)``.

        Returns
        -------
        entropy : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be = resolve(self._std)
        with be.scope():
            return be.sum_last(be.xp.log(self._std) + (0.5 + LOG_SQRT_TAU))

    def kl(self, other: "DiagonalGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``.

        With ``r = std / other.std`` and ``d = (mean - other.mean) / other.std``::

            kl = sum((r**2 + d**2 - 1) / 2 - log(r))

        Gradients: the means and standard deviations of both distributions carry gradient.

        Parameters
        ----------
        other : DiagonalGaussian
            Its batch must have as many axes as this one's. An axis of length 1 on either side
            broadcasts.

        Returns
        -------
        kl : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be, parameters = self._both_parameters(other, DiagonalGaussian)
        return _kl(be, *parameters)

    def mode(self) -> ArrayT:
        """Return the likeliest action, which is the mean.

        Returns
        -------
        actions : array (*batch_shape, D)
            One vector of `D` dimensions for each distribution.
        """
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
    """Like `_squashed_sample`, but the draw `u` is a constant, as REINFORCE needs."""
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
    """A Gaussian squashed by tanh into ``[low, high]``, as in SAC (Haarnoja et al. 2018).

    Densities are those of the action, so they include the slope of tanh and the width of the
    bounds. With `u` drawn from ``base = DiagonalGaussian(mean, std)``::

        action = (high + low) / 2 + (high - low) / 2 * tanh(u)
        log_prob(action) = base.log_prob(u) - sum(log((high - low) / 2 * (1 - tanh(u)**2)))

    An action that has rounded to a bound cannot be scored again exactly. So SAC should use
    `sample_and_log_prob`, and PPO should store `u`, and use `base` and `squash`.

    Gradients: `mean`, `std`, `low` and `high` carry gradient, through draws too unless
    ``reparameterize=False``. So do the arguments `x` of `log_prob` and `u` of `squash`.

    Parameters
    ----------
    mean : array (..., D)
        The Gaussian's mean in each of the action's `D` dimensions, after any batch axes.
    std : float, or array (D,) or (..., D)
        Its standard deviation, which must be positive. This is not the logarithm.
    low : float, or array (D,) or (..., D), default -1.0
        The lower bounds, which must be finite.
    high : float, or array (D,) or (..., D), default 1.0
        The upper bounds, which must be finite and above `low`.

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

    @OverridableProperty
    def base(self) -> DiagonalGaussian[ArrayT]:
        """The `DiagonalGaussian` of the draws `u` from before the squashing.

        PPO should draw `u` from it, store `u`, and act with `squash`. The slope of tanh cancels in
        the ratio of two policies' densities, so that ratio is the one of their bases. It stays
        exact where tanh has rounded to 1.
        """
        base = DiagonalGaussian(self._mean, self._std)
        base._rescores = True
        return base

    def squash(self, u: ArrayLike) -> ArrayT:
        """Turn draws from `base` into actions: ``(high + low) / 2 + (high - low) / 2 * tanh(u)``.

        Parameters
        ----------
        u : array (..., *batch_shape, D)
            Unbounded vectors of `D` dimensions, with any extra leading axes.

        Returns
        -------
        actions : array (..., *batch_shape, D)
            Within ``[low, high]``.
        """
        be = resolve(self._mean, u)
        _, _, low, high = self._parameters(be)
        return _squash(be, self._check_actions(be, u, "u"), low, high, dtype_name=self._dtype)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their log-densities too.

        The log-densities come from the draws before squashing, so they are exact even where an
        action has rounded to a bound. Their negative estimates the entropy.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True the actions carry gradient to the parameters, as SAC needs. If False they are
            constants, so that the gradient of their log-probability is the one that REINFORCE
            needs.

        Returns
        -------
        actions : array (*shape, *batch_shape, D)
            Vectors of `D` dimensions, in the dtype of the parameters.
        log_probs : array (*shape, *batch_shape)
            Their log-densities, summed over the dimensions.
        """
        be, shape = resolve(self._mean, rng), _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)
        sample = _squashed_sample if reparameterize else _detached_squashed_sample
        key = single_key(be, rng)
        return sample(be, key, *self._parameters(be), shape=shape, dtype_name=self._dtype)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density of actions, after clamping them to just inside the bounds.

        So the result is finite on and beyond a bound, but is not that of the draw which rounded to
        it.

        Parameters
        ----------
        x : array (..., *batch_shape, D)
            Actions of `D` dimensions, with any extra leading axes.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            Summed over the dimensions.
        """
        be = resolve(self._mean, x)
        return _squashed_log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Raise a `TypeError`, because the entropy has no closed form.

        Estimate it as minus the log-density from `sample_and_log_prob`.

        Returns
        -------
        entropy : array
            Never returned.
        """
        raise TypeError(
            "a SquashedGaussian's entropy has no closed form; "
            "estimate it as minus the log-density from sample_and_log_prob"
        )

    def kl(self, other: "SquashedGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``, which equals ``self.base.kl(other.base)``.

        The bounds must be equal. Other bounds raise, or give NaN where values cannot be checked.

        Gradients: the means and standard deviations of both distributions carry gradient.

        Parameters
        ----------
        other : SquashedGaussian
            Its batch must have as many axes as this one's. An axis of length 1 on either side
            broadcasts.

        Returns
        -------
        kl : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be, parameters = self._both_parameters(other, SquashedGaussian)
        return self._within_same_bounds(be, other, _kl(be, *parameters))

    def mode(self) -> ArrayT:
        """Return the squashed mean, which is the usual deterministic action.

        It is each dimension's median, and not the peak of the squashed density.

        Returns
        -------
        actions : array (*batch_shape, D)
            One vector of `D` dimensions for each distribution.
        """
        be = resolve(self._mean)
        _, _, low, high = self._parameters(be)
        return _squash(be, self._mean, low, high, dtype_name=self._dtype)
