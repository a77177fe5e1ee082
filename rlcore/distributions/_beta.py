"""The Beta distribution."""

from typing import Any

from rlcore_backends import Array, Backend, Shape, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, broadcast_all, cast_to
from .._compile import fused
from .._keys import gamma_noise, single_key
from .._primitives.beta import beta_entropy, beta_kl, beta_log_density, beta_sample
from ._base import OverridableProperty
from ._continuous import Bounded, rounded_inside

#: By dtype, the least distance of a draw from a bound of 0. It keeps the gradient of the draw's
#: log-density finite.
_MIN_DISTANCE = {"float16": 2.0**-24, "bfloat16": 1e-30, "float32": 1e-30, "float64": 1e-300}


@fused
def _sample(be: Backend, key: Array, *parameters: Array, shape: Shape, dtype_name: str) -> Array:
    shape, dtype = (*shape, *parameters[0].shape), parameters[0].dtype
    noise = gamma_noise(be, key, (2, *shape), dtype)
    epsilon = be.full((), float(be.xp.finfo(be.dtype(dtype_name)).eps), dtype)
    margins = epsilon, be.full((), _MIN_DISTANCE[dtype_name], dtype)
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


def _interpolate(be: Backend, share: Array, low: Array, high: Array, dtype_name: str) -> Array:
    """Return the action that lies `share` of the way from `low` to `high`.

    It is measured from the nearer bound, so that shares of 0 and 1 give the bounds exactly.
    """
    x = be.xp.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return rounded_inside(be, x, low, high, dtype_name)


@fused
def _mean(
    be: Backend, alpha: Array, beta: Array, low: Array, high: Array, *, dtype_name: str
) -> Array:
    return _interpolate(be, alpha / (alpha + beta), low, high, dtype_name)


@fused
def _mode(
    be: Backend, alpha: Array, beta: Array, low: Array, high: Array, *, dtype_name: str
) -> Array:
    xp, is_flat = be.xp, (alpha == 1) & (beta == 1)
    on_bound = (alpha <= 1) | (beta <= 1)
    inside = (alpha - 1) / xp.where(on_bound, 1.0, (alpha - 1) + (beta - 1))
    share = xp.where(on_bound, xp.astype(alpha > beta, alpha.dtype) + 0 * (alpha + beta), inside)
    return _interpolate(be, xp.where(is_flat, 0.5, share), low, high, dtype_name)


@tree_node
class Beta(Bounded[ArrayT]):
    """Independent Beta distributions on ``[low, high]`` (Chou et al. 2017).

    With ``y = (x - low) / (high - low)`` and `B` the beta function, each dimension has the
    density::

        p(x) = y**(alpha - 1) * (1 - y)**(beta - 1) / (B(alpha, beta) * (high - low))

    Log-densities, entropy and KL sum over the last axis. No draw is rejected: each comes from a
    fitted gamma quantile, whose distribution function is right to 1e-6. Draws never lie on a bound,
    so their log-densities are finite.

    With a concentration far below 1, much of the mass is nearer to a bound than the dtype can
    resolve. Those draws pile up beside the bound, and their log-densities no longer estimate the
    entropy.

    Gradients: `alpha`, `beta`, `low` and `high` carry gradient, through draws too unless
    ``reparameterize=False``. The actions `x` of `log_prob` carry gradient as well.

    Parameters
    ----------
    alpha : array (..., D)
        The positive concentration that pulls actions towards `high`, in each of the action's `D`
        dimensions. Policies usually take ``1 + softplus(output)``, which gives a single peak.
    beta : float, or array (D,) or (..., D)
        The positive concentration that pulls actions towards `low`.
    low : float, or array (D,) or (..., D), default 0.0
        The lower bounds, which must be finite.
    high : float, or array (D,) or (..., D), default 1.0
        The upper bounds, which must be finite and above `low`.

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

    @OverridableProperty
    def alpha(self) -> ArrayT:
        """The concentration that pulls actions towards `high`, of shape ``(..., D)``."""
        return self._alpha

    @OverridableProperty
    def beta(self) -> ArrayT:
        """The concentration that pulls actions towards `low`, of shape ``(..., D)``."""
        return self._beta

    @OverridableProperty
    def mean(self) -> ArrayT:
        """The mean action, ``low + (high - low) * alpha / (alpha + beta)``: shape ``(..., D)``."""
        be = resolve(self._alpha)
        return _mean(be, *self._parameters(be), dtype_name=self._dtype)

    def _draw(self, rng: Any, shape: int | Shape) -> ArrayT:
        be, shape = resolve(self._alpha, rng), _checks.dimensions("shape", shape)
        key = single_key(be, rng)
        return _sample(be, key, *self._parameters(be), shape=shape, dtype_name=self._dtype)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their `log_prob` too.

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
        x = self.sample(rng, shape, reparameterize=reparameterize)
        return x, self.log_prob(x)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-density of actions.

        On a bound it is the limit from inside, which may be infinite. Outside it is ``-inf``.

        Parameters
        ----------
        x : array (..., *batch_shape, D)
            Actions of `D` dimensions, with any extra leading axes.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            Summed over the dimensions.
        """
        be = resolve(self._alpha, x)
        return _log_prob(be, self._check_actions(be, x), *self._parameters(be))

    def entropy(self) -> ArrayT:
        """Return the differential entropy on ``[low, high]``.

        With `a` and `b` the concentrations, `B` the beta function and `psi` the digamma function::

            log(B(a, b)) - (a - 1) * psi(a) - (b - 1) * psi(b) + (a + b - 2) * psi(a + b)
            + log(high - low)

        Returns
        -------
        entropy : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be = resolve(self._alpha)
        return _entropy(be, *self._parameters(be))

    def kl(self, other: "Beta[Any]") -> ArrayT:
        """Return ``KL(self || other)``.

        With `a` and `b` the concentrations of this distribution, and `c` and `d` those of `other`::

            log(B(c, d) / B(a, b)) + (a - c) * psi(a) + (b - d) * psi(b)
            + (c + d - a - b) * psi(a + b)

        The bounds must be equal. Other bounds raise, or give NaN where values cannot be checked.

        Gradients: the concentrations of both distributions carry gradient.

        Parameters
        ----------
        other : Beta
            Its batch must have as many axes as this one's. An axis of length 1 on either side
            broadcasts.

        Returns
        -------
        kl : array (*batch_shape)
            In nats, summed over the action's dimensions.
        """
        be, parameters = self._both_parameters(other, Beta)
        return self._within_same_bounds(be, other, _kl(be, *parameters))

    def mode(self) -> ArrayT:
        """Return the likeliest action.

        If both concentrations exceed 1, it lies ``(alpha - 1) / (alpha + beta - 2)`` of the way
        from `low` to `high`. If both equal 1, it is the middle. In any other case it is `high` if
        `alpha` is the larger, and otherwise `low`.

        Returns
        -------
        actions : array (*batch_shape, D)
            One vector of `D` dimensions for each distribution.
        """
        be = resolve(self._alpha)
        return _mode(be, *self._parameters(be), dtype_name=self._dtype)
