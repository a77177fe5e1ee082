"""Moving masses to the two nearest atoms of a support: C51's loss, and two-hot targets."""

from typing import Any

from ._platform import (
    INF,
    LANES,
    NAN,
    ONE,
    ZERO,
    exp,
    helper,
    inside,
    items,
    lane,
    largest,
    load,
    log_of_number,
    loop,
    over_items,
    real,
    repeated,
    store,
    total,
    unsigned,
    where,
)
from ._targets import clear, greedy_action, mask_and_stride, stride, weighted


@helper
def _peak(x: Any, start: int, stop: int) -> Any:
    """Return the maximum, leaving out NaN, or 0 if that is -inf."""
    peaks = repeated(x, -INF)
    for i in range(start, stop, LANES):
        values = load(x, i, stop, -INF)
        peaks = where(values > peaks, values, peaks)
    return largest(peaks) if largest(peaks) > -INF else ZERO


@helper
def _increases(x: Any, size: int) -> Any:
    faults = repeated(x, ZERO)
    for i in range(1, size, LANES):
        faults = where(load(x, i, size, ONE) > load(x, i - 1, size - 1, ZERO), faults, ONE)
    return total(faults) == ZERO


@helper
def _deposit(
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


@helper
def _cross_entropy(logits: Any, slopes: Any, start: int, stop: int, scale: Any) -> Any:
    """Return the loss against the target that `slopes` holds times `scale`, and replace that."""
    peak = _peak(logits, start, stop)
    masses = target_masses = losses = repeated(logits, ZERO)
    for i in range(start, stop, LANES):
        x = load(logits, i, stop, -INF)
        masses += exp(x - peak)
        target_masses += where(x == -INF, ZERO, load(slopes, i, stop, ZERO) * scale)
    log_mass = log_of_number(ONE if total(masses) == ZERO else total(masses))
    for i in range(start, stop, LANES):
        x, target = load(logits, i, stop, -INF), load(slopes, i, stop, ZERO) * scale
        log_prob = x - peak - log_mass
        losses -= where(target == ZERO, target, target * log_prob)
        slope = exp(log_prob) * total(target_masses) - where(x == -INF, ZERO, target)
        store(slopes, i, stop, slope)
    return total(losses)


@loop
def _projected_cross_entropy(
    start: int,
    stop: int,
    logits_tm1: Any,
    atoms_tm1: Any,
    a_tm1: Any,
    r_t: Any,
    discount_t: Any,
    atoms_t: Any,
    logits_t: Any,
    selector: Any,
    mask: Any,
    losses: Any,
    slopes: Any,
    actions: int,
    size_tm1: int,
    size_t: int,
    reward_stride: int,
    discount_stride: int,
    mask_stride: int,
) -> None:
    lowest, highest = atoms_tm1[0], atoms_tm1[size_tm1 - 1]
    is_sound = _increases(atoms_tm1, size_tm1)
    for row in items(start, stop):
        clear(slopes, row * actions * size_tm1, (row + 1) * actions * size_tm1)
        losses[row] = NAN
        if not 0 <= a_tm1[row] < actions:
            continue
        a_t, has_action = greedy_action(selector, mask, mask_stride, row, 1, actions)
        reward = r_t[row * reward_stride]
        discount = weighted(discount_t[row * discount_stride], has_action)
        taken, chosen = (row * actions + a_tm1[row]) * size_tm1, (row * actions + a_t) * size_t
        # The target is gathered where its slopes will be, and normalised as it is read.
        peak, end = _peak(logits_t, chosen, chosen + size_t), chosen + size_t
        sums, lower = repeated(slopes, ZERO), 0
        for i in range(0, size_t, LANES):
            masses = exp(load(logits_t, chosen + i, end, -INF) - peak)
            masses = repeated(slopes, ONE) if discount == ZERO else masses
            at = reward + discount * load(atoms_t, i, size_t, ZERO)
            at = where(at < lowest, lowest, where(at > highest, highest, at))
            sums += where(inside(i, size_t), where(at == at, masses, NAN), ZERO)
            for j in range(min(LANES, size_t - i)):
                position, mass = lane(at, j), lane(masses, j)
                lower = _deposit(atoms_tm1, size_tm1, lower, position, mass, slopes, taken)
        scale = (ZERO if total(sums) == ZERO else ONE / total(sums)) if is_sound else NAN
        losses[row] = _cross_entropy(logits_tm1, slopes, taken, taken + size_tm1, scale)


def projected_cross_entropy(plan: Any, *arrays: Any) -> None:
    inputs, (*masks, losses, slopes) = arrays[:8], arrays[8:]
    logits_tm1, _, a_tm1, r_t, discount_t, atoms_t, _, _ = inputs
    actions, size_tm1 = logits_tm1.shape[-2:]
    mask, mask_stride = mask_and_stride(masks, a_tm1, actions)
    arrays = *inputs, mask, losses, slopes
    sizes = actions, size_tm1, atoms_t.size, stride(r_t), stride(discount_t), mask_stride
    nanoseconds = 3 * (size_tm1 + atoms_t.size)
    over_items(plan, _projected_cross_entropy, losses.size, nanoseconds, arrays, *sizes)


@loop
def _two_hot(
    start: int, stop: int, x: Any, low: Any, bins_per_unit: Any, probs: Any, bins: int
) -> None:
    for row in items(start, stop):
        first, position = row * bins, (x[row] - low[0]) * bins_per_unit[0]
        if position != position:
            for i in range(first, first + bins):
                probs[i] = NAN
            continue
        position = min(max(position, ZERO), real(x, bins - 1))
        lower = min(int(position), bins - 2)
        upper_share = position - real(x, lower)
        clear(probs, first, first + bins)
        probs[first + lower], probs[first + lower + 1] = ONE - upper_share, upper_share


def two_hot(plan: Any, *arrays: Any, bins: int) -> None:
    over_items(plan, _two_hot, arrays[0].size, 5 + bins / 8, arrays, bins)
