"""How CPU kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

Jitted = Callable[..., Any]

# Kernels allocate nothing, so they can do without numba's reference counts, which are atomic and
# would otherwise be touched at every helper call in an inner loop.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _source_digest() -> str:
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_DIGEST = _source_digest()


def compiled(function: Jitted) -> Jitted:
    """Compile a kernel's loop on first use, free of the GIL and cached on disk."""
    # numba names cache files after the function and watches only its own file. The digest makes a
    # change to a helper in any other file miss the cache too.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher: Jitted
    try:
        dispatcher = numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # no cache directory is writable
        dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    return dispatcher


def inlined(function: Jitted) -> Jitted:
    """Compile a helper that only compiled code calls."""
    dispatcher: Jitted = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return dispatcher


if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
