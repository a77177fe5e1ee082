"""Launching kernels on XLA's own buffers, from inside a compiled program."""

import contextlib
import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import rlcore_kernels

from . import _jax_cuda
from ._base import Array, Arrays, Backend, DType, Options, Shape
from ._cuda import compile_for_gpu
from ._numpy import kernel_view
from ._primitive import Primitive, Specs

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # it is experimental, and the portable definitions can do without it
    buffer_callback = None

# XLA's own loop finishes this many elements of a fusible primitive before a callback has started.
FUSED_ELEMENTS = {"cpu": 1 << 13, "cuda": 1 << 21}
_HUGE_PAGE = 1 << 21


def has_callbacks() -> bool:
    return buffer_callback is not None


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Broadcast and promote as JAX does by default. A user's stricter setting is for their code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _ask_for_huge_pages(x: Array) -> None:
    """Halve the time that a large fresh buffer takes to fill, as NumPy does for its own."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -x.ctypes.data % mmap.PAGESIZE
        span = ctypes.c_void_p(x.ctypes.data + skip), ctypes.c_size_t(x.nbytes - skip)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def zeros_on_huge_pages(shape: Shape, dtype: DType) -> Array:
    """Allocate storage in which a random row does not also miss the address cache."""
    if buffer_callback is None or math.prod(shape) * np.dtype(dtype).itemsize < 2 * _HUGE_PAGE:
        return jax.numpy.zeros(shape, dtype)

    def fill(context: Any, buffer: Any) -> None:
        _ask_for_huge_pages(np.asarray(buffer))
        np.asarray(buffer).fill(0)

    return jax.jit(buffer_callback(fill, jax.ShapeDtypeStruct(shape, dtype)))()


def _callback(
    kernel: rlcore_kernels.Kernel, rank: int, overwrites: bool, halves: bool, options: Options
) -> Any:
    """Return a function that runs `kernel`, whose first output has `rank` axes without vmap."""

    def call(context: Any, output_buffers: Any, *input_buffers: Any) -> None:
        if overwrites:
            arrays = list(map(np.asarray, (*output_buffers, *input_buffers[1:])))
        else:
            arrays = list(map(np.asarray, (*input_buffers, *output_buffers)))
        if halves:
            arrays = list(map(kernel_view, arrays))
        first = arrays[0 if overwrites else len(input_buffers)]
        if first.nbytes >= 2 * _HUGE_PAGE and not overwrites:
            _ask_for_huge_pages(first)
        if first.ndim == rank:
            kernel(None, *arrays, **options)
            return
        for index in np.ndindex(first.shape[: first.ndim - rank]):
            # An input that vmap does not map has an axis of length 1 in its place.
            members = [
                x[tuple(i % n for i, n in zip(index, x.shape, strict=False))] for x in arrays
            ]
            kernel(None, *members, **options)

    return call


def varying_like(x: Array, others: Arrays) -> Array:
    """Under `shard_map`, mark `x` as differing between devices wherever any of `others` does."""
    missing = frozenset().union(*map(_varying_axes, others)) - _varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def _varying_axes(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _partitioned_by_xla(x: Array) -> bool:
    """Say whether XLA may split `x` over devices. For a kernel it would gather it on each."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _with_derivatives(compute: Callable[..., Arrays], portable: Callable[..., Arrays]) -> Any:
    function = jax.custom_jvp(compute)
    function.defjvp(functools.partial(jax.jvp, portable))
    return function


def _through_kernel(
    be: Backend, platform: str, primitive: Primitive, inputs: Arrays, specs: Specs, options: Options
) -> Callable[..., Arrays] | None:
    """Return a function that has the kernel for `platform` compute `specs`, if one should."""
    size = max(inputs[0].size, math.prod(specs[0][0]))
    if size <= primitive.fusible * FUSED_ELEMENTS[platform]:
        return None
    if (kernel := rlcore_kernels.find(primitive.name, platform)) is None:
        return None
    overwrites, outputs = primitive.outputs is None, list(specs)
    if platform == "cpu":
        halves = any(x.dtype.itemsize == 2 for x in inputs)
        call = _callback(kernel, len(specs[0][0]), overwrites, halves, options)
    else:
        # A running program cannot fall back, so the kernel is compiled while that is traced.
        arrays = [(x.shape, x.dtype) for x in inputs] + ([] if overwrites else outputs)
        if (scratch := compile_for_gpu(be, primitive, kernel, arrays, options)) is None:
            return None
        call = _jax_cuda.callback(kernel, overwrites, options)
        outputs.append(((max(scratch, 8),), np.uint8))
    callback = buffer_callback(
        call,
        tuple(jax.ShapeDtypeStruct(*spec) for spec in outputs),
        input_output_aliases={0: 0} if overwrites else {},
        vmap_method="broadcast_all" if overwrites else "expand_dims",
    )
    return lambda *arrays: tuple(varying_like(x, arrays) for x in callback(*arrays)[: len(specs)])


def _platforms() -> dict[str, str]:
    """Map each platform that a program may be lowered for to the kernels that serve it."""
    return {"cpu": "cpu", "cuda": "cuda"} if jax.default_backend() == "gpu" else {"cpu": "cpu"}


def launch(be: Backend, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    def portable(*arrays: Array) -> Arrays:
        with default_promotion():
            return tuple(primitive.portable(be, *arrays, **options))

    if not primitive.differentiable:
        inputs = jax.lax.stop_gradient(inputs)
    if not be.kernels or buffer_callback is None or any(map(_partitioned_by_xla, inputs)):
        return portable(*inputs)
    specs: Specs = [(inputs[0].shape, inputs[0].dtype)]
    if primitive.outputs is not None:
        specs = primitive.outputs(be, *inputs, **options)
    routes = {
        target: route
        for target, platform in _platforms().items()
        if (route := _through_kernel(be, platform, primitive, inputs, specs, options))
    }
    if not routes:
        return portable(*inputs)
    if jax.default_backend() == "cpu":
        route = routes["cpu"]
    else:
        # Only lowering tells where this call runs. Outside `jit`, JAX would choose the route of its
        # default platform, wherever the inputs are.
        route = jax.jit(functools.partial(jax.lax.platform_dependent, default=portable, **routes))
    if primitive.differentiable:
        return _with_derivatives(lambda *arrays: route(*arrays), portable)(*inputs)
    return route(*inputs)
