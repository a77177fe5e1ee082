"""Trees of float32 sums or minima, with sixteen children to a node, in one flat array.

Additions happen in the kernels' order, so that both give the same totals and the same leaves.

Three cells at the array's start are special. `ROOT` is the total or the minimum. `HIGHEST` is the
largest value ever written, which new steps get as their priority. `SPARE` stays 0, and is where
dropped writes go.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import FANOUT, HIGHEST, ROOT, SPARE, tree_levels

from .._array_ops import clamp, select
from .threefry import to_uniform, words


def new_tree(be: Backend, capacity: int) -> Array:
    return be.zeros((tree_levels(capacity)[-1],), be.dtype("float32"))


def with_highest(be: Backend, tree: Array, value: float) -> Array:
    with be.scope():
        return be.put(tree, be.full((1,), HIGHEST, be.xp.int32), be.full((1,), value, tree.dtype))


def first_leaf(capacity: int) -> int:
    return tree_levels(capacity)[-2]


def _children(be: Backend, tree: Array, start: int, nodes: Array) -> Array:
    return be.take(be.xp.reshape(tree, (-1, FANOUT)), start // FANOUT + nodes)


def head(be: Backend, tree: Array, cell: int) -> Array:
    """Return the `ROOT` or the `HIGHEST` value.

    It is read as the maximum of that cell and `SPARE`, which is 0. A plain slice would not do: XLA
    repeats one wherever its value is used, even after the next write, and must then copy the tree.
    """
    return be.xp.max(tree[min(cell, SPARE) : max(cell, SPARE) + 1])


def _total(children: Array) -> Array:
    while children.shape[1] > 1:
        children = children[:, ::2] + children[:, 1::2]
    return children[:, 0]


def _least(be: Backend, children: Array) -> Array:
    """Return the smallest positive child, or 0. A child of 0 is an empty slot."""
    least = be.xp.min(be.xp.where(children > 0, children, math.inf), axis=1)
    return be.xp.where(least < math.inf, least, 0.0)


@primitive(None)
def tree_write(
    be: Backend, tree: Array, indices: Array, values: Array, *, capacity: int, least: int
) -> tuple[Array]:
    """Set leaves, and recompute their ancestors as sums, or with `least` as positive minima.

    Indices out of range are dropped. Of duplicates, the last wins. All count towards `HIGHEST`.
    """
    xp = be.xp
    levels = tree_levels(capacity)
    highest = xp.max(xp.where(values > tree[HIGHEST], values, tree[HIGHEST]), keepdims=True)
    order = xp.argsort(indices, stable=True)
    indices, values = be.take(indices, order), be.take(values, order)
    is_last_duplicate = xp.concat([indices[:-1] != indices[1:], indices[-1:] == indices[-1:]])
    kept = is_last_duplicate & (indices >= 0) & (indices < capacity)
    nodes = xp.where(kept, indices, 0)
    rows = xp.concat([xp.where(kept, levels[-2] + nodes, SPARE), xp.full_like(nodes[:1], HIGHEST)])
    tree = be.put(tree, rows, xp.concat([xp.where(kept, values, 0.0), highest]))
    # XLA fuses a write of one node with its reads, and must then copy the tree. Writing the same
    # node twice prevents that.
    if nodes.shape[0] == 1:
        nodes = xp.concat([nodes, nodes])
    for level in range(len(levels) - 2, 0, -1):
        nodes = nodes // FANOUT
        children = _children(be, tree, levels[level], nodes)
        parents = _least(be, children) if least else _total(children)
        tree = be.put(tree, levels[level - 1] + nodes, parents)
    return (tree,)


@primitive(None)
def tree_update(
    be: Backend, tree: Array, ids: Array, values: Array, stamps: Array, **options: int
) -> tuple[Array, ...]:
    """Like `tree_write` at ``ids % capacity``, without the ids that have been overwritten.

    `stamps` holds the id of the step that is in each slot now.
    """
    slots = ids % options["capacity"]
    current = (ids >= 0) & (be.take(stamps, slots) == ids)
    return tree_write.portable(
        be, tree, be.xp.where(current, slots, -1), be.xp.where(current, values, 0.0), **options
    )


def _descend(be: Backend, children: Array, nodes: Array, mass: Array) -> tuple[Array, ...]:
    """Return the children whose intervals hold `mass`, the intervals' starts, and their values."""
    xp = be.xp
    running = [xp.zeros_like(mass)]
    for i in range(FANOUT - 1):  # libraries disagree on the order within a cumulative sum
        running.append(running[-1] + children[:, i])
    starts = xp.stack(running, axis=1)
    child = xp.max(
        xp.where((children > 0) & (starts <= mass[:, None]), be.arange(FANOUT), 0), axis=1
    )
    return nodes * FANOUT + child, select(be, starts, child), select(be, children, child)


