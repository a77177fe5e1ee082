"""Turning what callers pass into arrays and numbers, or into errors that name the argument.

Shapes and dtypes are always checked. Values are checked only where they are known, which means on
the host and not traced: `be.known(x)` gives them as a NumPy array, and otherwise None.

Host data is a NumPy array, a list or a Python scalar. Every backend takes it beside its own arrays.
"""

import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, DType, Shape, adapter_of, resolve, trees

_KINDS = {
    "bool": "bool",
    **dict.fromkeys(("int8", "int16", "int32", "int64"), "integer"),
    **dict.fromkeys(("uint8", "uint16", "uint32", "uint64"), "integer"),
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float"),
}
_PLAIN_NUMBERS = (int, float, np.integer, np.floating)
_LARGE_ARRAY = 1 << 13
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def kind(be: Backend, x: Array) -> str | None:
    """Return "bool", "integer" or "float", or None for any other dtype."""
    return _KINDS.get(be.dtype_name(x.dtype))


def dtype_name(dtype: Any, argument: str = "dtype") -> str:
    """Return the name of a dtype that a caller gave as text, or as any library's object."""
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    if name not in _KINDS:
        raise TypeError(f"{argument} must be one of {', '.join(_KINDS)}, got {dtype!r}")
    return name


def array(be: Backend, name: str, x: Any, dtype: DType = None) -> Array:
    """Return `x` as an array of real numbers on `be`."""
    owned = be.owns(x)
    if owned and dtype is not None and x.dtype == dtype:
        return x
    if owned and kind(be, x) is None:
        raise TypeError(f"{name} must hold real numbers, got dtype {x.dtype}")
    try:
        return be.asarray(x, dtype)
    except TypeError as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def array_without_moving(be: Backend, name: str, x: Any) -> tuple[Backend, Array]:
    """Return the backend that holds `x`, which is NumPy for host data, and `x` as its array.

    `x` keeps its dtype. That may be float64, which must not reach a device that lacks it.
    """
    holder = be if be.owns(x) or be.traces_numpy() else HOST
    return holder, array(holder, name, x)


def _dtype_deciders(be: Backend, values: Any) -> list[Array]:
    """Return the values whose dtypes decide a call's dtype, which are the arrays of `be`.

    JAX's weakly typed scalars count only if there are no others.
    """
    arrays = [x for x in values if x is not None and be.owns(x)]
    if len(arrays) < 2:
        return arrays
    return [x for x in arrays if not be.is_weak(x)] or arrays


def working_dtype(be: Backend, *values: Any) -> DType:
    """Return the dtype to compute in: float64 if an array of `be` has it, and otherwise float32."""
    if be.all_float32(values):
        return be.dtype("float32")
    names = [be.dtype_name(x.dtype) for x in _dtype_deciders(be, values)]
    if not names:  # scalars count only where no array does
        return be.dtype("float64" if any(be.is_double_scalar(x) for x in values) else "float32")
    return be.dtype("float64" if "float64" in names else "float32")


def result_dtype(be: Backend, *values: Any) -> DType:
    """Return the dtype of results that follow their inputs into half precision."""
    if be.all_float32(values):
        return be.dtype("float32")
    dtypes = [x.dtype for x in _dtype_deciders(be, values) if kind(be, x) == "float"]
    if dtypes and dtypes.count(dtypes[0]) == len(dtypes):
        return be.dtype(be.dtype_name(dtypes[0]))  # in this machine's byte order
    return working_dtype(be, *values)


def floats(be: Backend, **named: Any) -> list[Array]:
    """Return the arguments in their common working dtype."""
    if be.all_float32(values := named.values()):
        return list(values)
    dtype = working_dtype(be, *values)
    return [array(be, name, x, dtype) for name, x in named.items()]


def stored_floats(be: Backend, name: str, x: Any) -> Array:
    """Return a float array, leaving half precision alone: it may be too large to copy."""
    return array(be, name, x, result_dtype(be, x))


def integers(be: Backend, name: str, x: Any) -> Array:
    """Return an integer array on `be`. Floats are refused, not rounded."""
    holder, x = array_without_moving(be, name, x)
    if kind(holder, x) == "integer":
        return x if holder is be else array(be, name, x)
    if 0 in x.shape:  # an empty list has no dtype of its own
        return be.asarray(x, be.index)
    raise TypeError(f"{name} must hold integers, got dtype {x.dtype}; cast it")


def indices(be: Backend, name: str, x: Any, size: int, valid: Array = None) -> Array:
    """Return integers in `be.index`, which should lie in ``range(size)`` wherever `valid` holds."""
    is_index = be.owns(x) and x.dtype == be.index
    x = x if is_index else integers(be, name, x)
    values = be.known(x)
    known_valid = values if valid is None else be.known(valid)
    if values is not None and known_valid is not None:
        inside = values.astype(np.uint64) < size  # a negative one wraps round to a huge one
        good = inside if valid is None else inside | ~known_valid
        require(name, values, good, f"in [0, {size})")
    return x if is_index else be.asarray(x, be.index)


