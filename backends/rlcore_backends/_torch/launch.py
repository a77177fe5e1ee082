"""Launching a kernel on the memory of plain tensors, unseen by autograd and compilers."""

import numpy as np
import torch
from torch.compiler import is_compiling

from .._cuda import EagerCudaBackend
from .._numpy import kernel_view
from .._primitive import Primitive
from .._types import DTYPE_NAMES, Array, Arrays, Options
from .private import in_func_or_forward_mode
from .tensors import as_numpy, is_plain, operations_are_intercepted

# NumPy has no bfloat16, so int16 holds its bits.
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name.replace("bfloat", "int")) for name in DTYPE_NAMES
}


def can_launch_directly(be: EagerCudaBackend, inputs: Arrays) -> bool:
    """Say whether `launch_directly` would hide nothing from a compiler, transform or mode."""
    # On the meta device a launch is an operation, which a mode that counts them does see.
    if operations_are_intercepted() and (
        be.platform != "meta" or is_compiling() or in_func_or_forward_mode()
    ):
        return False
    return all(map(is_plain, inputs))


def has_kernel(be: EagerCudaBackend, primitive: Primitive) -> bool:
    return bool(primitive.kernel(be) or (be.platform == "meta" and primitive.outputs))


def _kernel_input(x: Array) -> Array:
    try:
        view = np.ascontiguousarray(x.numpy())
    except (RuntimeError, TypeError):  # rare: `x` is lazily negated, or bfloat16
        x = x.resolve_neg().contiguous()
        view = as_numpy(x.view(torch.int16) if x.dtype == torch.bfloat16 else x)
    return kernel_view(view) if view.itemsize == 2 else view


def launch_directly(
    be: EagerCudaBackend, primitive: Primitive, inputs: Arrays, options: Options
) -> Arrays:
    """Return what a primitive's kernel writes, or else the outputs of its portable definition.

    On the meta device, which only follows shapes, a kernel is one operation, as on a GPU.
    """
    kernel, platform = primitive.kernel(be), be.platform
    if platform == "meta":
        return as_operator(primitive, inputs, options)
    if kernel is None:
        return primitive.portable(be, *inputs, **options)
    if platform == "cuda":
        return be.launch_on_gpu(primitive, kernel, inputs, options)
    if primitive.outputs is None:  # the kernel overwrites its first input
        target = inputs[0].contiguous()
        kernel(None, *map(_kernel_input, (target, *inputs[1:])), **options)
        torch.autograd.graph.increment_version(target)  # tell autograd of the write
        return (target,)
    arrays, outputs = list(map(_kernel_input, inputs)), []
    for shape, dtype in primitive.kernel_outputs(be, inputs, options):
        # NumPy asks for huge pages, so that its large arrays fill up to twice as fast as Torch's.
        array = np.empty(shape, _NUMPY_DTYPES[dtype])
        tensor = torch.from_numpy(array)
        if array.itemsize == 2:
            array, tensor = kernel_view(array), tensor.view(dtype)
        arrays.append(array)
        outputs.append(tensor)
    kernel(None, *arrays, **options)
    return tuple(outputs)


def as_operator(primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    """Launch through the operator that `custom_op` defines."""
    call = " ".join([primitive.name, *options])
    return tuple(torch.ops.rlcore.launch(call, list(inputs), list(options.values())))
