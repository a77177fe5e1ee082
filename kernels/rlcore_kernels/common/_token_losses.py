"""The loss of each token in GRPO and its successors."""

from typing import Any

import numpy as np

from ..shared import MAX_LOG_RATIO
from ._platform import (
    HALF,
    NAN,
    ONE,
    ZERO,
    absolute,
    exp,
    helper,
    load,
    loop,
    over_items,
    packs,
    real,
    repeated,
    store,
    where,
)

# Below `_NEAR`, subtracting 1 + x from exp(x) would leave few digits, so its series is summed.
_NEAR, _TERMS = np.float32(0.25), 12


@helper
def _k3_and_slope(like: Any, x: Any) -> Any:
    """Return ``exp(x) - 1 - x`` and ``exp(x) - 1``."""
    series = repeated(like, ONE)
    for order in range(_TERMS, 2, -1):
        series = ONE + series * x * (ONE / real(like, order))
    by_series, is_near = series * x * x * HALF, absolute(x) < _NEAR
    slope = where(is_near, by_series + x, exp(x) - ONE)
    return where(is_near, by_series, slope - x), slope


@loop
def _token_losses(
    start: int,
    stop: int,
    log_ratios: Any,
    log_probs: Any,
    ref_log_probs: Any,
    advantages: Any,
    weights: Any,
    valid: Any,
    lower: Any,
    upper: Any,
    dual: Any,
    kl_coef: Any,
    losses: Any,
    ratio_slopes: Any,
    log_prob_slopes: Any,
    cispo: int,
    cap: int,
) -> None:
    highest, zeros = repeated(losses, cap), repeated(losses, ZERO)
    low, high = repeated(losses, ONE - lower[0]), repeated(losses, ONE + upper[0])
    for i in packs(start, stop):
        log_ratio, log_prob = load(log_ratios, i, stop, ZERO), load(log_probs, i, stop, ZERO)
        weight = load(weights, i, stop, ZERO)
        advantage = where(weight == ZERO, ZERO, weight * load(advantages, i, stop, ZERO))
        log_ratio = where(weight == ZERO, ZERO, log_ratio)
        ratio = exp(where(log_ratio > highest, highest, log_ratio))
        floor, ceiling = low, high
        if not cispo:
            floor = where(advantage >= ZERO, ZERO, low)
            ceiling = where(advantage >= ZERO, high, dual[0])
        clipped = where(ratio < floor, floor, where(ratio > ceiling, ceiling, ratio))
        loss = ZERO - advantage * where((floor == floor) & (ceiling == ceiling), clipped, NAN)
        if cispo:
            ratio_slope, log_prob_slope = zeros, loss
            loss = where(loss == ZERO, ZERO, loss * log_prob)
        else:
            is_flat = (ratio < floor) | (ratio > ceiling) | (log_ratio > highest)
            ratio_slope, log_prob_slope = where(is_flat, ZERO, loss), zeros
        if kl_coef[0] != ZERO:
            gap = load(ref_log_probs, i, stop, ZERO) - log_prob
            k3, k3_slope = _k3_and_slope(losses, where(gap > highest, highest, gap))
            loss = loss + k3 * kl_coef[0]
            log_prob_slope = log_prob_slope - where(gap > highest, ZERO, k3_slope * kl_coef[0])
        is_valid = load(valid, i, stop, 0) != 0
        store(losses, i, stop, where(is_valid, loss, ZERO))
        store(ratio_slopes, i, stop, where(is_valid, ratio_slope, ZERO))
        store(log_prob_slopes, i, stop, where(is_valid, log_prob_slope, ZERO))


def token_losses(plan: Any, *arrays: Any, cispo: int, has_reference: int) -> None:
    """The loop needs no `has_reference`, since it skips the KL whenever `kl_coef` is 0."""
    cap = MAX_LOG_RATIO["float32" if arrays[0].dtype == "float32" else "float64"]
    over_items(plan, _token_losses, arrays[0].size, 2, arrays, cispo, cap)
