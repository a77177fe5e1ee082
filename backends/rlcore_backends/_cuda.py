"""Launching kernels on a library's own GPU memory and current stream."""

from rlcore_kernels import CompileError, Kernel, Stream, View, cuda_failures

from ._base import Backend
from ._primitive import Primitive
from ._types import Array, Arrays, DType, Options, Shape, Specs

# Kernels get the bits of these dtypes as integers.
_STORED_AS = {"bool": "uint8", "float16": "uint16", "bfloat16": "int16"}


def device_view(address: int, shape: Shape, dtype: str) -> View:
    """Describe a contiguous array in a GPU's memory, as kernels take it."""
    return View(address, tuple(shape), _STORED_AS.get(dtype, dtype))


def compile_for_gpu(
    be: Backend, primitive: Primitive, kernel: Kernel, arrays: Specs, options: Options
) -> int | None:
    """Compile `kernel` for these inputs and outputs, without running it.

    Return the bytes of scratch memory that it will ask for, or None if it does not compile.
    """
    sizes = [0]

    def scratch(size: int) -> int:
        sizes.append(size)
        return 0

    views = [device_view(0, shape, be.dtype_name(dtype)) for shape, dtype in arrays]
    try:
        kernel(Stream(be.gpu_number(), None, scratch), *views, **options)
    except CompileError as error:
        cuda_failures[primitive.name] = str(error)
        return None
    return sizes[-1]


class EagerCudaBackend(Backend):
    """What CuPy and Torch share: a kernel is queued at once on the library's current stream.

    Both libraries reuse freed memory only for later work on the same stream. So temporary arrays
    can be dropped as soon as the kernel is queued, and nothing waits for the GPU.
    """

    __slots__ = ()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        raise NotImplementedError

    def contiguous(self, x: Array) -> Array:
        raise NotImplementedError

    def address(self, x: Array) -> int:
        raise NotImplementedError

    def stream(self) -> tuple[int, int]:
        """Return the number of this backend's GPU, and the address of its current stream."""
        raise NotImplementedError

    def gpu_number(self) -> int:
        return self.stream()[0]

    def launch_on_gpu(
        self, primitive: Primitive, kernel: Kernel, inputs: Arrays, options: Options
    ) -> Arrays:
        """Queue `kernel` and return its outputs. If it does not compile, compute them portably."""
        arrays = list(map(self.contiguous, inputs))
        if primitive.outputs is None:  # the kernel overwrites its first input
            results = arrays[:1]
        else:
            specs = primitive.kernel_outputs(self, inputs, options)
            results = [self.empty(*spec) for spec in specs]
            arrays += results
        views = [device_view(self.address(x), x.shape, self.dtype_name(x.dtype)) for x in arrays]

        def scratch(size: int) -> int:
            arrays.append(self.empty((size,), self.dtype("uint8")))
            return self.address(arrays[-1])

        try:
            kernel(Stream(*self.stream(), scratch), *views, **options)
        except CompileError as error:
            cuda_failures[primitive.name] = str(error)
            return primitive.portable(self, *inputs, **options)
        return tuple(results)