def flags(be: Backend, name: str, x: Any, valid: Array = None) -> Array:
    """Return booleans, given booleans or zeros and ones. Only the `valid` entries are checked."""
    if be.owns(x) and x.dtype == be.xp.bool:
        return x
    holder, x = array_without_moving(be, name, x)
    if kind(holder, x) != "bool":
        if (values := holder.known(x)) is not None:
            good = (values == 0) | (values == 1)
            require_where(be, valid, name, values, good, "boolean, or 0 and 1")
        with holder.scope():
            x = x != 0
    return be.asarray(x)


def require_where(
    be: Backend, valid: Array, name: str, values: Array, good: Array, expected: str
) -> None:
    """Like `require`, for the `valid` entries, or for all if `valid` has another shape."""
    if valid is None or valid.shape != values.shape:
        require(name, values, good, expected)
    elif (known_valid := be.known(valid)) is not None:
        require(name, values, good | ~known_valid, expected)


def require(name: str, values: Array, good: Array, expected: str) -> None:
    """Raise unless all of the host array `good` is true, quoting the first offending value."""
    if np.count_nonzero(good) != good.size:
        place = tuple(np.argwhere(~good)[0].tolist())
        at = f" at {list(place)}" if place else ""
        raise ValueError(f"{name} must be {expected}, got {values[place]!s}{at}")


def _range_in_words(low: float, high: float, positive: bool) -> str:
    if high < math.inf:
        return f"in {'(' if positive else '['}{low:g}, {high:g}]"
    if low == -math.inf:
        return "a number"
    return "positive" if positive else f"at least {low:g}"


def number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, positive: bool = False
) -> float:
    """Return a plain number in a closed interval, or above 0 if `positive`."""
    if not isinstance(value, _PLAIN_NUMBERS):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if value is True and high != 1:  # True is a probability of 1, but not an amount
        raise TypeError(f"{name} must be a number, got True; give its value")
    if not low <= value <= high or (positive and value == 0):
        raise ValueError(f"{name} must be {_range_in_words(low, high, positive)}, got {value}")
    return float(value)


def refuse_bool(name: str, value: Any) -> None:
    """Raise for a bool. A caller who passes ``clip=False`` means no clip, not a clip at 0."""
    if type(value) is float:
        return
    be = adapter_of(value)
    if isinstance(value, bool) or (be is not None and kind(be, value) == "bool"):
        raise TypeError(f"{name} must be a number, got {value!r:.40}; False would not turn it off")


def setting(
    be: Backend,
    name: str,
    value: Any,
    dtype: DType,
    low: float = 0,
    high: float = math.inf,
    *,
    positive: bool = False,
    shape: Shape | None = (),
    allow_bool: bool = True,
) -> Array:
    """Return a hyperparameter, which may be traced, as a scalar array or one of `shape`.

    Entries that are out of range and cannot be checked become NaN. A `shape` of None admits any.
    """
    if type(value) is float and low < value < high and abs(value) <= _FLOAT32_MAX:
        return be.full((), value, dtype)
    if not allow_bool:
        refuse_bool(name, value)
    if isinstance(value, np.bool_):
        value = bool(value)
    if isinstance(value, _PLAIN_NUMBERS):
        value = number(name, value, low, high, positive=positive)
        if abs(value) > _FLOAT32_MAX and be.dtype_name(dtype) != "float64":
            value = math.copysign(math.inf, value)  # Torch would refuse to round it
        return be.full((), value, dtype)
    x = array(be, name, value, dtype)
    if shape is not None:
        x = scalar_or_broadcast(be, name, x, shape)
    return in_range(be, name, x, low, high, positive=positive)


def in_range(
    be: Backend,
    name: str,
    x: Array,
    low: float,
    high: float,
    *,
    positive: bool = False,
    valid: Array = None,
) -> Array:
    """Check the range of the `valid` entries of `x`, as `number` does.

    Where the values are not known, entries that are out of range become NaN instead of raising.
    """

    def is_good(values: Array) -> Array:
        high_enough = (values > low) if positive else (values >= low)
        return high_enough if high == math.inf else high_enough & (values <= high)

    if (known := be.known(x)) is None or (valid is not None and be.known(valid) is None):
        with be.scope():
            return be.xp.where(is_good(x), x, math.nan)
    # On a large array, the extremes are found several times as fast as all entries are compared.
    if known.size < _LARGE_ARRAY or not (is_good(known.min()) and is_good(known.max())):
        require_where(be, valid, name, known, is_good(known), _range_in_words(low, high, positive))
    return x


def axis(name: str, value: Any, ndim: int) -> int:
    """Return the index of one of `ndim` axes, counted from the first."""
    index = count(name, value, -ndim)
    if index >= ndim:
        raise ValueError(f"{name} must be below {ndim}, the number of axes, got {index}")
    return index % ndim


