"""Putting members into a population, and taking them out."""

import math
from collections.abc import Iterable
from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, along
from .._parameters import Parameters, TreeT


def stack(members: Iterable[TreeT]) -> TreeT:
    """Stack `P` members into a population.

    Parameters
    ----------
    members
        Trees with the same paths and shapes. Leaves that are not arrays are taken from the first.

    Returns
    -------
    population
        A tree like the first, whose arrays have shape ``(P, ...)``.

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
    indices = first.array_indices
    member_leaves = [first.matching_leaves(tree, indices) for tree in trees]
    be = resolve(*(leaf for leaves in member_leaves for leaf in leaves.values()))
    first.warn_of_tied_weights(indices)
    return first.replace(
        {i: _stacked_leaf(be, [leaves[i] for leaves in member_leaves]) for i in indices}
    )


def _stacked_leaf(be: Backend, leaves: list[Any]) -> Array:
    """Stack one leaf of every member. NumPy's floats never widen those of another library."""
    dtype = next((x.dtype for x in leaves if be.owns(x) and _checks.kind(be, x) == "float"), None)
    with be.scope():
        return be.xp.stack([be.asarray(x, None if be.owns(x) else dtype) for x in leaves])


def take_members(be: Backend, tree: Parameters, members: Array) -> dict[int, Array]:
    """Return every leaf that has a member axis, indexed by `members`."""
    return {i: be.take(be.asarray(tree.leaves[i]), members) for i in tree.stacked_indices()}


def overwrite_members(
    be: Backend, where: Array, new: dict[int, Any], old: dict[int, Any]
) -> dict[int, Array]:
    """Return the `new` leaves for the members at which `where` holds, and else the `old` ones."""
    old = {i: be.asarray(leaf) for i, leaf in old.items()}
    return {
        i: be.xp.where(along(be, where, x), be.asarray(new[i], x.dtype), x) for i, x in old.items()
    }


def get_member(population: TreeT, index: ArrayLike) -> TreeT:
    """Return a copy of one member, or of several.

    Parameters
    ----------
    population
        A tree whose leaves have shape ``(P, ...)``. They carry gradient.
    index
        An integer in ``[0, P)``, or a vector of them. It may be traced. If it is then out of range,
        float leaves are NaN.

    Returns
    -------
    member
        A tree without the member axis, or for a vector the population of those members.

    Examples
    --------
    >>> rlcore.evolution.get_member({"w": np.eye(2)}, 1)
    {'w': array([0., 1.])}
    """
    tree = Parameters("population", population)
    be = tree.backend(index)
    size = tree.population_size()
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

    Parameters
    ----------
    population
        A tree whose leaves have shape ``(P, ...)``.
    index
        An integer in ``[0, P)``. It may be traced. If it is then out of range, nothing is replaced.
    member
        A tree with the same paths, without the member axis.

    Returns
    -------
    population
        A tree like the one given, with its dtypes.
    """
    tree, member_tree = Parameters("population", population), Parameters("member", member)
    be = tree.backend(index, *member_tree.leaves)
    size = tree.population_size()
    index = _checks.has_shape("index", _checks.indices(be, "index", index, size), ())
    new = tree.matching_leaves(member_tree, tree.stacked_indices(), member_axes=1)
    with be.scope():
        old = {i: tree.leaves[i] for i in new}
        return tree.replace(overwrite_members(be, be.arange(size) == index, new, old))
