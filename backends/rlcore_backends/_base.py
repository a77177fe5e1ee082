"""The adapter interface, with defaults that need nothing beyond the Array API standard."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

import rlcore_kernels

from ._host_data import cast_quietly, read_host_data
from ._primitive import FirstOrder, Primitive
from ._types import DTYPE_NAMES, Array, Arrays, DType, Options, Shape


class Callback:
    """A user's function, such as a transducer's joiner, that one rlcore call runs several times."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function

    def __call__(self, *arguments: Array) -> Array:
        return self.function(*arguments)

    def close(self) -> None:
        """Mark the end of the forward pass. Only a backward pass may call the function again."""


class Backend:
    """An array library, with the device and the kernel setting of one call.

    This class serves any Array API library as it is. The other adapters are its subclasses.

    Attributes
    ----------
    xp
        The library's Array API namespace.
    device
        Where new arrays go. None leaves that to the library.
    kernels
        Whether primitives may run as kernels.
    """

    __slots__ = ("device", "kernels", "xp")

    #: Whether `run` compiles afresh for each new shape.
    compiles = False
    #: Whether `update` makes the arrays of its first argument unusable, as JAX's donation does.
    donates = False
    #: Whether this library's arrays can be passed to both `jax.jit` and `torch.compile`.
    enters_compilers = False

    def __init__(self, xp: Any, device: Any = None, kernels: bool = True) -> None:
        self.xp, self.device, self.kernels = xp, device, kernels

    def on(self, device: Any, kernels: bool) -> Self:
        """Return the backend of the same library for this device and kernel setting."""
        return type(self)(self.xp, device, kernels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.xp, self.device, self.kernels

    @property
    def name(self) -> str:
        return str(self.xp.__name__)

    def for_array(self, x: Array) -> Backend:
        """Return this adapter, or a special one if `x` is of an array subclass that needs it."""
        return self

    # Devices

    def device_of(self, x: Array) -> Any:
        """Return the device on which a call with `x` must run, or None if any will do."""
        return x.device

    def find_device(self, device: Any) -> Any:
        """Return the library's object for the device that a user named."""
        return device

    def devices(self) -> list[Any]:
        return list(self.xp.__array_namespace_info__().devices())

    @property
    def platform(self) -> str | None:
        """The kind of device, if known. There are kernels for "cpu" and for "cuda"."""
        return None

    def gpu_numbers(self) -> list[int]:
        """Return the numbers of the GPUs on which a call may come to launch a CUDA kernel."""
        return []

    def why_no_kernels(self) -> str | None:
        """Say what keeps every call on the portable path, or return None if kernels can load."""
        if not self.kernels:
            return "kernels are turned off (RLCORE_KERNELS or use_kernels)"
        if self.platform is None:
            return "no kernel reaches it"
        return rlcore_kernels.unavailable(self.platform)

    @property
    def wraps_host_memory(self) -> bool:
        """Whether `from_host` shares a NumPy array's memory, so that converting costs nothing."""
        return False

    # Types

    @property
    def index(self) -> DType:
        """The library's default integer type."""
        return self.xp.__array_namespace_info__().default_dtypes(device=self.device)["indexing"]

    def dtype_name(self, dtype: DType) -> str:
        """Return a name from `DTYPE_NAMES`, or some other text for any other dtype."""
        names = (n for n in DTYPE_NAMES if hasattr(self.xp, n) and getattr(self.xp, n) == dtype)
        return next(names, str(dtype))

    def dtype(self, name: str) -> DType:
        """Return the dtype of that name, or the narrower one that the library uses in its place."""
        return getattr(self.xp, name)

    def all_float32(self, values: Iterable[Any]) -> bool:
        """Say whether each of `values` is a float32 array of this library, as it usually is."""
        return all(self.owns(x) and self.dtype_name(x.dtype) == "float32" for x in values)

    def is_weak(self, x: Array) -> bool:
        """Say whether `x` is a Python scalar that a compiler has turned into an array."""
        return False

    def constant_integers(self, x: Array) -> Any:
        """Return a NumPy integer or vector, which a compiler may be tracing, as Python ints."""
        return x.tolist()

    def is_double_scalar(self, x: Any) -> bool:
        """Say whether `x` is a float64 scalar of this library, such as `np.sum` returns."""
        return False

    # Making and moving arrays

    def is_frozen(self, x: Array) -> bool:
        """Say whether `x` is read-only, so that it must be copied before `put`."""
        return False

    def tied_storage(self, x: Array) -> int | None:
        """Return the address of `x`, if the library ties weights by sharing memory, or None."""
        return None

    def traces_numpy(self) -> bool:
        """Say whether a compiler is tracing NumPy calls too, so that their values are unknown."""
        return False

    def owns(self, x: Any) -> bool:
        """Say whether `x` is an array of this library, and not host data such as a list."""
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.xp

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        """Return `x`, which is this library's array or host data, as an array of `dtype`."""
        if not self.owns(x):
            x = read_host_data(x)
            if dtype is not None and x.dtype == float:  # cast here, as some devices have no float64
                name = self.dtype_name(dtype)
                x = cast_quietly(x, "float32" if name == "bfloat16" else name)
            x = self.from_host(x)
        return x if dtype is None or x.dtype == dtype else self.xp.astype(x, dtype)

    def from_host(self, x: Array) -> Array:
        """Return a NumPy array as this library's, on this device. It may share memory."""
        return self.xp.asarray(x, device=self.device)

    def adopt(self, x: Array) -> Array:
        """Like `from_host` but faster, for a new contiguous array that nobody else holds."""
        return self.from_host(x)

    def operand(self, x: Array) -> Array:
        """Like `from_host` but faster, for an array that is only passed to `run` or `update`."""
        return self.from_host(x)

    def to_host(self, x: Array) -> Array:
        """Return `x` as a NumPy array, detached, from any device. bfloat16 becomes float32."""
        return np.from_dlpack(self.xp.asarray(x, device=self.devices()[0]))

    def move(self, x: Array) -> Array:
        """Return an array of this library on this backend's device."""
        return self.xp.asarray(x, device=self.device)

    def known(self, x: Array) -> Array | None:
        """Return `x` as a NumPy array for checking its values, or None if they are not at hand.

        They are not while `x` is being traced, nor on a GPU, where reading them would wait for it.
        """
        return self.to_host(x) if x.device == self.devices()[0] else None

    def arange(self, stop: int, dtype: DType = None) -> Array:
        return self.xp.arange(stop, dtype=dtype or self.index, device=self.device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        """Like `full` with 0, laid out for long-lived storage such as a replay buffer's."""
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    # What the standard lacks

    def reshape(self, x: Array, shape: Shape) -> Array:
        """Return the standard's `reshape`, without the wrappers that cost more than it does."""
        return self.xp.reshape(x, shape)

    def take(self, x: Array, rows: Array) -> Array:
        """Return ``x[rows]`` for indices of any shape, all in range."""
        taken = self.xp.take(x, self.xp.reshape(rows, (-1,)), axis=0)
        return self.xp.reshape(taken, (*rows.shape, *x.shape[1:]))

    def take_along(self, x: Array, index: Array, axis: int) -> Array:
        """Return the standard's `take_along_axis`, for indices from 0 up to the axis's length."""
        return self.xp.take_along_axis(x, index, axis=axis)

    def take_last(self, x: Array, index: Array) -> Array:
        """Return ``x[..., i]`` with one `i` per row, from an `index` in range that broadcasts."""
        return self.take_along(x, index[..., None], axis=-1)[..., 0]

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        """Return `x` after ``x[rows] = values``, which writes in place where the library can.

        The caller must not use `x` again. `rows` is a vector of indices in range. If an index is
        repeated, any one of its values may be stored.
        """
        xp = self.xp
        if rows.shape[0] == 0:
            return x
        # The standard cannot assign by index. So each row of `x` searches `rows` for its own
        # number, and takes the value that belongs to it if it is there.
        order, all_rows = xp.argsort(rows), self.arange(x.shape[0], rows.dtype)
        nearest = xp.searchsorted(xp.take(rows, order), all_rows)
        source = xp.take(order, xp.clip(nearest, max=rows.shape[0] - 1))
        written = xp.reshape(xp.take(rows, source) == all_rows, (-1,) + (1,) * (x.ndim - 1))
        return xp.where(written, xp.take(values, source, axis=0), x)

    def add_rows(self, x: Array, rows: Array, values: Array) -> Array:
        """Like `put` for matrices, but add `values` to those rows, as often as each is named."""
        is_named = self.arange(x.shape[0], rows.dtype)[:, None] == rows
        return x + self.xp.astype(is_named, x.dtype) @ values

    def true_places(self, flags: Array) -> Array | None:
        """Return where a vector is True, or None if no shape may depend on values here.

        On a GPU, this waits for the flags.
        """
        dynamic = self.xp.__array_namespace_info__().capabilities()["data-dependent shapes"]
        return self.xp.nonzero(flags)[0] if dynamic else None

    def strides(self, x: Array) -> Shape | None:
        """Return the strides of `x` in entries, or None if `restrided` cannot be applied to it."""
        return None

    def restrided(self, x: Array, shape: Shape, strides: Shape) -> Array:
        """Return a view of the memory from the first entry of `x` on. Autodiff does not see it."""
        raise NotImplementedError

    def count_below(self, increasing: Array, x: Array) -> Array:
        """Count the entries of a sorted vector that are below each entry of the vector `x`."""
        return self.xp.searchsorted(increasing, x)

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        """Return the `k` largest entries of each row of a matrix, largest first, and their indices.

        Ties go to the lower index. The index beside a value of -inf may be any that is in range,
        and a row with a NaN may give any of its entries.
        """
        order = self.xp.argsort(-x, axis=-1, stable=True)[:, :k]
        return self.take_along(x, order, axis=-1), order

    def sum_into_bins(self, x: Array, bins: Array, size: int) -> Array:
        """Add each entry of `x` to its own of `size` bins, for each row on the last axis.

        `bins` has the shape of `x`, and its indices are in range.
        """
        # The standard cannot add by index, so here each bin looks at each entry.
        is_own = bins[..., None, :] == self.arange(size, bins.dtype)[:, None]
        return self.xp.sum(self.xp.where(is_own, x[..., None, :], 0.0), axis=-1)

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        """Return the standard's `stack`, in the way that is fastest for many small arrays."""
        return self.xp.stack(arrays, axis=axis)

    def unstack(self, x: Array) -> Arrays:
        """Split along the first axis. Unlike indexing each part, this is one node for autodiff."""
        return self.xp.unstack(x)

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        """Sum along the last axis, with little rounding error at any length or memory layout."""
        # NumPy, which may stand behind this library, adds pairwise only along a contiguous axis.
        contiguous = self.xp.reshape(self.xp.reshape(x, (math.prod(x.shape),)), x.shape)
        return self.xp.sum(contiguous, axis=-1, keepdims=keepdims)

    def cumsum(self, x: Array, axis: int) -> Array:
        """Return running totals in the dtype of `x`."""
        return self.xp.cumulative_sum(x, axis=axis, dtype=x.dtype)

    def after(self, x: Array, read: Array) -> Array:
        """Return the integers `x` unchanged, but make a compiler compute `read` before them.

        `read` is a number >= 0 that was read from some array, and `x` are the indices of a later
        write to that array. Unless the write depends on the read, XLA cannot tell which comes
        first, and copies the whole array instead of writing in place.
        """
        return x

    def scan(
        self,
        step: Callable[..., tuple[Array, Arrays]],
        carry: Array,
        *inputs: Array,
        reverse: bool = False,
    ) -> tuple[Array, Arrays]:
        """Run ``carry, outputs = step(carry, *entries)`` along the first axis of `inputs`.

        Return the last carry and the stacked outputs. The first axis must not be empty.
        """
        order = -1 if reverse else 1
        collected = []
        for entries in list(zip(*map(self.unstack, inputs), strict=True))[::order]:
            carry, outputs = step(carry, *entries)
            collected.append(outputs)
        return carry, tuple(self.xp.stack(x) for x in zip(*collected[::order], strict=True))

    def map(self, function: Callable[..., Arrays], *inputs: Array) -> Arrays:
        """Like `scan` without a carry: call `function` on one entry at a time, and stack."""
        return self.scan(lambda _, *entries: (None, function(*entries)), None, *inputs)[1]

    def scan_tiles(
        self, step: Callable[..., tuple[Any, Arrays]], carry: Any, *inputs: Array, size: int
    ) -> tuple[Any, Arrays]:
        """Like `scan`, over tiles of `size` entries of the first axis. The last may be shorter.

        Each output of `step` has a row for each entry. It is written straight into the result, so
        that nothing is held twice.
        """
        length, results = inputs[0].shape[0], []
        if length <= size:
            return step(carry, *inputs)
        for start in range(0, length, size):
            stop = min(start + size, length)
            carry, tiles = step(carry, *[x[start:stop, ...] for x in inputs])
            if not start:
                results = [self.zeros((length, *x.shape[1:]), x.dtype) for x in tiles]
            rows = self.arange(stop - start) + start
            results = [self.put(x, rows, tile) for x, tile in zip(results, tiles, strict=True)]
        return carry, tuple(results)

    def while_loop(
        self,
        condition: Callable[[Any], Array],
        step: Callable[[Any], Any],
        carry: Any,
        reads: Arrays = (),
    ) -> Any:
        """Repeat ``carry = step(carry)`` while ``condition(carry)``, and return the last carry.

        `carry` is a tree of arrays that keep their shapes and dtypes, and `step` may `put` into
        them. No gradient passes through the loop. `reads` are the arrays that `step` takes from
        outside, if they may be split over devices. Outside a compiler, each turn waits for the
        device to give the condition.
        """
        while condition(carry):
            carry = step(carry)
        return carry

    def when(
        self, condition: Array, function: Callable[..., Arrays], operands: Arrays, otherwise: Arrays
    ) -> Arrays:
        """Return ``function(*operands)``, or skip it and return `otherwise` if not `condition`.

        This only saves work. Where the condition's value is not at hand, `function` may run anyway.
        """
        known = self.known(condition)
        return function(*operands) if known is None or known else otherwise

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        """Return `function` with gradient checkpointing: the backward pass runs it again."""
        return function

    def callback(self, function: Callable[..., Array]) -> Callback:
        """Prepare a user's `function` to be called inside `scope`, as if it were outside.

        In distributed training, each process must call it at least once. Beyond that, the number
        of calls may differ between processes.
        """
        return Callback(function)

    def matmul(self, a: Array, b: Array) -> Array:
        """Multiply matrices in the full precision of their dtype, despite TF32 or autocast."""
        return a @ b

    def layer_matmul(self, a: Array, b: Array) -> Array:
        """Multiply matrices as fast as a network's layer does, with TF32 if the user allows it.

        The factors may differ in dtype. The product is summed in float32 or wider, and keeps
        that dtype under autocast.
        """
        names = self.dtype_name(a.dtype), self.dtype_name(b.dtype)
        dtype = self.dtype("float64" if "float64" in names else "float32")
        return self.asarray(a, dtype) @ self.asarray(b, dtype)

    def erf(self, x: Array) -> Array:
        values = self.to_host(x)
        return self.from_host(np.asarray(np.frompyfunc(math.erf, 1, 1)(values), values.dtype))

    def stop_gradient(self, x: Array) -> Array:
        return x

    def stop_gradients(self, *arrays: Array) -> Sequence[Array]:
        return [self.stop_gradient(x) for x in arrays]

    def global_key(self) -> Array:
        """Draw a key from the library's global generator."""
        return np.random.randint(1 << 32, size=2, dtype=np.uint32)  # noqa: NPY002

    def generator_key(self, generator: Any) -> Array | None:
        """Draw a key from `generator` as a NumPy array, if it is one of this library's."""
        return None

    def key_words(self, key: Array) -> Array:
        """Return the uint32 array inside a typed key, such as one from `jax.random.key`."""
        return key

    # Running

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context for array code that is not inside `run`.

        It makes CuPy compute on the call's device, and JAX promote by its default rules. It turns
        Torch's errors about a DTensor into one that says what to pass.
        """
        return nullcontext()

    def with_settings(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Bind `function` to this thread's library settings, so that another can call it."""
        return function

    def is_tracing(self) -> bool:
        """Say whether a compiler or `vmap` is tracing the caller.

        One run of the Python code then stands for many calls, so it must have no side effects.
        """
        return False

    def is_capturing(self) -> bool:
        """Say whether a CUDA graph is recording this backend's work, to run it later and often."""
        return False

    @np.errstate(all="ignore")  # NumPy may also stand behind a library that we do not know
    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        """Return ``function(self, *args, **static)``, in the way that is fastest on this library.

        `args` are trees of arrays, and `static` holds hashable constants.
        """
        return function(self, *args, **static)

    def run_eagerly(
        self, function: Callable[..., Any], args: Sequence[Any], static: Options
    ) -> Any:
        """Like `run` but never compiled, so `function` may take any `args` and check values."""
        return function(self, *args, **static)

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        """Like `run`, for a function that may overwrite the arrays in the first of `args`."""
        return self.run(function, args, static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        """Return a primitive's outputs, from a kernel if one applies."""
        return primitive.portable(self, *inputs, **options)

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        """Return the value of `rule`, to which the library's autodiff attaches its gradient."""
        return rule.value(self, *inputs, **options)
