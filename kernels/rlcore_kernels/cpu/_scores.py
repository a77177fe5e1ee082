"""A transducer's label and blank scores from each row of a matrix, and their gradient."""

from typing import Any

import numpy as np

from ..shared import SKIP_ROW
from ._jit import compiled, inlined
from ._math import exp, log
from ._memory import gather, load, prefetch, store
from ._rows import over_rows, peak_and_mass
from ._vector import LANES, convert, fma, lanes, where


def _unless_empty(x: Any) -> Any:
    """Return None for an array without rows, so that numba compiles a kernel without it."""
    return x if len(x) else None


@compiled
def _gather_scores(
    start: int,
    stop: int,
    x: Any,
    classes: Any,
    class_scores: Any,
    column_scores: Any,
    tails: Any,
    peaks: Any,
    masses: Any,
    column: int,
    normalize: int,
) -> None:
    (rows, width), tail = x.shape, 0 if tails is None else len(tails)
    for row in range(start, stop):
        peaks[row], masses[row] = 0, 1
        if normalize and classes[row] != SKIP_ROW:
            peaks[row], masses[row] = peak_and_mass(x, row, tail)
        # After every 16 rows, one vector takes the scores of all 16, while they are in the cache.
        first = row - (row - start) % LANES
        if row - first == LANES - 1 or row == stop - 1:
            label = load(classes, first, stop, SKIP_ROW)
            offsets = convert(lanes(), np.int64) * width
            peak, log_mass = load(peaks, first, stop, 0), log(load(masses, first, stop, 1))
            exists = (label >= 0) & (label < width - tail)
            score = gather(x, first * width, offsets + label, exists) - peak - log_mass
            store(class_scores, first, stop, where(exists, score, 0))
            exists = label != SKIP_ROW
            for i in range(len(column_scores)):
                entries = gather(x, first * width + column - i, offsets, exists)
                score = entries - peak - log_mass
                store(column_scores, i * rows + first, i * rows + stop, where(exists, score, 0))
            if tails is not None:
                for i in range(tail):
                    entries = gather(x, (first + 1) * width - tail + i, offsets, exists)
                    store(tails, i * rows + first, i * rows + stop, entries)


def gather_scores(
    plan: None, x: Any, *arrays: Any, column: int, normalize: int, **sizes: int
) -> None:
    *before, tails, peaks, masses = arrays
    arrays = *before, _unless_empty(tails), peaks, masses
    over_rows(_gather_scores, x, *arrays, column, int(normalize), nanoseconds=0.5 * normalize)


@inlined
def _write_tail(d_tails: Any, row: int, is_used: bool, out: Any, start: int) -> None:
    tail, rows = d_tails.shape
    for i in range(0, tail, LANES):
        exists = (lanes() < tail - i) & is_used
        entries = gather(d_tails, i * rows + row, convert(lanes(), np.int64) * rows, exists)
        store(out, start + i, start + tail, entries)


@compiled
def _scatter_scores(
    start: int,
    stop: int,
    x: Any,
    classes: Any,
    d_class_scores: Any,
    d_column: Any,
    d_below: Any,
    d_tails: Any,
    peaks: Any,
    masses: Any,
    out: Any,
    column: int,
    normalize: int,
    cleared: int,
) -> None:
    """`d_column` is the cotangent at `column`, and `d_below` holds those of the columns below it.

    If `d_below` or `d_tails` is None, numba compiles the kernel without the code that reads it.
    """
    width = x.shape[1]
    for row in range(start, stop):
        first, end, label = row * width, (row + 1) * width, classes[row]
        if d_tails is not None:
            end -= len(d_tails)
            if label != SKIP_ROW or not cleared:
                _write_tail(d_tails, row, label != SKIP_ROW, out, end)
        to_label = d_class_scores[row] if label >= 0 else np.float32(0)
        to_column, peak = d_column[row], peaks[row]
        to_all, is_zero = to_label + to_column, to_label == 0 and to_column == 0
        if d_below is not None:
            for i in range(len(d_below)):
                to_all += d_below[i, row]
                is_zero &= d_below[i, row] == 0
        if label == SKIP_ROW or is_zero:
            for i in range(first, first if cleared else end, LANES):
                store(out, i, end, 0)
            continue
        per_weight = -to_all / masses[row]
        for i in range(first, end, LANES):
            at = lanes() + (i - first)
            value = where(at == label, to_label, convert(0, load(peaks, row, row + 1, 0)))
            value = where(at == column, value + to_column, value)
            if normalize:
                prefetch(x, i + 512)
                value = fma(exp(load(x, i, end, -np.inf) - peak), per_weight, value)
            store(out, i, end, value)
        if d_below is not None:  # writing these entries twice keeps the loop above short
            for i in range(len(d_below)):
                entry, to_entry = first + column - 1 - i, d_below[i, row]
                entries = load(x, entry, entry + 1, -np.inf)
                to_entry = to_entry + to_label if first + label == entry else to_entry
                value = convert(to_entry, entries)
                if normalize:
                    value = fma(exp(entries - peak), per_weight, value)
                store(out, entry, entry + 1, value)


def scatter_scores(
    plan: None, x: Any, *arrays: Any, column: int, normalize: int, cleared: int = 0
) -> None:
    classes, d_class_scores, d_columns, d_tails, *others = arrays
    cotangents = d_class_scores, d_columns[0], _unless_empty(d_columns[1:]), _unless_empty(d_tails)
    options = column, int(normalize), cleared
    over_rows(_scatter_scores, x, classes, *cotangents, *others, *options)
