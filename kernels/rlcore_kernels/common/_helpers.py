"""Small pieces that several kernels share: optional masks, broadcast rows, and zeros."""

from typing import Any

from ._platform import LANES, ZERO, helper, store

NO_MASK = -1


def stride(x: Any, width: int = 1) -> int:
    """Return how far apart the rows of `x` lie, which is 0 if one row serves all."""
    return width if x.size > width else 0


def mask_and_stride(masks: Any, stand_in: Any, width: int) -> tuple[Any, int]:
    """Return the one mask in `masks` and its `stride`, or else `stand_in` and `NO_MASK`.

    A compiled loop needs some array in the place of a mask that is left out, and never reads it.
    """
    return (masks[0], stride(masks[0], width)) if masks else (stand_in, NO_MASK)


@helper
def is_allowed(mask: Any, mask_stride: int, row: int, action: int) -> Any:
    return mask_stride == NO_MASK or bool(mask[row * mask_stride + action])


@helper
def weighted(weight: Any, x: Any) -> Any:
    """Return ``weight * x``, which is 0 where the weight is, even if `x` is not finite."""
    return weight if weight == ZERO else weight * x


@helper
def clear(x: Any, start: int, stop: int) -> None:
    """Set ``x[start:stop]`` to 0."""
    for i in range(start, stop, LANES):
        store(x, i, stop, ZERO)
