"""Small pieces of array code that several modules share."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from rlcore_backends import Array, Backend, DType, Shape

ArrayT = TypeVar("ArrayT")
#: An array of the call's library, or a NumPy array, list or scalar to be moved to it.
ArrayLike = Any


def widened(be: Backend, dtype: DType) -> DType:
    """Return the dtype in which floats of `dtype` are computed."""
    return dtype if be.dtype_name(dtype) == "float64" else be.dtype("float32")


def cast_to(be: Backend, x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else be.xp.astype(x, dtype)


def as_rows(be: Backend, x: Array) -> Array:
    """Merge all axes but the last."""
    return x if x.ndim == 2 else be.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def rows_in_place(be: Backend, x: Array) -> tuple[Array, Array]:
    """Return a matrix that holds the rows of `x`, and their numbers in it or None for all in order.

    Unlike `as_rows`, this does not copy a slice such as ``x[:, :-1]``, if the library has views.
    The matrix then also holds the rows that the slice leaves out.
    """
    strides, width = be.strides(x), x.shape[-1]
    if strides is None or 0 in x.shape or strides[-1] != 1:
        return as_rows(be, x), None
    axes = [(size, stride) for size, stride in zip(x.shape, strides[:-1], strict=False) if size > 1]
    is_contiguous = all(
        stride == width * math.prod(size for size, _ in axes[i + 1 :])
        for i, (_, stride) in enumerate(axes)
    )
    if is_contiguous or any(stride <= 0 or stride % width for _, stride in axes):
        return as_rows(be, x), None
    rows, height = be.arange(1), 1
    for size, stride in axes:
        rows = rows[..., None] + be.arange(size) * (stride // width)
        height += (size - 1) * (stride // width)
    return be.restrided(x, (height, width), (width, 1)), be.reshape(rows, (-1,))


def shaped(be: Backend, x: Array, shape: Shape) -> Array:
    """Reshape, unless there is no need: on small tensors even that is a cost worth saving."""
    return x if x.shape == shape else be.reshape(x, shape)


def broadcast_all(be: Backend, shape: Shape, *arrays: Array) -> list[Array]:
    """Broadcast arrays to `shape`, as an entry-by-entry kernel needs them."""
    return [x if x.shape == shape else be.xp.broadcast_to(x, tuple(shape)) for x in arrays]


def moved_axes(be: Backend, x: Array, first: int, count: int, to: int) -> Array:
    """Move `count` axes from `first` on to start at `to`. Torch's vmap lacks `moveaxis`."""
    if first == to or not count:
        return x
    others = [*range(first), *range(first + count, x.ndim)]
    return be.xp.permute_dims(x, (*others[:to], *range(first, first + count), *others[to:]))


def along(be: Backend, x: Array, like: Array) -> Array:
    """Append axes to `x`, so that it broadcasts along the leading axes of `like`."""
    return be.reshape(x, (*x.shape, *[1] * (like.ndim - x.ndim)))


def padded(be: Backend, x: Array, axis: int, length: int, fill: float = 0) -> Array:
    """Extend an axis to `length`."""
    if x.shape[axis] == length:
        return x
    shape = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
    return be.xp.concat([x, be.full(shape, fill, x.dtype)], axis=axis)


def stacked(be: Backend, arrays: Sequence[Array]) -> Array:
    """Stack along a new first axis. A single array is not copied."""
    return arrays[0][None, ...] if len(arrays) == 1 else be.xp.stack(arrays)


def delayed(be: Backend, x: Array, first: Array) -> Array:
    """Return ``x[t - 1]`` along the first axis, and `first` at the start."""
    return be.xp.concat([be.xp.broadcast_to(first, (1, *x.shape[1:])), x])[:-1, ...]


def advanced(be: Backend, x: Array, fill: float, steps: int = 1) -> Array:
    """Return ``x[t + steps]`` along the first axis, and `fill` where that lies beyond the end."""
    rest = x[min(steps, x.shape[0]) :, ...]
    return be.xp.concat([rest, be.full((x.shape[0] - rest.shape[0], *x.shape[1:]), fill, x.dtype)])


def clamp(be: Backend, x: Array, low: Any = None, high: Any = None) -> Array:
    """Clip, keeping NaN. The gradient at a bound is 1, where the libraries' own clips disagree."""
    if low is not None:
        x = be.xp.where(x < low, low, x)
    return x if high is None else be.xp.where(x > high, high, x)


def select(be: Backend, values: Array, index: Array) -> Array:
    """Return ``values[..., index]`` row by row, for indices in range, with any leading axes."""
    if index.ndim >= values.ndim:
        values = be.xp.reshape(values, (*[1] * (index.ndim + 1 - values.ndim), *values.shape))
    return be.take_last(values, index)


def pick(be: Backend, values: Array, index: Array) -> Array:
    """Like `select`, with NaN for an index that is out of range."""
    inside = (index >= 0) & (index < values.shape[-1])
    return be.xp.where(inside, select(be, values, be.xp.where(inside, index, 0)), math.nan)


def masked(be: Backend, logits: Array, mask: Array) -> Array:
    """Put -inf where an action is not legal. A `mask` of None allows all."""
    return logits if mask is None else be.xp.where(mask, logits, -math.inf)


def optional_arg(x: Array) -> tuple[Array, ...]:
    """Return a primitive's optional last input as arguments: none for None."""
    return () if x is None else (x,)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial of degree 1 or more, given its highest power first."""
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def magnitude(be: Backend, x: Array) -> Array:
    """Return ``abs(x)`` with slope 1 at 0, so that smooth formulas keep their derivatives there."""
    return be.xp.where(x < 0, -x, x)


def never_negative(be: Backend, x: Array) -> Array:
    """Clip at 0 a quantity, such as a KL, that only rounding makes negative. Keep its gradient."""
    return x - be.stop_gradient(be.xp.where(x < 0, x, 0.0))


def frozen(be: Backend, x: Array, stop: bool = True) -> Array:
    """Stop the gradient of `x`, if `stop`."""
    return be.stop_gradient(x) if stop else x


def all_frozen(be: Backend, stop: bool, *arrays: Array) -> Sequence[Array]:
    """Stop the gradients of all `arrays`, if `stop`."""
    return be.stop_gradients(*arrays) if stop else arrays


def weighted(be: Backend, weight: Array, x: Array) -> Array:
    """Return ``weight * x``, which is 0 where the weight is, even if `x` is not finite."""
    return weight * be.xp.where((weight == 0) & ~be.xp.isfinite(x), 0.0, x)


def count_true(be: Backend, flags: Array, axis: int | None = None) -> Array:
    return be.xp.sum(be.xp.astype(flags, be.xp.int32), axis=axis, dtype=be.xp.int32)


def boundaries(be: Backend, sizes: Array) -> Array:
    """Return 0 and then the running totals along the last axis."""
    return be.xp.concat(
        [be.full((*sizes.shape[:-1], 1), 0, sizes.dtype), be.cumsum(sizes, -1)], axis=-1
    )
