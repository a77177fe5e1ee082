"""Sums and means over the valid entries of a batch. A `valid` of None means that all are."""

import math
from typing import Any

from rlcore_backends import Array, Backend, Shape

from . import _checks
from ._array_ops import ArrayLike, along, count_true

# A sum may overflow where the mean does not. Scaling its terms by a power of two rounds nothing.
_SHRINK = 2.0**-24


def check_reduction(reduction: Any) -> str:
    """Return "mean", "sum" or "none"."""
    return _checks.choice("reduction", reduction, ("mean", "sum", "none", None)) or "none"


def check_valid(be: Backend, valid: ArrayLike, shape: Shape) -> Array:
    if valid is None:
        return None
    return _checks.broadcast(be, "valid", _checks.flags(be, "valid", valid), shape)


def zero_invalid(be: Backend, valid: Array, x: Array) -> Array:
    """Put 0 wherever `valid` is False. Applied to inputs, this keeps NaN out of gradients."""
    return x if valid is None else be.xp.where(along(be, valid, x), x, 0)


def count_valid(be: Backend, valid: Array, like: Array, axis: int | None = None) -> Array:
    """Return the number of valid entries as a divisor: in the dtype of `like`, and at least 1."""
    count = be.xp.astype(be.asarray(count_true(be, valid, axis)), like.dtype)
    return be.xp.where(count == 0, 1.0, count)


def reduce(be: Backend, x: Array, valid: Array, reduction: str) -> Array:
    """Return the "sum" or the "mean" of the valid entries, or with "none" `x` with 0 elsewhere."""
    x = zero_invalid(be, valid, x)
    if reduction == "none":
        return x
    if reduction == "sum":
        return be.sum_last(x) if x.ndim == 1 else be.xp.sum(x)  # `xp.sum` has slow wrappers
    count = max(math.prod(x.shape), 1) if valid is None else count_valid(be, valid, x)
    return be.xp.sum(x * _SHRINK) / (count * _SHRINK)
