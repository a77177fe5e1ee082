"""The adapter interface, with defaults that need nothing beyond the Array API standard."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import rlcore_kernels

if TYPE_CHECKING:
    from ._primitive import FirstOrder, Primitive

Array = Any
DType = Any
Shape = tuple[int, ...]
Arrays = tuple[Array, ...]
Options = dict[str, Any]

DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
)  # fmt: skip


_PYTHON_NUMBERS = frozenset((bool, int, float))
_LOSSLESS = _PYTHON_NUMBERS | {np.ndarray, *np.sctypeDict.values()}
_SEQUENCES = frozenset((list, tuple))


def refuse_lossy_conversion(x: Any) -> None:
    """Raise if making one array of `x`, or of nested lists, would drop a mask or a gradient."""
    if isinstance(x, list | tuple | deque):
        if _LOSSLESS.issuperset(map(type, x)):
            return
        if _SEQUENCES.issuperset(map(type, x)):  # one call for all rows: much faster than one each
            refuse_lossy_conversion(list(chain.from_iterable(x)))
        else:
            for item in x:
                refuse_lossy_conversion(item)
    elif isinstance(x, np.ndarray):
        if hasattr(x, "mask") and np.ma.is_masked(x):
            raise TypeError(
                "a masked array's mask would be ignored; pass its data, with mask= for the legal "
                "actions or valid= for the steps that count (both are ~x.mask), or x.filled(value)"
            )
    elif getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            "a list of tensors would lose their gradients; join them with torch.stack, "
            "or detach them"
        )


def read_numbers(x: Any) -> Array:
    """Return a list, scalar or NumPy array as a plain NumPy array of real numbers."""
    if type(x) is not np.ndarray and type(x) not in _PYTHON_NUMBERS:
        refuse_lossy_conversion(x)
    try:
        array = np.asarray(x)
    except RuntimeError as error:  # from a tensor in a list, such as one that `vmap` has batched
        raise TypeError(f"cannot read its items ({error}); stack them into one array") from None
    if array.dtype.kind not in "biuf":
        if array.dtype.name == "bfloat16":
            return array.astype(np.float32)
        raise TypeError(f"cannot read {x!r:.60} as real numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@np.errstate(all="ignore")
def narrowed(x: Array, dtype: DType) -> Array:
    """Cast a NumPy array as the frameworks do, to infinity where a value is too large."""
    return x.astype(dtype, copy=False)


class Callback:
    """A user's function, which rlcore calls several times and then closes."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function

    def __call__(self, *arguments: Array) -> Array:
        return self.function(*arguments)

    def close(self) -> None:
        """Say that only a backward pass will call it again."""


