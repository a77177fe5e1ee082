"""One TD error for each window."""

from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, clamp, count_true
from .._compile import fused


def sequence_errors(td_errors: ArrayLike, valid: ArrayLike, *, eta: ArrayLike = 0.9) -> Any:
    """Return ``eta * max + (1 - eta) * mean`` of the sizes of each window's TD errors.

    This is R2D2's priority (Kapturowski et al. 2019), for `update_priorities`.

    Parameters
    ----------
    td_errors
        Time first, ``(T, ...)``. They carry no gradient.
    valid
        Which of them count. The others may hold anything. A window with none gives 0.

    Examples
    --------
    >>> rlcore.replay.sequence_errors([[1.0], [-3.0], [9.0]], [[1], [1], [0]], eta=0.5)
    array([2.5], dtype=float32)
    """
    be = resolve(td_errors, valid, eta)
    (td_errors,) = _checks.floats(be, td_errors=td_errors)
    if td_errors.ndim == 0 or td_errors.shape[0] == 0:
        raise ValueError(
            f"td_errors must have a first axis of at least one step, got {tuple(td_errors.shape)}"
        )
    valid = _checks.flags(be, "valid", valid)
    valid = _checks.broadcast(be, "valid", valid, tuple(td_errors.shape), " like td_errors")
    return _mixed(be, td_errors, valid, _checks.setting(be, "eta", eta, td_errors.dtype, 0, 1))


@fused
def _mixed(be: Backend, td_errors: Array, valid: Array, eta: Array) -> Array:
    xp = be.xp
    sizes = xp.where(valid, abs(td_errors), 0.0)
    mean = xp.sum(sizes, axis=0) / xp.astype(clamp(be, count_true(be, valid, 0), 1), sizes.dtype)
    return be.stop_gradient(eta * xp.max(sizes, axis=0) + (1 - eta) * mean)
