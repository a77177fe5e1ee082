"""The transducer lattice, swept one step of all label positions at a time.

Step `d` holds the cells ``t = d - skew * u``, which do not depend on each other and so fill vector
lanes. Path scores reach thousands and are summed in float64; only their differences go through
exp and log, where the arcs' own precision is enough.

The arcs' spans come as tuples, so the loops over them are compiled for their number. Only the steps
that an arc can reach are kept, in a ring of rows. There, position `u` has entry ``u + 1``, so that
``u - 1`` can always be loaded.
"""

from typing import Any

import numpy as np

from ..shared import arc_spans
from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import exp, log1p
from ._memory import gather, load, scatter, store
from ._vector import LANES, absolute, convert, lanes, where

_ARC_NANOSECONDS = 2


@inlined
def _live(d: int, frames: int, labels: int, skew: int) -> Any:
    """Return the first and last label position that step `d` holds."""
    return max(0, d - frames + 1) * skew, min(d, labels)


@inlined
def _entry(ring: Any, d: int, u: int) -> int:
    """Return where the `ring`, whose length is a power of two, keeps position `u` of step `d`."""
    return (d & len(ring) - 1) * ring.shape[1] + u + 1


@inlined
def _share(shares: Any, d: int, arc: int, u: int) -> int:
    """Return the offset in `shares` for an arc into position `u` of step `d`."""
    return ((d - 1) * shares.shape[1] + arc - 1) * shares.shape[2] + u


@inlined
def _load(array: Any, at: int) -> Any:
    """Read a whole vector. Each row of the working memory has room for one beyond its end."""
    return load(array, at, at + LANES, 0)


@inlined
def _store(array: Any, at: int, value: Any) -> None:
    store(array, at, at + LANES, value)


@inlined
def _find_arc(arrays: Any, arc: int, d: int, u: int, sample: Any, topology: Any, ring: Any) -> Any:
    """Locate one arc, counted from the first blank arc, into the positions from `u` on of step `d`.

    Return which of the blank's and the label's `arrays` holds it, its offset there for the first
    lane, the first and last lane in which it exists, and the entry of the `ring` that it leaves.
    """
    offset, stride, frames, labels = sample
    skew, blank_spans, label_spans, ends_with_blank = topology
    is_label = arc >= len(blank_spans)
    source = d - (blank_spans + label_spans)[arc]
    low, high = _live(source, frames, labels, skew)
    if is_label:
        arc, u, high = arc - len(blank_spans), u - 1, min(high, labels - 1)
        if ends_with_blank and d == frames + skew * labels:
            high = -1
    cell = offset + (source - skew * u) * stride + u
    array = arrays[1] if is_label else arrays[0]
    return array, arc * array.shape[1] + cell, (low - u, high - u), _entry(ring, source, u)


@inlined
def _lanes_within(bounds: Any) -> Any:
    """Flag the lanes within `bounds`. Returning this mask from `_find_arc` would be slower."""
    return (lanes() >= bounds[0]) & (lanes() <= bounds[1])


@inlined
def _lane_offsets(sample: Any, topology: Any) -> Any:
    """Return how far each lane's cell lies from the first lane's."""
    stride, skew = sample[1], topology[0]
    return convert(lanes(), np.int64) * (1 - skew * stride)


@inlined
def _entering(scores: Any, arc: int, d: int, u: int, sample: Any, topology: Any, alpha: Any) -> Any:
    """Return the log score of the paths that end with `arc` at the positions from `u` on."""
    array, at, bounds, entry = _find_arc(scores, arc, d, u, sample, topology, alpha)
    exists = _lanes_within(bounds)
    score = gather(array, at, _lane_offsets(sample, topology), exists)
    return where(exists, _load(alpha, entry) + score, -np.inf)


