"""Running the CUDA kernels on host memory, in numba's simulator.

The simulator is chosen when numba is imported and rules out compiling, so `test_simulated.py` gets
a process of its own.
"""

import contextlib
import ctypes
import math
import sys
import threading

import numpy as np
import pytest

from rlcore_kernels import View
from rlcore_kernels.cuda import _jit

# isort: split
from numba.cuda.simulator import kernel, kernelapi  # once `_jit` has loaded numba-cuda quietly


class Pointer:
    """Unlike an array, this refuses a negative index."""

    def __init__(self, view):
        self.dtype = np.dtype(view.dtype)
        memory = ctypes.c_char * (math.prod(view.shape) * self.dtype.itemsize)
        self.array = np.frombuffer(memory.from_address(view.address), self.dtype)

    def __getitem__(self, i):
        assert i >= 0
        value = self.array[i]
        return value if self.dtype.kind == "f" else int(value)

    def __setitem__(self, i, value):
        assert i >= 0
        self.array[i] = value


def _argument(x):
    if isinstance(x, View):
        return Pointer(x)
    return tuple(map(_argument, x)) if isinstance(x, tuple) else x


class _Block:
    """Stands in for the simulator's scheduler, whose polling makes a barrier take milliseconds.

    Threads take turns between barriers, forwards or backwards, so a missing barrier shows at once.
    """

    backwards = False

    def __init__(self, function, grid, block, debug):
        self.function, self._block_dim = function, block
        self.block_state = np.zeros(block, bool)

    def run(self, place, *arguments):
        def work():
            threading.current_thread().turn.acquire()
            try:
                with np.errstate(all="ignore"):
                    self.function(*arguments)
            finally:
                threading.current_thread().finished = True
                paused.release()

        def barrier():
            paused.release()
            threading.current_thread().turn.acquire()

        paused, threads = _taken_lock(), []
        for number in range(self._block_dim[0]):
            threads.append(thread := kernel.BlockThread(work, self, place, (number, 0, 0), False))
            thread.turn, thread.finished, thread.syncthreads = _taken_lock(), False, barrier
            thread.start()
        while not any(thread.finished for thread in threads):
            for thread in threads[:: -1 if self.backwards else 1]:
                thread.turn.release()
                paused.acquire()
        for thread in (finished := [thread for thread in threads if thread.finished]):
            thread.join()
            if thread.exception:
                raise thread.exception[0].with_traceback(thread.exception[1])
        assert finished == threads, "some threads left while others wait at a barrier"


def _taken_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def _shared_array(self, shape, dtype):
    """Like the simulator's, without its walk up the stack, and full of garbage."""
    line = sys._getframe(1).f_code, sys._getframe(1).f_lineno
    return self._allocations.setdefault(line, np.full(shape, 12345, dtype))


@contextlib.contextmanager
def simulated(threads, backwards=False):
    """Run launches in blocks of `threads`, and yield a list of their functions."""
    launches = []

    def start(stream, function, blocks, threads, arguments):
        launches.append(function)
        _jit.cuda.jit(function)[blocks, threads](*_argument(arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jit, "start", start)
        patch.setattr(_jit, "THREADS", threads)
        patch.setattr(kernel, "BlockManager", _Block)
        patch.setattr(_Block, "backwards", backwards)
        patch.setattr(kernelapi.FakeCUDAShared, "array", _shared_array)
        yield launches
