"""Losses on errors. None is reduced over the batch."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, frozen
from .._compile import fused
from .._primitives.regression import huber, quantile_losses


@fused
def _huber(be: Backend, x: Array, delta: Array) -> Array:
    return huber(be, x, delta)[0]


def huber_loss(x: ArrayT, delta: ArrayLike = 1.0) -> ArrayT:
    """Return ``x**2 / 2`` where ``abs(x) <= delta``, and ``delta * (abs(x) - delta / 2)`` beyond.

    Parameters
    ----------
    x
        Errors of any shape, such as TD errors. They carry gradient.
    delta
        A scalar of at least 0, which may be traced.

    Returns
    -------
    loss
        Shaped like `x`.

    Examples
    --------
    >>> rlcore.losses.huber_loss([-3.0, 0.5])
    array([2.5  , 0.125], dtype=float32)
    """
    be = resolve(x, delta)
    (errors,) = _checks.floats(be, x=x)
    return _huber(be, errors, _checks.setting(be, "delta", delta, errors.dtype, allow_bool=False))


def l2_loss(predictions: ArrayT, targets: ArrayLike = None) -> ArrayT:
    """Return ``(predictions - targets)**2 / 2``.

    Parameters
    ----------
    predictions, targets
        Of any one shape. Both carry gradient. `targets` defaults to 0.

    Returns
    -------
    loss
        Shaped like `predictions`.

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
    _, targets = _checks.like_first(be, predictions=predictions, targets=targets)
    return targets - predictions


def expectile_loss(predictions: ArrayT, targets: ArrayLike, expectile: ArrayLike) -> ArrayT:
    """Return the value loss of implicit Q-learning (Kostrikov et al. 2022).

    With ``u = targets - predictions``, it is ``expectile * u**2`` where `u` is positive, and
    ``(1 - expectile) * u**2`` elsewhere.

    Parameters
    ----------
    predictions, targets
        Of any one shape. Both carry gradient.
    expectile
        A scalar in ``[0, 1]``, which may be traced. 0.5 gives `l2_loss`.

    Returns
    -------
    loss
        Shaped like `predictions`.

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
def _quantile_loss(
    be: Backend, quantiles: Array, taus: Array, targets: Array, kappa: Array
) -> Array:
    only_action = be.full(quantiles.shape[:-1], 0, be.index)
    (losses,) = quantile_losses(be, quantiles[..., None], only_action, taus, targets, kappa)
    return be.sum_last(losses)


def check_taus(
    be: Backend, name: str, taus: ArrayLike, like: Array, shape: tuple[int, ...]
) -> Array:
    """Return quantile levels of `shape`, or of its last axis alone."""
    taus = _checks.setting(be, name, taus, like.dtype, 0, 1, shape=None)
    return _checks.row_or_broadcast(be, name, taus, shape)


def quantile_regression_loss(
    dist_src: ArrayT,
    tau_src: ArrayLike,
    dist_target: ArrayLike,
    huber_param: ArrayLike = 0.0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the quantile loss, summed over sources and averaged over targets (Dabney et al. 2018).

    With ``u = dist_target[j] - dist_src[i]``, a pair costs ``abs(tau_src[i] - (u < 0)) * abs(u)``.

    Parameters
    ----------
    dist_src
        Predicted quantiles, of shape ``(..., N)``. They carry gradient.
    tau_src
        Their levels, of shape ``(N,)`` or ``(..., N)``.
    dist_target
        Samples of the target, of shape ``(..., M)``.
    huber_param
        If positive, `huber_loss` with this `delta` replaces ``abs(u)``.
    stop_target_gradients
        If False, `dist_target` carries gradient too.

    Returns
    -------
    loss
        Shape ``(...)``.

    Examples
    --------
    >>> float(rlcore.losses.quantile_regression_loss([0.0], [0.25], [-1.0, 3.0]))
    0.75
    """
    be = resolve(dist_src, tau_src, dist_target, huber_param)
    quantiles, targets = _checks.floats(be, dist_src=dist_src, dist_target=dist_target)
    _checks.classes("dist_src", quantiles)
    taus = check_taus(be, "tau_src", tau_src, quantiles, quantiles.shape)
    num_targets = _checks.classes("dist_target", targets).shape[-1]
    targets = _checks.broadcast(be, "dist_target", targets, (*quantiles.shape[:-1], num_targets))
    kappa = _checks.setting(be, "huber_param", huber_param, quantiles.dtype)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _quantile_loss(be, quantiles, taus, frozen(be, targets, stop), kappa)
