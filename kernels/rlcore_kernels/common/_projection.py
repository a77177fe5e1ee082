"""Moving masses to the two nearest atoms of a support: C51's loss, and two-hot targets."""

from typing import Any

from ._scalar import (
    INF,
    NAN,
    ONE,
    ZERO,
    exp,
    helper,
    items,
    log,
    loop,
    over_items,
    real,
    span,
    summing_helper,
)
from ._targets import clear, greedy_action, mask_and_pitch, pitch, weighted


@helper
def _peak(x: Any, start: int, stop: int) -> Any:
    """Return the maximum, leaving out NaN, or 0 if that is -inf."""
    peak = real(x, -INF)
    for i in span(start, stop):
        peak = x[i] if x[i] > peak else peak
    return peak if peak > -INF else ZERO


@helper
def _increases(x: Any, size: int) -> Any:
    increases = True
    for i in range(1, size):
        increases &= x[i] > x[i - 1]
    return increases


@helper
def _deposit(
    atoms: Any, size: int, lower: int, position: Any, mass: Any, out: Any, first: int
) -> int:
    """Add `mass` to `out` at the atoms around `position`, and return the lower of the two.

    The search starts from the atom `lower`, so positions in order take linear time in all.
    """
    position = atoms[0] if position < atoms[0] else position
    position = atoms[size - 1] if position > atoms[size - 1] else position
    if size == 1:
        out[first] += mass if position == position else NAN
        return 0
    while lower > 0 and position < atoms[lower]:
        lower -= 1
    while lower < size - 2 and position >= atoms[lower + 1]:
        lower += 1
    upper_share = (position - atoms[lower]) / (atoms[lower + 1] - atoms[lower])
    out[first + lower] += mass * (ONE - upper_share)
    out[first + lower + 1] += mass * upper_share
    return lower


@summing_helper
def _cross_entropy(logits: Any, slopes: Any, start: int, stop: int, scale: Any) -> Any:
    """Return the loss against the target that `slopes` holds times `scale`, and replace that."""
    peak, mass, target_mass = _peak(logits, start, stop), real(logits, ZERO), real(logits, ZERO)
    for i in span(start, stop):
        mass += exp(logits[i] - peak)
        target_mass += ZERO if logits[i] == -INF else slopes[i] * scale
    log_mass, loss = log(ONE if mass == ZERO else mass), real(logits, ZERO)
    for i in span(start, stop):
        target, log_prob = slopes[i] * scale, logits[i] - peak - log_mass
        loss -= weighted(target, log_prob)
        slopes[i] = exp(log_prob) * target_mass - (ZERO if logits[i] == -INF else target)
    return loss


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
    reward_pitch: int,
    discount_pitch: int,
    mask_pitch: int,
) -> None:
    for row in items(start, stop):
        clear(slopes, row * actions * size_tm1, (row + 1) * actions * size_tm1)
        losses[row] = NAN
        if not 0 <= a_tm1[row] < actions:
            continue
        a_t, has_action = greedy_action(selector, mask, mask_pitch, row, 1, actions)
        reward = r_t[row * reward_pitch]
        discount = weighted(discount_t[row * discount_pitch], has_action)
        taken, chosen = (row * actions + a_tm1[row]) * size_tm1, (row * actions + a_t) * size_t
        # The target is gathered where its slopes will be, and normalised as it is read.
        peak, total, lower = _peak(logits_t, chosen, chosen + size_t), real(slopes, ZERO), 0
        for i in range(size_t):
            mass = ONE if discount == ZERO else exp(logits_t[chosen + i] - peak)
            position = reward + discount * atoms_t[i]
            lower = _deposit(atoms_tm1, size_tm1, lower, position, mass, slopes, taken)
            total += mass if position == position else NAN
        scale = (ZERO if total == ZERO else ONE / total) if _increases(atoms_tm1, size_tm1) else NAN
        losses[row] = _cross_entropy(logits_tm1, slopes, taken, taken + size_tm1, scale)


def projected_cross_entropy(stream: Any, *arrays: Any) -> None:
    inputs, (*masks, losses, slopes) = arrays[:8], arrays[8:]
    logits_tm1, _, a_tm1, r_t, discount_t, atoms_t, _, _ = inputs
    actions, size_tm1 = logits_tm1.shape[-2:]
    mask, mask_pitch = mask_and_pitch(masks, a_tm1, actions)
    arrays = *inputs, mask, losses, slopes
    sizes = actions, size_tm1, atoms_t.size, pitch(r_t), pitch(discount_t), mask_pitch
    nanoseconds = 10 * (size_tm1 + atoms_t.size)
    over_items(stream, _projected_cross_entropy, losses.size, nanoseconds, arrays, *sizes)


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


def two_hot(stream: Any, *arrays: Any, bins: int) -> None:
    over_items(stream, _two_hot, arrays[0].size, 5 + bins / 8, arrays, bins)
