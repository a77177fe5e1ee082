"""Launching kernels on a library's own GPU memory and current stream."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_kernels import CompileError, Kernel, Plan, Queue, cuda_failures, load

from ._base import Backend
from ._primitive import Primitive
from ._types import Array, Arrays, DType, Options, Shape, Specs

# Kernels get the bits of these dtypes as integers.
_STORED_AS = {"bool": "uint8", "float16": "uint16", "bfloat16": "int16"}
_MOST_SIGNATURES = 4096  # the limit of `_calls`, which batches of varying length would keep growing

_spec_of = operator.attrgetter("shape", "dtype")


class Prepared(NamedTuple):
    """A kernel that is ready for arrays of given shapes and dtypes."""

    queues: dict[int, Queue]  # by the GPU's number
    scratch: Specs


def prepare(
    be: Backend, primitive: Primitive, kernel: Kernel, arrays: Specs, options: Options
) -> Prepared | None:
    """Make `kernel` ready for these inputs and outputs, or return None if it does not compile."""
    names = [(shape, be.dtype_name(dtype)) for shape, dtype in arrays]
    plan = Plan(kernel, [(shape, _STORED_AS.get(name, name)) for shape, name in names], options)
    try:
        queues = {gpu: load(plan, gpu) for gpu in be.gpu_numbers()}
    except CompileError as error:
        cuda_failures[primitive.name] = str(error)
        return None
    return Prepared(queues, [((size,), be.dtype("uint8")) for size in plan.scratch_bytes])


#: By a call's signature, its queue, the allocators of its new arrays, and how many it returns.
_calls: dict[tuple[Any, ...], tuple[Queue, list[Callable[[], Array]], int]] = {}


class EagerCudaBackend(Backend):
    """What CuPy and Torch share: a kernel is queued at once on the library's current stream.

    Both libraries reuse freed memory only for later work on the same stream. So temporary arrays
    can be dropped as soon as the kernel is queued, and nothing waits for the GPU.
    """

    __slots__ = ()

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """Return a function that makes a new, uninitialised array."""
        raise NotImplementedError

    def contiguous(self, arrays: Arrays) -> list[Array]:
        raise NotImplementedError

    def addresses(self, arrays: list[Array]) -> list[int]:
        raise NotImplementedError

    def stream(self) -> tuple[int, int]:
        """Return the number of this backend's GPU, and the address of its current stream."""
        raise NotImplementedError

    def gpu_numbers(self) -> list[int]:
        with self.scope():
            return [self.stream()[0]]

    def upload(self, x: Array) -> Array:
        """Copy a NumPy array to this backend's GPU, without waiting for the stream."""
        raise NotImplementedError

    def from_host(self, x: Array) -> Array:
        if x.ndim == 0:  # a number can go as a launch's parameter
            return self.full((), x.item(), self.dtype(x.dtype.name))
        if self.is_capturing():
            raise ValueError(
                f"a CUDA graph cannot capture a copy from the host, got data of shape {x.shape}. "
                "Pass arrays and keys that are on the GPU, and no Generator. Sample from a replay "
                "buffer once after its last add, and then capture."
            )
        return self.upload(x)

    def launch_on_gpu(
        self, primitive: Primitive, kernel: Kernel, inputs: Arrays, options: Options
    ) -> Arrays:
        """Queue `kernel` and return its outputs. If it does not compile, compute them portably."""
        arrays, (gpu, stream) = self.contiguous(inputs), self.stream()
        signature = kernel, gpu, *options.items(), *map(_spec_of, arrays)
        if (call := _calls.get(signature)) is None:
            outputs = primitive.kernel_outputs(self, inputs, options)
            specs = [*map(_spec_of, arrays), *outputs]
            if (prepared := prepare(self, primitive, kernel, specs, options)) is None:
                return primitive.portable(self, *inputs, **options)
            if len(_calls) >= _MOST_SIGNATURES:
                _calls.clear()
            allocators = [self.allocator(*spec) for spec in (*outputs, *prepared.scratch)]
            call = _calls[signature] = prepared.queues[gpu], allocators, len(outputs)
        queue, allocators, count = call
        new = list(map(operator.call, allocators))
        queue(stream, self.addresses(arrays + new))
        # A kernel without outputs has overwritten its first input.
        return tuple(new[:count] if count else arrays[:1])
