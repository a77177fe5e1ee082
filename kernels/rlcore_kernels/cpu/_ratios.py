"""How far a policy's probability ratios are from 1, on average."""

import math
from typing import Any

import numpy as np

from ..shared import MAX_LOG_RATIO
from ._jit import compiled
from ._math import exp, polynomial
from ._memory import load
from ._vector import LANES, absolute, convert, total, where

# Below `_NEAR`, subtracting 1 + r from exp(r) would leave few digits, so its series is summed.
_NEAR = 0.25
_SERIES = tuple(1 / math.factorial(n) for n in range(12, 1, -1))


@compiled
def _ratio_means(
    log_probs: Any,
    old_log_probs: Any,
    lower: Any,
    upper: Any,
    valid: Any,
    approx_kl: Any,
    clip_fraction: Any,
    has_valid: bool,
    cap: int,
) -> None:
    size = count = log_probs.size
    for i in range(size if has_valid else 0):
        count -= 0 if valid[i] else 1
    share = 1 / max(count, 1)
    divergences = clipped = convert(0, np.float64)
    for i in range(0, size, LANES):
        r = load(log_probs, i, size, 0) - load(old_log_probs, i, size, 0)
        if has_valid:
            r = where(load(valid, i, size, 0) != 0, r, 0)
        r = where(r > cap, cap, r)
        is_near, near_excess = absolute(r) < _NEAR, r * r * polynomial(_SERIES, r)
        change = where(is_near, near_excess + r, exp(r) - 1)
        divergences += convert(where(is_near, near_excess, change - r), np.float64) * share
        clipped += where((change > upper[0]) | (change < -lower[0]), convert(1, np.float64), 0)
    approx_kl[0] = total(divergences)
    clip_fraction[0] = (
        math.nan if math.isnan(lower[0] + upper[0]) else total(clipped) / max(count, 1)
    )


def ratio_means(plan: None, *arrays: Any) -> None:
    inputs, valid, results = arrays[:4], arrays[4:-2], arrays[-2:]
    flat = map(np.ndarray.ravel, (*inputs, *(valid or inputs[:1]), *results))
    cap = MAX_LOG_RATIO["float32" if inputs[0].itemsize == 4 else "float64"]
    _ratio_means(*flat, bool(valid), cap)
