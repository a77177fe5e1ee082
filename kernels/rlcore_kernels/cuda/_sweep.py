"""One block's sweep over steps of a transducer lattice, with a thread for each label position.

Step `d` holds the cells ``t = d - skew * u``, which do not depend on each other. An arc's *lag* is
the number of steps that it passes over. An arc's *turn* is the step at which a sweep reads it.
Backwards, that is the step that the arc leaves. Forwards, it is `lag` steps later, just before the
arc arrives.

The arcs lie in rotated order, where those whose turn is step `d` are in row ``d % frames``. So
neighbouring threads read neighbouring addresses. Steps are int32, which takes half the instructions
of int64. A row is known by the offset of its first cell, which saves a product at each access.

Threads pass their values through a ring in shared memory, which has a row for each recent step.
"""

from typing import Any, NamedTuple

import numpy as np

from ._jit import THREADS, Jitted, cuda, device
from ._math import real
from ._tuples import each, scanned

#: The most threads in a sweep, and the registers that each may then have.
WIDEST, REGISTERS = 3 * THREADS // 2, 168
#: The entries of the ring. Each row has one for each thread, and one for the strip before.
RING = 8 * (WIDEST + 2)


class Arcs(NamedTuple):
    """The lags of a topology's arcs. The compiler knows the lengths of these tuples.

    `ahead` has an entry for each step by which arcs are fetched before their turn, to hide the
    latency of memory. It has more than one only for a single blank and label arc without lag.
    """

    blank_lags: tuple[int, ...]
    label_lags: tuple[int, ...]
    ahead: tuple[int, ...]
    longest: int  # the most steps that an arc moves on by
    ring_rows: int  # a power of two above that
    size: int  # the cells of all samples, which is how far apart a cell's arcs lie


def arcs_with(blank_spans: tuple[int, ...], label_spans: tuple[int, ...], size: int) -> Arcs:
    blank_lags, label_lags = (tuple(span - 1 for span in x) for x in (blank_spans, label_spans))
    ahead = (0,) * (4 if blank_lags == label_lags == (0,) else 1)
    longest = max(blank_spans + label_spans)
    return Arcs(blank_lags, label_lags, ahead, longest, 1 << longest.bit_length(), size)


@device
def has_lags(arcs: Arcs) -> bool:
    """Say whether any arc has a lag. If none has, the compiler drops the code that handles lags."""
    return len(arcs.ahead) == 1


class Sample(NamedTuple):
    """Cell `(t, u)` is at ``offset + t * stride + u``. Its working memory starts at `origin`."""

    offset: Any
    stride: Any
    frames: Any
    labels: Any
    origin: Any


class Course(NamedTuple):
    """A sweep over the steps in ``range(start, stop)``, in either direction.

    It takes only the arcs that leave before `arcs_stop`. The first half stops them at the middle,
    so that each path is counted at just one node there.
    """

    start: int
    stop: int
    arcs_stop: int
    forwards: bool
    skew: int
    best: int


class Middle(NamedTuple):
    """The steps in ``range(start, stop)``, at which two sweeps meet.

    From `origin` on, `nodes` has `rows` entries for each position, which begin with its nodes in
    these steps. The entries that are left over are never visited.
    """

    nodes: Any
    start: int
    stop: int
    origin: int
    rows: int


class _MiddleColumn(NamedTuple):
    """One position's nodes in the middle, which lie at the steps in ``range(start, stop)``."""

    nodes: Any
    start: Any
    stop: Any
    offset: int


class _Column(NamedTuple):
    """One arc of one position, where it leaves the steps in ``range(start, stop)``."""

    scores: Any
    start: Any
    stop: Any
    offset: int
    lag: Any
    delay: Any  # the steps from the one that it leaves to the one at which it has its turn
    is_label: bool


