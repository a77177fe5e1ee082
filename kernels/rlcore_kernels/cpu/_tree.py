"""Trees of fan-out 16, one level of the whole batch at a time.

A node is one cache line and one vector. Going level by level lets the cache misses of different
samples overlap: each prefetches its next node, which has arrived when the next level starts.
"""

import functools
from typing import Any

import numpy as np

from ..shared import FANOUT, HIGHEST, tree_levels
from ._jit import compiled, compiled_in_place, inlined
from ._math import maximum
from ._memory import load, load_transposed, prefetch, store
from ._random import to_uniform, words
from ._vector import (
    LANES,
    convert,
    lane,
    lanes,
    largest,
    total,
    where,
)

_CHUNK = 256  # samples in flight: their nodes fit the first-level cache


@functools.lru_cache(maxsize=64)
def _levels(capacity: int) -> Any:
    return np.array(tree_levels(capacity))


@inlined
def _node(tree: Any, at: int) -> Any:
    return load(tree, at, at + FANOUT, 0)


@compiled_in_place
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
        # Near the root there are fewer nodes than writes, so all nodes are recomputed.
        whole = nodes <= len(indices)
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
    plan: None, tree: Any, indices: Any, values: Any, *, capacity: int, least: int
) -> None:
    _write(tree, indices, values, _levels(capacity), capacity, int(least))


@compiled_in_place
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
    plan: None, tree: Any, ids: Any, values: Any, stamps: Any, *, capacity: int, least: int
) -> None:
    scratch = np.empty(len(ids), np.int32), np.empty(len(ids), np.float32)
    _update(tree, ids, values, stamps, *scratch, _levels(capacity), capacity, least)


@inlined
def _descend(tree: Any, levels: Any, level: int, nodes: Any, masses: Any) -> Any:
    """For 16 nodes, return the children whose intervals hold `masses`.

    Also return the intervals' starts, and the children's values. With the nodes
    transposed, each lane walks along its own children, and nothing crosses lanes or branches.
    """
    at = nodes * FANOUT + levels[level]
    columns = load_transposed(tree, where(at < levels[level + 1], at, levels[level]))
    child, start = convert(0, np.int32), convert(0, np.float32)
    running = value = start
    for i in range(FANOUT):
        # The last positive child that starts at or before the mass.
        candidate = (columns[i] > 0) & (running <= masses)
        child, start = where(candidate, i, child), where(candidate, running, start)
        value = where(candidate, columns[i], value)
        running += columns[i]
    nodes = nodes * FANOUT + child
    if level + 2 < len(levels):
        for j in range(LANES):
            prefetch(tree, levels[level + 1] + lane(nodes, j) * FANOUT)
    return nodes, start, value


@compiled
def _find(tree: Any, masses: Any, levels: Any, found: Any) -> None:
    for first in range(0, len(found), _CHUNK):
        stop = min(first + _CHUNK, len(found))
        for level in range(1, len(levels) - 1):
            for i in range(first, stop, LANES):
                nodes = convert(load(found, i, stop if level > 1 else i, 0), np.int32)
                mass = load(masses, i, stop, 0)
                nodes, start, _ = _descend(tree, levels, level, nodes, mass)
                store(found, i, stop, nodes)
                store(masses, i, stop, mass - start)


def tree_find(plan: None, tree: Any, masses: Any, found: Any, *, capacity: int) -> None:
    _find(tree, masses.copy(), _levels(capacity), found)


@compiled
def _draw(
    tree: Any,
    key: Any,
    minima: Any,
    found: Any,
    values: Any,
    levels: Any,
    bounds: Any,
    stratified: int,
    overall: int,
) -> None:
    count, lows, highs = len(found), bounds[0], bounds[1]
    share = tree[0] / np.float32(count)
    for first in range(0, count, _CHUNK):
        stop = min(first + _CHUNK, count)
        for level in range(1, len(levels) - 1):
            for i in range(first, stop, LANES):
                nodes, low = convert(0, np.int32), convert(0, np.float32)
                high = low + tree[0]
                if level > 1:
                    nodes = convert(load(found, i, stop, 0), np.int32)
                    low, high = load(lows, i - first, _CHUNK, 0), load(highs, i - first, _CHUNK, 0)
                elif stratified:
                    low = convert(lanes() + i, low) * share
                    high = convert(lanes() + (i + 1), low) * share
                x, y = words(key[0], key[1], (level - 1) * count + i)
                nodes, start, value = _descend(
                    tree, levels, level, nodes, low + to_uniform(x ^ y) * (high - low)
                )
                store(found, i, stop, nodes)
                store(values, i, stop, value)
                store(lows, i - first, _CHUNK, where(low > start, low - start, 0))
                store(highs, i - first, _CHUNK, where(high >= start + value, value, high - start))
    # The smallest value is found as the largest of the negated ones.
    negated = convert(-minima[0] if overall else -np.inf, np.float32)
    for i in range(0, 0 if overall else count, LANES):
        negated = maximum(0 - load(values, i, count, np.inf), negated)
    least = 0 - largest(negated)
    for i in range(0, count, LANES):
        store(values, i, count, least / load(values, i, count, 1))


def tree_draw(
    plan: None, *arrays: Any, capacity: int, count: int, stratified: int, overall: int
) -> None:
    _draw(*arrays, _levels(capacity), np.empty((2, _CHUNK), np.float32), stratified, overall)
