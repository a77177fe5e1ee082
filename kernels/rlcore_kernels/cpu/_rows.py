"""Softmax statistics of the rows of a matrix.

A row is read from memory once: its later passes find it in the cache, and while they compute, the
next row is prefetched.
"""

from typing import Any

import numpy as np

from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import exp, log, maximum
from ._memory import load, prefetch, store
from ._vector import (
    LANES,
    convert,
    largest,
    total,
    where,
)

_ROW_NANOSECONDS = 15
# Sums move to float64 after this many elements, so that long rows lose no accuracy.
BLOCK = 512


def over_rows(loop: Any, matrix: Any, *args: Any, nanoseconds: float = 0.5) -> None:
    """Run ``loop(start, stop, matrix, *args)`` over the rows. `nanoseconds` is for one entry."""
    rows, width = matrix.shape
    in_parallel(loop, rows, _ROW_NANOSECONDS + nanoseconds * width, matrix, *args)


@inlined
def sum_exp(x: Any, start: int, stop: int, shift: Any, ahead: int) -> Any:
    """Return the sum of ``exp(x - shift)``, while prefetching the entries `ahead` further on."""
    result = 0.0
    for block in range(start, stop, BLOCK):
        sums = exp(load(x, block, stop, -np.inf) - shift)
        prefetch(x, block + ahead)
        for i in range(block + LANES, min(stop, block + BLOCK), LANES):
            prefetch(x, i + ahead)
            sums += exp(load(x, i, stop, -np.inf) - shift)
        result += total(sums)
    return result


@inlined
def peak(x: Any, start: int, stop: int) -> Any:
    """Return the maximum, leaving out NaN, or 0 if that is -inf."""
    peaks = maximum(load(x, start, stop, -np.inf), -np.inf)
    for i in range(start + LANES, stop, LANES):
        peaks = maximum(load(x, i, stop, -np.inf), peaks)
    shift = largest(peaks)
    return shift if shift > -np.inf else np.float32(0)


@inlined
def peak_and_mass(x: Any, row: int, tail: int) -> Any:
    """Return a row's peak and its sum of ``exp(x - peak)``, or 1 if that is 0.

    The row's last `tail` entries are left out.
    """
    width = x.shape[1]
    start, stop = row * width, (row + 1) * width - tail
    shift = peak(x, start, stop)
    mass = sum_exp(x, start, stop, shift, max(width, 512))
    return shift if mass > 0 else np.float32(0), 1.0 if mass == 0 else mass


@compiled
def _log_softmax(start: int, stop: int, x: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        shift, mass = peak_and_mass(x, row, 0)
        end = (row + 1) * width
        log_mass = log(convert(mass, load(x, end - 1, end, 0)))
        for i in range(row * width, end, LANES):
            store(out, i, end, load(x, i, end, 0) - shift - log_mass)


def log_softmax(plan: None, x: Any, out: Any) -> None:
    over_rows(_log_softmax, x, out)


@compiled
def _log_softmax_gradient(start: int, stop: int, x: Any, cotangents: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        shift, mass = peak_and_mass(x, row, 0)
        end, cotangent_sum = (row + 1) * width, 0.0
        for i in range(row * width, end, LANES):
            is_masked = load(x, i, end, 0) == -np.inf
            cotangent_sum += total(where(is_masked, 0, load(cotangents, i, end, 0)))
        for i in range(row * width, end, LANES):
            logits = load(x, i, end, -np.inf)
            own = where(logits == -np.inf, 0, load(cotangents, i, end, 0))
            store(out, i, end, own - exp(logits - shift) / mass * cotangent_sum)


def log_softmax_gradient(plan: None, x: Any, cotangents: Any, out: Any) -> None:
    over_rows(_log_softmax_gradient, x, cotangents, out, nanoseconds=1)
