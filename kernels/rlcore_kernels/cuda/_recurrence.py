"""The reverse linear recurrence, with time cut into segments so that few columns fill a block.

A segment is an affine map of the value that follows it. Each thread finds its segment's map, folds
the later segments' into that value, and then solves its segment again. Running values are
float64, since in float32 a long sum would drift; that costs a few operations beside seven loads.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ._jit import THREADS, block_size, cuda, device, launch
from ._math import ZERO

_COLUMNS = 16  # to a block: a step then reads whole sectors
_STEPS = 8  # that make a segment worth a thread


@device
def _step(series: Any, flags: Any, scale: Any, factors: Any, pitch: int, at: int) -> Any:
    """Return the term and the factor at a flat offset."""
    terms, baseline, addends = series
    stops, cuts = flags[0][at] != 0, flags[1][at] != 0
    addend, factor = addends[at], factors[at * pitch]
    term = terms[at] + scale * (ZERO if stops else addend) - baseline[at]
    return np.float64(term), np.float64(ZERO if stops or cuts else factor)


@device
def _continued(term: Any, factor: Any, value: Any) -> Any:
    return term if factor == ZERO else term + factor * value


def _recurrence(series: Any, flags: Any, scale: Any, factors: Any, out: Any, sizes: Any) -> None:
    steps, width, columns, pitch = sizes
    zero, me, segments = np.float64(0), cuda.threadIdx.x, cuda.blockDim.x // columns
    offsets = cuda.shared.array(THREADS, np.float64)
    slopes = cuda.shared.array(THREADS, np.float64)
    column, length = cuda.blockIdx.x * columns + me % columns, (steps - 1) // segments + 1
    first = me // columns * length
    stop = min(first + length, steps) if column < width else 0
    value, slope = zero, np.float64(1)
    for t in range(stop - 1, first - 1, -1):
        term, factor = _step(series, flags, scale[0], factors, pitch, t * width + column)
        if t == steps - 1:
            factor = zero
        value, slope = _continued(term, factor, value), _continued(zero, factor, slope)
    offsets[me], slopes[me] = value, slope
    cuda.syncthreads()
    value = zero
    for other in range((segments - 1) * columns + me % columns, me, -columns):
        value = _continued(offsets[other], slopes[other], value)
    for t in range(stop - 1, first - 1, -1):
        at = t * width + column
        term, factor = _step(series, flags, scale[0], factors, pitch, at)
        value = _continued(term, factor if t < steps - 1 else zero, value)
        out[0][at], out[1][at] = value, value + series[1][at]


def recurrence(plan: Plan, *arrays: View) -> None:
    series, flags, (scale, factors), out = arrays[:3], arrays[3:5], arrays[5:7], arrays[7:]
    (steps, width), threads = series[0].shape, block_size()
    if steps and width:
        wanted = max(min(width, _COLUMNS), threads * _STEPS // steps)
        columns = min(threads, 1 << (wanted - 1).bit_length())
        sizes = steps, width, columns, int(factors.size > 1)
        count = -(-width // columns) * threads
        launch(plan, _recurrence, count, series, flags, scale, factors, out, sizes)
