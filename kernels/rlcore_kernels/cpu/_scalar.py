"""The CPU's side of the kernels in `common`, whose `_scalar.pyi` describes these names."""

import functools
from math import log, log1p
from typing import Any

import numpy as np

from ..threads import in_parallel
from . import _math
from ._jit import Jitted, inlined
from ._jit import compiled as loop
from ._jit import inlined as helper
from ._vector import convert, lane

__all__ = [
    "HALF", "INF", "NAN", "ONE", "ZERO", "entries", "exp", "helper", "items", "log", "log1p",
    "loop", "over_items", "real", "span", "summing_helper",
]  # fmt: skip

ZERO, HALF, ONE, INF, NAN = map(np.float32, (0, 0.5, 1, np.inf, np.nan))

summing_helper = functools.partial(inlined, fastmath={"reassoc"})


def over_items(
    stream: None, function: Jitted, count: int, nanoseconds: float, arrays: Any, *sizes: int
) -> None:
    in_parallel(function, count, nanoseconds, *map(np.ndarray.ravel, arrays), *sizes)


@inlined
def items(start: int, stop: int) -> range:
    return range(start, stop)


@inlined
def span(start: int, stop: int) -> range:
    return range(np.uint64(start), np.uint64(stop))  # a signed index is checked for wrapping round


entries = span


@inlined
def exp(x: Any) -> Any:
    """LLVM keeps only the lane that is used. Unlike libm's function, that can be vectorised."""
    return lane(_math.exp(convert(x, type(x))), 0)


@inlined
def real(array: Any, value: Any) -> Any:
    return array.dtype.type(value)
