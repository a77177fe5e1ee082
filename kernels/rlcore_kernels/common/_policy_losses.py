"""The losses of PPO and DPG."""

from typing import Any

from ..shared import MAX_LOG_RATIO
from ._platform import (
    HALF,
    LANES,
    NAN,
    ONE,
    ZERO,
    absolute,
    exp,
    items,
    lane,
    load,
    loop,
    over_items,
    packs,
    real,
    repeated,
    sqrt,
    store,
    total,
    where,
)


@loop
def _surrogate(
    start: int,
    stop: int,
    ratios: Any,
    advantages: Any,
    lower: Any,
    upper: Any,
    losses: Any,
    slopes: Any,
    divisor: int,
) -> None:
    for i in packs(start, stop):
        ratio, advantage = load(ratios, i, stop, ONE), load(advantages, i, stop, ZERO)
        ceiling, floor = ONE + upper[0], ONE - lower[0]
        capped = where(ratio <= ceiling, ratio, ceiling)
        floored = where(ratio >= floor, ratio, floor)
        clipped = where(ratio != ratio, ratio, where(advantage >= ZERO, capped, floored))
        slope = advantage / real(ratios, -divisor)
        store(losses, i, stop, slope * clipped)
        store(slopes, i, stop, where((clipped == ratio) | (ratio != ratio), slope, ZERO))


def surrogate(plan: Any, *arrays: Any, divisor: int) -> None:
    over_items(plan, _surrogate, arrays[0].size, 2, arrays, divisor)


@loop
def _ppo_losses(
    start: int,
    stop: int,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    lower: Any,
    upper: Any,
    dual: Any,
    divisor: Any,
    valid: Any,
    losses: Any,
    slopes: Any,
    has_valid: int,
    cap: int,
) -> None:
    highest = repeated(losses, cap)
    largest_ratio = exp(highest)
    for i in packs(start, stop):
        log_ratio = load(log_probs, i, stop, ZERO) - load(old_log_probs, i, stop, ZERO)
        advantage = load(advantages, i, stop, ZERO)
        if has_valid:
            is_valid = load(valid, i, stop, 0) != 0
            log_ratio = where(is_valid, log_ratio, ZERO)
            advantage = where(is_valid, advantage, ZERO)
        ratio = exp(where(log_ratio > highest, highest, log_ratio))
        floor = where(advantage >= ZERO, ZERO, repeated(losses, ONE - lower[0]))
        ceiling = where(advantage >= ZERO, ONE + upper[0], repeated(losses, dual[0]))
        safe = largest_ratio / where(absolute(advantage) > ONE, absolute(advantage), ONE)
        ceiling = where(ceiling > safe, safe, ceiling)
        clipped = where(ratio < floor, floor, ratio)
        clipped = where(clipped > ceiling, ceiling, clipped)
        clipped = where(floor + ceiling == floor + ceiling, clipped, NAN)  # NaN if either is
        loss = (ZERO - advantage / divisor[0]) * clipped
        is_flat = (ratio < floor) | (ratio > ceiling) | (log_ratio > highest)
        store(losses, i, stop, loss)
        store(slopes, i, stop, where(is_flat, ZERO, loss))


def ppo_losses(plan: Any, *arrays: Any) -> None:
    inputs, (*valid, losses, slopes) = arrays[:7], arrays[7:]
    arrays = *inputs, valid[0] if valid else losses, losses, slopes
    cap = MAX_LOG_RATIO["float32" if losses.dtype == "float32" else "float64"]
    over_items(plan, _ppo_losses, losses.size, 2, arrays, len(valid), cap)


@loop
def _dpg_losses(
    start: int,
    stop: int,
    actions: Any,
    gradients: Any,
    limit: Any,
    losses: Any,
    slopes: Any,
    width: int,
    has_limit: int,
) -> None:
    for row in items(start, stop):
        first, end, scale = row * width, (row + 1) * width, real(losses, ONE)
        if has_limit:
            sizes = squares = repeated(losses, ZERO)
            for i in range(first, end, LANES):
                sizes += absolute(load(gradients, i, end, ZERO))
            unit = ONE if total(sizes) == ZERO else total(sizes)
            for i in range(first, end, LANES):
                share = load(gradients, i, end, ZERO) / unit
                squares += share * share
            norm = unit * lane(sqrt(repeated(losses, total(squares))), 0)
            scale = scale if norm <= limit[0] else limit[0] / norm
        for i in range(first, end, LANES):
            action = load(actions, i, end, ZERO)  # if it is not finite, its loss is NaN
            slope = (action - action) - scale * load(gradients, i, end, ZERO)
            store(losses, i, end, HALF * slope * slope)
            store(slopes, i, end, slope)


def dpg_losses(plan: Any, *arrays: Any) -> None:
    actions, gradients, *limit, losses, slopes = arrays
    width, arrays = actions.shape[-1], (actions, gradients, *(limit or [actions]), losses, slopes)
    over_items(plan, _dpg_losses, actions.size // width, 15 + width, arrays, width, len(limit))
