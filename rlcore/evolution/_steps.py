"""Moving a leaf of the mean, in little memory and without losing small steps to rounding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType, trees
from rlcore_kernels.shared import NOISE_RUN

from .._array_ops import cast_to, clamp, shaped, widened
from ._noise import noise_sums

# A large leaf is updated in tiles, so that its temporary arrays are a fraction of its size.
_SMALLEST_TILE, _MAX_TILES = 1 << 18, 32
#: For each half dtype: how many times wider than in float32 the gap between neighbouring values
#: is, and the smallest such gap.
_SPACINGS = {"float16": (2.0**13, 2.0**-24), "bfloat16": (2.0**16, 2.0**-126)}


class Leaf(NamedTuple):
    """A state's arrays for one leaf of the parameters. All have its shape.

    Attributes
    ----------
    residual
        What rounding has dropped from a `mean` in half precision, and otherwise None.
    std
        None, unless the strategy keeps one for each entry.
    """

    mean: Array
    residual: Array = None
    std: Array = None


def _rounded(be: Backend, x: Array, half: DType) -> Array:
    """Return the nearest values of `half`, still in float32.

    A cast to `half` and back would do, but compilers optimise such a pair of casts away.
    """
    xp, (spacing_ratio, min_spacing) = be.xp, _SPACINGS[be.dtype_name(half)]
    size = xp.abs(x)
    spacing = (xp.nextafter(size, xp.full_like(size, math.inf)) - size) * spacing_ratio
    spacing = clamp(be, spacing, min_spacing)
    return xp.where(xp.isfinite(x), xp.round(x / spacing) * spacing, x)


def _add_with_residual(be: Backend, leaf: Leaf, step: Array) -> Leaf:
    """Add `step` to the mean. In half precision, keep what rounding drops for the next step."""
    xp, (mean, residual, std) = be.xp, leaf
    if residual is None:
        new = mean + step
    else:
        old, step = xp.astype(mean, step.dtype), step + residual
        rounded = _rounded(be, old + step, mean.dtype)
        new, dropped = xp.astype(rounded, mean.dtype), step - (rounded - old)
        residual = xp.where(xp.isfinite(dropped), dropped, 0.0)
    return Leaf(xp.where(step == 0, mean, new), residual, std)  # adding 0 would turn -0.0 into 0.0


def _in_tiles(be: Backend, update: Callable[..., Leaf], leaf: Leaf, *others: Array) -> Leaf:
    """Run ``update(offset, leaf, *others)`` on tiles of the first axis, and join the results.

    `offset` holds the number of entries before the tile, or is None if there is just one tile.
    """
    shape, size = leaf.mean.shape, math.prod(leaf.mean.shape)
    if size <= _SMALLEST_TILE:
        return update(None, leaf, *others)
    # Noise is generated in blocks of `2 * NOISE_RUN` entries, and a tile must start at a block.
    width, tile_size = size // shape[0], max(_SMALLEST_TILE, size // _MAX_TILES)
    min_rows = 2 * NOISE_RUN // math.gcd(width, 2 * NOISE_RUN)
    if min_rows * width > 2 * tile_size:  # flatten only if rows are too wide, as XLA then copies
        flat = trees.map(lambda x: be.reshape(x, (-1,)), (leaf, *others))
        return trees.map(lambda x: be.reshape(x, shape), _in_tiles(be, update, *flat))
    fields = [name for name, x in zip(Leaf._fields, leaf, strict=True) if x is not None]

    def step(offset: Array, *tiles: Array) -> Any:
        tile = Leaf(**dict(zip(fields, tiles, strict=False)))
        new = update(offset, tile, *tiles[len(fields) :])
        return offset + math.prod(tile.mean.shape), tuple([x for x in new if x is not None])

    rows = -(-tile_size // (width * min_rows)) * min_rows
    arrays = [x for x in (*leaf, *others) if x is not None]
    _, results = be.scan_tiles(step, be.full((1,), 0, be.xp.int32), *arrays, size=rows)
    return Leaf(**dict(zip(fields, results, strict=True)))


def add_step(be: Backend, leaf: Leaf, step: Array) -> Leaf:
    """Return the leaf with `step`, which has as many entries, added to its mean."""
    step = shaped(be, cast_to(be, step, widened(be, leaf.mean.dtype)), leaf.mean.shape)
    return _in_tiles(be, lambda _, tile, step: _add_with_residual(be, tile, step), leaf, step)


def add_noise_step(
    be: Backend,
    leaf: Leaf,
    key: Array,
    weights: Array,
    std_factor: Callable[[Array, Array], Array] | None = None,
) -> Leaf:
    """Return the leaf after the step ``sum(weights * z)``, over the draws `z` of `key`.

    If the leaf has a `std`, the step is in units of it. The `std` is then multiplied by
    ``std_factor(sum(weights * z), sum(weights * z**2))``.
    """
    weights = cast_to(be, weights, widened(be, leaf.mean.dtype))

    def update(offset: Array, tile: Leaf) -> Leaf:
        sums = noise_sums(be, key, weights, tile.mean.shape, offset, std_factor is not None)
        if std_factor is None:
            return _add_with_residual(be, tile, sums[0])
        mean, residual, std = _add_with_residual(be, tile, tile.std * sums[0])
        return Leaf(mean, residual, std * std_factor(*sums))

    return _in_tiles(be, update, leaf)
