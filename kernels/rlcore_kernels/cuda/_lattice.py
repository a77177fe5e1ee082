"""The transducer lattice, swept from both ends at once.

A sample has two blocks, each of which sweeps one half of its steps, twice:

1. Scores move inwards: alpha from the first node, and beta from the last. Each arc is replaced by
   its share of the paths that reach its inner node.
2. In the middle they give the cost, and the flow that enters the second half at each node.
3. Flows move outwards, and each share is replaced by its arc's flow.

So flows stay within [0, 1] whatever the scores. Scores reach thousands and are summed in float64;
only their differences go through exp and log.

The first half has the arcs that leave before the middle. Where arcs can be several steps long, the
middle is as many steps wide, since a path may enter the second half at any of them.

For the best path, whose ties are broken from its end, the first half is the whole lattice.

The sweeps work on copies of the arcs, which `_layouts` describes.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import arc_spans
from ._groups import lane_bits_for, largest, place, share, thread_number, total
from ._jit import WARP, block_size, cuda, device, launch, with_registers
from ._layouts import AFTER_FLOWS, BEFORE_FLOWS, BEFORE_SCORES, copy_arcs, middle_step, read_sample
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
from ._sweep import REGISTERS, RING, Arcs, Course, Middle, Sample, arcs_with, sweep
from ._tuples import each, reduced, scanned

_NO_PATH = np.float64(-np.inf)


def _clear(flows: Any, sizes: Any) -> None:
    if thread_number() < sizes[0]:
        flows[0][thread_number()] = ZERO
    if thread_number() < sizes[1]:
        flows[1][thread_number()] = ZERO


@device
def _sum(value: Any, score: Any, _: int) -> Any:
    return value + score


@device
def _larger(a: Any, b: Any) -> Any:
    """Return the larger, or NaN if either is."""
    return a if a >= b or a != a else b


@device
def _weigh(found: bool, entering: Any, constants: Any) -> Any:
    """Return whether the heaviest arc has been `found`, and this arc's weight relative to it.

    The heaviest is the first arc whose score is the `peak`. It is marked by a ratio of -1.
    """
    peak, like, sums_all_paths = constants
    is_heaviest = entering == peak and not found
    ratio = quick_exp(type(like)(entering - peak)) if sums_all_paths else type(like)(0)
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
    # No arc of a node without paths counts as the heaviest, so all their shares are 0. That must be
    # so, since an arc that overshoots the end keeps its share as its flow.
    is_dead = peak == _NO_PATH
    ratios = scanned(_weigh, is_dead, entering, (peak, scores[0], not best and not is_dead))[1]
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
def _middle(nodes: Any, arcs: Arcs, sample: Sample, options: Any) -> Middle:
    skew, _, room = options
    start, last = middle_step(sample, options), sample.frames + skew * sample.labels
    stop, rows = min(start + arcs.longest, last + 1), min(arcs.longest, sample.frames + 1)
    return Middle(nodes, start, stop, sample.origin * room, rows)


@device
def _half(arcs: Arcs, samples: Any, middles: Any, limits: Any, options: Any) -> Any:
    """Return this block's sample, its side of the middle, and its inward course."""
    sample, (skew, best, _) = read_sample(samples, cuda.blockIdx.x // 2, limits), options
    middle = _middle(middles[0] if _is_first_block() else middles[1], arcs, sample, options)
    if _is_first_block():
        return sample, middle, Course(0, middle.stop - 1, middle.start, True, skew, best)
    steps = sample.frames + skew * sample.labels
    return sample, middle, Course(middle.start, steps, steps, False, skew, best)


@device
def _record(nodes: Any, i: int, score: Any) -> Any:
    nodes[i] = score
    return score


@with_registers(REGISTERS)
def _scores(
    copies: Any, arcs: Arcs, samples: Any, middles: Any, edges: Any, limits: Any, options: Any
) -> None:
    sample, middle, inwards = _half(arcs, samples, middles, limits, options)
    edge, ring = edges[0] if _is_first_block() else edges[1], cuda.shared.array(RING, np.float64)
    for i in range(cuda.threadIdx.x, middle.rows * (sample.labels + 1), cuda.blockDim.x):
        middle.nodes[middle.origin + i] = _NO_PATH
    cuda.syncthreads()
    values = real(copies[0][0], -INF), real(copies[0][0], ZERO)
    memory = copies[0] if inwards.forwards else copies[1], middle, edge, ring
    sweep(_add_scores, _record, memory, arcs, sample, inwards, values)


def _meet(
    costs: Any, arcs: Arcs, samples: Any, middles: Any, limits: Any, options: Any, sizes: Any
) -> None:
    """Write the costs, and replace both alpha and beta by the flow that enters at their node."""
    (batch, lane_bits), (alpha, beta) = sizes, middles
    n, lane = place(lane_bits)
    sample = read_sample(samples, min(n, batch - 1), limits)
    _, _, _, origin, rows = _middle(alpha, arcs, sample, options)
    count = rows * (sample.labels + 1) if n < batch else 0
    exchange = cuda.shared.array(WARP, np.float64)
    peak, mass = _NO_PATH, np.float64(0)
    for i in share(origin, count, lane_bits):
        peak = maximum(peak, alpha[i] + beta[i])
    peak = largest(exchange, peak, 1 << lane_bits)
    peak = peak if peak > _NO_PATH else np.float64(0)
    for i in share(origin, count, lane_bits):
        alpha[i] = exp(real(costs, alpha[i] + beta[i] - peak))
        mass += alpha[i]
    mass = real(costs, total(exchange, mass, 1 << lane_bits))
    for i in share(origin, count, lane_bits):
        alpha[i] = beta[i] = ZERO if mass == ZERO else real(costs, alpha[i]) / mass
    if lane == 0 and n < batch:
        costs[n] = ZERO - (peak + log(mass)) if sample.frames else NAN


@device
def _add_entering(nodes: Any, i: int, flow: Any) -> Any:
    return flow + type(flow)(nodes[i])


@with_registers(REGISTERS)
def _flows(
    copies: Any, arcs: Arcs, samples: Any, middles: Any, edges: Any, limits: Any, options: Any
) -> None:
    sample, middle, inwards = _half(arcs, samples, middles, limits, options)
    start, stop, arcs_stop, forwards, skew, best = inwards
    outwards = Course(start, stop, arcs_stop, not forwards, skew, best)
    zero = real(copies[0][0], ZERO)
    edge, ring = edges[0] if _is_first_block() else edges[1], cuda.shared.array(RING, type(zero))
    memory = copies[0] if outwards.forwards else copies[1], middle, edge, ring
    sweep(_add_flows, _add_entering, memory, arcs, sample, outwards, (zero, zero))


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
    pitch = max_frames + max_width
    pitch = pitch if batch * pitch * arcs.longest <= size else 0
    # The middle needs this many times those entries. It has at most one row more than the cells.
    room = arcs.longest if pitch else min(arcs.longest, 2)
    options = skew, best, room
    limits = size, pitch
    entries = batch * pitch or size
    middles = tuple(plan.scratch(entries * room, "float64") for _ in range(2))
    edges = tuple(plan.scratch(entries, "float64") for _ in range(2))
    lane_bits = lane_bits_for(max_width)
    threads = min(3 * block_size() // 2, -(-max_width // WARP) * WARP, RING // arcs.ring_rows - 1)

    def new_arcs() -> tuple[View, View]:
        return plan.scratch(blank.size, blank.dtype), plan.scratch(label.size, blank.dtype)

    forwards = new_arcs()
    backwards = new_arcs() if arcs.longest > 1 else forwards

    def copy(stage: int, given: Any) -> None:
        layouts, settings = (given, forwards, backwards), (skew, best, ends_with_blank)
        copy_arcs(plan, stage, layouts, arcs, samples, limits, settings)

    def sweep_with(function: Any) -> None:
        arguments = (forwards, backwards), arcs, samples, middles, edges, limits, options
        launch(plan, function, 2 * batch * threads, *arguments, threads=threads)

    copy(BEFORE_SCORES, (blank, label))
    sweep_with(_scores)
    meeting = costs, arcs, samples, middles, limits, options, (batch, lane_bits)
    launch(plan, _meet, batch << lane_bits, *meeting)
    if flows:
        if arcs.longest > 1:
            copy(BEFORE_FLOWS, outputs)
        sweep_with(_flows)
        launch(plan, _clear, max(blank.size, label.size), outputs, (blank.size, label.size))
        copy(AFTER_FLOWS, outputs)