def count(name: str, value: Any, least: int = 1) -> int:
    """Return a Python int of at least `least`, given a Python or NumPy integer."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:  # a NumPy integer under torch.compile
        value = resolve(value).constant_integers(value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, got {value!r:.40}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def dimensions(name: str, value: Any) -> Shape:
    """Return a shape, given a sequence of sizes or a single one."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = resolve(value).constant_integers(value)
    sizes = value if isinstance(value, (tuple, list)) else (value,)
    return tuple([count(f"each size in {name}", size, 0) for size in sizes]) if sizes else ()


def switch(name: str, value: Any) -> bool:
    """Return an option that is on or off, given a bool, 0 or 1, or None for off."""
    if value is True or value is False:
        return value
    if value is None:
        return False
    plain, be = value, adapter_of(value)
    if be is not None and value.ndim == 0 and kind(be, value):
        try:
            plain = float(value)
        except TypeError:  # JAX is tracing it
            raise TypeError(f"{name} must be a constant, not traced; make it static") from None
    if not isinstance(plain, int | float) or plain not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(plain)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function or module, got {value!r:.60}")
    return value


def path(name: str, value: Any) -> Path:
    """Return an absolute path, which stays right if the working directory changes."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r:.60}")
    return Path(value).absolute()


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def has_shape(name: str, x: Array, shape: Shape, reason: str = "") -> Array:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}{reason}, got {tuple(x.shape)}")
    return x


def scalar_or_shape(name: str, x: Array, shape: Shape) -> Array:
    if x.shape == shape or x.ndim == 0:
        return x
    return has_shape(name, x, shape, " or be a scalar" if shape else "")


def broadcast(
    be: Backend, name: str, x: Array, shape: Shape, reason: str = "", *, exact: int = 0
) -> Array:
    """Return `x` in `shape`. It must have that rank, and may have 1 where `shape` has more.

    The last `exact` axes hold classes, for which a length of 1 is a mistake.
    """
    if x.shape == shape:
        return x
    free = len(shape) - exact
    if x.ndim != len(shape) or any(
        own != wanted and (own != 1 or axis >= free)
        for axis, (own, wanted) in enumerate(zip(x.shape, shape, strict=True))
    ):
        has_shape(name, x, shape, reason)
    with be.scope():
        return be.xp.broadcast_to(x, tuple(shape))


def scalar_or_broadcast(be: Backend, name: str, x: Array, shape: Shape) -> Array:
    if x.shape == shape or x.ndim == 0:
        return x
    return broadcast(be, name, x, shape, " or be a scalar" if shape else "")


def row_or_broadcast(be: Backend, name: str, x: Array, shape: Shape) -> Array:
    """Return one row of classes that serves the whole batch, or else `x` in `shape`."""
    return broadcast(be, name, x, shape[-1:] if x.ndim == 1 else shape, exact=1)


def like_first(be: Backend, exact: int = 0, /, **named: Array) -> list[Array]:
    """Return the arguments, `broadcast` to the shape of the first. Any other may be None."""
    arrays = list(named.values())
    shape = arrays[0].shape
    for i, name in enumerate(named):
        if arrays[i] is not None and arrays[i].shape != shape:
            reason = f" like {next(iter(named))}"
            arrays[i] = broadcast(be, name, arrays[i], shape, reason, exact=exact)
    return arrays


def both_ways(
    be: Backend, x: Array, name: str, other: Array, exact: int = 1
) -> tuple[Array, Array]:
    """Like `broadcast`, where either array may be the one with a 1. `name` is the other's."""
    free, shape = x.ndim - exact, tuple(x.shape)
    if other.ndim == x.ndim and other.shape != shape:
        shape = tuple([other.shape[i] if n == 1 and i < free else n for i, n in enumerate(shape)])
    return broadcast(be, "", x, shape), broadcast(be, name, other, shape, exact=exact)


def ends_with(name: str, x: Array, shape: Shape, reason: str) -> Array:
    """Check that `x` has `shape` after any number of leading axes."""
    if x.ndim < len(shape) or tuple(x.shape[x.ndim - len(shape) :]) != tuple(shape):
        raise ValueError(
            f"{name} must have a shape that ends in {tuple(shape)}, {reason}, got {tuple(x.shape)}"
        )
    return x


def classes(name: str, x: Array, axes: int = 1) -> Array:
    """Check that the last `axes` axes of `x` exist and are not empty."""
    if x.ndim < axes or 0 in tuple(x.shape)[-axes:]:
        which = "a last axis" if axes == 1 else f"{axes} last axes"
        raise ValueError(f"{name} must have {which} of at least one entry, got {tuple(x.shape)}")
    return x


def side_by_side(name: str, like: str, template: Any, *others: Any) -> list[tuple[Any, ...]]:
    """Return each leaf of the tree `template`, with what `others` hold in its place."""
    found: list[tuple[Any, ...]] = []
    try:
        trees.map(lambda *leaves: found.append(leaves), template, *others)
    except trees.MismatchError as error:
        raise ValueError(f"{name} must be a tree like {like}: {error}") from None
    return found


def is_list_of_numbers(node: Any) -> bool:
    """Say whether `node` is a list that stands for an array, and not for a branch of a tree."""
    if type(node) is not list or not node:
        return False
    return isinstance(node[0], int | float) or is_list_of_numbers(node[0])
