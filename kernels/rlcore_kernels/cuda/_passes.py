"""Passes over the rows of a large matrix, at the speed of memory.

That takes loads of sixteen bytes, several of them in flight, and few instructions for each entry.
So a row is split into a *body* of whole aligned packs, and the few entries before and after it. A
thread loads four packs at a time, as one tuple of entries, which `each` and `reduced` unroll.

A pass reads the same row of two `sources`. If it needs only one, that is named twice, and the
compiler drops the loads that go unused.
"""

from typing import Any, NamedTuple

import numpy as np

from ..interface import Plan, View
from ..shared import PACK_BYTES
from ._groups import Layout, over_rows, place
from ._instructions import address_of, load_pack, store_pack
from ._jit import WARP, Jitted, device, overload
from ._math import ZERO, added, entry_bytes, load, masked_pack, packed, real, store, unpacked
from ._tuples import each, reduced


def over_packs(
    plan: Plan, function: Jitted, x: View, *arguments: Any, rows: int | None = None
) -> None:
    """Like `over_rows`, with as many threads to a row as suit its passes.

    That number depends on the width alone. So where all rows are aligned, a row's sums are taken in
    the same order wherever it stands in a batch of any size.
    """
    packs = x.shape[1] * np.dtype(x.dtype).itemsize // PACK_BYTES
    # A second warp costs barriers, so it must have more to do.
    over_rows(plan, function, x, max(min(-(-packs // 4), WARP), packs // 24), *arguments, rows=rows)


class Span(NamedTuple):
    """The offsets ``range(first, end)`` of a row, whose body is ``range(start, stop)``."""

    first: int
    start: int
    stop: int
    end: int
    lane: int  # this thread's, among the `lanes` that share the row
    lanes: int


@device
def span_of(arrays: Any, layout: Layout, live: bool) -> Span:
    """Return this thread's row of three `arrays`. It is empty unless it exists and is `live`."""
    return span_before(arrays, layout, live, 0)


@device
def span_before(arrays: Any, layout: Layout, live: bool, tail: int) -> Span:
    """Like `span_of`, without the row's last `tail` entries."""
    (x, y, z), (row, lane) = arrays, place(layout.lane_bits)
    size, first = PACK_BYTES // entry_bytes(x), row * layout.width
    end = first + layout.width - tail if live and row < layout.rows else first
    start = min(first + (-(address_of(x) // entry_bytes(x) + first) & size - 1), end)
    if (address_of(x) ^ address_of(y) | address_of(x) ^ address_of(z)) % PACK_BYTES:
        start = end  # their packs do not line up
    return Span(first, start, start + (end - start & -size), end, lane, 1 << layout.lane_bits)


@device
def _body(x: Any, span: Span) -> Any:
    """Return the start, stop and step of a thread's packs."""
    size = PACK_BYTES // entry_bytes(x)
    return span.start + span.lane * size, span.stop, span.lanes * size


@device
def _outside_body(span: Span, number: int) -> Any:
    """Return the offset of one of the entries before and after the body, and whether it exists."""
    i = span.first + number
    i += 0 if i < span.start else span.stop - span.start
    return i, i < span.end


@device
def _four_packs(x: Any, i: int, stop: int, step: int) -> Any:
    """Return the entries of four packs from `i` on, with -inf in those beyond `stop`."""
    a = load_pack(x, i)
    b = load_pack(x, i + step) if i + step < stop else masked_pack(x)
    c = load_pack(x, i + 2 * step) if i + 2 * step < stop else masked_pack(x)
    d = load_pack(x, i + 3 * step) if i + 3 * step < stop else masked_pack(x)
    return unpacked(x, a) + unpacked(x, b) + unpacked(x, c) + unpacked(x, d)


@device
def fold(update: Jitted, state: Any, sources: Any, span: Span, constants: Any) -> Any:
    """Run ``state = update(state, xs, ys, constants)`` over tuples of a thread's entries.

    Entries of -inf, which fill up the last tuple, must leave the state as it is.
    """
    (x, y), number = sources, span.lane
    i, stop, step = _body(x, span)
    while i < stop:
        xs, ys = _four_packs(x, i, stop, step), _four_packs(y, i, stop, step)
        state, i = update(state, xs, ys, constants), i + 4 * step
    i, exists = _outside_body(span, number)
    while exists:
        state, number = update(state, (load(x, i),), (load(y, i),), constants), number + span.lanes
        i, exists = _outside_body(span, number)
    return state


@device
def _add_terms(state: Any, xs: Any, ys: Any, term: Jitted) -> Any:
    return state + reduced(added, each(term, xs, ys, 0))


@device
def summed(term: Jitted, sources: Any, span: Span) -> Any:
    """Return this thread's sum of ``term(x, y, _)``, which must be 0 where `x` is -inf."""
    return fold(_add_terms, real(sources[0], ZERO), sources, span, term)


@device
def rewrite(function: Jitted, sources: Any, out: Any, span: Span, constants: Any) -> None:
    """Write ``function(x, y, constants)`` for each of a thread's entries."""
    (x, y), number = sources, span.lane
    i, stop, step = _body(x, span)
    while i < stop:
        # All loads come first, since the compiler cannot move one past a store.
        xs, ys = _four_packs(x, i, stop, step), _four_packs(y, i, stop, step)
        a, b, c, d = _quarters(each(function, xs, ys, constants))
        store_pack(out, i, packed(out, a))
        if i + step < stop:
            store_pack(out, i + step, packed(out, b))
        if i + 2 * step < stop:
            store_pack(out, i + 2 * step, packed(out, c))
        if i + 3 * step < stop:
            store_pack(out, i + 3 * step, packed(out, d))
        i += 4 * step
    i, exists = _outside_body(span, number)
    while exists:
        store(out, i, function(load(x, i), load(y, i), constants))
        number += span.lanes
        i, exists = _outside_body(span, number)


def _quarters(xs: Any) -> Any:
    size = len(xs) // 4
    return xs[:size], xs[size : 2 * size], xs[2 * size : 3 * size], xs[3 * size :]


@overload(_quarters, strict=False)  # type: ignore[untyped-decorator]
def _constant_quarters(xs: Any) -> Jitted:
    a, b, c = (len(xs) // 4 * k for k in (1, 2, 3))
    return lambda xs: (xs[:a], xs[a:b], xs[b:c], xs[c:])


@device
def _constant(x: Any, y: Any, value: Any) -> Any:
    return value


@device
def write_zeros(out: Any, span: Span) -> None:
    rewrite(_constant, (out, out), out, span, real(out, ZERO))
