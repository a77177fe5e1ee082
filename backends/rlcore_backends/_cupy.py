"""The adapter for CuPy."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.cupy
import cupy

from ._cuda import EagerCudaBackend
from ._numpy import dtype_name
from ._primitive import Primitive
from ._types import Array, Arrays, DType, Options, Shape


class CuPyBackend(EagerCudaBackend):
    """Devices are held as their numbers, because CuPy's device objects cannot be hashed."""

    __slots__ = ()

    name = "cupy"
    platform = "cuda"
    index = cupy.dtype(cupy.intp)

    def device_of(self, x: Array) -> int:
        return x.device.id

    def find_device(self, device: Any) -> int | None:
        if device is None or device == "cuda":
            return None
        number = str(getattr(device, "id", device)).removeprefix("cuda:")
        if not number.isdecimal():
            raise ValueError(f"device must be like 'cuda' or 'cuda:1' on cupy, got {device!r}")
        return int(number)

    def devices(self) -> list[Any]:
        return list(range(cupy.cuda.runtime.getDeviceCount()))

    def dtype_name(self, dtype: DType) -> str:
        return dtype_name(cupy.dtype(dtype))

    def dtype(self, name: str) -> DType:
        return cupy.dtype(name)

    def owns(self, x: Any) -> bool:
        return isinstance(x, cupy.ndarray)

    def scope(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.device)

    def is_capturing(self) -> bool:
        with self.scope():
            return cupy.cuda.get_current_stream().is_capturing()

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if self.owns(x) and (dtype is None or x.dtype == dtype):
            return x
        with self.scope():
            return super().asarray(x, dtype)

    def upload(self, x: Array) -> Array:
        with self.scope():
            # CuPy reads pinned memory asynchronously, when the caller may have overwritten `x`.
            return cupy.asarray(x.copy())

    def move(self, x: Array) -> Array:
        with self.scope():
            return cupy.asarray(x)

    def to_host(self, x: Array) -> Array:
        return cupy.asnumpy(x)

    def known(self, x: Array) -> None:
        return None

    def arange(self, stop: int, dtype: DType = None) -> Array:
        with self.scope():
            return cupy.arange(stop, dtype=dtype or self.index)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        with self.scope():
            return cupy.full(shape, value, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        return self.full(shape, 0, dtype)

    def take(self, x: Array, rows: Array) -> Array:
        return x.take(rows, 0)

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        x[rows] = values
        return x

    def true_places(self, flags: Array) -> Array | None:
        return None if self.is_capturing() else cupy.nonzero(flags)[0]

    def strides(self, x: Array) -> Shape:
        return tuple(stride // x.itemsize for stride in x.strides)

    def restrided(self, x: Array, shape: Shape, strides: Shape) -> Array:
        return cupy.lib.stride_tricks.as_strided(x, shape, [n * x.itemsize for n in strides])

    def sum_into_bins(self, x: Array, bins: Array, size: int) -> Array:
        batch = x.shape[:-1]
        firsts = self.xp.reshape(self.arange(math.prod(batch)) * size, (*batch, 1))
        sums = self.zeros((math.prod(batch) * size,), x.dtype)
        cupy.add.at(sums, firsts + bins, x)  # `bincount` would wait for the GPU
        return self.xp.reshape(sums, (*batch, size))

    def matmul(self, a: Array, b: Array) -> Array:
        # CUPY_TF32 lowers the precision of float32 products, but not of float64 ones.
        return (a.astype(cupy.float64) @ b.astype(cupy.float64)).astype(a.dtype)

    def erf(self, x: Array) -> Array:
        from cupyx.scipy.special import erf

        return erf(x)

    def global_key(self) -> Array:
        if self.is_capturing():
            raise ValueError(
                "rng is None, but a CUDA graph cannot use CuPy's generator; pass a key"
            )
        with self.scope():
            return cupy.random.randint(1 << 31, size=2).astype(cupy.uint32)

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        with self.scope():
            return function(self, *args, **static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        with self.scope():
            if (kernel := primitive.kernel(self)) is None:
                return primitive.portable(self, *inputs, **options)
            return self.launch_on_gpu(primitive, kernel, inputs, options)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        return functools.partial(cupy.empty, shape, dtype)

    def contiguous(self, arrays: Arrays) -> list[Array]:
        return [x if x.flags.c_contiguous else cupy.ascontiguousarray(x) for x in arrays]

    def addresses(self, arrays: list[Array]) -> list[int]:
        return [x.data.ptr for x in arrays]

    def stream(self) -> tuple[int, int]:
        return cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr


ADAPTER = CuPyBackend(array_api_compat.cupy)
