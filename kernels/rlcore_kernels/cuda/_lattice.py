"""The transducer lattice: both sweeps of a sample in one block, and of the batch in one launch.

Each thread walks down the frames of one label position, a step behind its neighbour for RNN-T, so
that the block moves along anti-diagonals. Neighbours trade one number a step through shared memory,
in two alternating rows so that one barrier suffices. A step's arcs are fetched during the step
before. Label positions beyond the block's threads are swept strip by strip, so no block ever waits
for another and nothing limits their number.

The forward sweep leaves in the outputs each arc's share of the paths into its end. The backward
sweep turns these into flows. Path scores reach thousands and are summed in float64; only their
differences go through exp and log.
"""

from typing import Any

import numpy as np

from ..interface import Stream, View
from ._groups import count_in_block, thread_number
from ._jit import THREADS, block_size, cuda, device, launch
from ._math import INF, NAN, ONE, ZERO, exp, log1p, real

_WIDEST = 2 * THREADS
_TWO_ROWS = 2 * _WIDEST
_WARP = 32
_NOTHING = np.float64(-np.inf)


@device
def _arcs(blank: Any, label: Any, sample: Any, t: int, u: int, default: Any) -> Any:
    """Return the entries of cell `(t, u)`, with `default` for an arc that does not exist."""
    offset, stride, frames, labels = sample
    cell, inside = offset + t * stride + u, 0 <= t < frames and u <= labels
    return blank[cell] if inside else default, label[cell] if inside and u < labels else default


@device
def _forward(arcs: Any, shares: Any, edge: Any, sample: Any, first: int, options: Any) -> Any:
    """Sweep the strip from position `first` on, and return the score of this thread's last node.

    `edge` carries, frame by frame, the paths that leave one strip for the next.
    """
    (blank, label), (offset, stride, frames, labels), (skew, best, flows) = arcs, sample, options
    passed = cuda.shared.array(_TWO_ROWS, np.float64)
    lane, width = cuda.threadIdx.x, cuda.blockDim.x
    u, nothing, base = first + lane, real(blank, -INF), offset // width
    alpha, stay_arc, move_arc = _NOTHING, nothing, nothing
    entering = np.float64(0) if first == 0 else edge[base] if skew else _NOTHING
    for d in range(-1, frames + skew * min(width - 1, labels - first)):
        t, row = d - skew * lane, (d & 1) * _WIDEST
        next_arcs = _arcs(blank, label, sample, t + 1, u, nothing)
        fed = lane == 0 and first > 0 and t + 1 + skew < frames
        next_entering = edge[base + t + 1 + skew] if fed else _NOTHING

        inside = 0 <= t < frames and u <= labels
        stay = alpha + stay_arc if inside else _NOTHING
        leaving = alpha + move_arc if inside and u < labels else _NOTHING
        passed[row + lane] = leaving
        if lane == width - 1 and inside and u < labels:
            edge[base + t] = leaving
        cuda.syncthreads()
        move = passed[row + lane - 1] if lane else entering

        ahead = stay >= move
        alpha, ratio = stay if ahead or stay != stay else move, real(blank, ZERO)
        if not best and alpha != _NOTHING:
            ratio = exp(real(blank, -abs(stay - move)))
            alpha += log1p(ratio)
        if flows:
            major = ONE / (ONE + ratio)
            if inside:
                shares[0][offset + t * stride + u] = major if ahead else ratio * major
            if 0 <= t + skew < frames and 0 < u <= labels:
                shares[1][offset + (t + skew) * stride + u - 1] = ratio * major if ahead else major
        (stay_arc, move_arc), entering = next_arcs, next_entering
    cuda.syncthreads()
    return alpha


@device
def _beyond(flows: Any, sample: Any, t: int, u: int, unit: Any) -> Any:
    """Return the flow through node `(t, u)`, whose strip has been swept."""
    if t == sample[2]:
        return unit if u == sample[3] else ZERO
    stay, move = _arcs(flows[0], flows[1], sample, t, u, real(flows[0], ZERO))
    return stay + move


@device
def _backward(flows: Any, sample: Any, first: int, skew: int, unit: Any) -> None:
    """Send `unit` back from the last node through a strip, dividing it by the shares."""
    (blank, label), (offset, stride, frames, labels) = flows, sample
    zero = real(blank, ZERO)
    passed = cuda.shared.array(_TWO_ROWS, type(zero))
    lane, width = cuda.threadIdx.x, cuda.blockDim.x
    u, last = first + lane, frames - 1 + skew * min(width - 1, labels - first)
    flow, stay, move, entering = unit if u == labels else zero, zero, zero, zero
    for d in range(last + 1, -1, -1):
        t, row = d - skew * lane, (d & 1) * _WIDEST
        next_shares, next_entering = _arcs(blank, label, sample, t - 1, u, zero), zero
        if lane == width - 1:
            next_entering = _beyond(flows, sample, t - skew, u + 1, unit)

        passed[row + lane] = flow
        cuda.syncthreads()
        if d <= last and 0 <= t < frames and u <= labels:
            right = passed[row + lane + 1] if lane < width - 1 else entering
            stay = zero if flow == ZERO else flow * stay
            move = zero if right == ZERO else right * move
            blank[offset + t * stride + u], label[offset + t * stride + u] = stay, move
            flow = stay + move
        (stay, move), entering = next_shares, next_entering
    cuda.syncthreads()


def _lattice(
    arcs: Any, samples: Any, costs: Any, flows: Any, edge: Any, size: int, options: Any
) -> None:
    n, width = np.int64(cuda.blockIdx.x), cuda.blockDim.x
    offset, stride = np.int64(samples[4 * n]), np.int64(samples[4 * n + 1])
    frames, labels = np.int64(samples[4 * n + 2]), np.int64(samples[4 * n + 3])
    if not (0 <= labels < stride and offset >= 0 and 0 < frames <= (size - offset) // stride):
        costs[n] = NAN
        return
    sample, score = (offset, stride, frames, labels), _NOTHING
    for first in range(0, labels + 1, width):
        score = _forward(arcs, flows, edge, sample, first, options)
    ends_here = cuda.threadIdx.x == labels % width
    if ends_here:
        costs[n] = ZERO - score
    if options[2]:
        unit = real(costs, ZERO if count_in_block(ends_here and score == _NOTHING) else ONE)
        for first in range(labels - labels % width, -1, -width):
            _backward(flows, sample, first, options[0], unit)


def _clear(flows: Any, size: int) -> None:
    if thread_number() < size:
        flows[0][thread_number()] = flows[1][thread_number()] = ZERO


def lattice(
    stream: Stream,
    blank: View,
    label: View,
    samples: View,
    costs: View,
    *outputs: View,
    skew: int,
    best: int,
    flows: int,
    max_frames: int,
    max_width: int,
) -> None:
    (size,), threads = blank.shape, min(2 * block_size(), -(-max_width // _WARP) * _WARP)
    # A sample with a second strip has more than `threads` cells for each frame's entry.
    edge = View(stream.scratch(8 * (size // threads + 1)), (size // threads + 1,), "float64")
    if flows:
        launch(stream, _clear, size, outputs, size)
    arguments = (blank, label), samples, costs, outputs or (costs, costs), edge, size
    count = samples.shape[0] * threads
    launch(stream, _lattice, count, *arguments, (skew, best, flows), threads=threads)
