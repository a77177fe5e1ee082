"""Compiled kernels for rlcore's primitives. Private: import `rlcore` instead.

A kernel is called as ``kernel(stream, *inputs, *outputs, **options)`` with C-contiguous views of
the caller's memory: NumPy arrays on a CPU, and a `View` each on a GPU. An input that it overwrites
appears once, among the inputs. bfloat16 data arrives as int16 and float16 data as uint16. A kernel
owns its threads and passes, and stays in bounds whatever the arrays hold. It raises nothing but
`CompileError`, and that before it has changed any input.

A primitive may have a kernel for either platform, for both or for neither.

Importing this package does not import numba; `find` does.
"""

import functools
import importlib
import importlib.util

import numpy as np

from . import forking
from .interface import CompileError, Kernel, Stream, View, warn_of_portable_path
from .shared import UNIFORM

__all__ = [
    "PLATFORMS", "CompileError", "Kernel", "Stream", "View", "compile_one", "cuda_failures", "find",
    "unavailable", "warn_of_portable_path",
]  # fmt: skip

PLATFORMS = ("cpu", "cuda")

#: By the primitive's name, why a CUDA kernel has had to give way to the portable path.
cuda_failures: dict[str, str] = {}


@functools.cache
def unavailable(platform: str) -> str | None:
    """Say why the kernels of `platform` cannot be loaded, or return None if they can."""
    if platform not in PLATFORMS:
        return f"there are no {platform} kernels"
    if platform == "cuda" and importlib.util.find_spec("numba_cuda") is None:
        return 'numba-cuda is not installed; run `pip install "numba-cuda[cu13]"` (or cu12)'
    try:
        with forking.loading:
            if importlib.import_module("numba").config.DISABLE_JIT:
                return "NUMBA_DISABLE_JIT is set"
            importlib.import_module("numpy.ma")  # or numba would, at a kernel's first call
            importlib.import_module(f"{__name__}.{platform}")
    except Exception as error:  # numba beside a NumPy that it does not know can raise anything
        reason = f"the {platform} kernels failed to load: {error}"
        warn_of_portable_path(reason)
        return reason
    return None


@functools.cache
def find(name: str, platform: str) -> Kernel | None:
    """Return the kernel of the primitive called `name`, if `platform` has one."""
    if unavailable(platform):
        return None
    kernel: Kernel | None = getattr(importlib.import_module(f"{__name__}.{platform}"), name, None)
    return kernel


def compile_one(platform: str, gpu: int) -> None:
    """Compile the kernel for random numbers, or raise. That a package loads does not show this."""
    threefry = importlib.import_module(f"{__name__}.{platform}").threefry
    arrays = ((1, 2), "uint32"), ((1,), "int32"), ((1, 1), "float32")
    if platform == "cpu":
        threefry(None, *[np.zeros(*array) for array in arrays], count=1, form=UNIFORM)
    else:
        stream = Stream(gpu, None, lambda size: 0)
        threefry(stream, *[View(0, *array) for array in arrays], count=1, form=UNIFORM)
