"""The transducer lattice, swept from both ends at once.

Step `d` holds the cells ``t = d - skew * u``, which do not depend on each other. A block sweeps one
half of a sample's steps, with a thread for each label position `u`:

1. Scores move inwards: alpha from the first node, and beta from the last. Each arc is replaced by
   its share of the paths that reach its inner node.
2. Where they meet, they give the cost, and the flow through each node of that step.
3. Flows move outwards, and each share is replaced by its arc's flow.

So flows stay within [0, 1] whatever the scores. Scores reach thousands and are summed in float64;
only their differences go through exp and log.

The sweeps work on a copy of the arcs in which column `u` is rotated down by ``skew * u`` frames.
There a step is a row, so that neighbouring threads read neighbouring addresses.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ._groups import group_bits, largest, place, share, thread_number, total
from ._jit import THREADS, WARP, Jitted, block_size, cuda, device, launch, with_registers
from ._math import INF, NAN, ONE, ZERO, exp, log, log1p, maximum, quick_exp, quick_reciprocal, real

_WIDEST = 3 * THREADS // 2  # threads in a sweep, whose registers then fill a multiprocessor
_REGISTERS = 168
_TWO_ROWS = 2 * _WIDEST
_FRAMES_PER_THREAD = 8  # in a rotation, whose scattered reads then share their cache lines
_MOST_STEPS = 1 << 30  # steps are counted in int32, which takes half the instructions
_NOTHING = np.float64(-np.inf)


@device
def _sample(samples: Any, n: int, sizes: Any) -> Any:
    """Return a sample's offset, stride, frames and labels, and the start of its working memory.

    One that describes no lattice gets 0 frames and -1 labels.
    """
    size, pitch = sizes[:2]
    offset, stride = np.int64(samples[4 * n]), np.int64(samples[4 * n + 1])
    frames, labels = np.int64(samples[4 * n + 2]), np.int64(samples[4 * n + 3])
    fits = 0 <= labels < stride and offset >= 0 and 0 < frames <= (size - offset) // stride
    if not fits or frames + stride > _MOST_STEPS or 0 < pitch < frames + labels:
        return 0, 1, 0, -1, 0
    return offset, stride, frames, labels, n * pitch if pitch else offset


def _clear(flows: Any, size: int) -> None:
    if thread_number() < size:
        flows[0][thread_number()] = flows[1][thread_number()] = ZERO


def _rotate(sources: Any, targets: Any, samples: Any, sizes: Any, blocks: int, down: int) -> None:
    """Copy each sample's arcs with `blocks` blocks, moving column `u` by ``down * u`` frames."""
    n, block = divmod(np.int64(cuda.blockIdx.x), blocks)
    offset, stride, frames, labels, _ = _sample(samples, n, sizes)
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
def _column(sample: Any, u: int, skew: int, exists: bool, steps: Any) -> Any:
    """Return the steps at which position `u` has arcs, and the offset and stride of their rows."""
    offset, stride, frames, _, _ = sample
    start, stop = max(skew * u, steps[0]), min(skew * u + frames, steps[1]) if exists else 0
    return (np.int32(start), np.int32(stop)), offset + u, np.int32(stride)


@device
def _is_within(steps: Any, d: int) -> Any:
    return (np.int32(steps[0]) <= np.int32(d)) & (np.int32(d) < np.int32(steps[1]))


@device
def _at(column: Any, row: Any) -> Any:
    return column[1] + np.int64(row) * column[2]


@device
def _fetch(arcs: Any, columns: Any, d: int, row: Any, rows: Any, missing: Any) -> Any:
    """Return a thread's two arcs at step `d` with their `row`, and the next step's row."""
    blank = arcs[0][_at(columns[0], row)] if _is_within(columns[0][0], d) else missing
    label = arcs[1][_at(columns[1], row)] if _is_within(columns[1][0], d) else missing
    first, last, sign = rows
    return ((blank, label), row), np.int32(first if row == np.int32(last) else row + sign)


