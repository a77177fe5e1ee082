"""Groups of neighbouring threads that share a row of a matrix.

A group's size is a power of two, and a thread's number within it is its *lane*. Lanes read
neighbouring entries, so that their loads coalesce. A reduction, such as `total`, combines their
values by warp shuffles, and only a group wider than a warp also needs a barrier. Every thread of a
block must take part in each reduction, so one without a row gets an empty span and does not return.

Warps pass values through an `exchange`, a shared array of `WARP` entries. The kernel itself must
declare it, because numba fails to link a helper that declares one and is reached by two paths.
"""

from typing import Any, NamedTuple

import numpy as np

from ..interface import Plan, View
from ._jit import WARP, Jitted, block_size, cuda, device, launch
from ._math import added, maximum

_WHOLE_WARP = 0xFFFFFFFF


class Layout(NamedTuple):
    """A matrix, each of whose rows has a group of ``1 << lane_bits`` threads."""

    rows: int
    width: int
    lane_bits: int


def lane_bits_for(threads: int) -> int:
    """Return the bits of a lane's number in a group of `threads`, or at most a whole block."""
    return (min(max(threads, 1), block_size()) - 1).bit_length()


def over_rows(
    plan: Plan, function: Jitted, x: View, threads: int, *arguments: Any, rows: int | None = None
) -> None:
    """Launch ``function(x, layout, *arguments)`` with a group for each row of `x`, or of `rows`."""
    rows = x.shape[0] if rows is None else rows
    width, lane_bits = x.shape[1], lane_bits_for(threads)
    launch(plan, function, rows << lane_bits, x, Layout(rows, width, lane_bits), *arguments)


@device
def thread_number() -> Any:
    return np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x


@device
def thread_total() -> Any:
    return np.int64(cuda.gridDim.x) * cuda.blockDim.x


@device
def place(lane_bits: int) -> Any:
    """Return the number of this thread's group, and its lane."""
    return thread_number() >> lane_bits, thread_number() & ((1 << lane_bits) - 1)


@device
def share(first: int, count: int, lane_bits: int) -> range:
    """Return this thread's share of the `count` offsets from `first` on."""
    return range(first + place(lane_bits)[1], first + count, 1 << lane_bits)


@device
def _within_warp(combine: Jitted, value: Any, size: int) -> Any:
    distance = np.int32(size >> 1)
    while distance:
        value = combine(value, cuda.shfl_xor_sync(_WHOLE_WARP, value, distance))
        distance = np.int32(distance >> 1)
    return value


@device
def _within_group(combine: Jitted, exchange: Any, value: Any, size: int) -> Any:
    value = _within_warp(combine, value, min(size, WARP))
    if size > WARP:
        warp, warps = cuda.threadIdx.x // WARP, size // WARP
        if cuda.threadIdx.x % WARP == 0:
            exchange[warp] = value
        cuda.syncthreads()
        value = exchange[(warp & -warps) + (cuda.threadIdx.x & warps - 1)]
        cuda.syncthreads()  # before the next reduction reuses the array
        value = _within_warp(combine, value, warps)
    return value


@device
def total(exchange: Any, value: Any, size: int) -> Any:
    """Return the sum over each group of `size` threads, in an order that never varies."""
    return _within_group(added, exchange, value, size)


@device
def largest(exchange: Any, value: Any, size: int) -> Any:
    """Return the maximum over each group of `size` threads, leaving out NaN."""
    return _within_group(maximum, exchange, value, size)


@device
def wait_for_group(size: int) -> None:
    """Wait for the group's other threads, so that their writes so far precede any later one."""
    if size > WARP:
        cuda.syncthreads()
    else:
        cuda.syncwarp(_WHOLE_WARP)


@device
def count_in_block(flag: bool) -> Any:
    return cuda.syncthreads_count(np.int32(flag))
