"""Reading host data into NumPy arrays, from which every backend makes its own."""

import sys
from collections import deque
from itertools import chain
from typing import Any

import numpy as np

from ._types import Array, DType

_PYTHON_NUMBERS = frozenset((bool, int, float))
# Types that carry neither a mask nor a gradient.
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


def read_host_data(x: Any) -> Array:
    """Return host data as a plain NumPy array of real numbers, in this machine's byte order."""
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
def cast_quietly(x: Array, dtype: DType) -> Array:
    """Cast a NumPy array as the frameworks do: overflow gives infinity, and no warning."""
    return x.astype(dtype, copy=False)
