"""Putting members into a population, and taking them out."""

import math
from collections.abc import Iterable
from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, along
from .._parameters import Parameters, TreeT


def stack(members: Iterable[TreeT]) -> TreeT:
    """Return the population of trees of one structure. Non-arrays come from the first.

    Examples
    --------
    >>> rlcore.evolution.stack([{"w": np.zeros(2)}, {"w": np.ones(2)}])
    {'w': array([[0., 0.],
           [1., 1.]])}
    """
    trees = [Parameters(f"members[{i}]", tree) for i, tree in enumerate(members)]
    if not trees:
        raise ValueError("members must hold at least one tree, got none")
    first = trees[0]
    leaves = [first.counterparts(tree, first.arrays) for tree in trees]
    be = resolve(*(leaf for member in leaves for leaf in member.values()))
    first.warn_of_ties(first.arrays)
    return first.replace({i: _stacked_leaf(be, [x[i] for x in leaves]) for i in first.arrays})


def _stacked_leaf(be: Backend, leaves: list[Any]) -> Array:
    """Stack one leaf of every member. NumPy's floats never widen those of another library."""
    dtype = next((x.dtype for x in leaves if be.owns(x) and _checks.kind(be, x) == "float"), None)
    with be.scope():
        return be.xp.stack([be.asarray(x, None if be.owns(x) else dtype) for x in leaves])


def stacked(tree: Parameters) -> list[int]:
    """Return the leaves that have a member axis."""
    return [i for i in tree.arrays if tree.leaves[i].ndim]


def take_members(be: Backend, tree: Parameters, indices: Array) -> dict[int, Array]:
    return {i: be.take(be.asarray(tree.leaves[i]), indices) for i in stacked(tree)}


def overwrite(
    be: Backend, where: Array, new: dict[int, Any], old: dict[int, Any]
) -> dict[int, Array]:
    """Take the leaves in `new` for the members at which `where` holds."""
    old = {i: be.asarray(leaf) for i, leaf in old.items()}
    return {
        i: be.xp.where(along(be, where, x), be.asarray(new[i], x.dtype), x) for i, x in old.items()
    }


def get_member(population: TreeT, index: ArrayLike) -> TreeT:
    """Return a copy of one member, or for a vector of indices the population of those members.

    An index may be traced. If it is then out of range, float leaves are NaN.

    Examples
    --------
    >>> rlcore.evolution.get_member({"w": np.eye(2)}, 1)
    {'w': array([0., 1.])}
    """
    tree = Parameters("population", population)
    be, size = tree.backend(index), tree.members()
    index = _checks.indices(be, "index", index, size)
    with be.scope():
        inside = (index >= 0) & (index < size)
        leaves = take_members(be, tree, be.xp.where(inside, index, 0))
        if be.known(index) is None:
            for i, x in leaves.items():
                if _checks.kind(be, x) == "float":
                    leaves[i] = be.xp.where(along(be, inside, x), x, math.nan)
    return tree.replace({i: be.asarray(x) for i, x in leaves.items()})


def replace_member(population: TreeT, index: ArrayLike, member: TreeT) -> TreeT:
    """Return a copy of the population with `member` at `index`.

    The index may be traced. If it is then out of range, nothing is replaced.
    """
    tree, newcomer = Parameters("population", population), Parameters("member", member)
    be, size = tree.backend(index, *newcomer.leaves), tree.members()
    index = _checks.has_shape("index", _checks.indices(be, "index", index, size), ())
    new = tree.counterparts(newcomer, stacked(tree), lead=1)
    with be.scope():
        old = {i: tree.leaves[i] for i in new}
        return tree.replace(overwrite(be, be.arange(size) == index, new, old))
