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
    """Return the Huber loss, which is quadratic for small errors and linear for large ones.

    It is ``x**2 / 2`` where ``abs(x) <= delta``, and ``delta * (abs(x) - delta / 2)`` beyond.

    Gradients: `x` and `delta` carry gradient. That of `x` is `x` clipped to plus or minus `delta`.

    Parameters
    ----------
    x : array (...)
        Errors of any shape, such as TD errors.
    delta : float, default 1.0
        Where the loss turns linear, at least 0.

    Returns
    -------
    losses : array (...)
        One for each entry. Nothing is reduced.

    Examples
    --------
    >>> rlcore.losses.huber_loss([-3.0, 0.5])
    array([2.5  , 0.125], dtype=float32)
    """
    be = resolve(x, delta)
    (errors,) = _checks.floats(be, x=x)
    return _huber(be, errors, _checks.setting(be, "delta", delta, errors.dtype, allow_bool=False))


def l2_loss(predictions: ArrayT, targets: ArrayLike = None) -> ArrayT:
    """Return half of the squared error, ``(predictions - targets)**2 / 2``.

    Gradients: `predictions` and `targets` both carry gradient. Stop that of a target yourself.

    Parameters
    ----------
    predictions : array (...)
        Of any shape.
    targets : array (...), default None
        Without them, `predictions` are the errors themselves, such as TD errors.

    Returns
    -------
    losses : array (...)
        One for each entry. Nothing is reduced.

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

    Gradients: `predictions`, `targets` and `expectile` all carry gradient. Stop that of a target
    yourself.

    Parameters
    ----------
    predictions, targets : array (...)
        Of any one shape. In implicit Q-learning, state values and the target network's Q values.
    expectile : float
        In ``[0, 1]``. 0.5 gives `l2_loss`, and higher values pull towards the highest targets.

    Returns
    -------
    losses : array (...)
        One for each entry. Nothing is reduced.

    Examples
    --------
    >>> rlcore.losses.expectile_loss([0.0, 0.0], [2.0, -2.0], expectile=0.75)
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
    """Return the loss of predicted quantiles against samples of a target (Dabney et al. 2018).

    Each quantile is compared with each sample::

        u[i, j] = dist_target[j] - dist_src[i]
        loss = sum over i of mean over j of abs(tau_src[i] - (u < 0)) * abs(u)

    With kernels, an eager call on NumPy, CuPy or Torch never holds the ``N * M`` errors of all
    pairs. It does under JAX, a compiler or `torch.func`, for a second derivative, and when the
    targets, the levels or `huber_param` carry gradient.

    Gradients: `dist_src`, `tau_src` and `huber_param` carry gradient. With
    ``stop_target_gradients=False``, `dist_target` does too.

    Parameters
    ----------
    dist_src : array (..., N)
        `N` predicted quantiles. The leading axes are batch axes.
    tau_src : array (N,) or (..., N)
        Their levels, in ``[0, 1]``.
    dist_target : array (..., M)
        `M` samples or quantiles of the target.
    huber_param : float, default 0.0
        If positive, ``huber_loss(u, huber_param)`` replaces ``abs(u)``. As in rlax, it is not
        divided by `huber_param`.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.

    Returns
    -------
    losses : array (...)
        One for each distribution. The batch is not reduced.

    Examples
    --------
    >>> float(rlcore.losses.quantile_regression_loss([0.0], [0.25], dist_target=[-1.0, 3.0]))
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
