"""Running means and variances, and normalising by them.

Sums are float64, from which a float32 state gets its residuals.
"""

from typing import Any

import numpy as np

from ..shared import VARIANCE_EPSILON
from ..threads import in_parallel
from ._jit import compiled, inlined
from ._math import clip
from ._memory import load, store
from ._vector import LANES, convert, fma, sqrt, where


@inlined
def _wide(x: Any, start: int, stop: int) -> Any:
    return convert(load(x, start, stop, 0), np.float64)


@inlined
def _store_sum(values: Any, residuals: Any, start: int, stop: int, base: Any, step: Any) -> None:
    rounded = convert(convert(base + step, values.dtype.type), np.float64)
    store(values, start, stop, rounded)
    store(residuals, start, stop, step - (rounded - base))


@compiled
def _updated_moments(
    start: int,
    stop: int,
    x: Any,
    means: Any,
    variances: Any,
    count: Any,
    mean_residuals: Any,
    var_residuals: Any,
    count_residual: Any,
    valid: Any,
    new_means: Any,
    new_variances: Any,
    new_count: Any,
    new_mean_residuals: Any,
    new_var_residuals: Any,
    new_count_residual: Any,
    rows: int,
    has_valid: bool,
) -> None:
    width, batch_count = means.size, 0
    for row in range(rows):
        batch_count += 1 if not has_valid or valid[row] else 0
    if start == 0:
        step = _wide(count_residual, 0, 1) + batch_count
        _store_sum(new_count, new_count_residual, 0, 1, _wide(count, 0, 1), step)
    total = max(np.float64(count[0]) + count_residual[0] + batch_count, 1.0)
    for i in range(start * LANES, min(stop * LANES, width), LANES):
        sums = squares = convert(0, np.float64)
        for row in range(rows):
            if not has_valid or valid[row]:
                sums += _wide(x, row * width + i, (row + 1) * width)
        batch_mean = sums / max(batch_count, 1)
        for row in range(rows):
            if not has_valid or valid[row]:
                deviation = _wide(x, row * width + i, (row + 1) * width) - batch_mean
                squares = fma(deviation, deviation, squares)

        mean, mean_residual = _wide(means, i, width), _wide(mean_residuals, i, width)
        var, var_residual = _wide(variances, i, width), _wide(var_residuals, i, width)
        if count[0] == 0 and batch_count:  # the stand-ins of an empty state must leave no rounding
            mean, var, mean_residual = batch_mean, convert(0, var), convert(0, var)
        share, gap = batch_count / total, batch_mean - mean - mean_residual
        _store_sum(new_means, new_mean_residuals, i, width, mean, share * gap + mean_residual)
        step = squares / total - share * (var + var_residual) + (share * gap) * ((1 - share) * gap)
        step = where(var + step + var_residual < 0, 0 - var, step + var_residual)
        _store_sum(new_variances, new_var_residuals, i, width, var, step)


def updated_moments(plan: None, *arrays: Any) -> None:
    (x, mean, *_), valid, new_state = arrays[:7], arrays[7:-6], arrays[-6:]
    rows = valid[0].size if valid else x.size // max(mean.size, 1)
    flat = map(np.ndarray.ravel, (*arrays[:7], *(valid or [x]), *new_state))
    items = max(-(-mean.size // LANES), 1)
    in_parallel(_updated_moments, items, 4 * rows, *flat, rows, bool(valid))


@compiled
def _normalized_by(
    start: int, stop: int, x: Any, means: Any, variances: Any, limit: Any, out: Any, has_limit: bool
) -> None:
    width = means.size
    # With one feature, all the rows are taken as one, so that every lane has work.
    rows, length = (1, stop - start) if width == 1 else (stop - start, width)
    for first in range(start * width, start * width + rows * length, max(length, 1)):
        for i in range(0, length, LANES):
            mean = convert(means[0], x.dtype.type) if width == 1 else load(means, i, width, 0)
            var = convert(variances[0], mean) if width == 1 else load(variances, i, width, 1)
            value = (load(x, first + i, first + length, 0) - mean) / sqrt(var + VARIANCE_EPSILON)
            if has_limit:
                value = clip(value, limit[0]) if limit[0] == limit[0] else convert(np.nan, value)
            store(out, first + i, first + length, value)


def normalized_by(plan: None, x: Any, mean: Any, var: Any, *arrays: Any) -> None:
    flat = x.ravel(), mean.ravel(), var.ravel(), arrays[0].ravel(), arrays[-1].ravel()
    in_parallel(_normalized_by, x.size // max(mean.size, 1), mean.size, *flat, len(arrays) == 2)
