"""Mixing two parents."""

from collections.abc import Callable, Hashable
from typing import Any

from rlcore_backends import Array, Backend, Shape
from rlcore_kernels.shared import UNIFORM, WORDS

from .. import _checks
from .._array_ops import ArrayLike
from .._compile import fused
from .._keys import draw
from .._parameters import Parameters, Skip, TreeT

#: A leaf's group, and the shape of the mask that says which of its entries swap. The mask
#: broadcasts against the leaf, and the leaves of one group get the same mask.
MaskLayout = tuple[Hashable, Shape]
#: Gives a leaf's `MaskLayout` from its dotted path and its shape without the member axis.
MaskRule = Callable[[str, Shape], MaskLayout]


@fused
def _swap(
    be: Backend,
    keys: Array,
    swap_prob: Array,
    parents: list[tuple[Array, Array]],
    *,
    streams: tuple[int, ...],
    mask_shapes: tuple[Shape, ...],
    member_axes: int,
) -> list[tuple[Array, Array]]:
    xp = be.xp
    stream_keys = draw(be, keys, shape=(max(streams) + 1,), form=WORDS)
    children = []
    for (first, second), stream, shape in zip(parents, streams, mask_shapes, strict=True):
        swapped = draw(be, stream_keys[:, stream, :], shape=shape, form=UNIFORM) < swap_prob
        swapped = swapped if member_axes else swapped[0, ...]
        children.append((xp.where(swapped, second, first), xp.where(swapped, first, second)))
    return children


def _crossover(
    first: Any, second: Any, rng: Any, swap_prob: ArrayLike, skip: Skip, mask_rule: MaskRule
) -> tuple[Any, Any]:
    tree, partner = Parameters("first", first), Parameters("second", second)
    be = tree.backend(rng, swap_prob, *partner.leaves)
    swap_prob = _checks.setting(be, "swap_prob", swap_prob, be.xp.float32, 0, 1)
    partner_leaves = tree.matching_leaves(partner, tree.array_indices)
    keys, member_axes = tree.member_keys(be, rng)
    leaf_streams = tree.random_streams(skip, member_axes)
    group_streams: dict[Hashable, int] = {}  # a group uses the stream of its first leaf
    streams, mask_shapes, parents = [], [], []
    for i, stream in leaf_streams.items():
        group, mask_shape = mask_rule(tree.paths[i], tuple(tree.leaves[i].shape[member_axes:]))
        streams.append(group_streams.setdefault(group, stream))
        mask_shapes.append(mask_shape)
        leaf = be.asarray(tree.leaves[i])
        parents.append((leaf, be.asarray(partner_leaves[i], leaf.dtype)))
    tree.warn_of_tied_weights(leaf_streams, stacklevel=4)
    first_child, second_child = {}, dict(partner_leaves)
    if parents:
        children = _swap(
            be,
            keys,
            swap_prob,
            parents,
            streams=tuple(streams),
            mask_shapes=tuple(mask_shapes),
            member_axes=member_axes,
        )
        for i, pair in zip(leaf_streams, children, strict=True):
            first_child[i], second_child[i] = pair
    return tree.replace(first_child), tree.replace(second_child)


def erl_crossover(
    first: TreeT,
    second: TreeT,
    rng: Any,
    *,
    unit_axis: int,
    swap_prob: ArrayLike = 0.5,
    skip: Skip = None,
) -> tuple[TreeT, TreeT]:
    """Return two children, between which each output unit is swapped with `swap_prob`.

    A unit is a neuron or a channel. It moves whole, with its bias: the leaves of one layer that
    have the same number of units swap the same ones. A layer is all that shares a dotted path up to
    its last name. Leaves that are skipped or not floats stay with their own parent.

    Gradients: each entry carries gradient to `first` or to `second`, whichever it came from.

    Parameters
    ----------
    first, second : tree of arrays
        The parents' parameters, with the same paths and shapes. They may be two populations.
    rng : key or generator
        For populations, which are paired by index, pass a batch of keys with one for each member.
    unit_axis : int
        The axis of a weight that counts its outputs: 0 for Torch and Equinox, -1 for Flax. A
        population's member axis does not count.
    swap_prob : float, default 0.5
        In ``[0, 1]``. It may be traced.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Returns
    -------
    first_child : tree of arrays
        `first`, with the swapped entries from `second`.
    second_child : tree of arrays
        `second`, with the swapped entries from `first`.

    Examples
    --------
    Each row of the child's matrix comes from the same parent as its bias:

    >>> ones, twos = ({"w": np.full((4, 2), x), "b": np.full(4, x)} for x in (1.0, 2.0))
    >>> child, _ = rlcore.evolution.erl_crossover(ones, twos, rlcore.random.key(0), unit_axis=0)
    >>> bool((child["w"] == child["b"][:, None]).all())
    True
    """
    unit_axis = _checks.count("unit_axis", unit_axis, -64)

    def by_unit(path: str, shape: Shape) -> MaskLayout:
        rank = len(shape)
        if rank >= 2 and not -rank <= unit_axis < rank:
            raise ValueError(
                f"unit_axis must be an axis of {path!r}, of shape {shape}, got {unit_axis}"
            )
        axis = unit_axis % rank if rank >= 2 else 0
        layer = path.removesuffix(".value").rpartition(".")[0]  # Flax NNX boxes each parameter
        group = layer, shape[axis : axis + 1]
        return group, tuple(size if i == axis else 1 for i, size in enumerate(shape))

    return _crossover(first, second, rng, swap_prob, skip, by_unit)


def uniform_crossover(
    first: TreeT, second: TreeT, rng: Any, *, swap_prob: ArrayLike = 0.5, skip: Skip = None
) -> tuple[TreeT, TreeT]:
    """Return two children, between which each entry is swapped independently with `swap_prob`.

    Leaves that are skipped or not floats stay with their own parent.

    Gradients: each entry carries gradient to `first` or to `second`, whichever it came from.

    Parameters
    ----------
    first, second : tree of arrays
        The parents' parameters, with the same paths and shapes. They may be two populations.
    rng : key or generator
        For populations, which are paired by index, pass a batch of keys with one for each member.
    swap_prob : float, default 0.5
        In ``[0, 1]``. It may be traced.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Returns
    -------
    first_child : tree of arrays
        `first`, with the swapped entries from `second`.
    second_child : tree of arrays
        `second`, with the swapped entries from `first`.

    Examples
    --------
    Each entry of each parent goes to exactly one child:

    >>> a, b = rlcore.evolution.uniform_crossover(np.zeros(4), np.ones(4), rlcore.random.key(0))
    >>> a + b
    array([1., 1., 1., 1.])
    """
    return _crossover(first, second, rng, swap_prob, skip, lambda path, shape: (path, shape))
