"""NumPy, which is also the common ground between the other libraries."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ._base import Array, Arrays, Backend, DType, Options, Shape, read_numbers
from ._primitive import Primitive

_CACHE_LINE = 64
_ALWAYS_FRESH = 1 << 25  # bytes from which malloc maps new pages, which the system has zeroed
_FLOAT64 = np.dtype(np.float64)
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefd"))


@functools.cache
def dtype_name(dtype: DType) -> str:
    """Return ``dtype.name``, which NumPy works out slowly each time."""
    return str(getattr(dtype, "name", dtype))


def kernel_view(x: Array) -> Array:
    """Return `x` as kernels take it: half precision as integers, which numba can type."""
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

    def is_double_scalar(self, x: Any) -> bool:
        return getattr(x, "dtype", None) is _FLOAT64

    def is_frozen(self, x: Array) -> bool:
        return not x.flags.writeable

    def owns(self, x: Any) -> bool:
        return type(x) is np.ndarray  # subclasses, such as matrices, are converted like lists

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if type(x) is not np.ndarray or x.dtype not in _PLAIN_DTYPES:
            x = read_numbers(x)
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
        # Aligned, so that a tree's node or a short row never straddles two cache lines.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        return memory[start : start + size].view(dtype).reshape(shape)

    def take(self, x: Array, rows: Array) -> Array:
        return x.take(rows, 0)

    def take_last(self, x: Array, index: Array) -> Array:
        if x.shape[:-1] != index.shape or not x.flags.c_contiguous:
            return super().take_last(x, index)
        return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)  # 3x quicker

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        x[rows] = values
        return x

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return np.ascontiguousarray(x).sum(-1, keepdims=keepdims)

    def erf(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)

    def generator_key(self, generator: Any) -> Array | None:
        if isinstance(generator, np.random.Generator | np.random.RandomState):
            return np.frombuffer(generator.bytes(8), "<u4").astype(np.uint32)
        return None

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        kernel = primitive.kernel(self)
        if kernel is None:
            return primitive.portable(self, *inputs, **options)
        arrays = list(map(np.ascontiguousarray, inputs))
        if primitive.outputs is None:
            results = arrays[:1]
        else:
            new: Any = np.empty
            if primitive.sparse and inputs[0].nbytes >= _ALWAYS_FRESH:
                new, options = np.zeros, {**options, "cleared": 1}
            results = list(itertools.starmap(new, primitive.outputs(self, *inputs, **options)))
            arrays += results
        kernel(None, *[kernel_view(x) if x.itemsize == 2 else x for x in arrays], **options)
        return tuple(results)


HOST = NumPyBackend(np)
