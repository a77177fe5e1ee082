"""Centring and scaling each row of a matrix. A row's later passes find it in the cache."""

from typing import Any

import numpy as np

from ..interface import Stream, View
from ..shared import HEADROOM
from ._groups import largest, over_rows, place, span, total
from ._jit import THREADS, cuda
from ._math import INF, ONE, ZERO, larger, real, sqrt

_SHRINK = np.float32(1 / HEADROOM)


def _standardize(
    x: Any, layout: Any, eps: Any, valid: Any, out: Any, has_valid: int, ddof: int
) -> None:
    row, lane = place(layout[2])
    start, stop, step = span(layout, row, lane, row < layout[0])
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    peak, count = real(x, -INF), real(x, ZERO)
    for i in range(start, stop, step):
        if not has_valid or valid[i]:
            peak, count = larger(x[i] * _SHRINK, peak), count + ONE
    peak, count = largest(room, peak, step), total(room, count, step)
    mean = unit = squares = real(x, ZERO)
    for i in range(start, stop, step):
        if not has_valid or valid[i]:
            mean += (x[i] * _SHRINK - peak) / count
            unit = larger(peak - x[i] * _SHRINK, unit)
    mean, unit = total(room, mean, step), largest(room, unit, step)
    unit = ONE if unit == ZERO else unit
    for i in range(start, stop, step):
        if not has_valid or valid[i]:
            in_units = (x[i] * _SHRINK - peak - mean) / unit
            squares += in_units * in_units
    variance = total(room, squares, step) / larger(count - real(x, ddof), ONE)
    divisor = unit * sqrt(variance) + eps[0] * _SHRINK
    for i in range(start, stop, step):
        result = (x[i] * _SHRINK - peak - mean) / (ONE if divisor == ZERO else divisor)
        out[i] = result if not has_valid or valid[i] else ZERO


def standardize(stream: Stream, x: View, eps: View, *arrays: View, ddof: int) -> None:
    *valid, out = arrays
    over_rows(stream, _standardize, x, eps, valid[0] if valid else x, out, len(valid), ddof)
