"""One block's sweep over steps of a transducer lattice, with a thread for each label position.

Step `d` holds the cells ``t = d - skew * u``, which do not depend on each other. The arcs lie in
rotated order, where those of step `d` are in row ``d % frames``. So neighbouring threads read
neighbouring addresses. Steps and rows are int32, which takes half the instructions of int64.
"""

from typing import Any, NamedTuple

import numpy as np

from ._jit import THREADS, Jitted, cuda, device
from ._math import real

#: The most threads in a sweep, and the registers that each may then have.
WIDEST, REGISTERS = 3 * THREADS // 2, 168
#: The size of the shared array through which they pass values.
TWO_ROWS = 2 * WIDEST


class Sample(NamedTuple):
    """Cell `(t, u)` is at ``offset + t * stride + u``. Its working memory starts at `origin`."""

    offset: Any
    stride: Any
    frames: Any
    labels: Any
    origin: Any


class Course(NamedTuple):
    """A sweep over the steps in ``range(start, stop)``, in either direction."""

    start: int
    stop: int
    forwards: bool
    skew: int
    best: int


class _Column(NamedTuple):
    """The blank arcs or the label arcs of one position, at the steps in ``range(start, stop)``."""

    arcs: Any
    start: Any
    stop: Any
    offset: int
    stride: Any


class _Thread(NamedTuple):
    """What stays the same for a thread while it sweeps one position."""

    blanks: _Column
    labels: _Column
    missing: Any  # the value of an arc or node that does not exist
    passed: Any
    edge: Any
    reads_edge: bool
    writes_edge: bool


@device
def _column(arcs: Any, sample: Sample, course: Course, u: int, exists: bool) -> _Column:
    start = max(course.skew * u, course.start)
    stop = min(course.skew * u + sample.frames, course.stop) if exists else 0
    return _Column(
        arcs, np.int32(start), np.int32(stop), sample.offset + u, np.int32(sample.stride)
    )


@device
def _includes(steps: Any, d: int) -> Any:
    return (np.int32(steps.start) <= np.int32(d)) & (np.int32(d) < np.int32(steps.stop))


@device
def _read(column: _Column, d: int, row: Any, missing: Any) -> Any:
    at = column.offset + np.int64(row) * column.stride
    return column.arcs[at] if _includes(column, d) else missing


@device
def _write(column: _Column, d: int, row: Any, value: Any) -> None:
    if _includes(column, d):
        column.arcs[column.offset + np.int64(row) * column.stride] = value


@device
def _fetch(me: _Thread, d: int, row: Any, cycle: Any) -> Any:
    """Return a thread's two arcs at step `d` with their `row`, and the next step's row."""
    arcs = _read(me.blanks, d, row, me.missing), _read(me.labels, d, row, me.missing)
    first_row, last_row, direction = cycle
    return (arcs, row), np.int32(first_row if row == np.int32(last_row) else row + direction)


@device
def _step(add: Jitted, value: Any, fetched: Any, d: int, parity: int, setting: Any) -> Any:
    """Move a thread's `value` across the arcs of step `d`, which it has `fetched`."""
    (me, sample, course), (arcs, row), lane = setting, fetched, cuda.threadIdx.x
    if not _includes(course, d):
        return value
    # Neighbours pass values through two alternating rows, so that one barrier suffices.
    me.passed[parity * WIDEST + lane] = value
    entering = real(me.passed, me.edge[sample.origin + d] if me.reads_edge else me.missing)
    cuda.syncthreads()
    if me.writes_edge:
        me.edge[sample.origin + d] = value
    neighbours = me.passed[parity * WIDEST + lane - 1] if lane else entering
    value, (blank, label) = add(value, neighbours, arcs, course.best)
    _write(me.blanks, d, row, blank)
    _write(me.labels, d, row, label)
    return value


@device
def sweep(add: Jitted, memory: Any, sample: Sample, course: Course, missing: Any) -> None:
    """Carry the values of one step's `nodes` along a `course`, and replace each arc on the way.

    ``add(own, neighbours, arcs, best)`` gives a node's value and the replacements of its two arcs,
    from the values across its blank arc and across its label arc.

    Positions beyond the block's threads are swept strip by strip. For each step, `edge` carries the
    value that leaves one strip for the next.
    """
    (blank_arcs, label_arcs), nodes, edge, passed = memory
    lane, width, forwards = cuda.threadIdx.x, cuda.blockDim.x, course.forwards
    cycle = (0, sample.frames - 1, 1) if forwards else (sample.frames - 1, 0, -1)
    direction = cycle[2]
    for first in range(0, sample.labels + 1, width):
        # Each thread gets values from the lane below it, so backwards the order is mirrored.
        rank, exists = first + lane, first + lane <= sample.labels
        u = rank if forwards else sample.labels - rank
        me = _Thread(
            _column(blank_arcs, sample, course, u, exists),
            _column(label_arcs, sample, course, u - 1 if forwards else u, exists and rank > 0),
            missing,
            passed,
            edge,
            lane == 0 and first > 0,
            lane == width - 1 and rank < sample.labels,
        )
        value = real(passed, nodes[sample.origin + u] if exists else missing)
        # Arcs are fetched four steps before their turn, which hides the latency of memory.
        d, setting = course.start if forwards else course.stop - 1, (me, sample, course)
        row, nothing = np.int32(d % sample.frames), ((missing, missing), np.int32(0))
        due = nothing, nothing, nothing, nothing
        for _ in range((course.stop - course.start + 7) // 4):
            a, row = _fetch(me, d, row, cycle)
            b, row = _fetch(me, d + direction, row, cycle)
            c, row = _fetch(me, d + 2 * direction, row, cycle)
            e, row = _fetch(me, d + 3 * direction, row, cycle)
            value = _step(add, value, due[0], d - 4 * direction, 0, setting)
            value = _step(add, value, due[1], d - 3 * direction, 1, setting)
            value = _step(add, value, due[2], d - 2 * direction, 0, setting)
            value = _step(add, value, due[3], d - direction, 1, setting)
            due, d = (a, b, c, e), d + 4 * direction
        if exists:
            nodes[sample.origin + u] = value
        cuda.syncthreads()
