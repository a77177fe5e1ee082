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


def compiled_in_place(function: Jitted) -> Jitted:
    """Compile a loop that overwrites a caller's array, and so must refuse a read-only one."""
    return cached(functools.partial(numba.njit, nogil=True, **_OPTIONS), function)


def compiled(function: Jitted) -> Jitted:
    """Compile a kernel's loop on first use, free of the GIL and cached on disk.

    numba would compile it again for each mix of read-only and writable arrays. The loop writes only
    to new arrays, so one build serves them all.
    """
    dispatcher = compiled_in_place(function)
    private.share_builds(dispatcher, _as_writable)
    return dispatcher


def _as_writable(kind: Any) -> Any:
    if isinstance(kind, numba.types.BaseAnonymousTuple):
        return numba.types.Tuple(list(map(_as_writable, kind)))
    return kind.copy(readonly=False) if isinstance(kind, numba.types.Array) else kind


def inlined(function: Jitted) -> Jitted:
    """Compile a helper that only compiled code calls."""
    options = {**_OPTIONS, **private.NO_ENTRY_FROM_PYTHON}
    dispatcher: Jitted = numba.njit(function, forceinline=True, **options)
    return dispatcher


forking.locks.append(private.compiler_lock)
