"""Copying scattered rows, with the next rows' cache misses already under way."""

from typing import Any

from ..threads import in_parallel
from ._jit import compiled
from ._memory import copy_run, prefetch

_AHEAD = 64  # how many rows before its copy a row is prefetched
_CACHE_LINE = 64


@compiled
def _take(start: int, stop: int, table: Any, rows: Any, out: Any) -> None:
    width = out.size // len(out)
    step = _CACHE_LINE // table.itemsize
    head = min(width, 4 * step)  # the processor follows longer rows by itself
    for i in range(start - _AHEAD, stop):
        if i + _AHEAD < stop:
            first = rows[i + _AHEAD] * width
            for offset in range(0, head - 1, step):
                prefetch(table, first + offset)
            prefetch(table, first + head - 1)
        if i >= start:
            copy_run(out, i * width, table, min(max(rows[i], 0), len(table) - 1) * width, width)


def _take_all(start: int, stop: int, rows: Any, arrays: Any) -> None:
    for table, out in zip(arrays, arrays[len(arrays) // 2 :], strict=False):
        _take(start, stop, table, rows, out)


def take_rows(plan: None, rows: Any, *arrays: Any) -> None:
    if count := len(rows):
        size = sum([out.nbytes for out in arrays[len(arrays) // 2 :]])
        in_parallel(_take_all, count, 3 * len(arrays) + 0.1 * size / count, rows, arrays)
