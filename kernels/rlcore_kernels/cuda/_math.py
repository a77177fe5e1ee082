"""Scalar functions of device code.

A Python float would make a float32 kernel compute in float64, so constants are float32, which
float64 operands widen. Where a function has two bodies, the first is what numba's simulator runs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ._jit import Jitted, carray, cuda, device, overload

ZERO, HALF, ONE, INF, NAN = map(np.float32, (0, 0.5, 1, np.inf, np.nan))

_FLOAT16_SCALE = np.float32(2.0**112)  # between the exponent biases of float16 and float32


def _compiled_as(body: Jitted) -> Callable[[Jitted], Jitted]:
    def declare(simulated: Jitted) -> Jitted:
        overload(simulated, strict=False)(lambda *types: body)
        return simulated

    return declare


def _by_dtype(default: Jitted, **bodies: Jitted) -> Jitted:
    """Return a function whose body depends on what its first argument points to."""

    def choose(*arguments: Any) -> Jitted:
        return bodies.get(arguments[0].dtype.name, default)

    def function(*arguments: Any) -> Any:
        return choose(*arguments)(*arguments)

    overload(function, strict=False)(choose)
    return function


@_compiled_as(lambda x: math.exp(x))
def exp(x: Any) -> Any:
    return np.exp(x)


@_compiled_as(lambda x: math.log(x))
def log(x: Any) -> Any:
    return np.log(x)


@_compiled_as(lambda x: math.log1p(x))
def log1p(x: Any) -> Any:
    return np.log1p(x)


@_compiled_as(lambda x: math.sqrt(x))
def sqrt(x: Any) -> Any:
    return np.sqrt(x)


@_compiled_as(lambda a, b: cuda.libdevice.fmul_rn(a, b))
def product(a: Any, b: Any) -> Any:
    """Multiply float32 numbers, with a rounding that the compiler may not fuse away."""
    return a * b


@_compiled_as(lambda x: np.int64(np.uint32(x)))
def word(x: Any) -> Any:
    """Return the low 32 bits. numba turns a mix of signed and unsigned integers into floats."""
    return int(x) & 0xFFFFFFFF


@device
def _atomic_max(array: Any, i: int, value: Any) -> Any:
    return cuda.atomic.max(array, i, value)


@_compiled_as(lambda x, i, value: _atomic_max(carray(x, i + 1), i, value))
def atomic_max(x: Any, i: int, value: Any) -> Any:
    return _atomic_max(x, i, value)


@device
def bits_of(x: Any) -> Any:
    return word(np.float32(x).view(np.uint32))


@device
def _from_bits(bits: Any) -> Any:
    return np.uint32(word(bits)).view(np.float32)


@device
def _widen_float16(half: Any) -> Any:
    size = (half & 0x7FFF) << 13
    value = _from_bits(size) * _FLOAT16_SCALE if size < 31 << 23 else _from_bits(size | 255 << 23)
    return -value if half & 0x8000 else value


@device
def _drop_bits(bits: Any, count: int) -> Any:
    """Shift right, rounding to nearest and ties to even."""
    return (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count


@device
def _narrow_float16(x: Any) -> Any:
    size = bits_of(x) & 0x7FFFFFFF
    if size < 113 << 23:  # adding 0.5 leaves a subnormal's rounded significand in the lowest bits
        half = bits_of(_from_bits(size) + HALF) - (126 << 23)
    else:
        half = min(_drop_bits(size - (112 << 23), 13), 0x7C00)
    return half | (bits_of(x) >> 16 & 0x8000) if x == x else 0x7FFF


def _store(x: Any, i: int, value: Any) -> None:
    x[i] = value


def _store_float16(x: Any, i: int, value: Any) -> None:
    x[i] = _narrow_float16(value)


def _store_bfloat16(x: Any, i: int, value: Any) -> None:
    x[i] = np.int16(np.uint16(_drop_bits(bits_of(value), 16) if value == value else 0x7FFF))


# Half precision, which comes as 16-bit integers, is computed in float32.
load = _by_dtype(
    lambda x, i: x[i],
    uint16=lambda x, i: _widen_float16(word(x[i])),
    int16=lambda x, i: _from_bits(word(x[i]) << 16),
)
store = _by_dtype(_store, uint16=_store_float16, int16=_store_bfloat16)
#: ``real(x, value)`` converts a number to the precision in which the array `x` is computed.
real = _by_dtype(lambda x, value: np.float32(value), float64=lambda x, value: np.float64(value))


@device
def larger(a: Any, b: Any) -> Any:
    """Return the larger, or `b` if either is NaN."""
    return a if a > b else b


@device
def clip(x: Any, limit: Any) -> Any:
    """Clip to plus or minus `limit`, keeping NaN."""
    return limit if x > limit else -limit if x < -limit else x
