"""Trees of fan-out 16, one level of the whole batch at a time.

A node is one cache line and one vector. Going level by level lets the misses of different samples
overlap: each prefetches its next node, and finds it there when the batch comes round again.
"""

import functools
from typing import Any

import numpy as np

from ..shared import FANOUT, HIGHEST, tree_levels
from ._jit import compiled, inlined
from ._memory import load, prefetch, store
from ._random import to_uniform, words
from ._vector import (
    LANES,
    lane,
    largest,
    leading_false,
    running_total,
    total,
    trailing_false,
    where,
)

_CHUNK = 256  # samples in flight: their nodes fit the first-level cache


@functools.lru_cache(maxsize=64)
def _levels(capacity: int) -> Any:
    return np.array(tree_levels(capacity))


@inlined
def _node(tree: Any, at: int) -> Any:
    return load(tree, at, at + FANOUT, 0)


@compiled
def _write(tree: Any, indices: Any, values: Any, levels: Any, capacity: int, least: int) -> None:
    leaves = levels[-2]
    for i in range(len(indices)):
        prefetch(tree, leaves + indices[i])
    for i in range(len(indices)):
        if values[i] > tree[HIGHEST]:
            tree[HIGHEST] = values[i]
        if 0 <= indices[i] < capacity:
            tree[leaves + indices[i]] = values[i]
    shift = 0
    for level in range(len(levels) - 2, 0, -1):
        shift += 4
        start, nodes = levels[level], (levels[level + 1] - levels[level]) // FANOUT
        whole = nodes <= len(indices)  # near the root, every node is cheaper than every path
        for i in range(nodes if whole else len(indices)):
            if whole or 0 <= indices[i] < capacity:
                node = i if whole else indices[i] >> shift
                children = _node(tree, start + node * FANOUT)
                if least:
                    value = -largest(where(children > 0, 0 - children, -np.inf))
                    tree[levels[level - 1] + node] = value if value < np.inf else 0
                else:
                    tree[levels[level - 1] + node] = total(children)


def tree_write(
    stream: None, tree: Any, indices: Any, values: Any, *, capacity: int, least: int
) -> None:
    _write(tree, indices, values, _levels(capacity), capacity, int(least))


@compiled
def _update(
    tree: Any,
    ids: Any,
    values: Any,
    stamps: Any,
    slots: Any,
    kept: Any,
    levels: Any,
    capacity: int,
    least: int,
) -> None:
    for i in range(len(ids)):
        slots[i] = np.uint32(ids[i]) % np.uint32(capacity)
        prefetch(stamps, slots[i])
    for i in range(len(ids)):
        current = ids[i] >= 0 and stamps[slots[i]] == ids[i]
        slots[i], kept[i] = slots[i] if current else -1, values[i] if current else 0
    _write(tree, slots, kept, levels, capacity, least)


def tree_update(
    stream: None, tree: Any, ids: Any, values: Any, stamps: Any, *, capacity: int, least: int
) -> None:
    scratch = np.empty(len(ids), np.int32), np.empty(len(ids), np.float32)
    _update(tree, ids, values, stamps, *scratch, _levels(capacity), capacity, least)


@inlined
def _child(tree: Any, levels: Any, level: int, node: int, mass: Any) -> Any:
    """Return the child whose interval holds `mass`, the interval's ends, and the child's value."""
    at = min(levels[level] + node * FANOUT, levels[level + 1] - FANOUT)
    children = _node(tree, at)
    ends = running_total(children)
    child = leading_false((ends > mass) & (children > 0))
    if child == LANES:
        child = max(0, LANES - 1 - trailing_false(children > 0))
    start = lane(ends, child - 1) if child else np.float32(0)
    node = node * FANOUT + child
    prefetch(tree, levels[level + 1] + node * FANOUT if level + 2 < len(levels) else at)
    return node, start, lane(ends, child), tree[at + child]


@compiled
def _find(tree: Any, masses: Any, levels: Any, found: Any) -> None:
    for first in range(0, len(found), _CHUNK):
        for level in range(1, len(levels) - 1):
            for i in range(first, min(first + _CHUNK, len(found))):
                node = found[i] if level > 1 else 0
                found[i], start, _, _ = _child(tree, levels, level, node, masses[i])
                masses[i] -= start


def tree_find(stream: None, tree: Any, masses: Any, found: Any, *, capacity: int) -> None:
    _find(tree, masses.copy(), _levels(capacity), found)


@compiled
def _draw(
    tree: Any,
    key: Any,
    levels: Any,
    found: Any,
    values: Any,
    scratch: Any,
    stratified: int,
    minima: Any,
    overall: int,
) -> None:
    count = len(found)
    share = tree[0] / np.float32(count)
    for first in range(0, count, _CHUNK):
        size = min(_CHUNK, count - first)
        for j in range(size):
            found[first + j] = 0
            scratch[1, j] = np.float32(first + j) * share if stratified else 0
            scratch[2, j] = np.float32(first + j + 1) * share if stratified else tree[0]
        for level in range(1, len(levels) - 1):
            for j in range(0, size, LANES):
                x, y = words(key[0], key[1], (level - 1) * count + first + j)
                store(scratch, j, size, to_uniform(x ^ y))
            for j in range(size):
                low, high = scratch[1, j], scratch[2, j]
                mass = low + scratch[0, j] * (high - low)
                node, start, end, value = _child(tree, levels, level, found[first + j], mass)
                found[first + j], values[first + j] = node, value
                scratch[1, j] = max(low - start, np.float32(0))
                scratch[2, j] = value if high >= end else high - start
    least = minima[0] if overall else values[0]
    for i in range(0 if overall else count):
        least = min(least, values[i])
    for i in range(count):
        values[i] = least / values[i]


def tree_draw(
    stream: None,
    tree: Any,
    key: Any,
    minima: Any,
    found: Any,
    ratios: Any,
    *,
    capacity: int,
    count: int,
    stratified: int,
    overall: int,
) -> None:
    scratch = np.empty((3, _CHUNK), np.float32)
    _draw(tree, key, _levels(capacity), found, ratios, scratch, stratified, minima, overall)
