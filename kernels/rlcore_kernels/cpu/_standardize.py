"""Centring and scaling each row of a matrix."""

import math
from typing import Any

from ..shared import HEADROOM
from ._jit import compiled
from ._rows import over_rows


@compiled
def _standardize(
    start: int, stop: int, x: Any, eps: Any, valid: Any, out: Any, has_valid: bool, ddof: int
) -> None:
    for row in range(start, stop):
        # These Python floats make the sums float64. `unit`, the row's range, keeps squares finite.
        peak, mean, unit, squares, count = -math.inf, 0.0, 0.0, 0.0, 0
        for i in range(x.shape[1]):
            if not has_valid or valid[row, i]:
                peak, count = max(peak, x[row, i] / HEADROOM), count + 1
        for i in range(x.shape[1]):
            if not has_valid or valid[row, i]:
                mean += (x[row, i] / HEADROOM - peak) * (1 / count)
                unit = max(unit, peak - x[row, i] / HEADROOM)
        unit = unit or 1.0
        for i in range(x.shape[1]):
            if not has_valid or valid[row, i]:
                squares += ((x[row, i] / HEADROOM - peak - mean) / unit) ** 2
        divisor = unit * math.sqrt(squares / max(count - ddof, 1)) + eps[0] / HEADROOM
        for i in range(x.shape[1]):
            deviation = x[row, i] / HEADROOM - peak - mean
            out[row, i] = deviation / (divisor or 1.0) if not has_valid or valid[row, i] else 0


def standardize(plan: None, x: Any, eps: Any, *arrays: Any, ddof: int) -> None:
    *valid, out = arrays
    flags = valid[0] if valid else x
    over_rows(_standardize, x, eps.ravel(), flags, out, bool(valid), ddof, nanoseconds=5)
