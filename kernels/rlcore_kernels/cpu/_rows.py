"""Softmax statistics of the rows of a matrix.

A row is read from memory once: its later passes find it in the cache, and while they compute, the
next row is prefetched.
"""

import math
from typing import Any

import numpy as np

from ..shared import SKIP_ROW, UNIFORM
from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import exp, log, maximum
from ._memory import gather, load, prefetch, store
from ._random import threefry
from ._vector import (
    LANES,
    convert,
    fma,
    lane,
    lanes,
    largest,
    leading_false,
    running_total,
    total,
    trailing_false,
    where,
)

_ROW_NANOSECONDS = 15
_FROM_THE_START = np.zeros(1, np.int32)  # the first counter of a key
# Sums move to float64 after this many elements, so that long rows lose no accuracy.
BLOCK = 512


def over_rows(loop: Any, matrix: Any, *args: Any, nanoseconds: float = 0.5) -> None:
    rows, width = matrix.shape
    in_parallel(loop, rows, _ROW_NANOSECONDS + nanoseconds * width, matrix, *args)


@inlined
def _sum_exp(x: Any, start: int, stop: int, shift: Any, scale: Any, ahead: int) -> Any:
    result = 0.0
    for block in range(start, stop, BLOCK):
        sums = exp((load(x, block, stop, -np.inf) - shift) * scale)
        prefetch(x, block + ahead)
        for i in range(block + LANES, min(stop, block + BLOCK), LANES):
            prefetch(x, i + ahead)
            sums += exp((load(x, i, stop, -np.inf) - shift) * scale)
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
def _statistics(x: Any, row: int, scale: Any, tail: int) -> Any:
    """Return a row's peak and its sum of ``exp((x - peak) * scale)``, or 1 if that is 0.

    The row's last `tail` entries are left out.
    """
    width = x.shape[1]
    start, stop = row * width, (row + 1) * width - tail
    shift = peak(x, start, stop)
    mass = _sum_exp(x, start, stop, shift, scale, max(width, 512))
    return shift if mass > 0 else np.float32(0), 1.0 if mass == 0 else mass


