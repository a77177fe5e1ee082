"""Compiling a plan's functions, and queueing them through the CUDA driver.

numba's own launcher looks at each argument on each call, which takes ten times as long as the
driver does. Here a launch only packs the addresses beside its constants.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver

from ..caching import cached
from ..interface import CompileError, Launch, Plan, Queue, View, warn_of_portable_path
from ..private import machine_code
from ._jit import REGISTER_LIMITS, Jitted, cuda

_MOST_PARAMETERS = 192  # a transducer's lattice has one for each arc
_FORMATS = {"int64": "q", "float32": "f4x", "float64": "d"}  # of a parameter's eight bytes

_broken: set[Jitted] = set()


def _checked(status: Any, *results: Any) -> Any:
    """Return what a driver function gave after its status, or raise."""
    if status:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return results[0] if results else None


@functools.cache
def _context(gpu: int) -> Any:
    """Return the GPU's primary context, which CuPy, Torch and JAX all use."""
    return _checked(*driver.cuDevicePrimaryCtxRetain(_checked(*driver.cuDeviceGet(gpu))))


def _number_type(number: Any) -> str:
    return number.dtype.name if isinstance(number, np.floating) else "int64"


def _numba_type(argument: Any) -> Any:
    if type(argument) is View:
        return cuda.types.CPointer(getattr(cuda.types, argument.dtype))
    if isinstance(argument, tuple):
        return cuda.types.BaseTuple.from_types(list(map(_numba_type, argument)), type(argument))
    return getattr(cuda.types, _number_type(argument))


@functools.cache
def _loaded(function: Jitted, types: tuple[Any, ...], gpu: int) -> Any:
    """Return `function` loaded on `gpu`, or the reason why it cannot be, as text."""
    try:
        with cuda.gpus[gpu]:
            registers = REGISTER_LIMITS.get(function)
            jit = functools.partial(cuda.jit, lto=False, max_registers=registers)
            kernel = cached(jit, function)
            code, name = machine_code(kernel.compile(cuda.types.void(*types)))
            module = _checked(*driver.cuModuleLoadData(code))
            return _checked(*driver.cuModuleGetFunction(module, name.encode()))
    except Exception as error:  # from any of numba, NVVM, the linker and the driver
        reason = f"the CUDA kernel for {function.__name__.lstrip('_')} failed to compile: {error}"
        if function not in _broken:
            _broken.add(function)
            warn_of_portable_path(reason)
        return reason


def _flat(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        is_one = type(argument) is View or not isinstance(argument, tuple)
        yield from (argument,) if is_one else _flat(argument)


class _Parameters:
    """Room for a launch's parameters, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        self.values = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(self.values)
        self._table = (ctypes.c_void_p * _MOST_PARAMETERS)(
            *range(first, first + 8 * _MOST_PARAMETERS, 8)
        )
        self.table = ctypes.addressof(self._table)


#: Each call takes one for itself, so that no other thread or signal handler overwrites it.
_spare_parameters: list[_Parameters] = []


def _bind(launch: Launch, gpu: int, slots: int, constants: list[Any]) -> tuple[Any, ...]:
    """Load a launch's function, and append its numbers to `constants`, which follow the addresses.

    Return the function, its grid, and how to pick and pack its parameters from those two lists.
    """
    function = _loaded(launch.function, tuple(map(_numba_type, launch.arguments)), gpu)
    if isinstance(function, str):
        raise CompileError(function)
    places, layout = [], "="
    for argument in _flat(launch.arguments):
        if type(argument) is View:
            places.append(argument.slot)
            layout += "Q"
        else:
            places.append(slots + len(constants))
            constants.append(argument)
            layout += _FORMATS[_number_type(argument)]
    pick, pack = operator.itemgetter(*places), struct.Struct(layout).pack_into
    return function, launch.blocks, launch.threads, pick, pack


def load(plan: Plan, gpu: int) -> Queue:
    """Return a function that queues `plan` on a stream of `gpu`, or raise a `CompileError`."""
    constants: list[Any] = []
    launches = [_bind(launch, gpu, plan.slots, constants) for launch in plan.launches]
    if not launches:
        return lambda stream, addresses: None
    context = _context(gpu)
    context_number = int(context)

    def queue(stream: int, addresses: list[int]) -> None:
        # A framework's thread may have no current context, or that of another GPU.
        if int(driver.cuCtxGetCurrent()[1] or 0) != context_number:
            _checked(*driver.cuCtxPushCurrent(context))
            try:
                return queue(stream, addresses)
            finally:
                driver.cuCtxPopCurrent()
        try:
            parameters = _spare_parameters.pop()
        except IndexError:
            parameters = _Parameters()
        values = addresses + constants
        for function, blocks, threads, pick, pack in launches:
            pack(parameters.values, 0, *pick(values))
            (status,) = driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters.table, 0
            )
            if status:
                _checked(status)
        _spare_parameters.append(parameters)
        return None

    return queue
