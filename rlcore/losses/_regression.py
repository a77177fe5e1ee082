"""Losses on errors. None is reduced over the batch."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, frozen, magnitude
from .._compile import fused


@fused
def _huber(be: Backend, x: Array, delta: Array) -> Array:
    size = magnitude(be, x)
    inner = be.xp.where(size <= delta, size, delta)
    return inner * (size - 0.5 * inner)


def huber_loss(x: ArrayT, delta: ArrayLike = 1.0) -> ArrayT:
    """Return ``x**2 / 2`` where ``abs(x) <= delta``, and ``delta * (abs(x) - delta / 2)`` beyond.

    Examples
    --------
    >>> rlcore.losses.huber_loss([-3.0, 0.5])
    array([2.5  , 0.125], dtype=float32)
    """
    be = resolve(x, delta)
    (errors,) = _checks.floats(be, x=x)
    return _huber(be, errors, _checks.setting(be, "delta", delta, errors.dtype, allow_bool=False))


def l2_loss(predictions: ArrayT, targets: ArrayLike = None) -> ArrayT:
    """Return ``(predictions - targets)**2 / 2``. Both carry gradient; `targets` defaults to 0.

    Examples
    --------
    >>> rlcore.losses.l2_loss([3.0], [1.0])
    array([2.], dtype=float32)
    """
    be = resolve(predictions, targets)
    with be.scope():
        if targets is None:
            (errors,) = _checks.floats(be, predictions=predictions)
        else:
            errors = _errors(be, predictions, targets)
        return 0.5 * errors * errors


def _errors(be: Backend, predictions: ArrayLike, targets: ArrayLike) -> Array:
    predictions, targets = _checks.floats(be, predictions=predictions, targets=targets)
    _checks.same_shape(predictions=predictions, targets=targets)
    return targets - predictions


def expectile_loss(predictions: ArrayT, targets: ArrayLike, expectile: ArrayLike) -> ArrayT:
    """Return the squared error times `expectile` below the target, and its complement above.

    This is the value loss of implicit Q-learning (Kostrikov et al. 2022).

    Examples
    --------
    >>> rlcore.losses.expectile_loss([0.0, 0.0], [2.0, -2.0], 0.75)
    array([3., 1.], dtype=float32)
    """
    be = resolve(predictions, targets, expectile)
    with be.scope():
        errors = _errors(be, predictions, targets)
        expectile = _checks.setting(be, "expectile", expectile, errors.dtype, 0, 1)
        return be.xp.where(errors > 0, expectile, 1 - expectile) * errors * errors


@fused
def pinball(be: Backend, source: Array, taus: Array, target: Array, kappa: Array) -> Array:
    xp = be.xp
    errors = target[..., None, :] - source[..., None]
    taus = taus[..., None]
    size = xp.where(kappa == 0, xp.abs(errors), _huber(be, errors, kappa))
    count = target.shape[-1]  # divides the weights, as a sum may overflow where the mean does not
    return xp.sum(xp.where(errors < 0, (1 - taus) / count, taus / count) * size, axis=(-2, -1))


def read_taus(
    be: Backend, name: str, taus: ArrayLike, like: Array, shape: tuple[int, ...]
) -> Array:
    """Return quantile levels of `shape`, or of its last axis alone."""
    taus = _checks.setting(be, name, taus, like.dtype, 0, 1, shape=None)
    return _checks.has_shape(name, taus, shape[-1:] if taus.ndim == 1 else shape)


def quantile_regression_loss(
    dist_src: ArrayT,
    tau_src: ArrayLike,
    dist_target: ArrayLike,
    huber_param: ArrayLike = 0.0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the quantile loss, summed over sources and averaged over targets (Dabney et al. 2018).

    Parameters
    ----------
    dist_src
        Predicted quantiles, of shape ``(..., N)``.
    tau_src
        Their levels, of shape ``(N,)`` or ``(..., N)``.
    dist_target
        Samples of the target, of shape ``(..., M)``.
    huber_param
        If positive, errors go through `huber_loss` with this `delta`.

    Examples
    --------
    >>> float(rlcore.losses.quantile_regression_loss([0.0], [0.25], [-1.0, 3.0]))
    0.75
    """
    be = resolve(dist_src, tau_src, dist_target, huber_param)
    source, target = _checks.floats(be, dist_src=dist_src, dist_target=dist_target)
    taus = read_taus(be, "tau_src", tau_src, source, _checks.classes("dist_src", source).shape)
    samples = _checks.classes("dist_target", target).shape[-1]
    _checks.has_shape("dist_target", target, (*source.shape[:-1], samples))
    kappa = _checks.setting(be, "huber_param", huber_param, source.dtype)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return pinball(be, source, taus, frozen(be, target, stop), kappa)