@compiled
def _log_softmax(start: int, stop: int, x: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        shift, mass = _statistics(x, row, 1, 0)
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
        shift, mass = _statistics(x, row, 1, 0)
        end, flow = (row + 1) * width, 0.0
        for i in range(row * width, end, LANES):
            flow += total(where(load(x, i, end, 0) == -np.inf, 0, load(cotangents, i, end, 0)))
        for i in range(row * width, end, LANES):
            logits = load(x, i, end, -np.inf)
            own = where(logits == -np.inf, 0, load(cotangents, i, end, 0))
            store(out, i, end, own - exp(logits - shift) / mass * flow)


def log_softmax_gradient(plan: None, x: Any, cotangents: Any, out: Any) -> None:
    over_rows(_log_softmax_gradient, x, cotangents, out, nanoseconds=1)


@inlined
def _search(log_probs: Any, start: int, stop: int, mass: float) -> int:
    """Return the offset at which `mass` is used up, or else the last with any probability."""
    found = start
    for i in range(start, stop, LANES):
        probs = exp(load(log_probs, i, stop, -np.inf))
        ends = running_total(probs)
        first = leading_false((ends > mass) & (probs > 0))
        if first < LANES:
            return i + int(first)
        if lane(ends, LANES - 1) > 0:
            found = i + LANES - 1 - trailing_false(probs > 0)
        mass -= lane(ends, LANES - 1)
    return found


@compiled
def _choose(start: int, stop: int, log_probs: Any, uniforms: Any, out: Any, ends: Any) -> None:
    # One pass sums the row in blocks; each draw then bisects the sums and scans a single block.
    width, blocks = log_probs.shape[1], ends.shape[1] - 1
    for row in range(start, stop):
        first, end = row * width, (row + 1) * width
        for block in range(blocks):
            at = first + block * BLOCK
            mass = _sum_exp(log_probs, at, min(end, at + BLOCK), 0, 1, BLOCK)
            ends[row, block + 1] = ends[row, block] + mass
        for draw in range(uniforms.shape[1]):
            mass = uniforms[row, draw] * ends[row, blocks]
            low, high = 0, blocks - 1
            while low < high:
                middle = (low + high) // 2
                if ends[row, middle + 1] > mass:
                    high = middle
                else:
                    low = middle + 1
            at = first + low * BLOCK
            found = _search(log_probs, at, min(end, at + BLOCK), mass - ends[row, low])
            out[row, draw] = found - first if ends[row, blocks] > 0 else -1


def choose(plan: None, log_probs: Any, uniforms: Any, out: Any) -> None:
    rows, width = log_probs.shape
    ends = np.zeros((rows, 1 + math.ceil(width / BLOCK)))
    cost = 0.5 + 30 * uniforms.shape[1] / width
    over_rows(_choose, log_probs, uniforms, out, ends, nanoseconds=cost)


def sample_rows(plan: None, log_probs: Any, key: Any, out: Any, *, draws: int) -> None:
    uniforms = np.empty(out.shape, np.float32)
    threefry(plan, key[None], _FROM_THE_START, uniforms, count=out.size, form=UNIFORM)
    choose(plan, log_probs, uniforms, out)


def _unless_empty(x: Any) -> Any:
    """Return None for an array without rows, so that numba compiles a kernel without it."""
    return x if len(x) else None


@compiled
def _gather_scores(
    start: int,
    stop: int,
    x: Any,
    classes: Any,
    scale: Any,
    picked: Any,
    fixed: Any,
    tails: Any,
    shifts: Any,
    masses: Any,
    column: int,
    normalize: int,
) -> None:
    (rows, width), tail = x.shape, 0 if tails is None else len(tails)
    for row in range(start, stop):
        shifts[row], masses[row] = 0, 1
        if normalize and classes[row] != SKIP_ROW:
            shifts[row], masses[row] = _statistics(x, row, scale[0], tail)
        # The logarithm and the gathers run across rows, while these are still in the cache.
        first = row - (row - start) % LANES
        if row - first == LANES - 1 or row == stop - 1:
            label = load(classes, first, stop, SKIP_ROW)
            offsets = convert(lanes(), np.int64) * width
            shift, log_mass = load(shifts, first, stop, 0), log(load(masses, first, stop, 1))
            live = (label >= 0) & (label < width - tail)
            score = (gather(x, first * width, offsets + label, live) - shift) * scale[0] - log_mass
            store(picked, first, stop, where(live, score, 0))
            live = label != SKIP_ROW
            for i in range(len(fixed)):
                entries = gather(x, first * width + column - i, offsets, live)
                score = (entries - shift) * scale[0] - log_mass
                store(fixed, i * rows + first, i * rows + stop, where(live, score, 0))
            if tails is not None:
                for i in range(tail):
                    entries = gather(x, (first + 1) * width - tail + i, offsets, live)
                    store(tails, i * rows + first, i * rows + stop, entries)


def gather_scores(
    plan: None, x: Any, *arrays: Any, column: int, normalize: int, **sizes: int
) -> None:
    *before, tails, shifts, masses = arrays
    arrays = *before, _unless_empty(tails), shifts, masses
    over_rows(_gather_scores, x, *arrays, column, int(normalize), nanoseconds=0.5 * normalize)


@inlined
def _write_tail(d_tails: Any, row: int, is_used: bool, out: Any, start: int) -> None:
    tail, rows = d_tails.shape
    for i in range(0, tail, LANES):
        live = (lanes() < tail - i) & is_used
        entries = gather(d_tails, i * rows + row, convert(lanes(), np.int64) * rows, live)
        store(out, start + i, start + tail, entries)


@compiled
def _scatter_scores(
    start: int,
    stop: int,
    x: Any,
    classes: Any,
    scale: Any,
    d_picked: Any,
    d_fixed: Any,
    d_below: Any,
    d_tails: Any,
    shifts: Any,
    masses: Any,
    out: Any,
    column: int,
    normalize: int,
    cleared: int,
) -> None:
    """`d_below` is for the columns below `column`. Code for it and `d_tails` is dropped if None."""
    width, factor = x.shape[1], scale[0]
    for row in range(start, stop):
        first, end, label = row * width, (row + 1) * width, classes[row]
        if d_tails is not None:
            end -= len(d_tails)
            if label != SKIP_ROW or not cleared:
                _write_tail(d_tails, row, label != SKIP_ROW, out, end)
        to_label = d_picked[row] * factor if label >= 0 else np.float32(0)
        to_column, shift = d_fixed[row] * factor, shifts[row]
        to_all, is_zero = to_label + to_column, to_label == 0 and to_column == 0
        if d_below is not None:
            for i in range(len(d_below)):
                to_all += d_below[i, row] * factor
                is_zero &= d_below[i, row] == 0
        if label == SKIP_ROW or is_zero:
            for i in range(first, first if cleared else end, LANES):
                store(out, i, end, 0)
            continue
        share = -to_all / masses[row]
        for i in range(first, end, LANES):
            at = lanes() + (i - first)
            value = where(at == label, to_label, convert(0, load(shifts, row, row + 1, 0)))
            value = where(at == column, value + to_column, value)
            if normalize:
                prefetch(x, i + 512)
                value = fma(exp((load(x, i, end, -np.inf) - shift) * factor), share, value)
            store(out, i, end, value)
        if d_below is not None:  # these are written again, which keeps them out of the loop above
            for i in range(len(d_below)):
                entry, to_entry = first + column - 1 - i, d_below[i, row] * factor
                entries = load(x, entry, entry + 1, -np.inf)
                value = convert(
                    to_entry + to_label if first + label == entry else to_entry, entries
                )
                if normalize:
                    value = fma(exp((entries - shift) * factor), share, value)
                store(out, entry, entry + 1, value)


def scatter_scores(
    plan: None, x: Any, *arrays: Any, column: int, normalize: int, cleared: int = 0
) -> None:
    classes, scale, d_picked, d_columns, d_tails, *others = arrays
    cotangents = d_picked, d_columns[0], _unless_empty(d_columns[1:]), _unless_empty(d_tails)
    options = column, int(normalize), cleared
    over_rows(_scatter_scores, x, classes, scale, *cotangents, *others, *options)
