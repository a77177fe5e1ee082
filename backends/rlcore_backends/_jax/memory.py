"""Putting XLA's large CPU buffers on huge pages of memory, as NumPy does with its own.

Such a buffer fills twice as fast when it is new. And reading random rows of it misses the
processor's cache of page addresses (the TLB) far less often.
"""

import ctypes
import math
import mmap
from typing import Any

import jax
import numpy as np

from .._types import Array, DType, Shape
from . import private

#: The size from which a buffer is sure to contain a whole huge page of 2 MiB.
LARGE_BYTES = 2 * (1 << 21)


def ask_for_huge_pages(x: Array) -> None:
    """Advise Linux to use huge pages for a NumPy view of a buffer that is not yet written."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -x.ctypes.data % mmap.PAGESIZE  # the advice must start at a page boundary
        span = ctypes.c_void_p(x.ctypes.data + skip), ctypes.c_size_t(x.nbytes - skip)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def zeros_on_huge_pages(shape: Shape, dtype: DType) -> Array:
    if private.buffer_callback is None or math.prod(shape) * np.dtype(dtype).itemsize < LARGE_BYTES:
        return jax.numpy.zeros(shape, dtype)

    def fill(context: Any, buffer: Any) -> None:
        ask_for_huge_pages(np.asarray(buffer))
        np.asarray(buffer).fill(0)

    return jax.jit(private.buffer_callback(fill, jax.ShapeDtypeStruct(shape, dtype)))()