class _Thread(NamedTuple):
    """What stays the same for a thread while it sweeps one position."""

    columns: Any
    missing: Any  # the value of an arc or node that does not exist
    ring: Any
    ring_rows: int
    edge: Any
    reads_edge: bool
    writes_edge: bool


@device
def _column(offset: int, lag: int, constants: Any) -> Any:
    """Return the `offset` of the next arc's scores, and the column of this one's."""
    scores, arcs, sample, course, u, exists, is_label = constants
    lag = lag if has_lags(arcs) else 0
    start = np.int32(max(course.skew * u, course.start))
    stop = np.int32(min(course.skew * u + sample.frames, course.arcs_stop) if exists else 0)
    delay = np.int32(lag if course.forwards else 0)
    column = _Column(scores, start, stop, offset + u, np.int32(lag), delay, is_label)
    return offset + arcs.size, column


@device
def _includes(steps: Any, d: int) -> Any:
    return (np.int32(steps.start) <= np.int32(d)) & (np.int32(d) < np.int32(steps.stop))


@device
def _read(column: _Column, _: Any, constants: Any) -> Any:
    d, row, missing = constants
    return column.scores[column.offset + row] if _includes(column, d - column.delay) else missing


@device
def _write(column: _Column, value: Any, constants: Any) -> Any:
    d, row = constants
    if _includes(column, d - column.delay):
        column.scores[column.offset + row] = value
    return value


@device
def _direction(course: Course) -> int:
    return 1 if course.forwards else -1


@device
def _fetch(position: Any, _: Any, setting: Any) -> Any:
    """Return the next step and its row, and a thread's arcs at this step with their row."""
    (d, row), (me, sample, course) = position, setting
    arcs = each(_read, me.columns, me.columns, (d, row, me.missing))
    bottom = (sample.frames - 1) * sample.stride
    first_row, last_row = (0, bottom) if course.forwards else (bottom, 0)
    next_row = first_row if row == last_row else row + _direction(course) * sample.stride
    return (d + _direction(course), next_row), (arcs, row)


@device
def _slot(me: _Thread, d: int, own: bool) -> Any:
    """Return where the ring has this lane's `own` value of step `d`, or that of the lane below."""
    row = np.uint32(d & me.ring_rows - 1)
    return np.uint32(row * np.uint32(cuda.blockDim.x + 1) + np.uint32(cuda.threadIdx.x + own))


@device
def _across(column: _Column, _: Any, constants: Any) -> Any:
    """Return the value at the far end of an arc. A thread still holds its own `latest`."""
    me, course, d, latest = constants
    if column.is_label or column.lag:
        return me.ring[_slot(me, d - _direction(course) * column.lag, not column.is_label)]
    return latest


@device
def _middle_column(middle: Middle, sample: Sample, skew: int, u: int, exists: bool) -> Any:
    start = max(middle.start, skew * u)
    stop = min(middle.stop, skew * u + sample.frames + 1) if exists else 0
    offset = middle.origin + u * middle.rows - start
    return _MiddleColumn(middle.nodes, np.int32(start), np.int32(stop), offset)


@device
def _visit(visit: Jitted, column: _MiddleColumn, node_step: int, value: Any) -> Any:
    if _includes(column, node_step):
        return type(value)(visit(column.nodes, column.offset + node_step, value))
    return value


@device
def _step(state: Any, fetched: Any, constants: Any) -> Any:
    """Move a thread's value across the arcs of a step, which it has `fetched`."""
    (value, d), (arcs, row), ((me, sample, course), add, meeting) = state, fetched, constants
    if _includes(course, d):
        # No arc reaches as far back as the row that is written next, so one barrier suffices.
        me.ring[_slot(me, d, True)] = value
        if me.reads_edge:
            me.ring[_slot(me, d, False)] = me.edge[sample.origin + d]
        cuda.syncthreads()
        if me.writes_edge:
            me.edge[sample.origin + d] = value
        values = each(_across, me.columns, me.columns, (me, course, d, value))
        value, replacements = add(values, arcs, course.best)
        each(_write, me.columns, replacements, (d, row))
        topology, in_middle, visit = meeting
        if has_lags(topology):  # otherwise the middle is at an end of the course
            value = _visit(visit, in_middle, d + course.forwards, value)
    return (value, d + _direction(course)), d


