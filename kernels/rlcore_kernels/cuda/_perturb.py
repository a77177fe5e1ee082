"""Copy every row, then perturb distinct entries of it, one candidate to a thread.

A *candidate* is a number that the keyed permutation maps to an entry, or to a place beyond the row.
The first `count` candidates that land within the row are perturbed. A candidate below `count` is
always among those if it lands within, so its thread need not know about the others. The row's first
block then makes up for those that landed beyond, from the later candidates. It counts them by
applying the inverse permutation to the few places beyond the row.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import (
    FEISTEL_MULTIPLIERS,
    FEISTEL_ROUNDS,
    FIRST_CANDIDATE_COUNTER,
    GATE_COUNTER,
    feistel_domain,
)
from ._groups import count_in_block, lane_bits_for, place
from ._jit import THREADS, block_size, cuda, device, launch
from ._math import INF, ONE, ZERO, clip, load, real, store, word
from ._random import to_normal, to_uniform, words

_SETTINGS = 7  # the columns of `settings`, which the portable definition names
_PER_THREAD = 4  # candidates, which then share the cost of the round keys
_PIECE = 1 << 12  # entries that one group copies


def _copy(
    x: Any, settings: Any, out: Any, rows: int, size: int, pieces: int, lane_bits: int
) -> None:
    group, lane = place(lane_bits)
    row, first = group // pieces, group % pieces * _PIECE
    if row < rows:
        limit = settings[row * _SETTINGS + 1]
        start, stop = row * size + first, row * size + min(first + _PIECE, size)
        for i in range(start + lane, stop, 1 << lane_bits):
            store(out, i, clip(load(x, i), limit))


@device
def _hash(x: int, key: int) -> Any:
    x = word(word(x + key) * FEISTEL_MULTIPLIERS[0])
    return word((x ^ x >> 15) * FEISTEL_MULTIPLIERS[1]) >> 16


@device
def _permute(x: int, round_keys: Any, domain: Any) -> Any:
    high_size, low_bits = domain
    high, low = x >> low_bits, x & (1 << low_bits) - 1
    for i in range(0, FEISTEL_ROUNDS, 2):
        high += _hash(low, round_keys[i]) * high_size >> 16
        high -= high_size if high >= high_size else 0
        low = low + _hash(high, round_keys[i + 1]) & (1 << low_bits) - 1
    return high << low_bits | low


@device
def _unpermute(x: int, round_keys: Any, domain: Any) -> Any:
    high_size, low_bits = domain
    high, low = x >> low_bits, x & (1 << low_bits) - 1
    for i in range(FEISTEL_ROUNDS - 2, -1, -2):
        low = low - _hash(high, round_keys[i + 1]) & (1 << low_bits) - 1
        high -= _hash(low, round_keys[i]) * high_size >> 16
        high += high_size if high < 0 else 0
    return high << low_bits | low


@device
def _change(x: Any, keys: Any, settings: Any, out: Any, row: int, candidate: int, at: int) -> None:
    s = row * _SETTINGS
    limit, rare_prob, reset_prob = settings[s + 1], settings[s + 2], settings[s + 3]
    noise, branch = words(keys, row, FIRST_CANDIDATE_COUNTER + candidate)
    w, z, u = load(x, at), real(x, to_normal(noise)), real(x, to_uniform(branch))
    w = clip(w, limit) if abs(w) == INF else w
    factor = settings[s + 4] if u < rare_prob else settings[s + 5]
    spread = (ZERO if factor == ZERO else factor * abs(w)) + settings[s + 6]
    store(out, at, clip(z if u >= ONE - reset_prob else w + z * spread, limit))


def _perturb(x: Any, keys: Any, settings: Any, out: Any, sizes: Any, domain: Any) -> None:
    (size, count, blocks), me, threads = sizes, cuda.threadIdx.x, cuda.blockDim.x
    row, block, end = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks, domain[0] << domain[1]
    round_keys = cuda.shared.array(FEISTEL_ROUNDS, np.int64)
    inside = cuda.shared.array(THREADS, np.int32)
    rotation, gate = words(keys, row, GATE_COUNTER)
    if not to_uniform(gate) < settings[row * _SETTINGS]:
        return
    for i in range(me, FEISTEL_ROUNDS, threads):
        round_keys[i] = words(keys, row, i)[0]
    cuda.syncthreads()
    first, rotation = row * size, (rotation >> 1) % size
    for candidate in range(block * threads + me, count, blocks * threads):
        at = _permute(candidate, round_keys, domain)
        if at < size:
            _change(x, keys, settings, out, row, candidate, first + (at + rotation) % size)
    if block:
        return
    missing = 0
    for start in range(size, end, threads):
        early = start + me < end and _unpermute(start + me, round_keys, domain) < count
        missing += count_in_block(early)
    for start in range(count, end, threads):
        if missing <= 0:
            break
        at = _permute(start + me, round_keys, domain) if start + me < end else size
        inside[me] = at < size
        cuda.syncthreads()
        rank = 0
        for i in range(me):
            rank += inside[i]
        if at < size and rank < missing:
            _change(x, keys, settings, out, row, start + me, first + (at + rotation) % size)
        missing -= count_in_block(at < size)


def perturb(plan: Plan, x: View, keys: View, settings: View, out: View, *, count: int) -> None:
    (rows, size), threads = x.shape, block_size()
    pieces, lane_bits = -(-size // _PIECE), lane_bits_for(min(size, _PIECE) // _PER_THREAD)
    launch(plan, _copy, rows * pieces << lane_bits, x, settings, out, rows, size, pieces, lane_bits)
    blocks = -(-count // (_PER_THREAD * threads))
    arguments = x, keys, settings, out, (size, count, blocks), feistel_domain(size)
    launch(plan, _perturb, rows * blocks * threads, *arguments)
