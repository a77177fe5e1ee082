"""Drawing a generation's noise, adding it to the mean, and summing it without storing it.

Each leaf has one key in each generation. Draw `k` of that key is the noise of member `k`, or with
mirrored sampling that of members `2k` and `2k + 1`, with opposite signs.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend, DType, Shape

from .._array_ops import cast_to, optional_arg, padded, widened
from .._primitives.noise import noisy_copies, weighted_noise

# A small leaf has too few entries to occupy a GPU, so its draws are summed in several groups.
_ENTRIES_TO_FILL_GPU, _SMALLEST_GROUP = 1 << 17, 256


class Draws(NamedTuple):
    """The draws of noise that some members use, in `K` rows of one member or one mirrored pair.

    Attributes
    ----------
    numbers
        The index of each row's draw: int32 of shape `(K,)`.
    signs
        What each member multiplies its draw by: shape `(K, 1)`, or `(K, 2)` for mirrored pairs.
        NaN marks a member index that is out of range.
    batch
        The leading axes that these members get.
    """

    numbers: Array
    signs: Array
    batch: Shape


def draws_of(be: Backend, index: Array, size: int, mirrored: bool = False) -> Draws:
    """Return the draws of the members at `index`, or of all `size` members if that is None."""
    xp, copies = be.xp, 2 if mirrored else 1
    if index is None:
        signs = be.full((size // copies, copies), 1, xp.float32)
        signs = signs - 2 * be.arange(2, xp.float32) if mirrored else signs
        return Draws(be.arange(size // copies, xp.int32), signs, (size,))
    members = be.reshape(index, (-1,))
    signs = 1 - 2 * xp.astype(members % copies, xp.float32)
    signs = xp.where((members >= 0) & (members < size), signs, math.nan)
    return Draws(xp.astype(members // copies, xp.int32), signs[:, None], tuple(index.shape))


def perturbed(be: Backend, key: Array, draws: Draws, mean: Array, std: Array) -> Array:
    """Return ``mean + std * noise`` for each member. `std` is a scalar, or one for each entry."""
    dtype = widened(be, mean.dtype)
    scales, std = cast_to(be, draws.signs, dtype), cast_to(be, std, dtype)
    scales, std = (scales, be.reshape(std, (-1,))) if std.ndim else (scales * std, None)
    flat = be.reshape(mean, (-1,))
    (copies,) = noisy_copies(be, flat, key, draws.numbers, scales, *optional_arg(std))
    return be.reshape(copies, (*draws.batch, *mean.shape))


def noise(be: Backend, key: Array, draws: Draws, shape: Shape, dtype: DType) -> Array:
    """Return each member's standard normal noise."""
    zeros = be.full((math.prod(shape),), 0, dtype)
    signs = cast_to(be, draws.signs, widened(be, dtype))
    (copies,) = noisy_copies(be, zeros, key, draws.numbers, signs)
    return be.reshape(copies, (*draws.batch, *shape))


def noise_sums(
    be: Backend,
    key: Array,
    weights: Array,
    shape: Shape,
    offset: Array = None,
    squares: bool = False,
) -> list[Array]:
    """Return the sum of ``weights[k] * z[k]`` over draws, and with `squares` that of their squares.

    The sums have `shape`, and cover the flat leaf from entry ``offset[0]`` on. No `z` is stored.
    """
    count, size = weights.shape[0], math.prod(shape)
    groups = max(1, min(_ENTRIES_TO_FILL_GPU // size, count // _SMALLEST_GROUP))
    weights = be.reshape(padded(be, weights, 0, -(-count // groups) * groups), (groups, -1))
    offset = be.full((1,), 0, be.xp.int32) if offset is None else offset
    sums = weighted_noise(be, weights, key, offset, size=size, squares=int(squares))
    return [be.reshape(x if groups == 1 else be.xp.sum(x, axis=0), shape) for x in sums]
