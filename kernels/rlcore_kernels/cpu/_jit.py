"""How CPU kernels are compiled and cached."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from .. import forking, private
from ..caching import cached

Jitted = Callable[..., Any]

# Kernels allocate nothing, so they can do without numba's reference counts, which are atomic and
# would otherwise be touched at every helper call in an inner loop.
_OPTIONS = {"error_model": "numpy", **private.NO_REFERENCE_COUNTS, **private.NO_ENTRY_FROM_C}


def compiled(function: Jitted) -> Jitted:
    """Compile a kernel's loop on first use, free of the GIL and cached on disk."""
    return cached(functools.partial(numba.njit, nogil=True, **_OPTIONS), function)


def inlined(function: Jitted) -> Jitted:
    """Compile a helper that only compiled code calls."""
    options = {**_OPTIONS, **private.NO_ENTRY_FROM_PYTHON}
    dispatcher: Jitted = numba.njit(function, forceinline=True, **options)
    return dispatcher


forking.locks.append(private.compiler_lock)
