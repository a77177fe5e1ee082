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

    Unlike clipping, that puts no mass on the bounds. The mean may lie any number of deviations
    outside them. Log-densities, entropy and KL sum over the last axis.

    Parameters
    ----------
    mean, std
        Those of the Gaussian before truncation, as for `DiagonalGaussian`. Both carry gradient,
        through draws too.
    low, high
        Finite: scalars, or of shape ``(D,)`` or ``(..., D)``.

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

        With `reparameterize`, those are of the draws before rounding, so that they estimate the
        entropy even if all draws round to a bound. Without, they are exactly `log_prob`'s.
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
        """Return the log-density at `x`, which is ``-inf`` outside the bounds."""
        be = resolve(self._mean, x)
        return _log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Return the differential entropy."""
        be = resolve(self._mean)
        return _entropy(be, *self._parameters(be))

    def kl(self, other: "TruncatedGaussian[Any]") -> ArrayT:
        """Return ``KL(self || other)``, for equal bounds."""
        be, parameters = self._both_parameters(other, TruncatedGaussian)
        bounds = [be.asarray(x, parameters[0].dtype) for x in (self._low, self._high)]
        return self._within_same_bounds(be, other, _kl(be, *parameters, *bounds))

    def mode(self) -> ArrayT:
        """Return the mean, clipped to the bounds."""
        be = resolve(self._mean)
        mean, _, low, high = self._parameters(be)
        return _mode(be, mean, low, high, dtype_name=self._dtype)
