"""Means that leave some entries out."""

import math
from collections.abc import Sequence

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, shaped
from .._compile import fused
from .._reduce import check_valid


@fused
def _masked_mean(be: Backend, x: Array, valid: Array, *, axes: tuple[int, ...]) -> Array:
    xp, kept = be.xp, [i for i in range(x.ndim) if i not in axes]
    shape = (*[x.shape[i] for i in kept], math.prod([x.shape[i] for i in axes]))

    def as_rows(y: Array) -> Array:
        """Merge `axes` into one last axis, along which sums are accurate."""
        if kept != list(range(len(kept))):
            y = xp.permute_dims(y, (*kept, *axes))
        return shaped(be, y, shape)

    # Dividing before summing keeps the sum from overflowing where the mean would not.
    if valid is None:
        return be.sum_last(as_rows(x) / max(shape[-1], 1))
    valid = as_rows(valid)
    # Counted in floats: the integer conversions of `count_valid` would slow a small call by 15%.
    counts = be.sum_last(xp.astype(valid, x.dtype), keepdims=True)
    return be.sum_last(xp.where(valid, as_rows(x) / clamp(be, counts, 1.0), 0.0))


def masked_mean(x: ArrayT, valid: ArrayLike, *, axis: int | Sequence[int] | None = None) -> ArrayT:
    """Return the mean of the valid entries of `x`, or 0 where there is none.

    ``sum(where(valid, x, 0)) / max(sum(valid), 1)``

    Gradients: `x` carries gradient, which is 0 at the entries that are not valid.

    Parameters
    ----------
    x : array (...)
        Of any shape, such as a loss for each step.
    valid : bool array (...), or None
        True for the entries that count, or None for all. The others may hold anything, even NaN.
    axis : int or tuple of int, default None
        The axis or axes to average over. By default, all.

    Returns
    -------
    mean : array
        Shaped like `x` without those axes, so by default a scalar.

    Examples
    --------
    >>> rlcore.losses.masked_mean([[1.0, 3.0], [5.0, np.nan]], valid=[[1, 1], [1, 0]], axis=1)
    array([2., 5.], dtype=float32)
    """
    be = resolve(x, valid)
    (values,) = _checks.floats(be, x=x)
    axes = list(range(values.ndim))
    if axis is not None:
        given = axis if isinstance(axis, tuple | list) else [axis]
        given = [_checks.axis("axis", i, values.ndim) for i in given]
        # Torch's compiler may make the given axes symbolic, and then `in` never finds one.
        axes = [i for i in axes if any(i == j for j in given)]
        if len(axes) < len(given):
            raise ValueError(f"axis must name each axis once, got {axis}")
    return _masked_mean(be, values, check_valid(be, valid, values.shape), axes=tuple(axes))
