"""Putting members into a population, and taking them out."""

import math
from collections.abc import Iterable
from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, along
from .._parameters import Parameters, TreeT


def stack(members: Iterable[TreeT]) -> TreeT:
    """Stack the parameters of `P` members into a population.

    Gradients: the population carries gradient to `members`.

    Parameters
    ----------
    members : iterable of trees of arrays
        At least one, all with the same paths and shapes. For a Torch module, take
        ``dict(module.named_parameters())``. Leaves that are not arrays are taken from the first.

    Returns
    -------
    population : tree of arrays (P, ...)
        A tree like the first member, with a leading member axis.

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
    """Return a copy of one member of a population, or of several.

    Gradients: the member carries gradient to `population`.

    Parameters
    ----------
    population : tree of arrays (P, ...)
        The parameters of `P` members. Scalars and non-arrays are shared by all, and pass through.
    index : int or int array (K,)
        In ``[0, P)``. One that is out of range raises a ValueError, or makes float leaves NaN if it
        is traced or on a GPU.

    Returns
    -------
    member : tree of arrays (...) or (K, ...)
        A tree without the member axis, or for a vector the population of those `K` members.

    Examples
    --------
    >>> population, fitness = {"w": np.array([[1.0, 2.0], [3.0, 4.0]])}, [0.1, 0.9]
    >>> rlcore.evolution.get_member(population, rlcore.evolution.elite_select(fitness, 1)[0])
    {'w': array([3., 4.])}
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
    """Return a copy of a population with `member` at `index`.

    Gradients: each entry carries gradient to `population` or to `member`, whichever it came from.

    Parameters
    ----------
    population : tree of arrays (P, ...)
        The parameters of `P` members.
    index : int
        In ``[0, P)``. One that is out of range raises a ValueError, or replaces nothing if it is
        traced or on a GPU.
    member : tree of arrays (...)
        A tree with the same paths, without the member axis.

    Returns
    -------
    population : tree of arrays (P, ...)
        A tree like the one given, with its dtypes.

    Examples
    --------
    >>> rlcore.evolution.replace_member({"w": np.zeros((2, 3))}, 1, {"w": np.ones(3)})
    {'w': array([[0., 0., 0.],
           [1., 1., 1.]])}
    """
    tree, member_tree = Parameters("population", population), Parameters("member", member)
    be = tree.backend(index, *member_tree.leaves)
    size = tree.population_size()
    index = _checks.has_shape("index", _checks.indices(be, "index", index, size), ())
    new = tree.matching_leaves(member_tree, tree.stacked_indices(), member_axes=1)
    with be.scope():
        old = {i: tree.leaves[i] for i in new}
        return tree.replace(overwrite_members(be, be.arange(size) == index, new, old))
