"""Centring and scaling each row of a matrix. A `valid` of None means that all entries are."""

import math

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import HEADROOM

from .._array_ops import clamp
from .._reduce import zero_invalid
from .outputs import like_first


def deviations_and_count(be: Backend, x: Array, valid: Array) -> tuple[Array, Array]:
    """Return the valid entries minus their row's mean, over `HEADROOM`, and their number."""
    xp, x = be.xp, x / HEADROOM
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


def spread(be: Backend, deviations: Array, count: Array, eps: Array, ddof: int) -> Array:
    """Return ``std + eps``, over `HEADROOM` as the deviations are, or 1 where that is 0."""
    xp = be.xp
    # Squares overflow from 1e19 on in float32, so they are taken in units of the largest entry.
    unit = xp.max(xp.abs(deviations), axis=-1, keepdims=True)
    squares = (deviations / xp.where(unit == 0, 1.0, unit)) ** 2
    variance = be.sum_last(squares, keepdims=True) / clamp(be, count - ddof, 1.0)
    total = unit * xp.sqrt(variance) + eps / HEADROOM
    return xp.where(total == 0, 1.0, total)


@primitive(like_first, eager_only=True)
def standardize(
    be: Backend, x: Array, eps: Array, valid: Array = None, *, ddof: int
) -> tuple[Array]:
    """Return ``(x - mean) / (std + eps)`` in each row, and 0 where an entry is not valid."""
    deviations, count = deviations_and_count(be, x, valid)
    return (zero_invalid(be, valid, deviations / spread(be, deviations, count, eps, ddof)),)
