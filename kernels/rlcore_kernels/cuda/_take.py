"""Copying scattered rows of several tables in one launch, as untyped bytes."""

import math
from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import PACK_BYTES
from ._groups import lane_bits_for, place, share
from ._instructions import address_of, as_words, load_pack, store_pack
from ._jit import launch

_TABLES = 8  # to a launch: a fixed number, so that one compiled kernel serves every buffer


def _take(rows: Any, tables: Any, outs: Any, lengths: Any, widths: Any, sizes: Any) -> None:
    count, lane_bits = sizes
    group, _ = place(lane_bits)
    which, i = group // count, group % count
    if which >= _TABLES or not widths[which]:
        return
    table, out, width = tables[which], outs[which], widths[which]
    source, target = min(max(np.int64(rows[i]), 0), lengths[which] - 1) * width, i * width
    alignment = width | address_of(table) | address_of(out)
    if alignment % PACK_BYTES == 0:
        for j in share(0, width // PACK_BYTES, lane_bits):
            store_pack(out, target + j * PACK_BYTES, load_pack(table, source + j * PACK_BYTES))
    elif alignment % 4 == 0:
        for j in share(0, width // 4, lane_bits):
            as_words(out)[target // 4 + j] = as_words(table)[source // 4 + j]
    else:
        for j in share(0, width, lane_bits):
            out[target + j] = table[source + j]


def take_rows(plan: Plan, rows: View, *arrays: View) -> None:
    tables, (count,), jobs = arrays[: len(arrays) // 2], rows.shape, []
    for table, out in zip(tables, arrays[len(tables) :], strict=True):
        length, width = table.shape[0], np.dtype(table.dtype).itemsize * math.prod(table.shape[1:])
        if width and length:
            as_bytes = View(table.slot, (length, width), "uint8")
            jobs.append((as_bytes, View(out.slot, (count, width), "uint8"), length, width))
    for start in range(0, len(jobs), _TABLES):
        some = jobs[start : start + _TABLES]
        lane_bits = lane_bits_for(max(width for *_, width in some) // 4)
        columns = zip(*some, *[(*some[0][:3], 0)] * (_TABLES - len(some)), strict=True)
        launch(plan, _take, len(some) * count << lane_bits, rows, *columns, (count, lane_bits))
