"""The reverse linear recurrence, with time cut into segments so that few columns fill a block.

A segment is an affine map of the value that follows it. Each thread finds its segment's map, folds
the later segments' into that value, and then solves its segment again. Running values are
float64, since in float32 a long sum would drift; that costs a few operations beside seven loads.
"""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import LAMBDA_RETURN, OFF_POLICY
from ._helpers import stride
from ._jit import THREADS, block_size, cuda, device, launch
from ._math import ONE, ZERO

_COLUMNS = 16  # to a block: a step then reads whole sectors
_STEPS = 8  # the fewest steps in a segment that repay a thread of its own


@device
def _step(series: Any, strides: Any, flags: Any, form: int, at: int, is_last: bool) -> Any:
    """Return a step's `term`, `factor` and `weight`.

    Its result is ``term + factor * value``, given the `value` from the step after it. It passes
    ``weight * result`` on to the step before it.
    """
    (rewards, values, next_values, gammas, decays), (terminated, truncated, _) = series, flags
    gamma, decay = gammas[at * strides[3]], decays[at * strides[4]]
    ends = terminated[at] != 0 or truncated[at] != 0 or is_last
    bootstrap = ZERO if terminated[at] != 0 else next_values[at * strides[2]]
    if form == LAMBDA_RETURN and not ends:
        bootstrap = ZERO if decay == ONE else (ONE - decay) * bootstrap
    term = rewards[at] + gamma * bootstrap - values[at * strides[1]]
    factor = ZERO if ends or gamma == ZERO else gamma if form == OFF_POLICY else gamma * decay
    return np.float64(term), np.float64(factor), np.float64(decay if form == OFF_POLICY else ONE)


@device
def _continued(term: Any, factor: Any, value: Any) -> Any:
    """Return ``term + factor * value``, where a factor of 0 drops even a NaN."""
    return term if factor == ZERO else term + factor * value


def _recurrence(series: Any, strides: Any, flags: Any, out: Any, sizes: Any) -> None:
    (steps, width, columns, has_valid, form), valid = sizes, flags[2]
    zero, me, segments = np.float64(0), cuda.threadIdx.x, cuda.blockDim.x // columns
    offsets = cuda.shared.array(THREADS, np.float64)
    slopes = cuda.shared.array(THREADS, np.float64)
    lasts = cuda.shared.array(THREADS, np.int64)
    column, length = cuda.blockIdx.x * columns + me % columns, (steps - 1) // segments + 1
    first = me // columns * length
    stop = min(first + length, steps) if column < width else 0
    last_thread, last = (segments - 1) * columns + me % columns, steps - 1
    if has_valid:  # find the column's last valid step, if it is in this segment or a later one
        last = stop - 1
        while last >= first and valid[last * width + column] == 0:
            last -= 1
        lasts[me] = last if last >= first else -1
        cuda.syncthreads()
        for other in range(last_thread, me, -columns):
            last = max(last, lasts[other])
    value, slope = zero, np.float64(1)
    for t in range(stop - 1, first - 1, -1):
        at = t * width + column
        if not has_valid or valid[at] != 0:
            term, factor, weight = _step(series, strides, flags, form, at, t == last)
            value = _continued(zero, weight, _continued(term, factor, value))
            slope = _continued(zero, weight, _continued(zero, factor, slope))
    offsets[me], slopes[me] = value, slope
    cuda.syncthreads()
    value = zero
    for other in range(last_thread, me, -columns):
        value = _continued(offsets[other], slopes[other], value)
    for t in range(stop - 1, first - 1, -1):
        at, result, total = t * width + column, zero, zero
        if not has_valid or valid[at] != 0:
            term, factor, weight = _step(series, strides, flags, form, at, t == last)
            result = _continued(term, factor, value)
            value, total = _continued(zero, weight, result), result + series[1][at * strides[1]]
        out[0][at], out[1][at] = result, total


def recurrence(plan: Plan, *arrays: View, form: int) -> None:
    series, valid, out = arrays[:3] + arrays[5:7], arrays[7:-2], arrays[-2:]
    flags = (*arrays[3:5], *(valid or arrays[3:4]))
    (steps, width), threads = series[0].shape, block_size()
    if steps and width:
        wanted = max(min(width, _COLUMNS), threads * _STEPS // steps)
        columns = min(threads, 1 << (wanted - 1).bit_length())
        sizes = steps, width, columns, len(valid), form
        count = -(-width // columns) * threads
        launch(plan, _recurrence, count, series, tuple(map(stride, series)), flags, out, sizes)
