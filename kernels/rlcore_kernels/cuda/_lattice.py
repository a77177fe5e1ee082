"""The transducer lattice, swept from both ends at once.

A sample has two blocks, each of which sweeps one half of its steps, twice:

1. Scores move inwards: alpha from the first node, and beta from the last. Each arc is replaced by
   its share of the paths that reach its inner node.
2. Where they meet, they give the cost, and the flow through each node of that step.
3. Flows move outwards, and each share is replaced by its arc's flow.

So flows stay within [0, 1] whatever the scores. Scores reach thousands and are summed in float64;
only their differences go through exp and log.

Where an arc can pass over the step at which they would meet, the first block sweeps all steps.

The sweeps work on a copy of the arcs in which column `u` is rotated down by ``skew * u`` frames.
For the scores, each arc is rotated further by its lag.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import arc_spans
from ._groups import lane_bits_for, largest, place, share, thread_number, total
from ._jit import WARP, block_size, cuda, device, launch, with_registers
from ._math import (
    INF,
    NAN,
    ONE,
    ZERO,
    added,
    exp,
    log,
    log1p,
    maximum,
    quick_exp,
    quick_reciprocal,
    real,
)
from ._sweep import REGISTERS, RING, Arcs, Course, Sample, arcs_with, has_lags, sweep
from ._tuples import each, reduced, scanned

_FRAMES_PER_THREAD = 8  # in a rotation, whose scattered reads then share their cache lines
_MOST_STEPS = 1 << 30  # since a sweep counts them in int32
_NOTHING = np.float64(-np.inf)


@device
def _sample(samples: Any, n: int, limits: Any) -> Sample:
    """Return sample `n`. One that describes no lattice gets 0 frames and -1 labels."""
    size, pitch = limits
    offset, stride = np.int64(samples[4 * n]), np.int64(samples[4 * n + 1])
    frames, labels = np.int64(samples[4 * n + 2]), np.int64(samples[4 * n + 3])
    fits = 0 <= labels < stride and offset >= 0 and 0 < frames <= (size - offset) // stride
    if not fits or frames + stride > _MOST_STEPS or 0 < pitch < frames + labels:
        return Sample(0, 1, 0, -1, 0)
    return Sample(offset, stride, frames, labels, n * pitch if pitch else offset)


def _clear(flows: Any, sizes: Any) -> None:
    if thread_number() < sizes[0]:
        flows[0][thread_number()] = ZERO
    if thread_number() < sizes[1]:
        flows[1][thread_number()] = ZERO


@device
def _copy(first_cell: int, lag: int, constants: Any) -> Any:
    """Copy one arc of a cell if it `exists`, and return where the next arc's cells start."""
    source, target, exists, (arcs, sample, source_t, t, u, by_lags) = constants
    if has_lags(arcs):
        source_t -= by_lags * lag
        if not 0 <= source_t < sample.frames:
            source_t %= sample.frames
    value = source[first_cell + source_t * sample.stride + u] if exists else ZERO
    target[first_cell + t * sample.stride + u] = value
    return first_cell + arcs.size, 0