class Backend:
    """An array library, with the device and the kernel setting of one call."""

    __slots__ = ("device", "kernels", "xp")

    #: Whether `run` compiles afresh for each new shape.
    compiles = False
    #: Whether `update` deletes the arrays that it consumes, so that only its result holds the data.
    donates = False
    #: Whether `jax.jit` and `torch.compile` take its arrays as arguments, as they do NumPy's.
    enters_compilers = False

    def __init__(self, xp: Any, device: Any = None, kernels: bool = True) -> None:
        self.xp, self.device, self.kernels = xp, device, kernels

    def on(self, device: Any, kernels: bool) -> Self:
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
        """Return the adapter for this library's arrays of the type of `x`: this, or a subclass."""
        return self

    # Devices

    def device_of(self, x: Array) -> Any:
        """Return the device that `x` ties a call to, or None if it ties it to none."""
        return x.device

    def find_device(self, device: Any) -> Any:
        """Return the library's object for the device that a user named."""
        return device

    def devices(self) -> list[Any]:
        return list(self.xp.__array_namespace_info__().devices())

    @property
    def platform(self) -> str | None:
        """The kind of kernel that can reach this device's memory, if any."""
        return None

    def gpu_number(self) -> int:
        """Return the number of the GPU that CUDA kernels are compiled for."""
        return 0

    def why_no_kernels(self) -> str | None:
        """Say what keeps every call on the portable path, or return None if kernels can load."""
        if not self.kernels:
            return "kernels are turned off (RLCORE_KERNELS or use_kernels)"
        if self.platform is None:
            return "no kernel reaches it"
        return rlcore_kernels.unavailable(self.platform)

    @property
    def wraps_host_memory(self) -> bool:
        """Whether `from_host` is free, so that NumPy may as well hold this backend's data."""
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

    def is_weak(self, x: Array) -> bool:
        """Say whether `x` is a Python scalar that a compiler has turned into an array."""
        return False

    def constant_integers(self, x: Array) -> Any:
        """Return a NumPy integer or vector, which a compiler may be tracing, as Python ints."""
        return x.tolist()

    def is_double_scalar(self, x: Any) -> bool:
        """Say whether `x` is no array, yet is what this library's float64 reductions give."""
        return False

    # Making and moving arrays

    def is_frozen(self, x: Array) -> bool:
        """Say whether `put` would refuse `x`, which must then be copied first."""
        return False

    def tied_storage(self, x: Array) -> int | None:
        """Return a number that tied parameters share, in a library that ties them by storage."""
        return None

    def traces_numpy(self) -> bool:
        """Say whether a compiler is tracing NumPy's calls too, so that NumPy can check nothing."""
        return False

    def owns(self, x: Any) -> bool:
        """Say whether `x` is an array of this library, as opposed to a guest such as a list."""
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.xp

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        """Return an array of this library, or a guest moved to it, as `dtype`."""
        if not self.owns(x):
            x = read_numbers(x)
            if dtype is not None and x.dtype == float:  # cast here, as some devices have no float64
                name = self.dtype_name(dtype)
                x = narrowed(x, "float32" if name == "bfloat16" else name)
            x = self.from_host(x)
        return x if dtype is None or x.dtype == dtype else self.xp.astype(x, dtype)

    def from_host(self, x: Array) -> Array:
        return self.xp.asarray(x, device=self.device)

    def adopt(self, x: Array) -> Array:
        """Like `from_host`, for a new contiguous array that nobody else holds."""
        return self.from_host(x)

    def operand(self, x: Array) -> Array:
        """Like `from_host`, for an array that only `run` or `update` will see."""
        return self.from_host(x)

    def to_host(self, x: Array) -> Array:
        """Return `x` as a NumPy array, detached, from any device. bfloat16 becomes float32."""
        return np.from_dlpack(self.xp.asarray(x, device=self.devices()[0]))

    def move(self, x: Array) -> Array:
        """Return an array of this library on this backend's device."""
        return self.xp.asarray(x, device=self.device)

    def known(self, x: Array) -> Array | None:
        """Return the values of `x` as a NumPy array, if they exist now and are on the host."""
        return self.to_host(x) if x.device == self.devices()[0] else None

    def arange(self, stop: int, dtype: DType = None) -> Array:
        return self.xp.arange(stop, dtype=dtype or self.index, device=self.device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        """Allocate long-lived storage."""
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    # What the standard lacks

    def take(self, x: Array, rows: Array) -> Array:
        """Return ``x[rows]`` for indices of any shape, all in range."""
        taken = self.xp.take(x, self.xp.reshape(rows, (-1,)), axis=0)
        return self.xp.reshape(taken, (*rows.shape, *x.shape[1:]))

    def take_along(self, x: Array, index: Array, axis: int) -> Array:
        """Return the standard's `take_along_axis`, for indices from 0 up to the axis's length."""
        return self.xp.take_along_axis(x, index, axis=axis)

    def take_last(self, x: Array, index: Array) -> Array:
        """Return one entry of each last axis. `index` is in range, and broadcasts with the rest."""
        return self.take_along(x, index[..., None], axis=-1)[..., 0]

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        """Return `x` after ``x[rows] = values``, consuming it where the library allows.

        `rows` is a vector of indices in range. Of duplicates, any one may win.
        """
        xp = self.xp
        if rows.shape[0] == 0:
            return x
        order, everywhere = xp.argsort(rows), self.arange(x.shape[0], rows.dtype)
        nearest = xp.searchsorted(xp.take(rows, order), everywhere)
        source = xp.take(order, xp.clip(nearest, max=rows.shape[0] - 1))
        written = xp.reshape(xp.take(rows, source) == everywhere, (-1,) + (1,) * (x.ndim - 1))
        return xp.where(written, xp.take(values, source, axis=0), x)

    def unstack(self, x: Array) -> Arrays:
        """Split along the first axis, with one step of autodiff for all the parts."""
        return self.xp.unstack(x)

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        """Sum along the last axis, without drift however long it is and however it is laid out."""
        # NumPy, which may stand behind this library, adds pairwise only along a contiguous axis.
        contiguous = self.xp.reshape(self.xp.reshape(x, (math.prod(x.shape),)), x.shape)
        return self.xp.sum(contiguous, axis=-1, keepdims=keepdims)

    def cumsum(self, x: Array, axis: int) -> Array:
        """Return running totals in the dtype of `x`."""
        return self.xp.cumulative_sum(x, axis=axis, dtype=x.dtype)

    def after(self, x: Array, read: Array) -> Array:
        """Return the integers `x`, making whatever uses them wait for `read`, a number >= 0.

        A compiler copies an array sooner than overwrite it while some read may be outstanding.
        """
        return x

    def scan(
        self,
        step: Callable[..., tuple[Array, Arrays]],
        carry: Array,
        *inputs: Array,
        reverse: bool = False,
    ) -> tuple[Array, Arrays]:
        """Run ``carry, outputs = step(carry, *inputs)`` along a first axis that has entries."""
        order = -1 if reverse else 1
        collected = []
        for entries in list(zip(*map(self.unstack, inputs), strict=True))[::order]:
            carry, outputs = step(carry, *entries)
            collected.append(outputs)
        return carry, tuple(self.xp.stack(x) for x in zip(*collected[::order], strict=True))

    def map(self, function: Callable[..., Arrays], *inputs: Array) -> Arrays:
        """Stack the results of `function` along a first axis that has entries, one at a time."""
        return self.scan(lambda _, *entries: (None, function(*entries)), None, *inputs)[1]

    def when(
        self, condition: Array, function: Callable[..., Arrays], operands: Arrays, otherwise: Arrays
    ) -> Arrays:
        """Return ``function(*operands)``, or `otherwise` if `condition` can be seen to be false."""
        known = self.known(condition)
        return function(*operands) if known is None or known else otherwise

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        """Return `function`, to be run again by the backward pass instead of saving anything."""
        return function

    def callback(self, function: Callable[..., Array]) -> Callback:
        """Prepare a user's `function` to be called inside `scope`, as if it were outside.

        Each process of a job may call it a different number of times, but at least once.
        """
        return Callback(function)

    def matmul(self, a: Array, b: Array) -> Array:
        """Multiply matrices in their own precision, whatever lower one is the current default."""
        return a @ b

    def erf(self, x: Array) -> Array:
        from ._numpy import HOST

        return self.from_host(HOST.erf(self.to_host(x)))

    def stop_gradient(self, x: Array) -> Array:
        return x

    def global_key(self) -> Array:
        """Draw a key from the library's global generator."""
        return np.random.randint(1 << 32, size=2, dtype=np.uint32)  # noqa: NPY002

    def generator_key(self, generator: Any) -> Array | None:
        """Draw a key from `generator` as a NumPy array, if it is one of this library's."""
        return None

    def key_words(self, key: Array) -> Array:
        """Return the plain array inside a key of the library's own key type."""
        return key

    # Running

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context for array code that is not inside `run`.

        It makes CuPy compute on the call's device, and JAX promote by its default rules. It turns
        Torch's errors about a DTensor into one that says what to pass.
        """
        return nullcontext()

    def with_settings(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Return `function` for another thread to call, under this one's library settings."""
        return function

    def is_tracing(self) -> bool:
        """Say whether this code runs once on behalf of many: under a compiler or `vmap`."""
        return False

    @np.errstate(all="ignore")  # NumPy may also stand behind a library that we do not know
    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        """Return ``function(self, *args, **static)``, where `args` are trees of arrays."""
        return function(self, *args, **static)

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        """Like `run`, for a function that consumes the first of `args`."""
        return self.run(function, args, static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        """Return a primitive's outputs, from a kernel if one applies."""
        return primitive.portable(self, *inputs, **options)

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        """Return the value of `rule`, to which the library's autodiff attaches its gradient."""
        return rule.value(self, *inputs, **options)
