"""Compiled kernels for rlcore's primitives. Private: import `rlcore` instead.

A kernel is called as ``kernel(plan, *inputs, *outputs, **options)``. An input that it overwrites
appears once, among the inputs. All arrays are C-contiguous. bfloat16 data arrives as int16 and
float16 data as uint16. A kernel chooses its own number of threads and of passes over the data. It
stays in bounds whatever the arrays hold, and raises nothing.

On a CPU the arrays are NumPy's, `plan` is None, and the kernel does its work at once. On a GPU each
array is a `View`, and the kernel only adds launches to a `Plan`, which `load` makes ready to run.

A primitive may have a kernel for either platform, for both or for neither.

Importing this package does not import numba; `find` does.
"""

import functools
import importlib
import importlib.util

import numpy as np

from . import forking
from .interface import CompileError, Kernel, Plan, Queue, View, warn_of_portable_path
from .shared import UNIFORM

__all__ = [
    "PLATFORMS", "CompileError", "Kernel", "Plan", "Queue", "View", "compile_one", "cuda_failures",
    "find", "load", "unavailable", "warn_of_portable_path",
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


def load(plan: Plan, gpu: int) -> Queue:
    """Compile a plan for a GPU. Return a function that queues it, or raise a `CompileError`."""
    queue: Queue = importlib.import_module(f"{__name__}.cuda._driver").load(plan, gpu)
    return queue


def compile_one(platform: str, gpu: int) -> None:
    """Compile one small kernel, or raise. The kernels may load and yet fail to compile."""
    threefry = importlib.import_module(f"{__name__}.{platform}").threefry
    arrays = ((1, 2), "uint32"), ((1,), "int32"), ((1, 1), "float32")
    if platform == "cpu":
        threefry(None, *[np.zeros(*array) for array in arrays], count=1, form=UNIFORM)
    else:
        load(Plan(threefry, arrays, {"count": 1, "form": UNIFORM}), gpu)
