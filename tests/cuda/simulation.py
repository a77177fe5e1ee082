"""Running the CUDA kernels on host memory, in numba's simulator.

The simulator is chosen when numba is imported and rules out compiling, so `test_simulated.py` gets
a process of its own. This module gives it pointers, warps and the GPU's own instructions.
"""

import contextlib
import ctypes
import math
import sys
import threading
import types

import numpy as np
import pytest

from rlcore_kernels import View
from rlcore_kernels.shared import PACK_BYTES


class Pointer:
    """Unlike an array, this refuses a negative index."""

    def __init__(self, address, size, dtype):
        self.address, self.dtype = address, np.dtype(dtype)
        memory = ctypes.c_char * (size * self.dtype.itemsize)
        self.array = np.frombuffer(memory.from_address(address), self.dtype)

    def __getitem__(self, i):
        assert i >= 0
        value = self.array[i]
        return value if self.dtype.kind == "f" else int(value)

    def __setitem__(self, i, value):
        assert i >= 0
        self.array[i] = value

    def pack(self, i):
        count = PACK_BYTES // self.dtype.itemsize
        assert 0 <= i <= len(self.array) - count
        assert (self.address + i * self.dtype.itemsize) % PACK_BYTES == 0
        return self.array[i : i + count].view(self.dtype if self.dtype.kind == "f" else np.uint32)


sys.modules["rlcore_kernels.cuda._instructions"] = types.SimpleNamespace(
    quick_exp2=np.exp2,
    quick_inverse=np.reciprocal,
    widen_float16=lambda bits: np.float32(np.uint16(bits).view(np.float16)),
    narrow_to_float16=lambda x: np.float16(x).view(np.uint16),
    address_of=lambda x: x.address,
    as_words=lambda x: Pointer(x.address, x.array.nbytes // 4, np.uint32),
    moved=lambda x, n: Pointer(x.address + int(n) * x.dtype.itemsize, len(x.array) - n, x.dtype),
    load_pack=lambda x, i: tuple(x.pack(i)),
    store_pack=lambda x, i, pack: x.pack(i).__setitem__(..., pack),
)

# ruff: noqa: E402
from rlcore_backends import _cuda
from rlcore_kernels.cuda import _groups, _jit, _passes

# isort: split
from numba.cuda.simulator import kernel, kernelapi  # once `_jit` has loaded numba-cuda quietly


def _argument(x, addresses):
    if isinstance(x, View):
        return Pointer(addresses[x.slot], math.prod(x.shape), x.dtype)
    return tuple(_argument(part, addresses) for part in x) if type(x) is tuple else x


class _Block:
    """Stands in for the simulator's scheduler, whose polling makes a barrier take milliseconds.

    Threads take turns between meetings, forwards or backwards, so a missing barrier shows at once.
    """

    backwards = False

    def __init__(self, function, grid, block, debug):
        self.function, self._block_dim = function, block
        self.block_state = np.zeros(block, bool)
        self.paused, self.meetings = _taken_lock(), {}

    def meet(self, size, value=None):
        """Wait for the others in this thread's block or warp of `size`, and return their values."""
        me = threading.current_thread()
        name = size, me.threadIdx.x // size
        me.meeting = size, self.meetings.setdefault(name, {})
        (values := me.meeting[1])[me.threadIdx.x % size] = value
        if len(values) == size:
            del self.meetings[name]
        self.paused.release()
        me.turn.acquire()
        return values

    def run(self, place, *arguments):
        def work():
            threading.current_thread().turn.acquire()
            try:
                with np.errstate(all="ignore"):
                    self.function(*arguments)
            finally:
                threading.current_thread().finished = True
                self.paused.release()

        def can_go_on(thread):
            return not thread.finished and len(thread.meeting[1]) == thread.meeting[0]

        size, threads = self._block_dim[0], []
        for number in range(size):
            threads.append(thread := kernel.BlockThread(work, self, place, (number, 0, 0), False))
            thread.turn, thread.finished, thread.meeting = _taken_lock(), False, (0, {})
            thread.syncthreads, thread.meet = lambda: self.meet(size), self.meet
            thread.start()
        while ready := list(filter(can_go_on, threads)):
            for thread in ready[:: -1 if self.backwards else 1]:
                thread.turn.release()
                self.paused.acquire()
        for thread in (finished := [thread for thread in threads if thread.finished]):
            thread.join()
            if thread.exception:
                raise thread.exception[0].with_traceback(thread.exception[1])
        assert finished == threads, "some threads left while others wait for them"


def _taken_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def _shared_array(self, shape, dtype):
    """Like the simulator's, without its walk up the stack, and full of garbage."""
    line = sys._getframe(1).f_code, sys._getframe(1).f_lineno
    return self._allocations.setdefault(line, np.full(shape, 12345, dtype))


@contextlib.contextmanager
def simulated(threads, warp, backwards=False):
    """Run launches in blocks of `threads` and warps of `warp`, and yield a list of them."""
    launches = []

    def load(plan, gpu):
        def queue(stream, addresses):
            launches.extend(plan.launches)
            for function, blocks, size, arguments in plan.launches:
                _jit.cuda.jit(function)[blocks, size](*_argument(arguments, addresses))

        return queue

    def shuffle(module, mask, value, distance):
        me = threading.current_thread()
        return me.meet(warp, value)[me.threadIdx.x % warp ^ int(distance)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cuda, "load", load)
        patch.setattr(_cuda, "_calls", {})
        patch.setattr(_jit, "THREADS", threads)
        patch.setattr(_groups, "WARP", warp)
        patch.setattr(_passes, "WARP", warp)
        patch.setattr(kernel, "BlockManager", _Block)
        patch.setattr(_Block, "backwards", backwards)
        patch.setattr(kernelapi.FakeCUDAShared, "array", _shared_array)
        for name, function in (
            ("shfl_xor_sync", shuffle),
            ("syncwarp", lambda module, mask: shuffle(module, mask, None, 0)),
        ):
            patch.setattr(kernelapi.FakeCUDAModule, name, function, raising=False)
        yield launches
