"""One TD error for each window."""

from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, clamp, count_true
from .._compile import fused


def sequence_errors(td_errors: ArrayLike, valid: ArrayLike, *, eta: ArrayLike = 0.9) -> Any:
    """Reduce each window's TD errors to one, for R2D2's priorities (Kapturowski et al. 2019).

    Over the valid steps of a window::

        error = eta * max(abs(td_errors)) + (1 - eta) * mean(abs(td_errors))

    Gradients: none. The result is detached from `td_errors` and `eta`.

    Parameters
    ----------
    td_errors : array (T, ...)
        The TD errors of `T` steps of each window, time first. `T` is at least 1.
    valid : bool array (T, ...)
        Which steps count, such as ``windows.valid[burn_in:]``. The others may hold anything.
    eta : float, default 0.9
        The weight of the maximum, from 0 to 1.

    Returns
    -------
    errors : array (...)
        One for each window, to pass to `update_priorities`. It is 0 if no step is valid.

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
    return _max_and_mean(
        be, td_errors, valid, _checks.setting(be, "eta", eta, td_errors.dtype, 0, 1)
    )


@fused
def _max_and_mean(be: Backend, td_errors: Array, valid: Array, eta: Array) -> Array:
    xp = be.xp
    sizes = xp.where(valid, abs(td_errors), 0.0)
    mean = xp.sum(sizes, axis=0) / xp.astype(clamp(be, count_true(be, valid, 0), 1), sizes.dtype)
    return be.stop_gradient(eta * xp.max(sizes, axis=0) + (1 - eta) * mean)
