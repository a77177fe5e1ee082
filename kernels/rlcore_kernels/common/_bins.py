"""Values as masses on a row of bins, and the cross-entropy of logits to such masses."""

from typing import Any

from ._helpers import clear
from ._platform import (
    INF,
    LANES,
    NAN,
    ONE,
    ZERO,
    exp,
    helper,
    items,
    largest,
    load,
    log_of_number,
    loop,
    over_items,
    repeated,
    store,
    total,
    unsigned,
    where,
)


@helper
def row_peak(x: Any, start: int, stop: int) -> Any:
    """Return the maximum, leaving out NaN, or 0 if that is -inf."""
    peaks = repeated(x, -INF)
    for i in range(start, stop, LANES):
        values = load(x, i, stop, -INF)
        peaks = where(values > peaks, values, peaks)
    return largest(peaks) if largest(peaks) > -INF else ZERO


@helper
def increases(x: Any, size: int) -> Any:
    """Say whether each entry is above the one before it."""
    out_of_order = repeated(x, ZERO)
    for i in range(1, size, LANES):
        rises = load(x, i, size, ONE) > load(x, i - 1, size - 1, ZERO)
        out_of_order = where(rises, out_of_order, ONE)
    return total(out_of_order) == ZERO


@helper
def deposit(
    atoms: Any, size: int, lower: int, position: Any, mass: Any, out: Any, first: int
) -> int:
    """Add `mass` to `out` at the atoms around `position`, and return the lower of the two.

    The search starts from the atom `lower`, so positions in order take linear time in all.
    """
    if size == 1:
        out[first] += mass
        return 0
    while lower > 0 and position < atoms[unsigned(lower)]:
        lower -= 1
    while lower < size - 2 and position >= atoms[unsigned(lower + 1)]:
        lower += 1
    below, above = atoms[unsigned(lower)], atoms[unsigned(lower + 1)]
    upper_share = (position - below) / (above - below)
    out[unsigned(first + lower)] += mass * (ONE - upper_share)
    out[unsigned(first + lower + 1)] += mass * upper_share
    return lower


@loop
def _soft_cross_entropy(
    start: int, stop: int, logits: Any, labels: Any, losses: Any, slopes: Any, width: int
) -> None:
    for row in items(start, stop):
        first, end = row * width, (row + 1) * width
        peak = row_peak(logits, first, end)
        masses = sums = legal_sums = products = repeated(logits, ZERO)
        for i in range(first, end, LANES):
            z, label = load(logits, i, end, -INF) - peak, load(labels, i, end, ZERO)
            mass = exp(z)
            store(slopes, i, end, mass)
            masses, sums = masses + mass, sums + where(label < ZERO, NAN, label)
            legal_sums += where(z == -INF, ZERO, label)
            products += where(label == ZERO, label, label * z)
        scale = ZERO if total(sums) == ZERO else ONE / total(sums)
        row_mass = ONE if total(masses) == ZERO else total(masses)
        legal_share = total(legal_sums) * scale
        loss = legal_share * log_of_number(row_mass) - total(products) * scale
        losses[row] = ZERO if total(sums) == ZERO else loss
        for i in range(first, end, LANES):
            target = where(load(logits, i, end, -INF) == -INF, ZERO, load(labels, i, end, ZERO))
            prob_term = load(slopes, i, end, ZERO) * (legal_share / row_mass)
            store(slopes, i, end, prob_term - target * scale)


def soft_cross_entropy(plan: Any, *arrays: Any) -> None:
    width = arrays[0].shape[-1]
    over_items(plan, _soft_cross_entropy, arrays[2].size, 20 + width, arrays, width)


@loop
def _two_hot_on_bins(start: int, stop: int, x: Any, bins: Any, probs: Any, size: int) -> None:
    bins_increase = increases(bins, size)
    for row in items(start, stop):
        first, position = row * size, min(max(x[row], bins[0]), bins[size - 1])
        if x[row] != x[row] or not bins_increase:
            for i in range(first, first + size):
                probs[i] = NAN
            continue
        lower, span = 0, size - 1  # a binary search for the bin at or below the position
        while span > 1:
            half = span // 2
            lower += half if bins[unsigned(lower + half)] <= position else 0
            span -= half
        clear(probs, first, first + size)
        deposit(bins, size, lower, position, ONE, probs, first)


def two_hot_on_bins(plan: Any, *arrays: Any) -> None:
    size = arrays[1].size
    over_items(plan, _two_hot_on_bins, arrays[0].size, 20 + size / 8, arrays, size)
