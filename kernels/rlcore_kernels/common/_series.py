"""Constants and polynomials in the precision of a kernel's arrays, whichever that is."""

from typing import Any

import numpy as np

from ._platform import ZERO, helper, real, repeated


def split(x: float) -> tuple[Any, Any]:
    """Return two float32 numbers whose sum is `x`, precisely enough for float64."""
    return np.float32(x), np.float32(x - float(np.float32(x)))


@helper
def joined(array: Any, parts: Any) -> Any:
    """Return a number that was `split`, in the precision of `array`."""
    return real(array, parts[0]) + parts[1]


@helper
def polynomial(array: Any, coefficients: Any, x: Any) -> Any:
    """Evaluate a polynomial of `split` coefficients, highest power first, on a pack."""
    value = repeated(array, ZERO)
    for i in range(len(coefficients)):
        value = value * x + joined(array, coefficients[i])
    return value
