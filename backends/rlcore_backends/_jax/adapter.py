"""The `Backend` for JAX."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import Backend, Callback
from .._host_data import cast_quietly, read_host_data
from .._nodes import register_nodes_with
from .._numpy import dtype_name
from .._primitive import FirstOrder, Primitive
from .._types import Array, Arrays, DType, Options, Shape
from . import launch, private
from .autodiff import with_gradient
from .memory import zeros_on_huge_pages
from .private import Tracer
from .promotion import default_promotion, with_current_promotion
from .sharding import varying_like


@functools.cache
def _jitted(function: Callable[..., Any], static: tuple[str, ...], *donated: int) -> Any:
    """Return `function` under `jit`. Its backend and the keywords in `static` are constants."""

    @functools.wraps(function)
    def with_default_promotion(*args: Any, **options: Any) -> Any:
        with default_promotion():
            return function(*args, **options)

    return jax.jit(
        with_default_promotion, static_argnums=0, static_argnames=static, donate_argnums=donated
    )


class JaxBackend(Backend):
    __slots__ = ()

    name = "jax"
    compiles = donates = True

    def device_of(self, x: Array) -> Any:
        # JAX itself places what is traced, sharded or not committed to a device.
        if isinstance(x, Tracer) or not x.committed:
            return None
        return x.device if isinstance(x.device, jax.Device) else None

    def find_device(self, device: Any) -> Any:
        if device is None or isinstance(device, jax.Device):
            return device
        platform, _, number = str(device).partition(":")
        try:
            return jax.devices(platform)[int(number or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise ValueError(f"device must be one of {self.devices()}, got {device!r}") from error

    def devices(self) -> list[Any]:
        return list(dict.fromkeys(jax.devices("cpu") + jax.devices()))

    @property
    def platform(self) -> str:
        platform = jax.default_backend() if self.device is None else self.device.platform
        return "cuda" if platform == "gpu" else platform

    def gpu_numbers(self) -> list[int]:
        # XLA decides where a program runs only after it has been traced.
        return [device.local_hardware_id for device in jax.local_devices(backend="gpu")]

    def why_no_kernels(self) -> str | None:
        if self.kernels and private.buffer_callback is None:
            return private.NO_BUFFER_CALLBACK
        return super().why_no_kernels()

    @property
    def index(self) -> DType:
        return self.dtype("int64")

    def dtype_name(self, dtype: DType) -> str:
        return dtype_name(dtype if hasattr(dtype, "name") else jnp.dtype(dtype))

    def dtype(self, name: str) -> DType:
        return jax.dtypes.canonicalize_dtype(name)

    def is_weak(self, x: Array) -> bool:
        return x.ndim == 0 and x.weak_type

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def from_host(self, x: Array) -> Array:
        # Without x64, this narrows to 32 bits. It always copies, because JAX may read the array
        # after this has returned, when the caller may have overwritten `x`.
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if narrow.dtype != x.dtype and x.dtype.kind in "iu" and not np.array_equal(narrow, x):
            raise ValueError(
                f"{x.min()} to {x.max()} does not fit JAX's {narrow.dtype} without x64"
            )
        # Even under jit, make a real array, whose values can be checked. A transfer guard that
        # the user has set is meant for accidental transfers, which this is not.
        with jax.ensure_compile_time_eval(), jax.transfer_guard_host_to_device("allow"):
            return jnp.asarray(narrow) if self.device is None else self.move(narrow)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        if shape == () and self.device is None:  # outside `jit`, twice as fast as `jnp.full`
            return jnp.asarray(cast_quietly(np.asarray(value), dtype))
        return super().full(shape, value, dtype)

    def operand(self, x: Array) -> Array:
        return x.copy()  # jit takes NumPy arrays faster than they can be converted

    def to_host(self, x: Array) -> Array:
        return read_host_data(self.key_words(x))

    def move(self, x: Array) -> Array:
        return jax.device_put(x, self.device)

    def known(self, x: Array) -> Array | None:
        if isinstance(x, Tracer):
            x = private.concrete_value(x)
            if x is not None and not self.owns(x):  # `grad` was given a number or a NumPy array
                return read_host_data(x)
        on_host = x is not None and all(device.platform == "cpu" for device in x.devices())
        return self.to_host(x) if on_host else None

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        if self.kernels and self.device is None and self.platform == "cpu":
            return zeros_on_huge_pages(shape, dtype)
        return super().zeros(shape, dtype)

    def take(self, x: Array, rows: Array) -> Array:
        return x.at[rows].get(mode="clip", wrap_negative_indices=False)

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        return x.at[rows].set(values, wrap_negative_indices=False)

    def add_rows(self, x: Array, rows: Array, values: Array) -> Array:
        return x.at[rows].add(values, wrap_negative_indices=False)

    def true_places(self, flags: Array) -> None:
        return None

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        values, indices = jax.lax.top_k(x, k)
        return values, indices.astype(self.index)

    def sum_into_bins(self, x: Array, bins: Array, size: int) -> Array:
        if x.ndim > 1:
            return jax.vmap(functools.partial(self.sum_into_bins, size=size))(x, bins)
        return jax.ops.segment_sum(x, bins, size, mode="promise_in_bounds")

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return x.sum(-1, keepdims=keepdims)

    def after(self, x: Array, read: Array) -> Array:
        return jnp.where(read == -1, -1, x)  # `read` is never -1, but XLA cannot know that

    def scan(
        self,
        step: Callable[..., tuple[Array, Arrays]],
        carry: Array,
        *inputs: Array,
        reverse: bool = False,
    ) -> tuple[Array, Arrays]:
        carry = jax.tree.map(lambda x: varying_like(x, inputs), carry)
        return jax.lax.scan(lambda state, xs: step(state, *xs), carry, inputs, reverse=reverse)

    def scan_tiles(
        self, step: Callable[..., tuple[Any, Arrays]], carry: Any, *inputs: Array, size: int
    ) -> tuple[Any, Arrays]:
        length = inputs[0].shape[0]
        if length <= size:
            return step(carry, *inputs)

        def advance(start: Any, state: Any, size: int = size) -> Any:
            tiles = [jax.lax.dynamic_slice_in_dim(x, start, size) for x in inputs]
            carry, outputs = step(state[0], *tiles)
            pairs = zip(state[1], outputs, strict=True)
            return carry, tuple(jax.lax.dynamic_update_slice_in_dim(*x, start, 0) for x in pairs)

        after = jax.eval_shape(lambda: step(carry, *[x[:size] for x in inputs]))
        state = carry, tuple(jnp.zeros((length, *x.shape[1:]), x.dtype) for x in after[1])
        state = jax.tree.map(lambda x, like: varying_like(x, (like,)), state, after)
        state = jax.lax.fori_loop(0, length // size, lambda i, x: advance(i * size, x), state)
        return advance(length - rest, state, rest) if (rest := length % size) else state

    def while_loop(
        self,
        condition: Callable[[Any], Array],
        step: Callable[[Any], Any],
        carry: Any,
        reads: Arrays = (),
    ) -> Any:
        if not self.is_tracing():  # `lax.while_loop` would compile `step` anew in every call
            return super().while_loop(condition, step, carry)
        sources = (*jax.tree.leaves(carry), *reads)

        def as_carry(tree: Any) -> Any:
            return jax.tree.map(lambda x: varying_like(jax.lax.stop_gradient(x), sources), tree)

        return jax.lax.while_loop(condition, lambda x: as_carry(step(x)), as_carry(carry))

    def when(
        self, condition: Array, function: Callable[..., Arrays], operands: Arrays, otherwise: Arrays
    ) -> Arrays:
        def varying(results: Arrays) -> Arrays:
            return tuple(varying_like(x, (condition, *operands)) for x in results)

        return jax.lax.cond(
            condition, lambda *x: varying(function(*x)), lambda *_: varying(otherwise), *operands
        )

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return jax.checkpoint(function)

    def callback(self, function: Callable[..., Array]) -> Callback:
        return Callback(with_current_promotion(function))

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def layer_matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, preferred_element_type=jnp.result_type(a, b, jnp.float32))

    def erf(self, x: Array) -> Array:
        return jax.lax.erf(x)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def global_key(self) -> Array:
        raise TypeError("rng is None, but JAX has no global generator; pass a key")

    def key_words(self, key: Array) -> Array:
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(key) if typed else key

    def scope(self) -> AbstractContextManager[Any]:
        return default_promotion()

    def with_settings(self, function: Callable[[], Any]) -> Callable[[], Any]:
        x64 = private.current_setting("enable_x64")
        device = private.current_setting("default_device")

        def run() -> Any:
            with jax.enable_x64(x64), jax.default_device(device):
                return function()

        return run

    is_tracing = staticmethod(private.is_tracing)

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        return _jitted(function, tuple(static))(self.on(None, self.kernels), *args, **static)

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        return _jitted(function, tuple(static), 1)(self.on(None, self.kernels), *args, **static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        return launch.launch(self, primitive, inputs, options)

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        # Under shard_map, a gradient differs between devices wherever any input does, and each
        # input must have the same type as its gradient.
        inputs = tuple(varying_like(x, inputs) for x in inputs)
        return with_gradient(self, rule, tuple(options.items()))(*inputs)


ADAPTER = JaxBackend(jnp)

register_nodes_with(
    lambda cls: jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
)
