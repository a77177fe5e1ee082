"""Elementary functions on vectors.

libm's are scalar and twenty times slower. The float32 versions here are polynomials with a
relative error near 1e-7; float64 goes to libm lane by lane.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from .. import private
from ._jit import Jitted, inlined
from ._vector import convert, fma, libm_exp, libm_log, reinterpret, where

# (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2, and (2 atanh(s) - 2s) / s^3 in s^2 for |s| <= 1/3.
_EXP = (0.00139261836, 0.00836317905, 0.0416665546, 0.16666577, 0.5)
_ATANH = (0.26851498, 0.282366198, 0.400075606, 0.666666403)
_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a rounded, biased exponent in the lowest bits
_SQRT_HALF_BITS = 0x3F3504F3


@inlined
def maximum(a: Any, b: Any) -> Any:
    """Return the larger, or `b` if either is NaN."""
    return where(a > b, a, b)


@inlined
def clip(x: Any, limit: Any) -> Any:
    """Clip to plus or minus the scalar `limit`, keeping NaN."""
    return where(x > limit, limit, where(x < -limit, -limit, x))


@inlined
def polynomial(coefficients: Any, x: Any) -> Any:
    value = convert(coefficients[0], x)
    for i in range(1, len(coefficients)):
        value = fma(value, x, coefficients[i])
    return value


@inlined
def _log_ratio(s: Any) -> Any:
    """Return ``log((1 + s) / (1 - s))``."""
    square = s * s
    return fma(polynomial(_ATANH, square), square * s, s + s)


def _exp32(x: Any) -> Any:
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    exponent = rounded - _ROUNDER
    r = fma(exponent, _LN2_HIGH - _LN2, fma(exponent, -_LN2_HIGH, x))
    power = reinterpret(reinterpret(rounded, np.int32) << 23, np.float32)
    # Flushing early keeps results, and most products of them, clear of slow subnormal arithmetic.
    power = where(x < -80.0, 0.0, power)
    return where(x < -80.0, 0.0, fma(fma(polynomial(_EXP, r), r, 1.0), r, 1.0) * power)


def _log32(x: Any) -> Any:
    bits = reinterpret(x, np.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = reinterpret(bits - (exponent << 23), np.float32)
    value = fma(convert(exponent, np.float32), _LN2, _log_ratio((mantissa - 1) / (mantissa + 1)))
    return where(x == x, value, x)


def _by_precision(single: Jitted, double: Jitted) -> Jitted:
    def function(x: Any) -> Any:
        raise TypeError("vector functions can only be called from compiled code")

    # Not annotated, because numba compares this signature with that of the result.
    def choose(x):  # type: ignore[no-untyped-def]
        return single if x.element == types.float32 else double

    options = {"forceinline": True, **private.NO_REFERENCE_COUNTS}
    overload(function, jit_options=options, strict=False)(choose)
    return function


# In float32, `exp` needs x <= 80, `log` a positive x that is not subnormal, and `log1p`
# -0.5 <= x <= 1. All keep NaN.
exp = _by_precision(_exp32, lambda x: libm_exp(x))
log = _by_precision(_log32, lambda x: libm_log(x))
log1p = _by_precision(lambda x: _log_ratio(x / (x + 2)), lambda x: libm_log(x + 1))
