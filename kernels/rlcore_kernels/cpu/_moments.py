"""Running means and variances, and normalising by them."""

import math
from typing import Any

import numpy as np

from ..shared import VARIANCE_EPSILON
from ..threads import in_parallel
from ._jit import compiled
from ._math import clip
from ._memory import load, store
from ._pooling import load_double, pool_count, pool_features
from ._vector import LANES, convert, fma, sqrt


@compiled
def _updated_moments(
    start: int, stop: int, x: Any, valid: Any, rows: int, has_valid: bool, *states: Any
) -> None:
    old, new = states[:6], states[6:]
    width, batch_count = old[0].size, 0
    for row in range(rows):
        batch_count += 1 if not has_valid or valid[row] else 0
    if start == 0:
        pool_count(old, new, batch_count)
    for i in range(start * LANES, min(stop * LANES, width), LANES):
        sums = squares = convert(0, np.float64)
        for row in range(rows):
            if not has_valid or valid[row]:
                sums += load_double(x, row * width + i, (row + 1) * width)
        batch_mean = sums / max(batch_count, 1)
        for row in range(rows):
            if not has_valid or valid[row]:
                deviation = load_double(x, row * width + i, (row + 1) * width) - batch_mean
                squares = fma(deviation, deviation, squares)
        pool_features(old, new, i, width, (batch_count, batch_mean, squares))


def updated_moments(plan: None, *arrays: Any) -> None:
    (x, mean, *_), valid, new_state = arrays[:7], arrays[7:-6], arrays[-6:]
    # The shapes are a last resort, since a scalar `mean` may arrive with one axis.
    rows = x.size // mean.size if mean.size else math.prod(x.shape[: x.ndim - mean.ndim])
    x, flags, *states = map(np.ndarray.ravel, (x, *(valid or [x]), *arrays[1:7], *new_state))
    items = max(-(-mean.size // LANES), 1)
    in_parallel(_updated_moments, items, 4 * rows, x, flags, rows, bool(valid), *states)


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