def _rotate(
    sources: Any, targets: Any, arcs: Arcs, samples: Any, limits: Any, blocks: int, down: Any
) -> None:
    """Copy each sample's arcs with `blocks` blocks, moving each by a number of frames.

    That is ``down[0] * u + down[1] * lag``.
    """
    n, block = divmod(np.int64(cuda.blockIdx.x), blocks)
    sample = _sample(samples, n, limits)
    offset, _, frames, labels, _ = sample
    tiles = ((frames - 1) // _FRAMES_PER_THREAD + 1) * (labels + 1)
    for tile in range(block * cuda.blockDim.x + cuda.threadIdx.x, tiles, blocks * cuda.blockDim.x):
        first, u = tile // (labels + 1) * _FRAMES_PER_THREAD, tile % (labels + 1)
        source = (first - down[0] * u) % frames
        for t in range(first, min(first + _FRAMES_PER_THREAD, frames)):
            cell = arcs, sample, source, t, u, down[1]
            scanned(_copy, offset, arcs.blank_lags, (sources[0], targets[0], True, cell))
            scanned(_copy, offset, arcs.label_lags, (sources[1], targets[1], u < labels, cell))
            source = source + 1 if source + 1 < frames else 0


@device
def _forbid(first_cell: int, lag: int, constants: Any) -> Any:
    """Remove the label arc of this `lag` that leads to the last node, from the rotated scores."""
    scores, size, sample, skew = constants
    if 0 < lag + 1 - skew <= sample.frames and sample.labels > 0:  # by its duration, it exists
        row = (sample.frames + skew * sample.labels - 1) % sample.frames  # that of the last step
        scores[first_cell + row * sample.stride + sample.labels - 1] = -INF
    return first_cell + size, 0


def _end_with_blank(
    scores: Any, arcs: Arcs, samples: Any, limits: Any, batch: int, skew: int
) -> None:
    if thread_number() < batch:
        sample = _sample(samples, thread_number(), limits)
        scanned(_forbid, sample.offset, arcs.label_lags, (scores, arcs.size, sample, skew))


@device
def _sum(value: Any, score: Any, _: int) -> Any:
    return value + score


@device
def _larger(a: Any, b: Any) -> Any:
    """Return the larger, or NaN if either is."""
    return a if a >= b or a != a else b


@device
def _weigh(found: bool, entering: Any, constants: Any) -> Any:
    """Return an arc's weight over the heaviest's, which is the first at the `peak` and gets -1."""
    peak, like, others_count = constants
    is_heaviest = entering == peak and not found
    ratio = quick_exp(type(like)(entering - peak)) if others_count else type(like)(0)
    return found or is_heaviest, type(like)(-1) if is_heaviest else ratio


@device
def _unless_heaviest(ratio: Any, _: Any, __: int) -> Any:
    return ZERO if ratio < ZERO else ratio


@device
def _share(ratio: Any, _: Any, constants: Any) -> Any:
    others, scale = constants
    return ONE - others * scale if ratio < ZERO else ratio * scale


@device
def _add_scores(values: Any, scores: Any, best: int) -> Any:
    """Return a node's score, and the shares of its arcs. With `best`, one arc takes all."""
    entering = each(_sum, values, scores, 0)
    peak = reduced(_larger, entering)
    ratios = scanned(_weigh, False, entering, (peak, scores[0], not best and peak != _NOTHING))[1]
    # The heaviest arc's 1 is kept out of the sum, which it would round.
    others = reduced(added, each(_unless_heaviest, ratios, ratios, 0))
    shares = each(_share, ratios, ratios, (others, quick_reciprocal(ONE + others)))
    return peak + log1p(others), shares


@device
def _flow(node_flow: Any, share: Any, _: int) -> Any:
    return ZERO if node_flow == ZERO else node_flow * share


@device
def _add_flows(values: Any, shares: Any, _: int) -> Any:
    """Return the flow through a node, and through its arcs."""
    flows = each(_flow, values, shares, 0)
    return reduced(added, flows), flows


@device
def _is_first_block() -> Any:
    return cuda.blockIdx.x % 2 == 0


@device
def _half(arcs: Arcs, samples: Any, limits: Any, options: Any) -> Any:
    """Return this block's sample, and the inward course over its half of the steps."""
    sample, (skew, best) = _sample(samples, cuda.blockIdx.x // 2, limits), options
    steps = sample.frames + skew * sample.labels
    if has_lags(arcs):  # a direction that the compiler knows saves registers
        return sample, Course(0, steps if _is_first_block() else 0, True, skew, best)
    middle = steps if best else steps // 2  # ties for the best path are broken from its end
    if _is_first_block():
        return sample, Course(0, middle, True, skew, best)
    return sample, Course(middle, steps, False, skew, best)


@with_registers(REGISTERS)
def _scores(
    copies: Any, arcs: Arcs, samples: Any, middles: Any, edge: Any, limits: Any, options: Any
) -> None:
    (sample, inwards), (alpha, beta) = _half(arcs, samples, limits, options), middles
    nodes, outermost = (alpha, 0) if _is_first_block() else (beta, sample.labels)
    for u in range(cuda.threadIdx.x, sample.labels + 1, cuda.blockDim.x):
        nodes[sample.origin + u] = 0 if u == outermost else _NOTHING
    cuda.syncthreads()
    memory = copies, nodes, edge, cuda.shared.array(RING, np.float64)
    sweep(_add_scores, memory, arcs, sample, inwards, real(copies[0], -INF))


def _meet(samples: Any, middles: Any, costs: Any, limits: Any, batch: int, lane_bits: int) -> None:
    """Write the costs, and replace both alpha and beta by the flow through their node."""
    (n, lane), (alpha, beta) = place(lane_bits), middles
    _, _, frames, labels, origin = _sample(samples, min(n, batch - 1), limits)
    count, exchange = labels + 1 if n < batch else 0, cuda.shared.array(WARP, np.float64)
    peak, mass = _NOTHING, np.float64(0)
    for i in share(origin, count, lane_bits):
        peak = maximum(peak, alpha[i] + beta[i])
    peak = largest(exchange, peak, 1 << lane_bits)
    peak = peak if peak > _NOTHING else np.float64(0)
    for i in share(origin, count, lane_bits):
        alpha[i] = exp(real(costs, alpha[i] + beta[i] - peak))
        mass += alpha[i]
    mass = real(costs, total(exchange, mass, 1 << lane_bits))
    for i in share(origin, count, lane_bits):
        alpha[i] = beta[i] = ZERO if mass == ZERO else real(costs, alpha[i]) / mass
    if lane == 0 and n < batch:
        costs[n] = ZERO - (peak + log(mass)) if frames else NAN


@with_registers(REGISTERS)
def _flows(
    copies: Any, arcs: Arcs, samples: Any, middles: Any, edge: Any, limits: Any, options: Any
) -> None:
    (sample, inwards), (alpha, beta) = _half(arcs, samples, limits, options), middles
    outwards = Course(inwards.start, inwards.stop, not inwards.forwards, inwards.skew, inwards.best)
    zero = real(copies[0], ZERO)
    ring = cuda.shared.array(RING, type(zero))
    memory = copies, alpha if _is_first_block() else beta, edge, ring
    sweep(_add_flows, memory, arcs, sample, outwards, zero)


def lattice(
    plan: Plan,
    blank: View,
    label: View,
    samples: View,
    costs: View,
    *outputs: View,
    ends_with_blank: int,
    best: int,
    flows: int,
    max_frames: int,
    max_width: int,
    **durations: int,
) -> None:
    size, (batch,) = blank.shape[1], costs.shape
    skew, blank_spans, label_spans = arc_spans(durations)
    arcs = arcs_with(blank_spans, label_spans, size)
    # The working memory of samples lies `pitch` apart, with an entry for each step. Under loose
    # bounds it takes less to give each cell an entry, which a pitch of 0 stands for.
    pitch = max_frames + max_width if batch * (max_frames + max_width) <= size else 0
    limits = size, pitch
    alpha, beta, edge = (plan.scratch(batch * pitch or size, "float64") for _ in range(3))
    blocks = size // (max(batch, 1) * block_size() * _FRAMES_PER_THREAD) + 1
    lane_bits = lane_bits_for(max_width)
    threads = min(3 * block_size() // 2, -(-max_width // WARP) * WARP, RING // arcs.ring_rows - 1)

    def new_arcs() -> tuple[View, View]:
        return plan.scratch(blank.size, blank.dtype), plan.scratch(label.size, blank.dtype)

    def rotate(sources: Any, targets: Any, *down: int) -> Any:
        count = batch * blocks * block_size()
        launch(plan, _rotate, count, sources, targets, arcs, samples, limits, blocks, down)
        return targets

    def sweep_with(function: Any, copies: Any) -> None:
        arguments = copies, arcs, samples, (alpha, beta), edge, limits, (skew, best)
        launch(plan, function, 2 * batch * threads, *arguments, threads=threads)

    copies = rotate((blank, label), new_arcs(), skew, 1)
    if ends_with_blank and max(label_spans) > skew:  # a label can take time
        launch(plan, _end_with_blank, batch, copies[1], arcs, samples, limits, batch, skew)
    sweep_with(_scores, copies)
    launch(plan, _meet, batch << lane_bits, samples, (alpha, beta), costs, limits, batch, lane_bits)
    if flows:
        if max(blank_spans + label_spans) > 1:
            copies = rotate(copies, new_arcs(), 0, -1)
        sweep_with(_flows, copies)
        launch(plan, _clear, max(blank.size, label.size), outputs, (blank.size, label.size))
        rotate(copies, outputs, -skew, 0)
