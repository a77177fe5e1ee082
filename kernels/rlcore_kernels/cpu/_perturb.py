"""Copy each row, then perturb distinct entries of it while the copy is still in the cache."""

from typing import Any

import numpy as np

from ..shared import (
    FEISTEL_MULTIPLIERS,
    FEISTEL_ROUNDS,
    FIRST_CANDIDATE_COUNTER,
    GATE_COUNTER,
    feistel_domain,
)
from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import clip
from ._memory import gather, load, scatter, store
from ._random import to_normal, to_uniform, words
from ._vector import LANES, absolute, convert, lane, lanes, running_total, where


@inlined
def _hash(x: Any, key: Any) -> Any:
    x = (x + key) * FEISTEL_MULTIPLIERS[0]
    return ((x ^ (x >> 15)) * FEISTEL_MULTIPLIERS[1]) >> 16


@inlined
def _permute(x: Any, round_keys: Any, high_size: int, low_bits: int) -> Any:
    low_mask = (1 << low_bits) - 1
    high, low = x >> low_bits, x & low_mask
    for i in range(0, FEISTEL_ROUNDS, 2):
        high += _hash(low, lane(round_keys, i)) * high_size >> 16
        high = where(high >= high_size, high - high_size, high)
        low = (low + _hash(high, lane(round_keys, i + 1))) & low_mask
    return (high << low_bits) | low


@compiled
def _perturb(
    start: int,
    stop: int,
    x: Any,
    keys: Any,
    settings: Any,
    out: Any,
    count: int,
    high_size: int,
    low_bits: int,
) -> None:
    size = x.shape[1]
    for row in range(start, stop):
        gate, limit = settings[row, 0], settings[row, 1]
        rare_prob, reset_prob = settings[row, 2], settings[row, 3]
        rare_scale, scale, flat_scale = settings[row, 4], settings[row, 5], settings[row, 6]
        first, end = row * size, (row + 1) * size
        for i in range(first, end, LANES):
            store(out, i, end, clip(load(x, i, end, 0), limit))
        k0, k1 = keys[row, 0], keys[row, 1]
        round_keys, others = words(k0, k1, 0)
        if not lane(to_uniform(others), GATE_COUNTER) < gate:
            continue
        rotation = np.int64(lane(round_keys, GATE_COUNTER) >> 1) % size
        left = count
        for i in range(0, high_size << low_bits, LANES):
            if left <= 0:
                break
            at = _permute(convert(lanes() + i, np.uint32), round_keys, high_size, low_bits)
            ranks = running_total(where(at < size, 1, convert(0, np.float32)))
            chosen = (at < size) & (ranks <= left)
            left -= int(lane(ranks, LANES - 1))
            at += rotation
            at = where(at >= size, at - size, at)
            noise, branch = words(k0, k1, FIRST_CANDIDATE_COUNTER + i)
            w = gather(x, first, at, chosen)
            w = where(absolute(w) == np.inf, clip(w, limit), w)
            z, u = convert(to_normal(noise), w), convert(to_uniform(branch), w)
            factor = where(u < rare_prob, rare_scale, convert(scale, w))
            spread = factor * where(factor == 0, 0, absolute(w)) + flat_scale
            w = where(u >= 1 - reset_prob, z, w + z * spread)
            scatter(out, first, at, chosen, clip(w, limit))


def perturb(plan: None, x: Any, keys: Any, settings: Any, out: Any, *, count: int) -> None:
    rows, size = x.shape
    cost = 50 + 0.5 * size + 5 * count
    in_parallel(_perturb, rows, cost, x, keys, settings, out, count, *feistel_domain(size))
