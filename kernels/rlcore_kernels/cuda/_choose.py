"""Drawing from the rows of a matrix of log-probabilities."""

from typing import Any

from ..interface import Plan, View
from ._groups import lane_bits_for, place
from ._jit import THREADS, cuda, launch
from ._math import ZERO, exp, load, real
from ._random import to_uniform, words

_ENTRIES_PER_STRETCH = 16


def _choose(
    log_probs: Any, layout: Any, source: Any, out: Any, draws: int, tiles: int, is_key: int
) -> None:
    # Each thread sums one stretch of the row, and then makes one draw: it walks along the sums,
    # and then along a single stretch. A row has as many groups as its draws need.
    rows, width, lane_bits = layout
    group, lane = place(lane_bits)
    row, draw = group // tiles, (group % tiles << lane_bits) + lane
    length, first = (width - 1 >> lane_bits) + 1, row * width
    end = first + width if row < rows else 0
    zero = real(log_probs, ZERO)
    sums, mass = cuda.shared.array(THREADS, type(zero)), zero
    for i in range(first + lane * length, min(first + (lane + 1) * length, end)):
        mass += exp(load(log_probs, i))
    sums[cuda.threadIdx.x] = mass
    cuda.syncthreads()
    if row >= rows or draw >= draws:
        return
    base, whole = cuda.threadIdx.x - lane, zero
    for i in range(1 << lane_bits):
        whole += sums[base + i]
    if is_key:
        x, y = words(source, 0, row * draws + draw)
        mass = real(log_probs, to_uniform(x ^ y)) * whole
    else:
        mass = real(log_probs, source[row * draws + draw]) * whole
    stretch, running, before = 0, zero, zero
    for i in range(1 << lane_bits):
        if sums[base + i] > ZERO and running <= mass:
            stretch, before = i, running
        running += sums[base + i]
    found, running, mass = -1, zero, mass - before
    for i in range(stretch * length, min((stretch + 1) * length, width)):
        probability = exp(load(log_probs, first + i))
        if probability > ZERO and running <= mass:
            found = i
        running += probability
    out[row * draws + draw] = found


def choose(plan: Plan, log_probs: View, source: View, out: View, is_key: int = 0) -> None:
    (rows, width), draws = log_probs.shape, out.shape[1]
    lane_bits = lane_bits_for(max(-(-width // _ENTRIES_PER_STRETCH), min(width, 8)))
    tiles = -(-draws >> lane_bits)
    arguments = log_probs, (rows, width, lane_bits), source, out, draws, tiles, is_key
    launch(plan, _choose, rows * tiles << lane_bits, *arguments)


def sample_rows(plan: Plan, log_probs: View, key: View, out: View, *, draws: int) -> None:
    choose(plan, log_probs, key, out, is_key=1)
