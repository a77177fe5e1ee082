"""Launching kernels on XLA's own buffers, from inside a compiled program."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rlcore_kernels

from ._base import Array, Arrays, Backend, DType, Options, Shape
from ._numpy import kernel_view
from ._primitive import Primitive

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # it is experimental, and the portable definitions can do without it
    buffer_callback = None

# XLA's own loop finishes this many elements of a fusible primitive before a callback has started.
FUSED_ELEMENTS = 1 << 13
_HUGE_PAGE = 1 << 21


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


def _with_derivatives(compute: Callable[..., Arrays], portable: Callable[..., Arrays]) -> Any:
    function = jax.custom_jvp(compute)
    function.defjvp(functools.partial(jax.jvp, portable))
    return function


def launch(be: Backend, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    def portable(*arrays: Array) -> Arrays:
        with jax.numpy_rank_promotion("allow"):
            return tuple(primitive.portable(be, *arrays, **options))

    if not primitive.differentiable:
        inputs = jax.lax.stop_gradient(inputs)
    overwrites = primitive.outputs is None
    if primitive.outputs is None:
        specs = [(inputs[0].shape, inputs[0].dtype)]
    else:
        specs = list(primitive.outputs(be, *inputs, **options))
    size = max(inputs[0].size, math.prod(specs[0][0]))
    wanted = be.kernels and buffer_callback and size > primitive.fusible * FUSED_ELEMENTS
    kernel = rlcore_kernels.find(primitive.name, "cpu") if wanted else None
    if kernel is None:
        return portable(*inputs)

    halves = any(x.dtype.itemsize == 2 for x in inputs)
    callback = buffer_callback(
        _callback(kernel, len(specs[0][0]), overwrites, halves, options),
        tuple(jax.ShapeDtypeStruct(*spec) for spec in specs),
        input_output_aliases={0: 0} if overwrites else {},
        vmap_method="broadcast_all" if overwrites else "expand_dims",
    )

    def on_cpu(*arrays: Array) -> Arrays:
        return tuple(varying_like(x, arrays) for x in callback(*arrays))

    compute: Callable[..., Arrays] = on_cpu
    if jax.default_backend() != "cpu":  # only lowering will tell where this call runs
        compute = functools.partial(jax.lax.platform_dependent, cpu=on_cpu, default=portable)
    if primitive.differentiable:
        return _with_derivatives(lambda *arrays: compute(*arrays), portable)(*inputs)
    return compute(*inputs)
