"""Every private, experimental or unstable name of JAX that rlcore uses.

If a new version moves one, the calls that need it raise an error with the name and the version.
The exceptions are noted: rlcore can do without those names.
"""

from typing import Any

import jax

from .._private_names import PrivateNames
from .._types import Array

NAMES = PrivateNames(jax)

#: Calls Python on XLA's own buffers. If this is None, every primitive takes its portable path.
buffer_callback = NAMES.optional("jax.experimental.buffer_callback:buffer_callback")
NO_BUFFER_CALLBACK = "this JAX has no jax.experimental.buffer_callback to launch kernels with"

#: The class of the stand-ins for arrays that a function is given under a transform.
Tracer = NAMES.optional("jax.core:Tracer")
if Tracer is None:  # no call can do without it
    raise NAMES.error("jax.core.Tracer")

# JAX has one trace object for each active transform, and each links to the one around it.
_innermost_trace = NAMES.function("jax.extend.core:find_top_trace")
# The trace that stands for no transform at all.
_EvalTrace = NAMES.optional("jax._src.core:EvalTrace")
# Under the traces of `grad` and `jvp`, Python code still runs once for each real call. If these
# classes are renamed, `is_tracing` errs on the safe side and is true under them too.
_DIFFERENTIATING_TRACES = ("JVPTrace", "LinearizeTrace")


def is_tracing() -> bool:
    """Say whether any transform other than differentiation is active, such as `jit` or `vmap`."""
    trace = _innermost_trace(())
    while type(trace).__name__ in _DIFFERENTIATING_TRACES:
        try:
            trace = trace.parent_trace
        except AttributeError as error:
            raise NAMES.error(f"{type(trace).__name__}.parent_trace") from error
    if trace is None or type(trace).__name__ == "EvalTrace":
        return False
    if _EvalTrace is None:  # then `trace` may be that very class, under a new name
        raise NAMES.error("jax._src.core.EvalTrace")
    return True


def concrete_value(tracer: Array) -> Any:
    """Return the value behind a tracer, as there is under `grad`, or None, as under `jit`."""
    try:
        return tracer.to_concrete_value()
    except AttributeError as error:
        raise NAMES.error("jax.core.Tracer.to_concrete_value") from error


def varying_axes(x: Array) -> frozenset[Any]:
    """Return the mesh axes of `shard_map` along which `x` may differ between devices."""
    array_type = jax.typeof(x)
    try:
        return array_type.manual_axis_type.varying
    except AttributeError as error:
        raise NAMES.error("jax.typeof(x).manual_axis_type.varying") from error


def auto_axis_sizes(x: Array) -> list[int]:
    """Return the sizes of the mesh axes along which XLA decides by itself how to split `x`."""
    array_type = jax.typeof(x)
    try:
        mesh = array_type.sharding.mesh
        return [mesh.shape[axis] for axis in mesh.auto_axes]
    except AttributeError as error:
        raise NAMES.error("jax.typeof(x).sharding.mesh.auto_axes") from error


def current_setting(name: str) -> Any:
    """Return this thread's value of the setting that the context manager ``jax.<name>`` changes."""
    try:
        return getattr(jax, name).value
    except AttributeError as error:
        raise NAMES.error(f"jax.{name}.value") from error


def callback_stream(context: Any) -> int:
    """Return the address of XLA's CUDA stream, from the first argument of a `buffer_callback`."""
    try:
        return context.stream
    except AttributeError as error:
        raise NAMES.error("jax.experimental.buffer_callback.ExecutionContext.stream") from error
