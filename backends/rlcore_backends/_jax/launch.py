"""Putting a primitive into a JAX program, as a call of its kernel or as its portable definition."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

import rlcore_kernels

from .._base import Backend
from .._cuda import prepare
from .._primitive import Primitive
from .._types import Array, Arrays, Options, Specs
from . import cpu, cuda, private
from .promotion import default_promotion
from .sharding import is_partitioned_by_xla, varying_like

#: Up to this many elements, XLA's own loop for a fusible primitive finishes before a callback to a
#: kernel would have started.
MAX_FUSED_ELEMENTS = {"cpu": 1 << 13, "cuda": 1 << 21}


def _with_derivatives(compute: Callable[..., Arrays], portable: Callable[..., Arrays]) -> Any:
    """Return `compute`, with the derivatives of `portable` at every order."""
    function = jax.custom_jvp(compute)
    function.defjvp(functools.partial(jax.jvp, portable))
    return function


def _kernel_call(
    be: Backend, platform: str, primitive: Primitive, inputs: Arrays, specs: Specs, options: Options
) -> Callable[..., Arrays] | None:
    """Return a JAX function that runs the kernel for `platform`, whose outputs are like `specs`.

    Return None if there is no such kernel, or if the portable definition would be faster.
    """
    size = max(inputs[0].size, math.prod(specs[0][0]))
    if size <= (MAX_FUSED_ELEMENTS[platform] if primitive.fusible else 0):
        return None
    if primitive.plain_gather and platform == "cuda":
        return None
    if (kernel := rlcore_kernels.find(primitive.name, platform)) is None:
        return None
    overwrites, outputs = primitive.outputs is None, list(specs)
    if platform == "cpu":
        has_half_precision = any(x.dtype.itemsize == 2 for x in inputs)
        call = cpu.callback(kernel, len(specs[0][0]), overwrites, has_half_precision, options)
    else:
        # A running program cannot switch to the portable definition. So the kernel is compiled now,
        # while the program is being traced, to see whether it fails.
        arrays = [(x.shape, x.dtype) for x in inputs] + ([] if overwrites else outputs)
        if (prepared := prepare(be, primitive, kernel, arrays, options)) is None:
            return None
        call = cuda.callback(prepared, len(specs[0][0]), overwrites)
        outputs += prepared.scratch
    callback = private.buffer_callback(
        call,
        tuple(jax.ShapeDtypeStruct(*spec) for spec in outputs),
        input_output_aliases={0: 0} if overwrites else {},
        # Under vmap, an input that is only read need not be copied for each item of the batch.
        vmap_method="broadcast_all" if overwrites else "expand_dims",
    )
    return lambda *arrays: tuple(varying_like(x, arrays) for x in callback(*arrays)[: len(specs)])


def _platforms() -> dict[str, str]:
    """Map each platform that XLA may compile the program for to the platform of its kernels."""
    return {"cpu": "cpu", "cuda": "cuda"} if jax.default_backend() == "gpu" else {"cpu": "cpu"}


def launch(be: Backend, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    """Return a primitive's outputs, from a kernel where there is one and it pays."""

    def portable(*arrays: Array) -> Arrays:
        with default_promotion():
            return tuple(primitive.portable(be, *arrays, **options))

    if not primitive.differentiable:
        inputs = jax.lax.stop_gradient(inputs)
    if not be.kernels or primitive.eager_only or private.buffer_callback is None:
        return portable(*inputs)
    if any(map(is_partitioned_by_xla, inputs)):
        return portable(*inputs)
    specs: Specs = [(inputs[0].shape, inputs[0].dtype)]
    if primitive.outputs is not None:
        specs = primitive.outputs(be, *inputs, **options)
    calls = {
        xla_platform: call
        for xla_platform, platform in _platforms().items()
        if (call := _kernel_call(be, platform, primitive, inputs, specs, options))
    }
    if not calls:
        return portable(*inputs)
    if jax.default_backend() == "cpu":
        compute = calls["cpu"]
    else:
        # Where this call runs is known only once XLA compiles it. Without the `jit`, an eager call
        # would take the branch of JAX's default platform, wherever its inputs are.
        compute = jax.jit(functools.partial(jax.lax.platform_dependent, default=portable, **calls))
    if primitive.differentiable:
        return _with_derivatives(lambda *arrays: compute(*arrays), portable)(*inputs)
    return compute(*inputs)
