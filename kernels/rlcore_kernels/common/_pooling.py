"""Merging a batch's mean and variance into running ones.

The arithmetic is in float64. What is lost in rounding a result to float32 becomes its residual.
"""

from typing import Any

import numpy as np

from ._platform import ZERO, double, helper, load, repeated, store, where


@helper
def load_double(x: Any, start: int, stop: int) -> Any:
    return double(load(x, start, stop, ZERO))


@helper
def _store_sum(values: Any, residuals: Any, start: int, stop: int, base: Any, step: Any) -> None:
    """Store ``base + step`` in `values`, and its rounding error in `residuals`."""
    rounded = double(repeated(values, base + step))
    store(values, start, stop, rounded)
    store(residuals, start, stop, step - (rounded - base))


@helper
def pool_count(old: Any, new: Any, batch_count: Any) -> None:
    """`old` and `new` are the six arrays of a `RunningMoments`."""
    (_, _, count, _, _, residual), (_, _, new_count, _, _, new_residual) = old, new
    step = load_double(residual, 0, 1) + batch_count
    _store_sum(new_count, new_residual, 0, 1, load_double(count, 0, 1), step)


@helper
def pool_features(old: Any, new: Any, i: int, width: int, batch: Any) -> None:
    """Update the pack of features at `i`. `batch` is its count, mean and squared deviations."""
    means, variances, count, mean_residuals, var_residuals, count_residual = old
    new_means, new_variances, _, new_mean_residuals, new_var_residuals, _ = new
    batch_count, batch_mean, squares = batch
    total = max(np.float64(count[0]) + count_residual[0] + batch_count, 1.0)
    mean, mean_residual = load_double(means, i, width), load_double(mean_residuals, i, width)
    var, var_residual = load_double(variances, i, width), load_double(var_residuals, i, width)
    if count[0] == 0 and batch_count:  # the first batch replaces the initial 0 and 1 exactly
        mean, var, mean_residual = batch_mean, double(ZERO), double(ZERO)
    share, gap = batch_count / total, batch_mean - mean - mean_residual
    _store_sum(new_means, new_mean_residuals, i, width, mean, share * gap + mean_residual)
    step = squares / total - share * (var + var_residual) + (share * gap) * ((1 - share) * gap)
    step = where(var + step + var_residual < 0, 0 - var, step + var_residual)
    _store_sum(new_variances, new_var_residuals, i, width, var, step)
