"""Copying scattered rows of several tables in one launch, as untyped words."""

import math
from typing import Any

import numpy as np

from ..interface import Stream, View
from ._groups import group_bits, place
from ._jit import launch

_TABLES = 6  # to a launch: a fixed number, so that one compiled kernel serves every buffer


def _take(rows: Any, tables: Any, outs: Any, lengths: Any, widths: Any, sizes: Any) -> None:
    count, bits = sizes
    group, lane = place(bits)
    which, i = group // count, group % count
    if which < _TABLES and widths[which]:
        table, out, width = tables[which], outs[which], widths[which]
        first = min(max(np.int64(rows[i]), 0), lengths[which] - 1) * width
        for j in range(lane, width, 1 << bits):
            out[i * width + j] = table[first + j]


def take_rows(stream: Stream, rows: View, *arrays: View) -> None:
    tables, (count,) = arrays[: len(arrays) // 2], rows.shape
    jobs: dict[str, list[Any]] = {"uint32": [], "uint8": []}
    for table, out in zip(tables, arrays[len(tables) :], strict=True):
        itemsize, length = np.dtype(table.dtype).itemsize, table.shape[0]
        size = itemsize * math.prod(table.shape[1:])
        aligned = (size | table.address | out.address) % 4 == 0
        word, width = ("uint32", size // 4) if aligned else ("uint8", size)
        if width and length:
            views = (
                View(table.address, (length, width), word),
                View(out.address, (count, width), word),
            )
            jobs[word].append((*views, length, width))
    for found in jobs.values():
        for start in range(0, len(found), _TABLES):
            some = found[start : start + _TABLES]
            bits = group_bits(max(job[-1] for job in some))
            columns = zip(*some, *[(*some[0][:3], 0)] * (_TABLES - len(some)), strict=True)
            launch(stream, _take, len(some) * count << bits, rows, *columns, (count, bits))