@primitive(lambda be, tree, masses, **options: [(masses.shape, be.index)])
def tree_find(be: Backend, tree: Array, masses: Array, *, capacity: int) -> tuple[Array]:
    """Return the positive leaves whose intervals hold `masses`, or else the last positive leaf."""
    nodes = be.full(masses.shape, 0, be.index)
    for start in tree_levels(capacity)[1:-1]:
        nodes, before, _ = _descend(be, _children(be, tree, start, nodes), nodes, masses)
        masses = masses - before
    return (nodes,)


def _draws(be: Backend, tree: Array, *others: Array, count: int, **options: int) -> Any:
    return [((count,), be.index), ((count,), tree.dtype)]


@primitive(_draws)
def tree_draw(
    be: Backend,
    tree: Array,
    key: Array,
    minima: Array,
    *,
    capacity: int,
    count: int,
    stratified: int,
    overall: int,
) -> tuple[Array, Array]:
    """Draw `count` leaves in proportion to their values. Return them, and ``least / value``.

    Importance weights are a power of that ratio. `least` is the smallest value among those drawn,
    or if `overall` the smallest of all, from the tree of `minima`.

    A draw carries an interval of mass, its stratum, rather than a point. At each level it takes a
    fresh uniform within the interval, so no level depends on the low bits of a float32.
    """
    children_of, total = functools.partial(_children, be, tree), head(be, tree, ROOT)
    least = head(be, minima, ROOT) if overall else None
    return _draw(be, children_of, total, key, least, capacity, count, stratified)


def tree_draw_without(
    be: Backend,
    excluded: Array,
    tree: Array,
    key: Array,
    minima: Array,
    *,
    capacity: int,
    count: int,
    stratified: int,
    overall: int,
) -> tuple[Array, Array]:
    """Like `tree_draw`, as if the leaves `excluded` were 0. There is at least one.

    Their ancestors are summed again beside the tree, since subtracting would leave rounding errors.
    """
    xp = be.xp
    patches: dict[int, tuple[Array, Array]] = {}  # by the start of a level: nodes, and their sums

    def children_of(start: int, nodes: Array) -> Array:
        patched, values = patches[start]
        children = be.reshape(nodes[:, None] * FANOUT + be.arange(FANOUT, nodes.dtype), (-1,))
        at = clamp(be, be.count_below(patched, children), None, patched.shape[0] - 1)
        stored = be.reshape(_children(be, tree, start, nodes), (-1,))
        sums = xp.where(be.take(patched, at) == children, be.take(values, at), stored)
        return be.reshape(sums, (-1, FANOUT))

    nodes, values = be.asarray(xp.sort(excluded), be.index), be.full(excluded.shape, 0, tree.dtype)
    for start in tree_levels(capacity)[-2:0:-1]:
        patches[start], nodes = (nodes, values), nodes // FANOUT
        values = _total(children_of(start, nodes))
    least = head(be, minima, ROOT) if overall else None
    return _draw(be, children_of, values[0], key, least, capacity, count, stratified)


def _draw(
    be: Backend,
    children_of: Callable[[int, Array], Array],
    total: Array,
    key: Array,
    least: Array,
    capacity: int,
    count: int,
    stratified: int,
) -> tuple[Array, Array]:
    xp = be.xp
    starts = tree_levels(capacity)[1:-1]
    x, y = words(be, key[None, :], be.arange(len(starts) * count, xp.int32)[None, :])
    uniforms = xp.reshape(to_uniform(be, x ^ y), (len(starts), count))
    low, high = be.full((count,), 0, total.dtype), total
    if stratified:
        edges = be.arange(count + 1, total.dtype) * (high / count)
        low, high = edges[:-1], edges[1:]
    nodes = be.full((count,), 0, be.index)
    for level, start in enumerate(starts):
        mass = low + uniforms[level, :] * (high - low)
        nodes, before, values = _descend(be, children_of(start, nodes), nodes, mass)
        low = xp.where(low > before, low - before, 0.0)
        high = xp.where(high >= before + values, values, high - before)
    least = xp.min(values) if least is None else least
    return be.after(nodes, least), least / values
