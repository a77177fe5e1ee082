"""Compiled kernels for rlcore's primitives. Private: import `rlcore` instead.

A kernel is called as ``kernel(stream, *inputs, *outputs, **options)`` with C-contiguous views of
the caller's memory. An input that it overwrites appears once, among the inputs. bfloat16 data
arrives as int16 and float16 data as uint16. A kernel owns its threads and passes, stays in bounds
whatever the arrays hold, and never raises.

Importing this package does not import numba; `find` does.
"""

import functools
import importlib
import warnings
from collections.abc import Callable

Kernel = Callable[..., None]

PLATFORMS = ("cpu",)


@functools.cache
def unavailable(platform: str) -> str | None:
    """Say why `platform` has no kernels, or return None if it has them."""
    if platform not in PLATFORMS:
        return f"there are no {platform} kernels"
    try:
        importlib.import_module(f"{__name__}.{platform}")
    except ImportError as error:
        reason = f"the {platform} kernels failed to load: {error}"
        warnings.warn(f"rlcore takes its portable path, as {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return None


@functools.cache
def find(name: str, platform: str) -> Kernel | None:
    """Return the kernel of the primitive called `name`, if `platform` has one."""
    if unavailable(platform):
        return None
    return getattr(importlib.import_module(f"{__name__}.{platform}"), name, None)
