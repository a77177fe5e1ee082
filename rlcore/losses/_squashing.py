"""Invertible functions that squash values of any size, for a network to predict."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayT, magnitude


def _signed(be: Backend, size: Array, like: Array) -> Array:
    """Give `size` the sign of `like`. Multiplying by ``sign(like)`` would have slope 0 at 0."""
    return be.xp.where(like < 0, -size, size)


def signed_logp1(x: ArrayT) -> ArrayT:
    """Return symlog, ``sign(x) * log(1 + abs(x))`` (Hafner et al. 2023).

    `signed_expm1` is its inverse.

    Gradients: `x` carries gradient. The slope at 0 is 1.

    Parameters
    ----------
    x : array (...)
        Values of any shape, such as returns.

    Returns
    -------
    squashed : array (...)
        With the sign of `x`.

    Examples
    --------
    >>> rlcore.losses.signed_logp1([-1000.0, 0.0, 1.0]).round(2)
    array([-6.91,  0.  ,  0.69], dtype=float32)
    """
    be = resolve(x)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return _signed(be, be.xp.log1p(magnitude(be, values)), values)


def signed_expm1(x: ArrayT) -> ArrayT:
    """Return symexp, ``sign(x) * (exp(abs(x)) - 1)`` (Hafner et al. 2023).

    It is the inverse of `signed_logp1`. In float32 it overflows where ``abs(x)`` exceeds about 88.

    Gradients: `x` carries gradient. The slope at 0 is 1.

    Parameters
    ----------
    x : array (...)
        Squashed values of any shape, such as a network's outputs.

    Returns
    -------
    values : array (...)
        On the original scale.

    Examples
    --------
    >>> rlcore.losses.signed_expm1(rlcore.losses.signed_logp1([-3.0, 0.0])).round(4)
    array([-3.,  0.], dtype=float32)
    """
    be = resolve(x)
    (values,) = _checks.floats(be, x=x)
    with be.scope():
        return _signed(be, be.xp.expm1(magnitude(be, values)), values)


def signed_hyperbolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return the value rescaling of R2D2 and MuZero (Pohlen et al. 2018).

    It is ``sign(x) * (sqrt(abs(x) + 1) - 1) + eps * x``, and `signed_parabolic` is its inverse.

    Gradients: `x` carries gradient. The slope at 0 is ``0.5 + eps``.

    Parameters
    ----------
    x : array (...)
        Values of any shape, such as returns.
    eps : float, default 1e-3
        The slope of the linear term, which keeps the inverse from growing too steep. A Python
        number of at least 0.

    Returns
    -------
    squashed : array (...)
        With the sign of `x`.

    Examples
    --------
    >>> rlcore.losses.signed_hyperbolic([-8.0, 3.0], eps=0)
    array([-2.,  1.], dtype=float32)
    """
    be = resolve(x)
    eps = _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    # (sqrt(a + 1) - 1) is written as a / (sqrt(a + 1) + 1), which keeps its precision near 0.
    with be.scope():
        return values / (be.xp.sqrt(magnitude(be, values) + 1) + 1) + eps * values


def signed_parabolic(x: ArrayT, eps: float = 1e-3) -> ArrayT:
    """Return the inverse of `signed_hyperbolic` (Pohlen et al. 2018).

    It is ``sign(x) * s * (s + 2)``, where ``s >= 0`` solves
    ``eps * s**2 + (1 + 2 * eps) * s = abs(x)``.

    Gradients: `x` carries gradient.

    Parameters
    ----------
    x : array (...)
        Squashed values of any shape, such as a network's outputs.
    eps : float, default 1e-3
        The `eps` given to `signed_hyperbolic`. A Python number of at least 0.

    Returns
    -------
    values : array (...)
        On the original scale.

    Examples
    --------
    >>> rlcore.losses.signed_parabolic([-2.0, 1.0], eps=0)
    array([-8.,  3.], dtype=float32)
    """
    be = resolve(x)
    eps = _checks.number("eps", eps)
    (values,) = _checks.floats(be, x=x)
    # s = sqrt(abs(result) + 1) - 1 solves eps * s**2 + b * s = abs(x). This form of the quadratic
    # formula subtracts nothing, so it keeps its precision for a small `eps`.
    b = 1 + 2 * eps
    with be.scope():
        abs_x = magnitude(be, values)
        s = 2 * abs_x / (b + be.xp.sqrt(b * b + 4 * eps * abs_x))
        return _signed(be, s * (s + 2), values)
