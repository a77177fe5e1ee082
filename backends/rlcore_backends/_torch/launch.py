"""Launching a kernel on the memory of plain tensors, unseen by autograd and compilers."""

import numpy as np
import torch

from .._cuda import EagerCudaBackend
from .._numpy import kernel_view
from .._primitive import Primitive
from .._types import DTYPE_NAMES, Array, Arrays, Options
from .tensors import as_numpy

# NumPy has no bfloat16, so int16 holds its bits.
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name.replace("bfloat", "int")) for name in DTYPE_NAMES
}


def _kernel_input(x: Array) -> Array:
    x = x.contiguous()
    return kernel_view(as_numpy(x.view(torch.int16) if x.dtype == torch.bfloat16 else x))


def launch_directly(
    be: EagerCudaBackend, primitive: Primitive, inputs: Arrays, options: Options
) -> Arrays:
    """Return a primitive's outputs from its kernel, or from its portable definition if none."""
    kernel = primitive.kernel(be)
    if kernel is None:
        return primitive.portable(be, *inputs, **options)
    if be.platform == "cuda":
        return be.launch_on_gpu(primitive, kernel, inputs, options)
    if primitive.outputs is None:  # the kernel overwrites its first input
        target = inputs[0].contiguous()
        kernel(None, *map(_kernel_input, (target, *inputs[1:])), **options)
        torch.autograd.graph.increment_version(target)  # tell autograd of the write
        return (target,)
    # NumPy asks for huge pages, so that its large arrays fill up to twice as fast as Torch's.
    specs = primitive.outputs(be, *inputs, **options)
    outputs = [np.empty(shape, _NUMPY_DTYPES[dtype]) for shape, dtype in specs]
    kernel(None, *map(_kernel_input, inputs), *map(kernel_view, outputs), **options)
    tensors = zip(map(torch.from_numpy, outputs), specs, strict=True)
    return tuple(x if x.dtype == dtype else x.view(dtype) for x, (_, dtype) in tensors)
