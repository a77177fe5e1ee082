"""Sorting random words in linear time.

The words are uniform, so dealing them into as many buckets as there are words leaves about one in
each. An insertion sort then has almost nothing to do.
"""

from typing import Any

import numpy as np

from ..threads import in_parallel
from ._jit import compiled, inlined

_WORD_NANOSECONDS = 12
_SIGNS = np.uint64(0x8000_0000_8000_0000)


@inlined
def _rank(pairs: Any, row: int, i: int) -> Any:
    """Return a number that sorts as the pair of int32 words does."""
    return (np.uint64(pairs[row, i, 0]) << np.uint64(32) | np.uint64(pairs[row, i, 1])) ^ _SIGNS


@compiled
def _sort(start: int, stop: int, pairs: Any, order: Any, ranks: Any, ends: Any) -> None:
    size, half = order.shape[1], np.uint64(32)
    for row in range(start, stop):
        for i in range(size):
            ends[i] = 0
        for i in range(size):
            ends[(_rank(pairs, row, i) >> half) * np.uint64(size) >> half] += 1
        for i in range(1, size):
            ends[i] += ends[i - 1]
        for i in range(size - 1, -1, -1):
            rank = _rank(pairs, row, i)
            bucket = (rank >> half) * np.uint64(size) >> half
            ends[bucket] -= 1
            ranks[ends[bucket]], order[row, ends[bucket]] = rank, i
        for i in range(1, size):
            rank, index, at = ranks[i], order[row, i], i
            while at and ranks[at - 1] > rank:
                ranks[at], order[row, at] = ranks[at - 1], order[row, at - 1]
                at -= 1
            ranks[at], order[row, at] = rank, index


def sort_words(plan: None, pairs: Any, order: Any) -> None:
    rows, size = order.shape

    def sort(start: int, stop: int) -> None:
        _sort(start, stop, pairs, order, np.empty(size, np.uint64), np.empty(size, np.uint32))

    in_parallel(sort, rows, _WORD_NANOSECONDS * size)
