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

Coins = tuple[Hashable, Shape]


@fused
def _swap(
    be: Backend,
    keys: Array,
    swap_prob: Array,
    pairs: list[tuple[Array, Array]],
    *,
    plan: Any,
    lead: int,
) -> list[tuple[Array, Array]]:
    xp, children = be.xp, []
    keys = draw(be, keys, shape=(max(stream for stream, _ in plan) + 1,), form=WORDS)
    for (first, second), (stream, shape) in zip(pairs, plan, strict=True):
        swapped = draw(be, keys[:, stream, :], shape=shape, form=UNIFORM) < swap_prob
        swapped = swapped if lead else swapped[0, ...]
        children.append((xp.where(swapped, second, first), xp.where(swapped, first, second)))
    return children


def _cross(
    first: Any,
    second: Any,
    rng: Any,
    swap_prob: ArrayLike,
    skip: Skip,
    coins: Callable[[str, Shape], Coins],
) -> tuple[Any, Any]:
    """`coins(path, shape)` gives a leaf's group, which shares its coins, and their shape."""
    one, two = Parameters("first", first), Parameters("second", second)
    be = one.backend(rng, swap_prob, *two.leaves)
    swap_prob = _checks.setting(be, "swap_prob", swap_prob, be.xp.float32, 0, 1)
    partners = one.counterparts(two, one.arrays)
    keys, lead = one.member_keys(be, rng)
    streams: dict[Hashable, int] = {}
    plan, pairs = {}, []
    for i, stream in one.changeable(skip, lead).items():
        group, shape = coins(one.paths[i], tuple(one.leaves[i].shape[lead:]))
        plan[i] = streams.setdefault(group, stream), shape
        leaf = be.asarray(one.leaves[i])
        pairs.append((leaf, be.asarray(partners[i], leaf.dtype)))
    one.warn_of_ties(plan, stacklevel=4)
    children = (
        _swap(be, keys, swap_prob, pairs, plan=tuple(plan.values()), lead=lead) if plan else []
    )
    firsts, seconds = ({i: pair[k] for i, pair in zip(plan, children, strict=True)} for k in (0, 1))
    return one.replace(firsts), one.replace({**partners, **seconds})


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

    A unit moves whole, with its bias: the leaves of one container that have the same number of
    units swap the same ones. Leaves that are skipped or not floats stay with their own parent.
    With a batch of keys, the parents are populations and pair up by index.

    Parameters
    ----------
    unit_axis
        The axis of a weight that counts its outputs: 0 for Torch and Equinox, -1 for Flax.

    Examples
    --------
    >>> ones, twos = ({"w": np.full((4, 2), x), "b": np.full(4, x)} for x in (1.0, 2.0))
    >>> child, _ = rlcore.evolution.erl_crossover(ones, twos, rlcore.random.key(0), unit_axis=0)
    >>> bool((child["w"] == child["b"][:, None]).all())
    True
    """
    unit_axis = _checks.count("unit_axis", unit_axis, -64)

    def coins(path: str, shape: Shape) -> Coins:
        rank = len(shape)
        if rank >= 2 and not -rank <= unit_axis < rank:
            raise ValueError(
                f"unit_axis must be an axis of {path!r}, of shape {shape}, got {unit_axis}"
            )
        axis = unit_axis % rank if rank >= 2 else 0
        layer = path.removesuffix(".value").rpartition(".")[0]  # Flax NNX boxes each parameter
        group = layer, shape[axis : axis + 1]
        return group, tuple(size if i == axis else 1 for i, size in enumerate(shape))

    return _cross(first, second, rng, swap_prob, skip, coins)


def uniform_crossover(
    first: TreeT, second: TreeT, rng: Any, *, swap_prob: ArrayLike = 0.5, skip: Skip = None
) -> tuple[TreeT, TreeT]:
    """Like `erl_crossover`, with each entry swapped independently.

    Examples
    --------
    >>> a, b = rlcore.evolution.uniform_crossover(np.zeros(4), np.ones(4), rlcore.random.key(0))
    >>> a + b
    array([1., 1., 1., 1.])
    """
    return _cross(first, second, rng, swap_prob, skip, lambda path, shape: (path, shape))
