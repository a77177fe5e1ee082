"""Compiling and launching. The other CUDA modules get numba-cuda's names from this one.

Kernels take bare pointers and int64 numbers. An array argument would cost seven parameters, a
conversion on each launch, and a check for negative indices on each access.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from ..caching import cached
from ..interface import CompileError, Stream, View, warn_of_portable_path
from ..private import import_cuda, specialize

cuda, overload, carray = import_cuda()

__all__ = ["THREADS", "block_size", "carray", "cuda", "device", "launch", "overload"]

Jitted = Callable[..., Any]

#: Threads in a block, and entries in the shared arrays that they meet in. A power of two.
THREADS = 256

_configuring = threading.Lock()
_broken: set[Jitted] = set()


def block_size() -> int:
    return THREADS


def device(function: Jitted) -> Jitted:
    """Compile a helper that only kernels call."""
    helper: Jitted = cuda.jit(function, device=True)
    return helper


def _kind(argument: Any) -> Any:
    if type(argument) is View:
        return argument.dtype
    return tuple(map(_kind, argument)) if type(argument) is tuple else None


def _value(argument: Any) -> Any:
    if type(argument) is View:
        return argument.address
    return tuple(map(_value, argument)) if type(argument) is tuple else argument


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return cuda.types.UniTuple(_numba_type(kind[0]), len(kind))
    return cuda.types.int64 if kind is None else cuda.types.CPointer(getattr(cuda.types, kind))


@functools.cache
def _compiled(function: Jitted, kinds: tuple[Any, ...], gpu: int) -> Any:
    """Return `function` loaded on `gpu`, or the reason why it cannot be, as text."""
    try:
        with cuda.gpus[gpu]:
            types = cuda.types.void(*map(_numba_type, kinds))
            kernel = cached(functools.partial(cuda.jit, lto=False), function)
            kernel.compile(types)
            specialize(kernel, types)
    except Exception as error:  # from any of numba, NVVM, the linker and the driver
        name = function.__name__.lstrip("_")
        reason = f"the CUDA kernel for {name} failed to compile: {error}"
        if function not in _broken:
            _broken.add(function)
            warn_of_portable_path(reason)
        return reason
    return kernel


@functools.lru_cache(maxsize=1024)
def _configured(kernel: Any, blocks: int, threads: int, handle: int) -> Any:
    # numba warns of every small grid, and offers no switch but this global one.
    with _configuring:
        setting = cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS
        cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
        try:
            return kernel[blocks, threads, cuda.external_stream(handle) if handle else 0]
        finally:
            cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = setting


def start(stream: Stream, function: Jitted, blocks: int, threads: int, arguments: Any) -> None:
    kernel = _compiled(function, _kind(arguments), stream.device)
    if isinstance(kernel, str):
        raise CompileError(kernel)
    if stream.handle is not None:
        # A framework's thread need not have a current context, and numba would then take GPU 0.
        with cuda.gpus[stream.device]:
            _configured(kernel, blocks, threads, stream.handle)(*_value(arguments))


def launch(stream: Stream, function: Jitted, count: int, *arguments: Any, threads: int = 0) -> None:
    """Queue `function` on at least `count` threads, in whole blocks."""
    threads = threads or block_size()
    if count:
        start(stream, function, -(-count // threads), threads, arguments)