@device
def _add_scores(own: Any, other: Any, arcs: Any, best: int) -> Any:
    """Return a node's score, and the shares of its two arcs. With `best`, one arc takes all."""
    stay, move = own + arcs[0], other + arcs[1]
    ahead = stay >= move
    score = stay if ahead or stay != stay else move
    gap = type(arcs[0])(abs(stay - move))
    ratio = ZERO if best or score == _NOTHING else quick_exp(-gap)
    minor = ratio * quick_reciprocal(ONE + ratio)
    return score + log1p(ratio), (ONE - minor, minor) if ahead else (minor, ONE - minor)


@device
def _add_flows(own: Any, other: Any, shares: Any, _: int) -> Any:
    """Return the flow through a node, and through its two arcs."""
    stay = ZERO if own == ZERO else own * shares[0]
    move = ZERO if other == ZERO else other * shares[1]
    return stay + move, (stay, move)


@device
def _step(add: Jitted, value: Any, fetched: Any, d: int, parity: int, strip: Any) -> Any:
    """Move a thread's `value` across the arcs of step `d`, which it has `fetched`."""
    arcs, columns, passed, edge, origin, enters, leaves, steps, missing, best = strip
    if not _is_within(steps, d):
        return value
    # Neighbours trade values in two alternating rows, so that one barrier suffices.
    lane, row = cuda.threadIdx.x, _WIDEST if parity else 0
    passed[row + lane] = value
    entering = type(value)(edge[origin + d]) if enters else type(value)(missing)
    cuda.syncthreads()
    if leaves:
        edge[origin + d] = value
    value, results = add(value, passed[row + lane - 1] if lane else entering, fetched[0], best)
    if _is_within(columns[0][0], d):
        arcs[0][_at(columns[0], fetched[1])] = results[0]
    if _is_within(columns[1][0], d):
        arcs[1][_at(columns[1], fetched[1])] = results[1]
    return value


