"""The Beta distribution."""

from typing import Any

from rlcore_backends import Array, Backend, Shape, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, broadcast_all, cast_to
from .._compile import fused
from .._keys import gamma_noise, single_key
from .._primitives.beta import beta_entropy, beta_kl, beta_log_density, beta_sample
from ._base import Readable
from ._continuous import Bounded, rounded_inside

#: How near a draw may come to a bound of 0, by dtype, so that its log-density's slope is finite.
_NEAREST = {"float16": 2.0**-24, "bfloat16": 1e-30, "float32": 1e-30, "float64": 1e-300}


@fused
def _sample(be: Backend, key: Array, *parameters: Array, shape: Shape, dtype_name: str) -> Array:
    shape, dtype = (*shape, *parameters[0].shape), parameters[0].dtype
    noise = gamma_noise(be, key, (2, *shape), dtype)
    epsilon = be.full((), float(be.xp.finfo(be.dtype(dtype_name)).eps), dtype)
    margins = epsilon, be.full((), _NEAREST[dtype_name], dtype)
    (x,) = beta_sample(be, *broadcast_all(be, shape, *parameters), *noise, *margins)
    return cast_to(be, x, be.dtype(dtype_name))


@fused
def _log_prob(be: Backend, x: Array, alpha: Array, beta: Array, low: Array, high: Array) -> Array:
    arrays = broadcast_all(be, x.shape, alpha, beta, x, low, high)
    return be.sum_last(beta_log_density(be, *arrays)[0])


@fused
def _entropy(be: Backend, *parameters: Array) -> Array:
    return be.sum_last(beta_entropy(be, *parameters)[0])


@fused
def _kl(be: Backend, *parameters: Array) -> Array:
    return be.sum_last(beta_kl(be, *parameters)[0])


def _between(be: Backend, share: Array, low: Array, high: Array, dtype_name: str) -> Array:
    x = be.xp.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return rounded_inside(be, x, low, high, dtype_name)


@fused
def _mean(
    be: Backend, alpha: Array, beta: Array, low: Array, high: Array, *, dtype_name: str
) -> Array:
    return _between(be, alpha / (alpha + beta), low, high, dtype_name)


@fused
def _mode(
    be: Backend, alpha: Array, beta: Array, low: Array, high: Array, *, dtype_name: str
) -> Array:
    xp, is_flat = be.xp, (alpha == 1) & (beta == 1)
    on_bound = (alpha <= 1) | (beta <= 1)
    inside = (alpha - 1) / xp.where(on_bound, 1.0, (alpha - 1) + (beta - 1))
    share = xp.where(on_bound, xp.astype(alpha > beta, alpha.dtype) + 0 * (alpha + beta), inside)
    return _between(be, xp.where(is_flat, 0.5, share), low, high, dtype_name)


@tree_node
class Beta(Bounded[ArrayT]):
    """Independent Beta distributions on ``[low, high]`` (Chou et al. 2017).

    With ``y = (x - low) / (high - low)``, the density is proportional to
    ``y**(alpha - 1) * (1 - y)**(beta - 1)``. Log-densities, entropy and KL sum over the last axis.
    Draws never lie on a bound, so their log-densities are finite.

    Parameters
    ----------
    alpha
        Positive, of shape ``(..., D)``. It carries gradient, through draws too.
    beta
        Positive: a scalar, or of shape ``(D,)`` or ``(..., D)``. It carries gradient too.
    low, high
        Finite: scalars, or of shape ``(D,)`` or ``(..., D)``.

    Examples
    --------
    >>> rlcore.distributions.Beta([2.0, 4.0], 2.0, low=-2.0, high=2.0).mode()
    array([0., 1.], dtype=float32)
    """

    _child_names = ("_alpha", "_beta", "_low", "_high")
    _parameter_names = ("alpha", "beta", "low", "high")

    def __init__(
        self, alpha: ArrayT, beta: ArrayLike, *, low: ArrayLike = 0.0, high: ArrayLike = 1.0
    ) -> None:
        be = resolve(alpha, beta, low, high)
        self._set_up(be, alpha, beta)
        dtype = _checks.working_dtype(be, alpha, beta)
        self._alpha = _checks.setting(be, "alpha", alpha, dtype, positive=True, shape=None)
        _checks.classes("alpha", self._alpha)
        beta = _checks.setting(be, "beta", beta, dtype, positive=True, shape=None)
        self._beta = self._per_dimension(be, "beta", beta)
        self._set_bounds(be, low, high, finite_width=True)

    @Readable
    def alpha(self) -> ArrayT:
        """The concentration that draws actions towards `high`, of shape ``(..., D)``."""
        return self._alpha

    @Readable
    def beta(self) -> ArrayT:
        """The concentration that draws actions towards `low`, of shape ``(..., D)``."""
        return self._beta

    @Readable
    def mean(self) -> ArrayT:
        """The mean action, of shape ``(..., D)``."""
        be = resolve(self._alpha)
        return _mean(be, *self._parameters(be), dtype_name=self._dtype)

    def _draw(self, rng: Any, shape: int | Shape) -> ArrayT:
        be, shape = resolve(self._alpha, rng), _checks.dimensions("shape", shape)
        key = single_key(be, rng)
        return _sample(be, key, *self._parameters(be), shape=shape, dtype_name=self._dtype)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their log-densities too."""
        x = self.sample(rng, shape, reparameterize=reparameterize)
        return x, self.log_prob(x)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density at `x`: its limit on a bound, and ``-inf`` outside the bounds."""
        be = resolve(self._alpha, x)
        return _log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Return the differential entropy."""
        be = resolve(self._alpha)
        return _entropy(be, *self._parameters(be))

    def kl(self, other: "Beta[Any]") -> ArrayT:
        """Return ``KL(self || other)``, for equal bounds."""
        be, parameters = self._both_parameters(other, Beta)
        return self._within_same_bounds(be, other, _kl(be, *parameters))

    def mode(self) -> ArrayT:
        """Return the likeliest action.

        Unless both parameters exceed 1, that is `high` if `alpha` is the larger, and otherwise
        `low`. For the uniform distribution it is the middle.
        """
        be = resolve(self._alpha)
        return _mode(be, *self._parameters(be), dtype_name=self._dtype)
