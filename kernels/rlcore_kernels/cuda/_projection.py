"""Moving masses to the two nearest atoms of a support: C51's loss, and two-hot targets.

A group shares a row, and each thread collects the mass of its own atoms, so none adds to another's.
"""

from typing import Any

from ..interface import Plan, View
from ._groups import lane_bits_for, largest, over_rows, place, share, total
from ._helpers import mask_and_stride, stride, weighted
from ._jit import WARP, cuda, device, launch
from ._math import INF, NAN, ONE, ZERO, exp, log, maximum, real
from ._targets import greedy_action


@device
def _peak_and_mass(exchange: Any, logits: Any, first: int, size: int, lane_bits: int) -> Any:
    """Return the largest of `size` logits, or 0 if that is -inf, and the sum of their weights."""
    peak, mass = real(logits, -INF), real(logits, ZERO)
    for i in share(first, size, lane_bits):
        peak = maximum(peak, logits[i])
    peak = largest(exchange, peak, 1 << lane_bits)
    peak = peak if peak > -INF else ZERO
    for i in share(first, size, lane_bits):
        mass += exp(logits[i] - peak)
    return peak, total(exchange, mass, 1 << lane_bits)


@device
def _collect(atoms: Any, size: int, j: int, source: Any, transition: Any) -> Any:
    """Return the mass that lands on atom `j`, unnormalised, from the atoms of `source`."""
    (atoms_t, logits_t), first, count, peak = source
    (reward, discount), lowest, highest, here = transition, atoms[0], atoms[size - 1], atoms[j]
    below, above = atoms[j - 1] if j else here, atoms[j + 1] if j + 1 < size else here
    mass = real(atoms, ZERO)
    for k in range(count):
        at = reward + discount * atoms_t[k]
        at = lowest if at < lowest else highest if at > highest else at
        if below < at < above or at == here:
            side = below if at < here else above
            part = ONE if at == here else (side - at) / (side - here)
            mass += part if discount == ZERO else part * exp(logits_t[first + k] - peak)
        elif at != at:
            mass += NAN
    return mass


def _projected_cross_entropy(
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
    sizes: Any,
    strides: Any,
) -> None:
    (rows, actions, size_tm1, size_t, lane_bits), zero = sizes, real(slopes, ZERO)
    (group, lane), exchange = place(lane_bits), cuda.shared.array(WARP, type(zero))
    row = min(group, rows - 1)  # a group without a row reads the last one, and writes nothing
    action_in_range = 0 <= a_tm1[row] < actions
    taken = (row * actions + (a_tm1[row] if action_in_range else 0)) * size_tm1
    for i in share(row * actions * size_tm1, actions * size_tm1 if group < rows else 0, lane_bits):
        if not (action_in_range and taken <= i < taken + size_tm1):
            slopes[i] = ZERO
    own_atoms = size_tm1 if group < rows and action_in_range else 0

    a_t, has_action = greedy_action(selector, mask, strides[2], row, 1, actions)
    transition = r_t[row * strides[0]], weighted(discount_t[row * strides[1]], has_action)
    chosen, nan_if_unsorted = (row * actions + a_t) * size_t, zero
    peak_t, mass_t = _peak_and_mass(exchange, logits_t, chosen, size_t, lane_bits)
    mass_t = real(slopes, size_t) if transition[1] == ZERO else mass_t
    for j in share(1, size_tm1 - 1, lane_bits):
        nan_if_unsorted += ZERO if atoms_tm1[j] > atoms_tm1[j - 1] else NAN
    nan_if_unsorted = total(exchange, nan_if_unsorted, 1 << lane_bits)
    scale = (ZERO if mass_t == ZERO else ONE / mass_t) + nan_if_unsorted

    # The target is kept in `slopes` until they replace it, which saves a temporary array.
    peak, mass = _peak_and_mass(exchange, logits_tm1, taken, size_tm1, lane_bits)
    log_mass, loss, target_mass = log(ONE if mass == ZERO else mass), zero, zero
    for j in share(0, own_atoms, lane_bits):
        source, x = ((atoms_t, logits_t), chosen, size_t, peak_t), logits_tm1[taken + j]
        target = _collect(atoms_tm1, size_tm1, j, source, transition) * scale
        loss -= weighted(target, x - peak - log_mass)
        slopes[taken + j] = ZERO if x == -INF else target
        target_mass += slopes[taken + j]
    loss = total(exchange, loss, 1 << lane_bits)
    target_mass = total(exchange, target_mass, 1 << lane_bits)
    for i in share(taken, own_atoms, lane_bits):
        slopes[i] = exp(logits_tm1[i] - peak - log_mass) * target_mass - slopes[i]
    if lane == 0 and group < rows:
        losses[row] = loss if action_in_range else NAN


def projected_cross_entropy(plan: Plan, *arrays: View) -> None:
    inputs, (*masks, losses, slopes) = arrays[:8], arrays[8:]
    logits_tm1, _, a_tm1, r_t, discount_t, atoms_t, _, _ = inputs
    actions, size_tm1 = logits_tm1.shape[-2:]
    (mask, mask_stride), lane_bits = mask_and_stride(masks, a_tm1, actions), lane_bits_for(size_tm1)
    sizes = losses.size, actions, size_tm1, atoms_t.size, lane_bits
    arguments = *inputs, mask, losses, slopes, sizes, (stride(r_t), stride(discount_t), mask_stride)
    launch(plan, _projected_cross_entropy, losses.size << lane_bits, *arguments)


def _two_hot(probs: Any, layout: Any, x: Any, low: Any, bins_per_unit: Any) -> None:
    rows, bins, lane_bits = layout
    row, _ = place(lane_bits)
    if row < rows:
        unclipped = (x[row] - low[0]) * bins_per_unit[0]
        position = min(maximum(unclipped, ZERO), real(x, bins - 1))
        lower = min(int(position), bins - 2)
        upper_share = position - real(x, lower)
        for i in share(0, bins, lane_bits):
            prob = ONE - upper_share if i == lower else upper_share if i == lower + 1 else ZERO
            probs[row * bins + i] = prob if unclipped == unclipped else NAN


def two_hot(plan: Plan, x: View, *arrays: View, bins: int) -> None:
    low, bins_per_unit, probs = arrays
    matrix = probs._replace(shape=(x.size, bins))
    over_rows(plan, _two_hot, matrix, min(bins, WARP), x, low, bins_per_unit)


def _mean_of_bins(probs: Any, bins: Any, means: Any, rows: int, size: int, lane_bits: int) -> None:
    """Each bin of the lower half is taken together with its mirror image in the upper half."""
    (row, lane), mean = place(lane_bits), real(probs, ZERO)
    first, last, half = row * size, (row + 1) * size - 1, size // 2
    for i in share(0, half if row < rows else 0, lane_bits):
        low, high = bins[i], bins[size - 1 - i]
        if low == -high:  # a fused multiply-add would keep equal probabilities from cancelling
            mean += (probs[first + i] - probs[last - i]) * low
        else:
            mean += probs[first + i] * low + probs[last - i] * high
    mean = total(cuda.shared.array(WARP, type(mean)), mean, 1 << lane_bits)
    if lane == 0 and row < rows:
        means[row] = mean + probs[first + half] * bins[half] if size % 2 else mean


def mean_of_bins(plan: Plan, probs: View, bins: View, means: View) -> None:
    rows, lane_bits = means.size, lane_bits_for(bins.size // 8)
    launch(plan, _mean_of_bins, rows << lane_bits, probs, bins, means, rows, bins.size, lane_bits)