@device
def _sweep(add: Jitted, memory: Any, sample: Any, course: Any, missing: Any) -> None:
    """Carry the values of one step's `nodes` across a range of `steps`, forwards or backwards.

    Label positions beyond the block's threads are swept strip by strip. For each step, `edge`
    carries the value that leaves one strip for the next.
    """
    (arcs, nodes, edge, passed), (steps, forwards, skew, best) = memory, course
    frames, labels, origin = sample[2:]
    rows = (0, frames - 1, 1) if forwards else (frames - 1, 0, -1)  # the sweep goes round these
    lane, width, sign = cuda.threadIdx.x, cuda.blockDim.x, rows[2]
    for first in range(0, labels + 1, width):
        # Each thread gets values from the lane below it, so backwards the order is mirrored.
        rank = first + lane
        u = rank if forwards else labels - rank
        columns = (
            _column(sample, u, skew, rank <= labels, steps),
            _column(sample, u - 1 if forwards else u, skew, 0 < rank <= labels, steps),
        )
        enters, leaves = lane == 0 and first > 0, lane == width - 1 and rank < labels
        strip = arcs, columns, passed, edge, origin, enters, leaves, steps, missing, best
        value = real(passed, nodes[origin + u] if rank <= labels else missing)
        # Arcs are fetched four steps before their turn, which hides the latency of memory.
        d = steps[0] if forwards else steps[1] - 1
        row, empty = np.int32(d % frames), ((missing, missing), np.int32(0))
        queue = empty, empty, empty, empty
        for _ in range((steps[1] - steps[0] + 7) // 4):
            a, row = _fetch(arcs, columns, d, row, rows, missing)
            b, row = _fetch(arcs, columns, d + sign, row, rows, missing)
            c, row = _fetch(arcs, columns, d + 2 * sign, row, rows, missing)
            e, row = _fetch(arcs, columns, d + 3 * sign, row, rows, missing)
            value = _step(add, value, queue[0], d - 4 * sign, 0, strip)
            value = _step(add, value, queue[1], d - 3 * sign, 1, strip)
            value = _step(add, value, queue[2], d - 2 * sign, 0, strip)
            value = _step(add, value, queue[3], d - sign, 1, strip)
            queue, d = (a, b, c, e), d + 4 * sign
        if rank <= labels:
            nodes[origin + u] = value
        cuda.syncthreads()


@device
def _half(samples: Any, sizes: Any) -> Any:
    """Return this block's sample, whether it has the first half of it, and that half's steps."""
    (skew, best), is_first = sizes[2:], cuda.blockIdx.x % 2 == 0
    sample = _sample(samples, cuda.blockIdx.x // 2, sizes)
    count = sample[2] + skew * sample[3]
    middle = count if best else count // 2  # ties for the best path are broken from its end
    return sample, is_first, (0, middle) if is_first else (middle, count)


@with_registers(_REGISTERS)
def _scores(arcs: Any, samples: Any, middles: Any, edge: Any, sizes: Any) -> None:
    sample, is_first, steps = _half(samples, sizes)
    nodes, (labels, origin) = middles[0] if is_first else middles[1], sample[3:]
    for u in range(cuda.threadIdx.x, labels + 1, cuda.blockDim.x):
        nodes[origin + u] = 0 if u == (0 if is_first else labels) else _NOTHING
    cuda.syncthreads()
    memory = arcs, nodes, edge, cuda.shared.array(_TWO_ROWS, np.float64)
    course = steps, is_first, sizes[2], sizes[3]
    _sweep(_add_scores, memory, sample, course, real(arcs[0], -INF))


def _meet(samples: Any, middles: Any, costs: Any, sizes: Any, batch: int, bits: int) -> None:
    """Write the costs, and replace both alpha and beta by the flow through their node."""
    (n, lane), (alpha, beta) = place(bits), middles
    _, _, frames, labels, origin = _sample(samples, min(n, batch - 1), sizes)
    count, room = labels + 1 if n < batch else 0, cuda.shared.array(WARP, np.float64)
    peak, mass = _NOTHING, np.float64(0)
    for i in share(origin, count, bits):
        peak = maximum(peak, alpha[i] + beta[i])
    peak = largest(room, peak, 1 << bits)
    peak = peak if peak > _NOTHING else np.float64(0)
    for i in share(origin, count, bits):
        alpha[i] = exp(real(costs, alpha[i] + beta[i] - peak))
        mass += alpha[i]
    mass = real(costs, total(room, mass, 1 << bits))
    for i in share(origin, count, bits):
        alpha[i] = beta[i] = ZERO if mass == ZERO else real(costs, alpha[i]) / mass
    if lane == 0 and n < batch:
        costs[n] = ZERO - (peak + log(mass)) if frames else NAN


@with_registers(_REGISTERS)
def _flows(arcs: Any, samples: Any, middles: Any, edge: Any, sizes: Any) -> None:
    (sample, is_first, steps), zero = _half(samples, sizes), real(arcs[0], ZERO)
    nodes = middles[0] if is_first else middles[1]
    memory = arcs, nodes, edge, cuda.shared.array(_TWO_ROWS, type(zero))
    _sweep(_add_flows, memory, sample, (steps, not is_first, sizes[2], sizes[3]), zero)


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
    # A sample's working memory has an entry for each step. Under loose bounds it is smaller to
    # give it one for each cell, which a pitch of 0 stands for.
    pitch = max_frames + max_width if batch * (max_frames + max_width) <= size else 0
    sizes = size, pitch, skew, best
    arcs = plan.scratch(size, blank.dtype), plan.scratch(size, blank.dtype)
    alpha, beta, edge = (plan.scratch(batch * pitch or size, "float64") for _ in range(3))
    blocks = size // (max(batch, 1) * block_size() * _FRAMES_PER_THREAD) + 1
    rotating, bits = batch * blocks * block_size(), group_bits(max_width)
    threads = min(3 * block_size() // 2, -(-max_width // WARP) * WARP)
    sweeping = 2 * batch * threads, arcs, samples, (alpha, beta), edge, sizes

    launch(plan, _rotate, rotating, (blank, label), arcs, samples, sizes, blocks, skew)
    launch(plan, _scores, *sweeping, threads=threads)
    launch(plan, _meet, batch << bits, samples, (alpha, beta), costs, sizes, batch, bits)
    if flows:
        launch(plan, _flows, *sweeping, threads=threads)
        launch(plan, _clear, size, outputs, size)
        launch(plan, _rotate, rotating, arcs, outputs, samples, sizes, blocks, -skew)
