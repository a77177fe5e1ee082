"""Centring and scaling each row of a matrix, in three passes for its statistics and one to write.

A group does all four for a short row. A long row, such as a whole batch of advantages, is split
among blocks, with a launch for each pass. Each block leaves its two results of a pass in
`partials`, where the later launches combine them.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import HEADROOM
from ._groups import lane_bits_for, largest, place, share, total
from ._jit import WARP, block_size, cuda, device, launch
from ._math import INF, ONE, ZERO, maximum, real, sqrt

_SHRINK = np.float32(1 / HEADROOM)
_ENTRIES_PER_THREAD = 4
# One block takes a row of up to this many blocks' work, which is quicker than three more launches.
_MOST_PARTS_FOR_ONE_BLOCK = 4
_PASSES = 4


@device
def _whole_row(exchange: Any, results: Any, partials: Any, step: int, position: Any) -> Any:
    """Return the sum of the threads' first results of pass `step`, and the largest second one."""
    (first, second), (row, part, parts, lane_bits, current) = results, position
    at = 2 * (row * _PASSES + step) * parts
    if parts > 1 and step < current:
        for i in share(0, parts, lane_bits):
            first, second = first + partials[at + 2 * i], maximum(second, partials[at + 2 * i + 1])
    first = total(exchange, first, 1 << lane_bits)
    second = largest(exchange, second, 1 << lane_bits)
    if parts > 1 and step == current and cuda.threadIdx.x == 0:
        partials[at + 2 * part], partials[at + 2 * part + 1] = first, second
    return first, second


def _standardize(
    x: Any, eps: Any, valid: Any, out: Any, partials: Any, sizes: Any, current: int
) -> None:
    (rows, width, parts, lane_bits, has_valid, ddof), zero = sizes, real(x, ZERO)
    row, part = divmod(place(lane_bits)[0], parts)
    position, length = (row, part, parts, lane_bits, current), (width - 1) // parts + 1
    first = row * width + part * length
    size = min(length, width - part * length) if row < rows else 0
    exchange = cuda.shared.array(WARP, type(zero))

    count, peak = zero, real(x, -INF)
    for i in share(first, size if parts == 1 or current == 0 else 0, lane_bits):
        if not has_valid or valid[i]:
            count, peak = count + ONE, maximum(x[i] * _SHRINK, peak)
    count, peak = _whole_row(exchange, (count, peak), partials, 0, position)

    mean = unit = zero
    for i in share(first, size if parts == 1 or current == 1 else 0, lane_bits):
        if not has_valid or valid[i]:
            mean += (x[i] * _SHRINK - peak) / count
            unit = maximum(peak - x[i] * _SHRINK, unit)
    mean, unit = _whole_row(exchange, (mean, unit), partials, 1, position)
    unit = ONE if unit == ZERO else unit

    squares = zero
    for i in share(first, size if parts == 1 or current == 2 else 0, lane_bits):
        if not has_valid or valid[i]:
            in_units = (x[i] * _SHRINK - peak - mean) / unit
            squares += in_units * in_units
    squares, _ = _whole_row(exchange, (squares, zero), partials, 2, position)

    divisor = unit * sqrt(squares / maximum(count - real(x, ddof), ONE)) + eps[0] * _SHRINK
    for i in share(first, size if parts == 1 or current == 3 else 0, lane_bits):
        result = (x[i] * _SHRINK - peak - mean) / (ONE if divisor == ZERO else divisor)
        out[i] = result if not has_valid or valid[i] else ZERO


def standardize(plan: Plan, x: View, eps: View, *arrays: View, ddof: int) -> None:
    (*valid, out), (rows, width) = arrays, x.shape
    lane_bits = lane_bits_for(width // _ENTRIES_PER_THREAD)
    parts = min(width // (_ENTRIES_PER_THREAD * block_size()), block_size())
    if parts <= _MOST_PARTS_FOR_ONE_BLOCK:
        parts, partials = 1, out  # which is then never read
    else:
        partials = plan.scratch(2 * rows * _PASSES * parts, x.dtype)
    sizes = rows, width, parts, lane_bits, len(valid), ddof
    for current in range(_PASSES if parts > 1 else 1):
        arguments = x, eps, valid[0] if valid else x, out, partials, sizes, current
        launch(plan, _standardize, rows * parts << lane_bits, *arguments)
