"""CUDA's side of the kernels in `common`, whose `_scalar.pyi` describes these names."""

from typing import Any

from ..interface import Stream
from ._groups import thread_number
from ._jit import Jitted, device, launch
from ._math import HALF, INF, NAN, ONE, ZERO, exp, log, log1p, real

__all__ = [
    "HALF", "INF", "NAN", "ONE", "ZERO", "entries", "exp", "helper", "items", "log", "log1p",
    "loop", "over_items", "real", "span", "summing_helper",
]  # fmt: skip

helper = summing_helper = device


def loop(function: Jitted) -> Jitted:
    return function  # `launch` compiles it


def over_items(
    stream: Stream, function: Jitted, count: int, nanoseconds: float, arrays: Any, *sizes: int
) -> None:
    launch(stream, function, count, 0, count, *arrays, *sizes)


@device
def items(start: int, stop: int) -> range:
    """Each thread has one item, or none."""
    item = start + thread_number()
    return range(item, min(item + 1, stop))


entries, span = items, range
