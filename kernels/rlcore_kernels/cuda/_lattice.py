"""The transducer lattice, swept from both ends at once.

A sample has two blocks, each of which sweeps one half of its steps, twice:

1. Scores move inwards: alpha from the first node, and beta from the last. Each arc is replaced by
   its share of the paths that reach its inner node.
2. Where they meet, they give the cost, and the flow through each node of that step.
3. Flows move outwards, and each share is replaced by its arc's flow.

So flows stay within [0, 1] whatever the scores. Scores reach thousands and are summed in float64;
only their differences go through exp and log.

The sweeps work on a copy of the arcs in which column `u` is rotated down by ``skew * u`` frames.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ._groups import lane_bits_for, largest, place, share, thread_number, total
from ._jit import WARP, block_size, cuda, device, launch, with_registers
from ._math import INF, NAN, ONE, ZERO, exp, log, log1p, maximum, quick_exp, quick_reciprocal, real
from ._sweep import REGISTERS, TWO_ROWS, Course, Sample, sweep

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


def _clear(flows: Any, size: int) -> None:
    if thread_number() < size:
        flows[0][thread_number()] = flows[1][thread_number()] = ZERO


def _rotate(sources: Any, targets: Any, samples: Any, limits: Any, blocks: int, down: int) -> None:
    """Copy each sample's arcs with `blocks` blocks, moving column `u` by ``down * u`` frames."""
    n, block = divmod(np.int64(cuda.blockIdx.x), blocks)
    offset, stride, frames, labels, _ = _sample(samples, n, limits)
    tiles = ((frames - 1) // _FRAMES_PER_THREAD + 1) * (labels + 1)
    for tile in range(block * cuda.blockDim.x + cuda.threadIdx.x, tiles, blocks * cuda.blockDim.x):
        first, u = tile // (labels + 1) * _FRAMES_PER_THREAD, tile % (labels + 1)
        source = (first - down * u) % frames
        for t in range(first, min(first + _FRAMES_PER_THREAD, frames)):
            at = offset + source * stride + u
            arcs = sources[0][at], sources[1][at] if u < labels else ZERO
            targets[0][offset + t * stride + u], targets[1][offset + t * stride + u] = arcs
            source = source + 1 if source + 1 < frames else 0


@device
def _add_scores(own: Any, neighbours: Any, arcs: Any, best: int) -> Any:
    """Return a node's score, and the shares of its two arcs. With `best`, one arc takes all."""
    stay, move = own + arcs[0], neighbours + arcs[1]
    ahead = stay >= move
    score = stay if ahead or stay != stay else move
    gap = type(arcs[0])(abs(stay - move))
    ratio = ZERO if best or score == _NOTHING else quick_exp(-gap)
    minor = ratio * quick_reciprocal(ONE + ratio)
    return score + log1p(ratio), (ONE - minor, minor) if ahead else (minor, ONE - minor)


@device
def _add_flows(own: Any, neighbours: Any, shares: Any, _: int) -> Any:
    """Return the flow through a node, and through its two arcs."""
    stay = ZERO if own == ZERO else own * shares[0]
    move = ZERO if neighbours == ZERO else neighbours * shares[1]
    return stay + move, (stay, move)


@device
def _half(samples: Any, limits: Any, options: Any) -> Any:
    """Return this block's sample, and the inward course over its half of the steps."""
    sample, (skew, best) = _sample(samples, cuda.blockIdx.x // 2, limits), options
    steps = sample.frames + skew * sample.labels
    middle = steps if best else steps // 2  # ties for the best path are broken from its end
    if cuda.blockIdx.x % 2 == 0:
        return sample, Course(0, middle, True, skew, best)
    return sample, Course(middle, steps, False, skew, best)


@with_registers(REGISTERS)
def _scores(arcs: Any, samples: Any, middles: Any, edge: Any, limits: Any, options: Any) -> None:
    (sample, inwards), (alpha, beta) = _half(samples, limits, options), middles
    nodes, outermost = (alpha, 0) if inwards.forwards else (beta, sample.labels)
    for u in range(cuda.threadIdx.x, sample.labels + 1, cuda.blockDim.x):
        nodes[sample.origin + u] = 0 if u == outermost else _NOTHING
    cuda.syncthreads()
    memory = arcs, nodes, edge, cuda.shared.array(TWO_ROWS, np.float64)
    sweep(_add_scores, memory, sample, inwards, real(arcs[0], -INF))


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
def _flows(arcs: Any, samples: Any, middles: Any, edge: Any, limits: Any, options: Any) -> None:
    (sample, inwards), (alpha, beta) = _half(samples, limits, options), middles
    outwards = Course(inwards.start, inwards.stop, not inwards.forwards, inwards.skew, inwards.best)
    zero = real(arcs[0], ZERO)
    passed = cuda.shared.array(TWO_ROWS, type(zero))
    sweep(
        _add_flows,
        (arcs, alpha if inwards.forwards else beta, edge, passed),
        sample,
        outwards,
        zero,
    )


def lattice(
    plan: Plan,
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
    (size,), (batch,) = blank.shape, costs.shape
    # The working memory of samples lies `pitch` apart, with an entry for each step. Under loose
    # bounds it takes less to give each cell an entry, which a pitch of 0 stands for.
    pitch = max_frames + max_width if batch * (max_frames + max_width) <= size else 0
    limits = size, pitch
    arcs = plan.scratch(size, blank.dtype), plan.scratch(size, blank.dtype)
    alpha, beta, edge = (plan.scratch(batch * pitch or size, "float64") for _ in range(3))
    blocks = size // (max(batch, 1) * block_size() * _FRAMES_PER_THREAD) + 1
    rotating, lane_bits = batch * blocks * block_size(), lane_bits_for(max_width)
    threads = min(3 * block_size() // 2, -(-max_width // WARP) * WARP)
    sweeping = 2 * batch * threads, arcs, samples, (alpha, beta), edge, limits, (skew, best)

    launch(plan, _rotate, rotating, (blank, label), arcs, samples, limits, blocks, skew)
    launch(plan, _scores, *sweeping, threads=threads)
    launch(plan, _meet, batch << lane_bits, samples, (alpha, beta), costs, limits, batch, lane_bits)
    if flows:
        launch(plan, _flows, *sweeping, threads=threads)
        launch(plan, _clear, size, outputs, size)
        launch(plan, _rotate, rotating, arcs, outputs, samples, limits, blocks, -skew)
