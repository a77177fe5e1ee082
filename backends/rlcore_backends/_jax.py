"""JAX."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from . import _jax_launch
from ._base import Array, Arrays, Backend, Callback, DType, Options, Shape, narrowed, read_numbers
from ._nodes import add_registry
from ._numpy import dtype_name
from ._primitive import FirstOrder, Primitive

# Under these, Python code still runs once for each real call.
_EAGER_TRACES = ("EvalTrace", "JVPTrace", "LinearizeTrace")


@functools.cache
def _jitted(function: Callable[..., Any], static: tuple[str, ...], *donated: int) -> Any:
    @functools.wraps(function)
    def promoting(*args: Any, **options: Any) -> Any:
        with _jax_launch.default_promotion():
            return function(*args, **options)

    return jax.jit(promoting, static_argnums=0, static_argnames=static, donate_argnums=donated)


@functools.lru_cache(maxsize=256)
def _with_gradient(be: Backend, rule: FirstOrder, options: tuple[tuple[str, Any], ...]) -> Any:
    def guarded(function: Callable[..., Any], **extra: bool) -> Any:
        def refuse(*_: Any) -> None:
            raise rule.refusal()

        wrapped = jax.custom_jvp(
            lambda *arrays: be.run(function, arrays, {**dict(options), **extra})
        )
        wrapped.defjvp(refuse)
        return wrapped

    def forward(*inputs: Array) -> Any:
        result, *saved = guarded(rule.forward, save=True)(*inputs)
        return result, (inputs, saved)

    def backward(residuals: Any, cotangent: Array) -> Arrays:
        inputs, saved = residuals
        gradients = guarded(rule.backward)(cotangent, *inputs, *saved)
        return *gradients, *[None] * (len(inputs) - rule.variables)

    function = jax.custom_vjp(lambda *inputs: rule.value(be, *inputs, **dict(options)))
    function.defvjp(forward, backward)
    return function


class JaxBackend(Backend):
    __slots__ = ()

    name = "jax"
    compiles = donates = True

    def device_of(self, x: Array) -> Any:
        # JAX itself places what is traced, sharded or not committed to a device.
        if isinstance(x, jax.core.Tracer) or not x.committed:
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

    def gpu_number(self) -> int:
        device = self.device if self.device is not None else jax.local_devices()[0]
        return device.local_hardware_id or 0

    def why_no_kernels(self) -> str | None:
        if self.kernels and not _jax_launch.has_callbacks():
            return "this JAX has no jax.experimental.buffer_callback to launch kernels with"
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
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))  # a copy: JAX may read it later
        if narrow.dtype != x.dtype and x.dtype.kind in "iu" and not np.array_equal(narrow, x):
            raise ValueError(
                f"{x.min()} to {x.max()} does not fit JAX's {narrow.dtype} without x64"
            )
        # Its values stay known under jit. A guard against stray transfers is for the user's code.
        with jax.ensure_compile_time_eval(), jax.transfer_guard_host_to_device("allow"):
            return jnp.asarray(narrow) if self.device is None else self.move(narrow)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        if shape == () and self.device is None:  # outside `jit`, twice as fast as `jnp.full`
            return jnp.asarray(narrowed(np.asarray(value), dtype))
        return super().full(shape, value, dtype)

    def operand(self, x: Array) -> Array:
        return x.copy()  # jit takes NumPy arrays faster than they can be converted

    def to_host(self, x: Array) -> Array:
        return read_numbers(self.key_words(x))

    def move(self, x: Array) -> Array:
        return jax.device_put(x, self.device)

    def known(self, x: Array) -> Array | None:
        if isinstance(x, jax.core.Tracer):
            x = x.to_concrete_value()
            if x is not None and not self.owns(x):  # `grad` was given a number or a NumPy array
                return read_numbers(x)
        on_host = x is not None and all(device.platform == "cpu" for device in x.devices())
        return self.to_host(x) if on_host else None

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        if self.kernels and self.device is None and self.platform == "cpu":
            return _jax_launch.zeros_on_huge_pages(shape, dtype)
        return super().zeros(shape, dtype)

    def take(self, x: Array, rows: Array) -> Array:
        return x.at[rows].get(mode="clip", wrap_negative_indices=False)

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        return x.at[rows].set(values, wrap_negative_indices=False)

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return x.sum(-1, keepdims=keepdims)

    def after(self, x: Array, read: Array) -> Array:
        return jnp.where(read == -1, -1, x)

    def scan(
        self,
        step: Callable[..., tuple[Array, Arrays]],
        carry: Array,
        *inputs: Array,
        reverse: bool = False,
    ) -> tuple[Array, Arrays]:
        carry = jax.tree.map(lambda x: _jax_launch.varying_like(x, inputs), carry)
        return jax.lax.scan(lambda state, xs: step(state, *xs), carry, inputs, reverse=reverse)

    def when(
        self, condition: Array, function: Callable[..., Arrays], operands: Arrays, otherwise: Arrays
    ) -> Arrays:
        otherwise = tuple(_jax_launch.varying_like(x, operands) for x in otherwise)
        return jax.lax.cond(condition, function, lambda *_: otherwise, *operands)

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return jax.checkpoint(function)

    def callback(self, function: Callable[..., Array]) -> Callback:
        rank, dtype = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value

        def promoting_as_the_user_asked(*arguments: Array) -> Array:
            with jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
                return function(*arguments)

        return Callback(promoting_as_the_user_asked)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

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
        return _jax_launch.default_promotion()

    def with_settings(self, function: Callable[[], Any]) -> Callable[[], Any]:
        x64, device = jax.enable_x64.value, jax.default_device.value

        def run() -> Any:
            with jax.enable_x64(x64), jax.default_device(device):
                return function()

        return run

    def is_tracing(self) -> bool:
        trace = jax.extend.core.find_top_trace(())
        while trace is not None and type(trace).__name__ in _EAGER_TRACES:
            trace = getattr(trace, "parent_trace", None)
        return trace is not None

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        return _jitted(function, tuple(static))(self.on(None, self.kernels), *args, **static)

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        return _jitted(function, tuple(static), 1)(self.on(None, self.kernels), *args, **static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        return _jax_launch.launch(self, primitive, inputs, options)

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        # Under shard_map, a hand-written gradient varies wherever any input does.
        inputs = tuple(_jax_launch.varying_like(x, inputs) for x in inputs)
        return _with_gradient(self, rule, tuple(options.items()))(*inputs)


ADAPTER = JaxBackend(jnp)

add_registry(lambda cls: jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten))
