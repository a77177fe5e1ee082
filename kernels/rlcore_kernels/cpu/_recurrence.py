"""The reverse linear recurrence, sixteen independent columns at a time.

The running value is carried in float64. In float32 a sum of a million rewards would be 1% off.
"""

from typing import Any

import numpy as np

from ..shared import LAMBDA_RETURN, OFF_POLICY
from ..threads import in_parallel
from ._jit import compiled, inlined
from ._memory import load, store
from ._vector import LANES, convert, fma, where

_COLUMNS = 1024  # per item of work: each step then streams whole pages


@inlined
def _per_step(x: Any, at: int, end: int) -> Any:
    return convert(x[0, 0], x.dtype.type) if x.size == 1 else load(x, at, end, 0)


@compiled
def _recurrence(
    start: int,
    stop: int,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gammas: Any,
    decays: Any,
    valid: Any,
    y: Any,
    sums: Any,
    carried: Any,
    started: Any,
    has_valid: bool,
    form: int,
) -> None:
    """For each column, `carried` is the value that step `t + 1` passes to step `t`.

    `started` says whether the column has a valid step after `t`. Without one, `t` ends its episode.
    """
    steps, width = rewards.shape
    left, right = start * _COLUMNS, min(width, stop * _COLUMNS)
    later, has_later = load(carried, 0, 0, 0), load(started, 0, 0, 0)
    for t in range(steps - 1, -1, -1):
        end = t * width + right
        for at in range(t * width + left, end, LANES):
            column = at - t * width
            if right - left > LANES:  # a single vector stays in its register from step to step
                later = load(carried, column, right, 0)
                has_later = load(started, column, right, 0)
            value, gamma = _per_step(values, at, end), _per_step(gammas, at, end)
            decay, stopped = _per_step(decays, at, end), load(terminated, at, end, 0) != 0
            ends = stopped | (load(truncated, at, end, 0) != 0) | (has_later == 0)
            bootstrap = where(stopped, 0, _per_step(next_values, at, end))
            if form == LAMBDA_RETURN:
                bootstrap = where(ends, bootstrap, where(decay == 1, 0, (1 - decay) * bootstrap))
            delta = fma(bootstrap, gamma, load(rewards, at, end, 0)) - value
            factor = gamma if form == OFF_POLICY else where(gamma == 0, 0, gamma * decay)
            result = passed_on = where(ends | (factor == 0), delta, fma(factor, later, delta))
            if form == OFF_POLICY:
                passed_on = where(decay == 0, 0, decay * result)
            if has_valid:
                counts = load(valid, at, end, 0) != 0
                later, has_later = where(counts, passed_on, later), where(counts, 1, has_later)
                result, value = where(counts, result, 0), where(counts, value, 0)
            else:
                later, has_later = passed_on, convert(1, has_later)
            if right - left > LANES:
                store(carried, column, right, later)
                store(started, column, right, has_later)
            store(y, at, end, result)
            store(sums, at, end, convert(result, value) + value)


def recurrence(plan: None, *arrays: Any, form: int) -> None:
    inputs, (*valid, y, sums) = arrays[:7], arrays[7:]
    (steps, width), flags = y.shape, valid[0] if valid else inputs[3]
    state = np.zeros(width), np.zeros(width, np.uint8)
    arguments = *inputs, flags, y, sums, *state, bool(valid), form
    in_parallel(_recurrence, -(-width // _COLUMNS), 0.7 * steps * _COLUMNS, *arguments)
