"""Groups of neighbouring threads that share a row of a matrix.

A group's threads read neighbouring entries, so that their loads coalesce, and several at a time, so
that enough loads are in flight to use the memory's bandwidth. Groups meet in shared memory rather
than by warp shuffles, which numba's simulator lacks. Every thread of a block must reach each
meeting, so one without a row gets an empty span instead of returning.

The `room` in which they meet is a shared array that the kernel itself declares. numba fails to link
a helper that declares one and is reached by two paths.
"""

from typing import Any

import numpy as np

from ..interface import Stream, View
from ._jit import Jitted, block_size, cuda, device, launch
from ._math import INF, larger, load, real

_ENTRIES_PER_THREAD = 16  # enough to outweigh the meetings
_SECTOR = 8  # float32 entries that memory delivers together


def group_bits(width: int) -> int:
    """Return the logarithm of the number of threads that share a row of `width` entries."""
    threads = max(-(-width // _ENTRIES_PER_THREAD), min(width, _SECTOR), 1)
    return (min(threads, block_size()) - 1).bit_length()


def over_rows(stream: Stream, function: Jitted, x: View, *arguments: Any, bits: int = -1) -> None:
    """Launch ``function(x, (rows, width, bits), *arguments)`` with a group for each row of `x`."""
    rows, width = x.shape
    bits = group_bits(width) if bits < 0 else bits
    launch(stream, function, rows << bits, x, (rows, width, bits), *arguments)


@device
def thread_number() -> Any:
    return np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x


@device
def thread_total() -> Any:
    return np.int64(cuda.gridDim.x) * cuda.blockDim.x


@device
def place(bits: int) -> Any:
    """Return the number of this thread's group, and its own number within it."""
    return thread_number() >> bits, thread_number() & ((1 << bits) - 1)


@device
def span(layout: Any, row: int, lane: int, live: bool) -> Any:
    """Return the start, stop and step of the flat offsets that this thread covers."""
    _, width, bits = layout
    return row * width + lane, (row + 1) * width if live else 0, 1 << bits


@device
def load_four(x: Any, i: int, stop: int, step: int) -> Any:
    """Return four entries of a span from `i` on, with -inf for those beyond it."""
    nothing = real(x, -INF)
    return (
        load(x, i),
        load(x, i + step) if i + step < stop else nothing,
        load(x, i + 2 * step) if i + 2 * step < stop else nothing,
        load(x, i + 3 * step) if i + 3 * step < stop else nothing,
    )


@device
def _combined(room: Any, value: Any, size: int, maximum: bool) -> Any:
    me = cuda.threadIdx.x
    lane, distance = me & (size - 1), size >> 1
    while distance:
        if distance <= lane < 2 * distance:
            room[me] = value
        cuda.syncthreads()
        if lane < distance:
            other = room[me + distance]
            value = larger(other, value) if maximum else value + other
        distance >>= 1
    if lane == 0:
        room[me] = value
    cuda.syncthreads()
    value = room[me - lane]
    cuda.syncthreads()  # before the next meeting reuses the array
    return value


@device
def total(room: Any, value: Any, size: int) -> Any:
    """Return the sum over each group of `size` threads, in an order that never varies."""
    return _combined(room, value, size, False)


@device
def largest(room: Any, value: Any, size: int) -> Any:
    """Return the maximum over each group of `size` threads, whose values are not NaN."""
    return _combined(room, value, size, True)


@device
def count_in_block(flag: bool) -> Any:
    return cuda.syncthreads_count(np.int32(flag))
