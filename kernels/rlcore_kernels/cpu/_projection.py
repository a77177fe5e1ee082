"""Moving masses to the two nearest atoms of a support: C51's loss, and two-hot targets."""

from typing import Any

from ._bins import deposit, increases, row_peak
from ._helpers import clear, mask_and_stride, stride, weighted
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
    load,
    log_of_number,
    loop,
    over_items,
    real,
    repeated,
    store,
    total,
    where,
)
from ._targets import greedy_action
from ._vector import flipped


@helper
def _cross_entropy_in_place(logits: Any, slopes: Any, start: int, stop: int, scale: Any) -> Any:
    """Return the cross-entropy of a row of `logits`, and write its gradient to `slopes`.

    On entry, `slopes` holds the target distribution divided by `scale`.
    """
    peak = row_peak(logits, start, stop)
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
    atoms_increase = increases(atoms_tm1, size_tm1)
    for row in items(start, stop):
        clear(slopes, row * actions * size_tm1, (row + 1) * actions * size_tm1)
        losses[row] = NAN
        if not 0 <= a_tm1[row] < actions:
            continue
        a_t, has_action = greedy_action(selector, mask, mask_stride, row, 1, actions)
        reward = r_t[row * reward_stride]
        discount = weighted(discount_t[row * discount_stride], has_action)
        taken, chosen = (row * actions + a_tm1[row]) * size_tm1, (row * actions + a_t) * size_t
        # The unnormalised target is summed in `slopes`, which saves a temporary array.
        peak, end = row_peak(logits_t, chosen, chosen + size_t), chosen + size_t
        sums, lower = repeated(slopes, ZERO), 0
        for i in range(0, size_t, LANES):
            masses = exp(load(logits_t, chosen + i, end, -INF) - peak)
            masses = repeated(slopes, ONE) if discount == ZERO else masses
            at = reward + discount * load(atoms_t, i, size_t, ZERO)
            at = where(at < lowest, lowest, where(at > highest, highest, at))
            sums += where(inside(i, size_t), where(at == at, masses, NAN), ZERO)
            for j in range(min(LANES, size_t - i)):
                position, mass = lane(at, j), lane(masses, j)
                lower = deposit(atoms_tm1, size_tm1, lower, position, mass, slopes, taken)
        scale = (ZERO if total(sums) == ZERO else ONE / total(sums)) if atoms_increase else NAN
        losses[row] = _cross_entropy_in_place(logits_tm1, slopes, taken, taken + size_tm1, scale)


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


@loop
def _mean_of_bins(start: int, stop: int, probs: Any, bins: Any, means: Any, size: int) -> None:
    """Each bin of the lower half is taken together with its mirror image in the upper half."""
    half = size // 2
    for row in items(start, stop):
        first, end, sums = row * size, (row + 1) * size, repeated(probs, ZERO)
        for i in range(0, half if size >= 2 * LANES else 0, LANES):  # long rows, in vectors
            mirrored = flipped(load(probs, end - i - LANES, end, ZERO))
            mirrored *= flipped(load(bins, size - i - LANES, size, ZERO))
            pairs = load(probs, first + i, end, ZERO) * load(bins, i, size, ZERO) + mirrored
            sums += where(inside(i, half), pairs, ZERO)
        mean = total(sums)
        for i in range(0 if size >= 2 * LANES else half):  # short rows, entry by entry
            mean += probs[first + i] * bins[i] + probs[end - 1 - i] * bins[size - 1 - i]
        means[row] = mean + probs[first + half] * bins[half] if size % 2 else mean


def mean_of_bins(plan: Any, *arrays: Any) -> None:
    size = arrays[1].size
    over_items(plan, _mean_of_bins, arrays[2].size, 5 + size / 8, arrays, size)
