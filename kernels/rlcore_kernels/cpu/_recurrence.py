"""The reverse linear recurrence, sixteen independent columns at a time.

The running value is carried in float64. In float32 a sum of a million rewards would be 1% off.
"""

from typing import Any

import numpy as np

from ..threads import in_parallel
from ._jit import compiled
from ._memory import load, store
from ._vector import LANES, convert, fma, where

_COLUMNS = 1024  # per item of work: each step then streams whole pages


@compiled
def _recurrence(
    start: int,
    stop: int,
    terms: Any,
    baseline: Any,
    addends: Any,
    stops: Any,
    cuts: Any,
    scale: Any,
    factors: Any,
    y: Any,
    sums: Any,
    carried: Any,
) -> None:
    steps, width = terms.shape
    left, right = start * _COLUMNS, min(width, stop * _COLUMNS)
    value = load(carried, 0, 0, 0)
    for t in range(steps - 1, -1, -1):
        end = t * width + right
        for at in range(t * width + left, end, LANES):
            stopped, base = load(stops, at, end, 0) != 0, load(baseline, at, end, 0)
            addend = where(stopped, 0, load(addends, at, end, 0))
            term = fma(addend, scale[0, 0], load(terms, at, end, 0)) - base
            factor = (
                convert(factors[0, 0], term) if factors.size == 1 else load(factors, at, end, 0)
            )
            cut = stopped | (load(cuts, at, end, 0) != 0) | (factor == 0) | (t == steps - 1)
            if right - left > LANES:
                column = at - t * width
                value = load(carried, column, len(carried), 0)
                value = where(cut, term, fma(factor, value, term))
                store(carried, column, len(carried), value)
            else:  # a single vector stays in its register from step to step
                value = where(cut, term, fma(factor, value, term))
            store(y, at, end, value)
            store(sums, at, end, convert(value, base) + base)


def recurrence(plan: None, terms: Any, *arrays: Any) -> None:
    steps, width = terms.shape
    arrays = tuple(x.view(np.uint8) if x.dtype == bool else x for x in arrays)
    items, carried = -(-width // _COLUMNS), np.zeros(width + LANES)
    in_parallel(_recurrence, items, 0.7 * steps * _COLUMNS, terms, *arrays, carried)
