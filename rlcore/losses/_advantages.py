"""Centring and scaling advantages. No result carries gradient."""

import math

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp
from .._compile import fused
from .._reduce import check_valid, zero_invalid

# Values are first divided by this power of two, which is exact. Dividing by 2 keeps the difference
# of two huge values finite. A further 8 keeps the reciprocal of that difference from being so small
# that XLA flushes it to 0.
_HEADROOM = 16


def _check_finite(be: Backend, name: str, x: ArrayLike, valid: ArrayLike) -> tuple[Array, Array]:
    """Return `x` and `valid` as arrays. One NaN would spread to all that share a mean with it."""
    (x,) = _checks.floats(be, **{name: x})
    valid = check_valid(be, valid, x.shape)
    known_x = be.known(x)
    known_valid = np.True_ if valid is None else be.known(valid)
    if known_x is not None and known_valid is not None:
        good = np.isfinite(known_x) | ~known_valid
        _checks.require(name, known_x, good, "finite, or left out with valid=")
    return x, valid


def _flatten(be: Backend, x: Array, valid: Array) -> tuple[Array, Array]:
    return be.xp.reshape(x, (-1,)), None if valid is None else be.xp.reshape(valid, (-1,))


def _deviations(be: Backend, x: Array, valid: Array) -> tuple[Array, Array]:
    """Return the valid entries minus their mean along the last axis, and their number."""
    xp = be.xp
    if valid is None:
        count = be.full((), x.shape[-1], x.dtype)
        valid_x = x
    else:
        count = be.sum_last(xp.astype(valid, x.dtype), keepdims=True)
        valid_x = xp.where(valid, x, -math.inf)
    # The mean of equal entries may differ from them by rounding. Subtracting the largest entry
    # first makes their deviations exactly 0.
    x = zero_invalid(be, valid, x - xp.max(valid_x, axis=-1, keepdims=True))
    mean = be.sum_last(x / count, keepdims=True)
    return zero_invalid(be, valid, x - mean), count


def _std(be: Backend, deviations: Array, count: Array, ddof: int) -> Array:
    """Squares overflow from 1e19 on in float32, so they are taken in units of the largest entry."""
    xp = be.xp
    unit = xp.max(xp.abs(deviations), axis=-1, keepdims=True)
    squares = (deviations / xp.where(unit == 0, 1.0, unit)) ** 2
    variance = be.sum_last(squares, keepdims=True) / clamp(be, count - ddof, 1.0)
    return unit * xp.sqrt(variance)


@fused
def _standardize(
    be: Backend, x: Array, valid: Array, eps: Array, *, scale: str, ddof: int
) -> Array:
    """Centre each row, and divide by the standard deviation of its "group" or of the "batch"."""
    x = be.stop_gradient(x) / _HEADROOM
    deviations, count = _deviations(be, x, valid)
    if scale == "none":
        return deviations * _HEADROOM
    if scale == "group":
        std = _std(be, deviations, count, ddof)
    else:
        batch_deviations, batch_count = _deviations(be, *_flatten(be, x, valid))
        std = _std(be, batch_deviations, batch_count, ddof)
    divisor = std + eps / _HEADROOM
    return zero_invalid(be, valid, deviations / be.xp.where(divisor == 0, 1.0, divisor))


def normalize_advantages(
    advantages: ArrayT, *, valid: ArrayLike = None, ddof: int = 1, eps: float = 1e-8
) -> ArrayT:
    """Return ``(advantages - mean) / (std + eps)`` over all valid entries, without gradient.

    Equal advantages, or a single one, give exactly 0.

    Parameters
    ----------
    advantages
        Any shape. Those that are valid must be finite.
    valid
        Of the same shape. The other entries may hold anything, and give 0.
    ddof
        The variance is the sum of squares over ``count - ddof``.

    Returns
    -------
    normalized
        Shaped like `advantages`.

    Examples
    --------
    >>> rlcore.losses.normalize_advantages([1.0, 3.0, 99.0], valid=[1, 1, 0], ddof=0)
    array([-1.,  1.,  0.], dtype=float32)
    """
    be = resolve(advantages, valid)
    ddof = _checks.count("ddof", ddof, 0)
    x, valid = _check_finite(be, "advantages", advantages, valid)
    epsilon = _checks.setting(be, "eps", _checks.number("eps", eps), x.dtype)
    if 0 in x.shape:
        return x
    with be.scope():
        flat_x, flat_valid = _flatten(be, x, valid)
        normalized = _standardize(be, flat_x, flat_valid, epsilon, scale="group", ddof=ddof)
        return be.xp.reshape(normalized, x.shape)


def group_advantages(
    rewards: ArrayT,
    *,
    scale: bool | str = True,
    ddof: int = 1,
    eps: float = 1e-4,
    valid: ArrayLike = None,
) -> ArrayT:
    """Return each reward minus its group's mean, over ``std + eps``, without gradient.

    A group of equal rewards gives exactly 0.

    Parameters
    ----------
    rewards
        Shape ``(..., group)``. Those that are valid must be finite.
    scale
        True or "group" takes `std` over each group (Shao et al. 2024), and "batch" over all the
        rewards. False or "none" divides by nothing.
    ddof
        The variance is the sum of squares over ``count - ddof``.
    valid
        Of the same shape: False for a completion with no reward, as when its grader failed. That
        reward may hold anything, counts in no mean or `std`, and gives 0.

    Returns
    -------
    advantages
        Shaped like `rewards`.

    Examples
    --------
    >>> rlcore.losses.group_advantages([[0.0, 1.0], [0.7, 0.7]], scale=False)
    array([[-0.5,  0.5],
           [ 0. ,  0. ]], dtype=float32)
    """
    be = resolve(rewards, valid)
    ddof = _checks.count("ddof", ddof, 0)
    if isinstance(scale, str):
        _checks.choice("scale", scale, ("group", "batch", "none"))
    else:
        scale = "group" if _checks.switch("scale", scale) else "none"
    x, valid = _check_finite(be, "rewards", rewards, valid)
    epsilon = _checks.setting(be, "eps", _checks.number("eps", eps), x.dtype)
    if 0 in _checks.classes("rewards", x).shape:
        return x
    return _standardize(be, x, valid, epsilon, scale=scale, ddof=ddof)
