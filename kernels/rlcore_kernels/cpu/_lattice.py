"""The transducer lattice, swept one step of all label positions at a time.

Step `d` holds the cells ``t = d - skew * u``, which do not depend on each other and so fill vector
lanes. Path scores reach thousands and are summed in float64; only their differences go through
exp and log, where the arcs' own precision is enough.
"""

from typing import Any

import numpy as np

from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import exp, log1p
from ._memory import gather, load, scatter, store
from ._vector import LANES, absolute, convert, lanes, where

_CELL_NANOSECONDS = 4


@inlined
def _live(d: int, frames: int, labels: int, skew: int) -> Any:
    """Return the first and last label position that step `d` holds."""
    return max(0, d - frames + 1) * skew, min(d, labels)


@compiled
def _forward(
    blank: Any, label: Any, sample: Any, skew: int, best: int, alpha: Any, shares: Any
) -> Any:
    """Return the paths' log score, and note what share of each cell's comes by its blank arc."""
    offset, stride, frames, labels = sample
    pitch = 1 - skew * stride
    offsets = convert(lanes(), np.int64) * pitch
    alpha[1] = 0  # alpha[u + 1] belongs to position u, so that u - 1 can always be loaded
    for d in range(frames + skew * labels):
        low, high = _live(d, frames, labels, skew)
        top = min(high + 1, labels)
        # Downwards, so that each block reads its lower neighbour before that is overwritten.
        for u in range(low + (top - low) // LANES * LANES, low - 1, -LANES):
            at, cell = lanes() + u, offset + d * stride + u * pitch
            stays, moves = at <= high, (at > low) & (at <= top)
            arc = gather(blank, cell, offsets, stays)
            stay = where(stays, load(alpha, u + 1, len(alpha), 0) + arc, -np.inf)
            arc = gather(label, cell - pitch, offsets, moves)
            move = where(moves, load(alpha, u, len(alpha), 0) + arc, -np.inf)
            ahead = stay >= move
            peak = where(ahead | (stay != stay), stay, move)
            ratio = convert(0, arc)
            if not best:
                gap = where(peak == -np.inf, np.inf, absolute(stay - move))
                ratio = exp(0 - convert(gap, arc))
                peak += log1p(ratio)
            store(alpha, u + 1, len(alpha), peak)
            if len(shares):
                share = where(ahead, 1, ratio) / (ratio + 1)
                store(shares, d * shares.shape[1] + u, shares.size, share)
    return alpha[labels + 1]


@compiled
def _backward(
    sample: Any, skew: int, shares: Any, flow: Any, floor: float, blank: Any, label: Any
) -> None:
    """Send one unit of flow back from the last cell, dividing it by the shares."""
    offset, stride, frames, labels = sample
    pitch = 1 - skew * stride
    offsets = convert(lanes(), np.int64) * pitch
    flow[labels] = 1
    for d in range(frames + skew * labels - 1, -1, -1):
        low, high = _live(d, frames, labels, skew)
        for u in range(low, high + 1, LANES):
            at, cell = lanes() + u, offset + d * stride + u * pitch
            here, row = at <= high, d * shares.shape[1] + u
            stay = load(flow, u, len(flow), 0) * load(shares, row, shares.size, 0)
            move = load(flow, u + 1, len(flow), 0) * (1 - load(shares, row + 1, shares.size, 0))
            stay = where((at > high) | (stay < floor), 0, stay)
            move = where((at > min(high, labels - 1)) | (move < floor), 0, move)
            scatter(blank, cell, offsets, here, stay)
            scatter(label, cell, offsets, here, move)
            store(flow, u, len(flow), stay + move)


def lattice(
    plan: None,
    blank: Any,
    label: Any,
    samples: Any,
    costs: Any,
    *flows: Any,
    skew: int,
    best: int,
    **unused: int,
) -> None:
    # Flow that has all but vanished is dropped before it turns into slow subnormal numbers.
    floor = float(np.finfo(blank.dtype).tiny) ** 0.5

    def sweep(start: int, stop: int) -> None:
        for n in range(start, stop):
            offset, stride, frames, labels = sample = tuple(samples[n].tolist())
            if not (frames > 0 <= labels < stride and 0 <= offset <= len(blank) - frames * stride):
                costs[n] = np.nan
            elif labels > frames and not skew:
                costs[n] = np.inf
            else:
                width = labels + LANES + 2
                steps = frames + skew * labels if flows else 0
                shares = np.empty((steps, width), blank.dtype)
                costs[n] = 0 - _forward(blank, label, sample, skew, best, np.zeros(width), shares)
                if flows and costs[n] != np.inf:
                    _backward(sample, skew, shares, np.zeros(width, blank.dtype), floor, *flows)

    for flow in flows:
        flow.fill(0)
    in_parallel(sweep, len(samples), _CELL_NANOSECONDS * len(blank) / max(len(samples), 1))
