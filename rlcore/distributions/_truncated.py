"""The truncated Gaussian."""

from typing import Any

from rlcore_backends import Array, Backend, Shape, resolve, tree_node
from rlcore_kernels.shared import UNIFORM

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, broadcast_all, cast_to, clamp
from .._compile import fused
from .._keys import draw, single_key
from .._primitives.truncated import (
    truncated_entropy,
    truncated_kl,
    truncated_log_density,
    truncated_sample,
)
from ._continuous import Bounded, rounded_inside
from ._gaussian import Gaussian


@fused
def _sample(
    be: Backend, key: Array, *parameters: Array, shape: Shape, dtype_name: str
) -> tuple[Array, Array]:
    mean, std, low, high = broadcast_all(be, (*shape, *parameters[0].shape), *parameters)
    uniforms = cast_to(be, draw(be, key, shape=tuple(mean.shape), form=UNIFORM), mean.dtype)
    x, log_densities = truncated_sample(be, mean, std, low, high, uniforms)
    return rounded_inside(be, x, low, high, dtype_name), be.sum_last(log_densities)


@fused
def _log_prob(be: Backend, x: Array, mean: Array, std: Array, low: Array, high: Array) -> Array:
    arrays = broadcast_all(be, x.shape, mean, std, x, low, high)
    return be.sum_last(truncated_log_density(be, *arrays)[0])


@fused
def _entropy(be: Backend, *parameters: Array) -> Array:
    return be.sum_last(truncated_entropy(be, *parameters)[0])


@fused
def _kl(be: Backend, *parameters: Array) -> Array:
    return be.sum_last(truncated_kl(be, *parameters))


@fused
def _mode(be: Backend, mean: Array, low: Array, high: Array, *, dtype_name: str) -> Array:
    return rounded_inside(be, clamp(be, mean, low, high), low, high, dtype_name)


@tree_node
class TruncatedGaussian(Gaussian[ArrayT], Bounded[ArrayT]):
    """Independent Gaussians, each conditioned on lying in ``[low, high]``.

    Unlike clipping, that puts no mass on the bounds. With `pdf` and `cdf` those of the Gaussian,
    each dimension has the density::

        p(x) = pdf(x) / (cdf(high) - cdf(low))

    Log-densities, entropy and KL sum over the last axis. The density is integrated outwards from
    its mode, so the mean may lie any number of standard deviations outside the bounds. No draw is
    rejected: each is a smooth function of the parameters and of one uniform number.

    Gradients: `mean`, `std`, `low` and `high` carry gradient, through draws too unless
    ``reparameterize=False``. The actions `x` of `log_prob` carry gradient as well.

    Parameters
    ----------
    mean : array (..., D)
        The Gaussian's mean before truncation, in each of the action's `D` dimensions.
    std : float, or array (D,) or (..., D)
        Its standard deviation, which must be positive. This is not the logarithm.
    low : float, or array (D,) or (..., D), default -1.0
        The lower bounds, which must be finite.
    high : float, or array (D,) or (..., D), default 1.0
        The upper bounds, which must be finite and above `low`.

    Examples
    --------
    >>> policy = rlcore.distributions.TruncatedGaussian([50.0], 0.5)
    >>> action, log_prob = policy.sample_and_log_prob(rlcore.random.key(0))
    >>> bool(0.9 < action[0] < 1), bool(np.isfinite(log_prob))
    (True, True)
    """

    _child_names = ("_mean", "_std", "_low", "_high")
    _parameter_names = ("mean", "std", "low", "high")

    def __init__(
        self, mean: ArrayT, std: ArrayLike, *, low: ArrayLike = -1.0, high: ArrayLike = 1.0
    ) -> None:
        be = resolve(mean, std, low, high)
        self._set_mean_and_std(be, mean, std)
        self._set_bounds(be, low, high)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their log-densities too.

        With `reparameterize`, the log-densities are of the draws before rounding, so they estimate
        the entropy even if all draws round to a bound. Without it, they equal `log_prob` exactly.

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
        key = single_key(be, rng)
        x, log_prob = _sample(be, key, *self._parameters(be), shape=shape, dtype_name=self._dtype)
        if reparameterize:
            return x, log_prob
        x = be.stop_gradient(x)
        return x, self.log_prob(x)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density of actions, which is ``-inf`` outside the bounds.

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
        """Return the differential entropy of the truncated distribution.

        With ``z = (x - mean) / std``, ``mass = cdf(high) - cdf(low)`` and `E` the mean over `x`::

            log(sqrt(2 * pi) * std * mass) + E[z**2] / 2

        Returns
        -------
        entropy : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be = resolve(self._mean)
        return _entropy(be, *self._parameters(be))

    def kl(self, other: "TruncatedGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``.

        With `z` and `mass` as in `entropy`, and `E` the mean over `x` under this distribution::

            log(other.std * other.mass / (std * mass)) + E[other.z**2 - z**2] / 2

        The bounds must be equal. Other bounds raise, or give NaN where values cannot be checked.

        Gradients: the means and standard deviations of both distributions carry gradient. That of
        the shared bounds goes to this distribution's.

        Parameters
        ----------
        other : TruncatedGaussian
            Its batch must have as many axes as this one's. An axis of length 1 on either side
            broadcasts.

        Returns
        -------
        kl : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be, parameters = self._both_parameters(other, TruncatedGaussian)
        bounds = [be.asarray(x, parameters[0].dtype) for x in (self._low, self._high)]
        return self._within_same_bounds(be, other, _kl(be, *parameters, *bounds))

    def mode(self) -> ArrayT:
        """Return the likeliest action, which is the mean clipped to the bounds.

        Returns
        -------
        actions : array (*batch_shape, D)
            One vector of `D` dimensions for each distribution.
        """
        be = resolve(self._mean)
        mean, _, low, high = self._parameters(be)
        return _mode(be, mean, low, high, dtype_name=self._dtype)
