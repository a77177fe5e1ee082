"""Running means and variances, and normalising by them.

A batch's rows are dealt out to *parts*. One thread sums one feature of one part, so that
neighbouring threads read neighbouring entries. A second launch then pools each feature's parts.
"""

import math
from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import VARIANCE_EPSILON
from ._groups import lane_bits_for, place, share, thread_number, total
from ._jit import WARP, cuda, launch
from ._math import NAN, clip, real, sqrt
from ._pooling import pool_count, pool_features

_ROWS_PER_PART, _MOST_THREADS = 16, 1 << 16
_EPSILON = np.float64(VARIANCE_EPSILON)


def _sum_parts(x: Any, valid: Any, partials: Any, sizes: Any) -> None:
    """Write the count, the mean and the squared deviations of each part of each feature."""
    rows, width, parts, has_valid, has_features = sizes
    (counts, means, squares), me = partials, thread_number()
    if me >= parts * width:
        return
    count = first = deviations = squared = np.float64(0)
    for row in range(me // width, rows, parts):
        if not has_valid or valid[row]:
            value = np.float64(x[row * width + me % width]) if has_features else first
            first = first if count else value  # deviations from a sample stay small
            count, deviations = count + 1, deviations + (value - first)
            squared += (value - first) * (value - first)
    shift = deviations / max(count, 1.0)
    counts[me], means[me], squares[me] = count, first + shift, squared - shift * deviations


def _pool_parts(old: Any, new: Any, partials: Any, sizes: Any, lane_bits: int) -> None:
    _, width, parts, _, has_features = sizes
    (feature, lane), (counts, means, squares) = place(lane_bits), partials
    own_parts, exchange = parts if feature < width else 0, cuda.shared.array(WARP, np.float64)
    count = mean = squared = np.float64(0)
    for part in share(0, own_parts, lane_bits):
        count += counts[part * width + feature]
        mean += counts[part * width + feature] * means[part * width + feature]
    count = total(exchange, count, 1 << lane_bits)
    mean = total(exchange, mean, 1 << lane_bits) / max(count, 1.0)
    for part in share(0, own_parts, lane_bits):
        at = part * width + feature
        squared += squares[at] + (counts[at] * (means[at] - mean)) * (means[at] - mean)
    squared = total(exchange, squared, 1 << lane_bits)
    if lane == 0 and feature < width:
        if has_features:
            pool_features(old, new, feature, width, (count, mean, squared))
        if feature == 0:
            pool_count(old, new, count)


def updated_moments(plan: Plan, x: View, *arrays: View) -> None:
    old, valid, new, features = arrays[:6], arrays[6:-6], arrays[-6:], arrays[0].size
    rows = math.prod(x.shape[: len(x.shape) - len(old[0].shape)])
    # Samples without features must still be counted, so they get one column that is never read.
    width, has_features = max(features, 1), int(features > 0)
    parts = max(1, min(rows // _ROWS_PER_PART, _MOST_THREADS // width))
    partials = tuple(plan.scratch(parts * width, "float64") for _ in range(3))
    sizes, lane_bits = (rows, width, parts, len(valid), has_features), lane_bits_for(parts // 4)
    launch(plan, _sum_parts, parts * width, x, valid[0] if valid else x, partials, sizes)
    launch(plan, _pool_parts, width << lane_bits, old, new, partials, sizes, lane_bits)


def _normalized_by(x: Any, mean: Any, var: Any, limit: Any, out: Any, sizes: Any) -> None:
    (size, width, has_limit), i = sizes, thread_number()
    if i < size:
        value = (x[i] - mean[i % width]) / sqrt(var[i % width] + real(x, _EPSILON))
        if has_limit:
            value = clip(value, limit[0]) if limit[0] == limit[0] else NAN
        out[i] = value


def normalized_by(plan: Plan, x: View, mean: View, var: View, *arrays: View) -> None:
    sizes = x.size, mean.size, len(arrays) - 1
    launch(plan, _normalized_by, x.size, x, mean, var, arrays[0], arrays[-1], sizes)
