"""Sums and means over the entries that count."""

import math
from typing import Any

from rlcore_backends import Array, Backend, Shape

from . import _checks
from ._array_ops import ArrayLike, along, count_true

# A sum may overflow where the mean does not. Scaling its terms by a power of two rounds nothing.
_SHRINK = 2.0**-24


def read_reduction(reduction: Any) -> str:
    return _checks.choice("reduction", reduction, ("mean", "sum", "none", None)) or "none"


def read_valid(be: Backend, valid: ArrayLike, shape: Shape) -> Array:
    if valid is None:
        return None
    return _checks.has_shape("valid", _checks.flags(be, "valid", valid), shape)


def only(be: Backend, valid: Array, x: Array) -> Array:
    """Put 0 wherever `valid` does not hold. Done to inputs, it keeps NaN out of gradients."""
    return x if valid is None else be.xp.where(along(be, valid, x), x, 0)


def count_valid(be: Backend, valid: Array, like: Array, axis: int | None = None) -> Array:
    """Return how many entries count, as a divisor: 1 if there is none."""
    count = be.xp.astype(be.asarray(count_true(be, valid, axis)), like.dtype)
    return be.xp.where(count == 0, 1.0, count)


def reduce(be: Backend, x: Array, valid: Array, reduction: str) -> Array:
    x = only(be, valid, x)
    if reduction == "none":
        return x
    if reduction == "sum":
        return be.xp.sum(x)
    count = max(math.prod(x.shape), 1) if valid is None else count_valid(be, valid, x)
    return be.xp.sum(x * _SHRINK) / (count * _SHRINK)
