"""The adapter for NumPy, through which arrays also pass from one framework to another."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._base import Backend
from ._host_data import read_host_data
from ._primitive import Primitive
from ._types import Array, Arrays, DType, Options, Shape

_CACHE_LINE = 64
# From this size on, malloc always takes new pages from the system, which has already zeroed them.
_FREE_ZEROS_BYTES = 1 << 25
# Up to this many passes of `argmax` over a row take less time than one stable sort of it.
_MOST_ARGMAX_PASSES = 64
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Bools, integers and floats in this machine's byte order, which need no conversion.
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefd"))


itemsize = operator.attrgetter("itemsize")


@functools.cache
def dtype_name(dtype: DType) -> str:
    """Return ``dtype.name``, which NumPy works out slowly each time."""
    return str(getattr(dtype, "name", dtype))


def kernel_view(x: Array) -> Array:
    """Return `x` as kernels take it: numba has no 16-bit floats, so integers hold their bits."""
    if x.itemsize != 2:
        return x
    return x.view({"float16": np.uint16, "bfloat16": np.int16}.get(dtype_name(x.dtype), x.dtype))


class NumPyBackend(Backend):
    __slots__ = ()

    name = "numpy"
    platform = "cpu"
    enters_compilers = wraps_host_memory = True
    index = np.dtype(np.intp)

    def device_of(self, x: Array) -> None:
        return None

    def find_device(self, device: Any) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"device must be 'cpu' on numpy, got {device!r}; use another backend")

    def dtype_name(self, dtype: DType) -> str:
        return dtype_name(dtype)

    def dtype(self, name: str) -> DType:
        return np.dtype(name)

    def all_float32(self, values: Iterable[Any]) -> bool:
        for x in values:  # noqa: SIM110  (a generator would take twice as long)
            if type(x) is not np.ndarray or x.dtype is not _FLOAT32:
                return False
        return True

    def is_double_scalar(self, x: Any) -> bool:
        return getattr(x, "dtype", None) is _FLOAT64

    def is_frozen(self, x: Array) -> bool:
        return not x.flags.writeable

    def owns(self, x: Any) -> bool:
        return type(x) is np.ndarray  # subclasses, such as matrices, are converted like lists

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if type(x) is not np.ndarray or x.dtype not in _PLAIN_DTYPES:
            x = read_host_data(x)
        return x if dtype is None else x.astype(dtype, copy=False)

    def from_host(self, x: Array) -> Array:
        return x

    operand = from_host

    def to_host(self, x: Array) -> Array:
        return np.asarray(x)

    move = known = to_host

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        x = np.empty(shape, dtype)  # np.full takes three times as long on small arrays
        x.fill(value)
        return x

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        # Aligned, so that a sum tree's node or a short row never straddles two cache lines.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        return memory[start : start + size].view(dtype).reshape(shape)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def take(self, x: Array, rows: Array) -> Array:
        return x.take(rows, 0)

    def take_last(self, x: Array, index: Array) -> Array:
        if x.shape[:-1] != index.shape or not x.flags.c_contiguous:
            return super().take_last(x, index)
        # Indexing the flat array is three times as fast as `take_along_axis`.
        return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        x[rows] = values
        return x

    def strides(self, x: Array) -> Shape | None:
        return tuple(stride // x.itemsize for stride in x.strides) if x.flags.aligned else None

    def restrided(self, x: Array, shape: Shape, strides: Shape) -> Array:
        return np.lib.stride_tricks.as_strided(x, shape, [n * x.itemsize for n in strides])

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        if k > _MOST_ARGMAX_PASSES:
            return super().top_k(x, k)
        remaining, rows = x.copy(), np.arange(len(x))
        values, indices = np.empty((len(x), k), x.dtype), np.empty((len(x), k), np.intp)
        for i in range(k):
            indices[:, i] = best = remaining.argmax(-1)
            values[:, i] = remaining[rows, best]
            remaining[rows, best] = -np.inf
        return values, indices

    def sum_into_bins(self, x: Array, bins: Array, size: int) -> Array:
        batch = x.shape[:-1]
        firsts = np.arange(0, math.prod(batch) * size, size).reshape(*batch, 1)
        sums = np.bincount((firsts + bins).ravel(), x.ravel(), firsts.size * size)
        return sums.astype(x.dtype).reshape(*batch, size)

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.array(arrays) if axis == 0 else np.stack(arrays, axis)

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return np.ascontiguousarray(x).sum(-1, keepdims=keepdims)

    def stop_gradients(self, *arrays: Array) -> Arrays:
        return arrays

    def generator_key(self, generator: Any) -> Array | None:
        if isinstance(generator, np.random.Generator | np.random.RandomState):
            return np.frombuffer(generator.bytes(8), "<u4").astype(np.uint32)
        return None

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        kernel = primitive.kernel(self)
        if kernel is None:
            return primitive.portable(self, *inputs, **options)
        arrays = list(map(np.ascontiguousarray, inputs))
        if primitive.outputs is None:  # the kernel overwrites its first input
            results = arrays[:1]
        else:
            allocate: Any = np.empty
            if primitive.sparse and inputs[0].nbytes >= _FREE_ZEROS_BYTES:
                allocate, options = np.zeros, {**options, "cleared": 1}
            specs = primitive.kernel_outputs(self, inputs, options)
            results = list(itertools.starmap(allocate, specs))
            arrays += results
        if 2 in map(itemsize, arrays):  # half precision
            arrays = list(map(kernel_view, arrays))
        kernel(None, *arrays, **options)
        if results[0].ndim == 0:  # a scalar, as NumPy's own arithmetic gives
            results[0] = results[0][()]
        return tuple(results)


#: The NumPy adapter, with kernels on.
HOST = NumPyBackend(np)
