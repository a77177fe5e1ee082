"""Declaring device code. The other CUDA modules get numba-cuda's names from this one.

Kernels take bare pointers and numbers. An array argument would cost seven parameters, and a check
for negative indices on each access.
"""

from collections.abc import Callable
from typing import Any

from ..interface import Launch, Plan
from ..private import import_cuda

cuda, overload, carray = import_cuda()

__all__ = ["THREADS", "WARP", "block_size", "carray", "cuda", "device", "launch", "overload"]

Jitted = Callable[..., Any]

#: Threads in a block. A power of two.
THREADS = 256
#: Threads that run in step, and can exchange registers.
WARP = 32

REGISTER_LIMITS: dict[Jitted, int] = {}


def block_size() -> int:
    return THREADS


def device(function: Jitted) -> Jitted:
    """Compile a helper that only kernels call."""
    helper: Jitted = cuda.jit(function, device=True)
    return helper


def with_registers(count: int) -> Callable[[Jitted], Jitted]:
    """Limit the registers of each thread of a kernel, so that more threads fit on the GPU."""

    def declare(function: Jitted) -> Jitted:
        REGISTER_LIMITS[function] = count
        return function

    return declare


def launch(plan: Plan, function: Jitted, count: int, *arguments: Any, threads: int = 0) -> None:
    """Plan to run `function` on at least `count` threads, in whole blocks."""
    threads = threads or block_size()
    if count:
        plan.launches.append(Launch(function, -(-count // threads), threads, arguments))