@compiled
def _forward(scores: Any, sample: Any, topology: Any, best: int, alpha: Any, shares: Any) -> Any:
    """Return the log of the summed weight of all paths, and fill `shares` unless it is empty.

    The paths into a cell are added arc by arc. For each arc but the first, the share is how much of
    the sum so far came by the earlier arcs.
    """
    _, _, frames, labels = sample
    skew, blank_spans, label_spans, _ = topology
    arcs, steps = len(blank_spans) + len(label_spans), frames + skew * labels
    like_scores = load(scores[0], 0, 0, 0)  # an empty vector in their precision
    for d in range(1, steps + 1):
        low, high = _live(d - 1, frames, labels, skew)
        for u in range(low, min(high + 1, labels) + 1, LANES):
            old = _entering(scores, 0, d, u, sample, topology, alpha)
            for arc in range(1, arcs):
                new = _entering(scores, arc, d, u, sample, topology, alpha)
                ahead = old >= new
                peak = where(ahead | (old != old), old, new)
                ratio = convert(0, like_scores)
                if not best:
                    gap = where(peak == -np.inf, np.inf, absolute(old - new))
                    ratio = exp(0 - convert(gap, like_scores))
                    peak += log1p(ratio)
                if len(shares):
                    _store(shares, _share(shares, d, arc, u), where(ahead, 1, ratio) / (ratio + 1))
                old = peak
            _store(alpha, _entry(alpha, d, u), old)
    return alpha[steps & len(alpha) - 1, labels + 1]


@compiled
def _backward(
    flows: Any, sample: Any, topology: Any, floor: float, rings: Any, shares: Any
) -> None:
    """Send one unit of flow back from the last cell, dividing it by the shares.

    Each arc has one of the `rings`, which keeps its flow by the cell that it enters.
    """
    _, _, frames, labels = sample
    skew, blank_spans, label_spans, _ = topology
    spans, steps = blank_spans + label_spans, frames + skew * labels
    ring = rings[0]
    ring[steps + spans[0] & len(ring) - 1, labels + 1] = 1  # as if a blank left the last cell
    for d in range(steps, 0, -1):
        low, high = _live(d - 1, frames, labels, skew)
        for u in range(low, min(high + 1, labels) + 1, LANES):
            flow = _load(ring, _entry(ring, d + spans[0], u))
            for arc in range(1, len(spans)):
                target = u if arc < len(blank_spans) else u + 1
                flow += _load(rings, arc * ring.size + _entry(ring, d + spans[arc], target))
            for arc in range(len(spans) - 1, -1, -1):
                taken = flow
                if arc:
                    share = _load(shares, _share(shares, d, arc, u))
                    taken, flow = flow * (1 - share), flow * share
                array, at, bounds, _ = _find_arc(flows, arc, d, u, sample, topology, ring)
                exists = _lanes_within(bounds)
                taken = where(exists, where(taken < floor, 0, taken), 0)
                scatter(array, at, _lane_offsets(sample, topology), exists, taken)
                _store(rings, arc * ring.size + _entry(ring, d, u), taken)


def lattice(
    plan: None,
    blank: Any,
    label: Any,
    samples: Any,
    costs: Any,
    *flows: Any,
    ends_with_blank: int,
    best: int,
    **options: int,
) -> None:
    skew, blank_spans, label_spans = arc_spans(options)
    topology = skew, blank_spans, label_spans, ends_with_blank
    size, arcs = blank.shape[1], len(blank) + len(label)
    ring_rows = 1 << max(blank_spans + label_spans).bit_length()
    scores = blank, label
    # A flow below this is set to 0, since arithmetic on subnormal numbers is slow.
    floor = float(np.finfo(blank.dtype).tiny) ** 0.5

    def sweep(start: int, stop: int) -> None:
        for n in range(start, stop):
            offset, stride, frames, labels = sample = tuple(samples[n].tolist())
            fits = 0 <= labels < stride and 0 <= offset <= size - frames * stride
            if frames <= 0 or not fits:
                costs[n] = np.nan
            elif labels > frames and not skew:
                costs[n] = np.inf
            else:
                width = labels + LANES + 2
                steps = frames + skew * labels if flows else 0
                shares = np.empty((steps, arcs - 1, width), blank.dtype)
                alpha = np.zeros((ring_rows, width))
                costs[n] = 0 - _forward(scores, sample, topology, best, alpha, shares)
                if flows and costs[n] != np.inf:
                    rings = np.zeros((arcs, ring_rows, width), blank.dtype)
                    _backward(flows, sample, topology, floor, rings, shares)

    for flow in flows:
        flow.fill(0)
    in_parallel(sweep, len(samples), _ARC_NANOSECONDS * arcs * size / max(len(samples), 1))
