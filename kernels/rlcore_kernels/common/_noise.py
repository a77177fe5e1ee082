"""The noise of evolution strategies, which is used while it is still in registers.

An item is a pack of counters, which gives two packs of entries, `NOISE_RUN` apart.
"""

from typing import Any

from ..shared import NOISE_RUN, noise_counters
from ._platform import (
    LANES,
    ZERO,
    helper,
    items,
    load,
    loop,
    over_items,
    repeated,
    store,
    two_normals,
    unsigned,
)

_NANOSECONDS = 70  # for one pack of counters


@helper
def _first_entry(counter: int) -> int:
    """Return the entry of the noise that a counter's first word gives."""
    return counter + (counter & -NOISE_RUN)


@helper
def _store_copies(arrays: Any, sizes: Any, row: int, entry: int, noise: Any) -> None:
    (mean, std, scales, out), (size, copies, has_std) = arrays, sizes
    if entry < size:
        centre, noise = load(mean, entry, size, ZERO), repeated(scales, noise)
        if has_std:
            noise = noise * load(std, entry, size, ZERO)
        for copy in range(row * copies, (row + 1) * copies):
            noisy = centre + noise * scales[unsigned(copy)]
            store(out, copy * size + entry, (copy + 1) * size, noisy)


@loop
def _noisy_copies(
    start: int,
    stop: int,
    mean: Any,
    key: Any,
    draws: Any,
    scales: Any,
    std: Any,
    out: Any,
    packs: int,
    size: int,
    copies: int,
    has_std: int,
) -> None:
    arrays, sizes = (mean, std, scales, out), (size, copies, has_std)
    for item in items(start, stop):
        row = item // packs
        counter = (item - row * packs) * LANES
        x, y = two_normals(key, draws[unsigned(row)], counter)
        _store_copies(arrays, sizes, row, _first_entry(counter), x)
        _store_copies(arrays, sizes, row, _first_entry(counter) + NOISE_RUN, y)


def noisy_copies(plan: Any, mean: Any, key: Any, draws: Any, scales: Any, *rest: Any) -> None:
    *std, out = rest
    (rows, copies), size = scales.shape, mean.shape[0]
    packs = noise_counters(size) // LANES
    arrays = mean, key, draws, scales, std[0] if std else scales, out
    sizes = packs, size, copies, len(std)
    over_items(plan, _noisy_copies, rows * packs, _NANOSECONDS, arrays, *sizes)


@helper
def _store_both(out: Any, entry: int, end: int, x: Any, y: Any) -> None:
    if entry < end:
        store(out, entry, end, x)
    if entry + NOISE_RUN < end:
        store(out, entry + NOISE_RUN, end, y)


@loop
def _weighted_noise(
    start: int,
    stop: int,
    weights: Any,
    key: Any,
    offset: Any,
    sums: Any,
    square_sums: Any,
    packs: int,
    size: int,
    draws: int,
    squares: int,
) -> None:
    for item in items(start, stop):
        row = item // packs
        counter = (item - row * packs) * LANES
        sum_x = sum_y = square_x = square_y = repeated(weights, ZERO)
        for draw in range(row * draws, (row + 1) * draws):
            weight = weights[unsigned(draw)]
            if weight != ZERO:  # CEM and CMA-ES give half of the members a weight of 0
                x32, y32 = two_normals(key, draw, (offset[0] >> 1) + counter)
                x, y = repeated(weights, x32), repeated(weights, y32)
                sum_x, sum_y = sum_x + x * weight, sum_y + y * weight
                if squares:
                    square_x, square_y = square_x + x * weight * x, square_y + y * weight * y
        entry, end = row * size + _first_entry(counter), (row + 1) * size
        _store_both(sums, entry, end, sum_x, sum_y)
        if squares:
            _store_both(square_sums, entry, end, square_x, square_y)


def weighted_noise(
    plan: Any, weights: Any, key: Any, offset: Any, *outputs: Any, size: int, squares: int
) -> None:
    (rows, draws), packs = weights.shape, noise_counters(size) // LANES
    arrays = weights, key, offset, outputs[0], outputs[-1]
    sizes = packs, size, draws, squares
    over_items(plan, _weighted_noise, rows * packs, _NANOSECONDS * draws, arrays, *sizes)
