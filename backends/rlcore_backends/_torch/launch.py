"""Launching a kernel on the memory of plain tensors, unseen by autograd and compilers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.compiler import is_compiling

import rlcore_kernels
from rlcore_kernels import Kernel

from .._cuda import EagerCudaBackend
from .._numpy import itemsize, kernel_view
from .._primitive import Primitive
from .._types import DTYPE_NAMES, Array, Arrays, Options
from .private import has_storage, in_func_or_forward_mode
from .tensors import PLAIN_TYPES, as_numpy, operations_are_intercepted

Launcher = Callable[[Arrays, Options], Arrays]

# NumPy has no bfloat16, so int16 holds its bits.
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name.replace("bfloat", "int")) for name in DTYPE_NAMES
}


def can_launch_directly(be: EagerCudaBackend, inputs: Arrays) -> bool:
    """Say whether a `Launcher` would hide nothing from a compiler, transform or mode."""
    # On the meta device a launch is a Torch operation, so dispatch modes do see it.
    if operations_are_intercepted() and (
        be.platform != "meta" or is_compiling() or in_func_or_forward_mode()
    ):
        return False
    return PLAIN_TYPES.issuperset(map(type, inputs)) and all(map(has_storage, inputs))


def _kernel_input(x: Array) -> Array:
    x = x.resolve_neg().contiguous()
    view = as_numpy(x.view(torch.int16) if x.dtype == torch.bfloat16 else x)
    return kernel_view(view) if view.itemsize == 2 else view


def _kernel_inputs(inputs: Arrays) -> list[Array]:
    try:
        views = list(map(np.ascontiguousarray, map(torch.Tensor.numpy, inputs)))
        if 2 not in map(itemsize, views):
            return views
    except (RuntimeError, TypeError):  # rare: a tensor is lazily negated, or bfloat16
        pass
    return list(map(_kernel_input, inputs))


def _on_cpu(
    be: EagerCudaBackend, primitive: Primitive, kernel: Kernel, inputs: Arrays, options: Options
) -> Arrays:
    if primitive.outputs is None:  # the kernel overwrites its first input
        target = inputs[0].contiguous()
        kernel(None, *_kernel_inputs((target, *inputs[1:])), **options)
        torch.autograd.graph.increment_version(target)  # tell autograd of the write
        return (target,)
    arrays, outputs = _kernel_inputs(inputs), []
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


def find_launcher(be: EagerCudaBackend, primitive: Primitive) -> Launcher | None:
    """Return a function that gives what the primitive's kernel writes, or None without a kernel.

    On the meta device, which only follows shapes, a kernel is one operation, as on a GPU.
    """
    platform = be.platform
    if platform == "meta":
        return partial(as_operator, primitive) if primitive.outputs else None
    if (kernel := rlcore_kernels.find(primitive.name, platform)) is None:
        return None
    if platform == "cuda":
        return partial(be.launch_on_gpu, primitive, kernel)
    return partial(_on_cpu, be, primitive, kernel)


def as_operator(primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    """Launch through the operator that `custom_op` defines."""
    integers = {name: x for name, x in options.items() if not isinstance(x, float)}
    floats = [f"{name}={x}" for name, x in options.items() if name not in integers]
    call = " ".join([primitive.name, *integers, *floats])
    return tuple(torch.ops.rlcore.launch(call, list(inputs), list(integers.values())))
