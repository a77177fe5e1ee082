"""Trees of fan-out 16, one sample to a thread, adding in the order of the portable definitions."""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import FANOUT, HIGHEST, ROOT, tree_levels
from ._groups import largest, thread_number, thread_total
from ._jit import WARP, block_size, cuda, device, launch
from ._math import INF, ZERO, atomic_max, bits_of, maximum, product
from ._random import to_uniform, words

_ROUNDS_OF_ONE_BLOCK = 4  # beyond so many samples to a thread, a launch for each phase is quicker
_CLAIM = (1 << 31) + 1  # above the bits of any leaf, even -0.0


@device
def _level_size(capacity: int, height: int) -> Any:
    """Return the padded length of the level that is `height` above the leaves."""
    return ((capacity - 1 >> 4 * (height + 1)) + 1) * FANOUT


@device
def _sum_of_four(tree: Any, at: int) -> Any:
    return (tree[at] + tree[at + 1]) + (tree[at + 2] + tree[at + 3])


@device
def _parent(tree: Any, at: int, least: int) -> Any:
    if not least:
        left = _sum_of_four(tree, at) + _sum_of_four(tree, at + 4)
        return left + (_sum_of_four(tree, at + 8) + _sum_of_four(tree, at + 12))
    value = INF
    for i in range(FANOUT):
        if ZERO < tree[at + i] < value:
            value = tree[at + i]
    return value if value < INF else ZERO


def _write(
    tree: Any, cells: Any, indices: Any, values: Any, stamps: Any, sizes: Any, phases: Any
) -> None:
    # Of several writes to one leaf, the last must win. So in phase 0, write number `i` puts the
    # *claim* `_CLAIM + i` in its leaf by an atomic maximum, through `cells`, the tree as uint32.
    # Phase 1 replaces each winning claim by its value. Each further phase recomputes one level;
    # threads that share a node write the same sum.
    count, capacity, leaves, least, stamped = sizes
    for phase in range(phases[0], phases[1]):
        start = leaves
        for height in range(1, phase - 1):
            start -= _level_size(capacity, height)
        above = 0 if start == FANOUT else start - _level_size(capacity, max(phase - 1, 0))
        for i in range(thread_number(), count, thread_total()):
            slot, value, claim = np.int64(indices[i]), values[i], np.uint32(_CLAIM + i)
            if stamped:
                if slot < 0 or stamps[slot % capacity] != slot:
                    continue
                slot %= capacity
            if phase == 0 and value > tree[HIGHEST]:
                atomic_max(cells, HIGHEST, np.uint32(bits_of(value)))
            if not 0 <= slot < capacity:
                continue
            if phase == 0:
                atomic_max(cells, leaves + slot, claim)
            elif phase > 1:
                node = slot >> 4 * (phase - 1)
                tree[above + node] = _parent(tree, start + node * FANOUT, least)
            elif cells[leaves + slot] == claim:
                tree[leaves + slot] = value if value > ZERO else ZERO
        cuda.syncthreads()


def _in_phases(plan: Plan, arrays: Any, capacity: int, least: int, stamped: int) -> None:
    (tree, indices, *others), levels = arrays, tree_levels(capacity)
    (count,), phases = indices.shape, len(levels)
    sizes = count, capacity, levels[-2], least, stamped
    arguments = tree, tree._replace(dtype="uint32"), indices, *others, sizes
    if count <= _ROUNDS_OF_ONE_BLOCK * block_size():
        launch(plan, _write, min(count, 1), *arguments, (0, phases))
    else:
        for phase in range(phases):
            launch(plan, _write, count, *arguments, (phase, phase + 1))


def tree_write(plan: Plan, tree: View, *arrays: View, capacity: int, least: int) -> None:
    _in_phases(plan, (tree, *arrays, tree._replace(dtype="int32")), capacity, least, 0)


def tree_update(plan: Plan, *arrays: View, capacity: int, least: int) -> None:
    _in_phases(plan, arrays, capacity, least, 1)


@device
def _descend(tree: Any, start: int, size: int, node: int, mass: Any) -> Any:
    """Return the last positive child that starts at or before `mass`, its start and its value."""
    at = start + (node * FANOUT if node * FANOUT < size else 0)
    child, before, value, running = 0, ZERO, ZERO, ZERO
    for i in range(FANOUT):
        if tree[at + i] > ZERO and running <= mass:
            child, before, value = i, running, tree[at + i]
        running += tree[at + i]
    return node * FANOUT + child, before, value


def _find(tree: Any, masses: Any, found: Any, count: int, capacity: int, depth: int) -> None:
    i = thread_number()
    if i < count:
        node, start, mass = 0, FANOUT, masses[i]
        for level in range(depth):
            size = _level_size(capacity, depth - 1 - level)
            node, before, _ = _descend(tree, start, size, node, mass)
            start, mass = start + size, mass - before
        found[i] = node


def tree_find(plan: Plan, tree: View, masses: View, found: View, *, capacity: int) -> None:
    (count,), depth = masses.shape, len(tree_levels(capacity)) - 2
    launch(plan, _find, count, tree, masses, found, count, capacity, depth)


@device
def _to_ratios(values: Any, minima: Any, count: int, overall: int) -> None:
    """Replace each value by ``least / value``. A single block runs this.

    Each thread reads only values that it wrote itself, or that an earlier launch wrote.
    """
    exchange, negated = cuda.shared.array(WARP, np.float32), -INF
    for i in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        negated = maximum(-values[i], negated)
    least = minima[ROOT] if overall else -largest(exchange, negated, cuda.blockDim.x)
    for i in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        values[i] = least / values[i]


def _draw(tree: Any, key: Any, minima: Any, found: Any, values: Any, sizes: Any) -> None:
    count, capacity, depth, stratified, overall = sizes
    for i in range(thread_number(), count, thread_total()):
        node, start, value, low, high = 0, FANOUT, ZERO, ZERO, tree[ROOT]
        if stratified:
            share = high / np.float32(count)
            low, high = product(np.float32(i), share), product(np.float32(i + 1), share)
        for level in range(depth):
            x, y = words(key, 0, level * count + i)
            size = _level_size(capacity, depth - 1 - level)
            mass = low + product(to_uniform(x ^ y), high - low)
            node, before, value = _descend(tree, start, size, node, mass)
            low = low - before if low > before else ZERO
            high = value if high >= before + value else high - before
            start += size
        found[i], values[i] = node, value
    if cuda.gridDim.x == 1:
        _to_ratios(values, minima, count, overall)


def _normalize(values: Any, minima: Any, count: int, overall: int) -> None:
    _to_ratios(values, minima, count, overall)


def tree_draw(
    plan: Plan, *arrays: View, capacity: int, count: int, stratified: int, overall: int
) -> None:
    sizes = count, capacity, len(tree_levels(capacity)) - 2, stratified, overall
    if count <= _ROUNDS_OF_ONE_BLOCK * block_size():
        launch(plan, _draw, min(count, 1), *arrays, sizes)
    else:
        launch(plan, _draw, count, *arrays, sizes)
        launch(plan, _normalize, 1, arrays[-1], arrays[2], count, overall)