@device
def _same(x: Any, y: Any, value: Any) -> Any:
    return value


@device
def _sweep(
    add: Jitted, visit: Jitted, memory: Any, arcs: Arcs, sample: Sample, course: Course, values: Any
) -> None:
    ((blanks, labels), middle, edge, ring), (missing, outermost) = memory, values
    lane, width, forwards = cuda.threadIdx.x, cuda.blockDim.x, course.forwards
    ring_rows, depth = arcs.ring_rows if has_lags(arcs) else 2, len(arcs.ahead)
    for first in range(0, sample.labels + 1, width):
        # Each thread gets values from the lane below it, so backwards the order is mirrored.
        rank, exists = first + lane, first + lane <= sample.labels
        u = rank if forwards else sample.labels - rank
        of_blanks = blanks, arcs, sample, course, u, exists, False
        of_labels = labels, arcs, sample, course, u - forwards, exists and rank > 0, True
        columns = (
            scanned(_column, sample.offset, arcs.blank_lags, of_blanks)[1]
            + scanned(_column, sample.offset, arcs.label_lags, of_labels)[1]
        )
        reads_edge = lane == 0 and first > 0
        writes_edge = lane == width - 1 and rank < sample.labels
        me = _Thread(columns, missing, ring, ring_rows, edge, reads_edge, writes_edge)
        for d in range(ring_rows):
            ring[_slot(me, d, True)] = missing
            if lane == 0:
                ring[_slot(me, d, False)] = missing

        d, setting = course.start if forwards else course.stop - 1, (me, sample, course)
        fetching = d, d % sample.frames * sample.stride
        in_middle = _middle_column(middle, sample, course.skew, u, exists)
        value = real(ring, outermost if rank == 0 else missing)
        value = _visit(visit, in_middle, course.start if forwards else course.stop, value)
        state = value, d - depth * _direction(course)
        nothing = each(_same, columns, columns, missing), 0
        due = each(_same, arcs.ahead, arcs.ahead, nothing)
        for _ in range((course.stop - course.start + 2 * depth - 1) // depth):
            fetching, fetched = scanned(_fetch, fetching, arcs.ahead, setting)
            state = scanned(_step, state, due, (setting, add, (arcs, in_middle, visit)))[0]
            due = fetched
        if not has_lags(arcs):
            _visit(visit, in_middle, course.stop if forwards else course.start, state[0])
        cuda.syncthreads()


@device
def sweep(
    add: Jitted, visit: Jitted, memory: Any, arcs: Arcs, sample: Sample, course: Course, values: Any
) -> None:
    """Carry the values of the nodes along a `course`, and replace each arc on the way.

    ``add(values, arcs, best)`` gives a node's value and the replacements of its arcs, from the
    values across them. The blank arcs come first. For a node in the middle, that value then goes
    through ``visit(nodes, index, value)``.

    `values` holds the value of what does not exist, and that of the node where the course begins.

    Positions beyond the block's threads are swept strip by strip. For each step, `edge` carries the
    value that leaves one strip for the next.
    """
    start, stop, arcs_stop, forwards, skew, best = course
    if not has_lags(arcs):
        _sweep(add, visit, memory, arcs, sample, course, values)
    elif forwards:  # with many arcs, a direction that the compiler knows saves many instructions
        known = Course(start, stop, arcs_stop, True, skew, best)
        _sweep(add, visit, memory, arcs, sample, known, values)
    else:
        known = Course(start, stop, arcs_stop, False, skew, best)
        _sweep(add, visit, memory, arcs, sample, known, values)
