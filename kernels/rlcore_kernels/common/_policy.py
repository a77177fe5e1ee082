"""Epsilon-greedy and squashed Gaussian policies, and the losses of PPO and DPG."""

import math
from typing import Any

import numpy as np

from ..shared import MAX_LOG_RATIO
from ._platform import (
    HALF,
    INF,
    LANES,
    NAN,
    ONE,
    ZERO,
    absolute,
    exp,
    items,
    lane,
    load,
    log,
    log1p,
    log_of_number,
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
from ._targets import is_allowed, mask_and_stride, stride

_TWO = np.float32(2)
# The constant terms of a squashed log-density: log(4) from tanh's slope, and the Gaussian's
# log(2 pi) / 2. A sum of two float32 numbers holds them precisely enough for float64.
_LOG_SCALE = np.float32(math.log(4 * math.sqrt(math.tau)))
_LOG_SCALE_REST = np.float32(math.log(4 * math.sqrt(math.tau)) - float(_LOG_SCALE))


@loop
def _epsilon_greedy(
    start: int,
    stop: int,
    scores: Any,
    epsilons: Any,
    mask: Any,
    log_probs: Any,
    legal: Any,
    actions: int,
    epsilon_stride: int,
    mask_stride: int,
) -> None:
    for row in items(start, stop):
        first, epsilon = row * actions, epsilons[row * epsilon_stride]
        best, ties, num_legal = real(scores, -INF), 0, 0
        for action in range(actions):
            score = scores[first + action]
            legal[first + action] = is_allowed(mask, mask_stride, row, action) and score != -INF
            if legal[first + action]:
                num_legal += 1
                if score > best or score != score:
                    best, ties = score, 0
                ties += 1 if score == best else 0
        uniform_share = epsilon / real(scores, max(num_legal, 1))
        of_best = log_of_number((ONE - epsilon) / real(scores, max(ties, 1)) + uniform_share)
        of_others = log_of_number(uniform_share)
        for i in range(first, first + actions):
            log_prob = (of_best if scores[i] == best else of_others) if legal[i] else -INF
            log_probs[i] = log_prob if best == best else NAN


def epsilon_greedy(plan: Any, *arrays: Any) -> None:
    scores, epsilons, *masks, log_probs, legal = arrays
    actions = scores.shape[-1]
    mask, mask_stride = mask_and_stride(masks, scores, actions)
    arrays, sizes = (
        (scores, epsilons, mask, log_probs, legal),
        (actions, stride(epsilons), mask_stride),
    )
    over_items(plan, _epsilon_greedy, scores.size // actions, 20 + 3 * actions, arrays, *sizes)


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
        capped, floored = (
            where(ratio <= ceiling, ratio, ceiling),
            where(ratio >= floor, ratio, floor),
        )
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
            counts = load(valid, i, stop, 0) != 0
            log_ratio, advantage = where(counts, log_ratio, ZERO), where(counts, advantage, ZERO)
        ratio = exp(where(log_ratio > highest, highest, log_ratio))
        floor = where(advantage >= ZERO, ZERO, repeated(losses, ONE - lower[0]))
        ceiling = where(advantage >= ZERO, ONE + upper[0], repeated(losses, dual[0]))
        safe = largest_ratio / where(absolute(advantage) > ONE, absolute(advantage), ONE)
        ceiling = where(ceiling > safe, safe, ceiling)
        clipped = where(ratio < floor, floor, where(ratio > ceiling, ceiling, ratio))
        clipped = where(floor + ceiling == floor + ceiling, clipped, NAN)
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
            action = load(actions, i, end, ZERO)
            slope = (action - action) - scale * load(gradients, i, end, ZERO)  # NaN shows
            store(losses, i, end, HALF * slope * slope)
            store(slopes, i, end, slope)


def dpg_losses(plan: Any, *arrays: Any) -> None:
    actions, gradients, *limit, losses, slopes = arrays
    width, arrays = actions.shape[-1], (actions, gradients, *(limit or [actions]), losses, slopes)
    over_items(plan, _dpg_losses, actions.size // width, 15 + width, arrays, width, len(limit))


@loop
def _squashed_sample(
    start: int,
    stop: int,
    means: Any,
    stds: Any,
    noises: Any,
    lows: Any,
    highs: Any,
    tanhs: Any,
    actions: Any,
    log_densities: Any,
    action_by_mean: Any,
    action_by_std: Any,
    log_density_by_mean: Any,
    log_density_by_std: Any,
) -> None:
    for i in packs(start, stop):
        std, noise = load(stds, i, stop, ONE), load(noises, i, stop, ZERO)
        low, high = load(lows, i, stop, ZERO), load(highs, i, stop, ONE)
        abs_u, tanh = absolute(load(means, i, stop, ZERO) + std * noise), load(tanhs, i, stop, ZERO)
        centre, radius = high * HALF + low * HALF, high * HALF - low * HALF

        action = _TWO * (centre * HALF + radius * HALF * tanh)
        store(actions, i, stop, where(action < low, low, where(action > high, high, action)))
        slope = where((action < low) | (action > high), ZERO, radius) * (ONE - tanh * tanh)
        store(action_by_mean, i, stop, slope)
        store(action_by_std, i, stop, slope * noise)

        gaussian = -HALF * noise * noise - log(std)
        squashing = log(radius) - _TWO * (abs_u + log1p(exp(-_TWO * abs_u)))
        store(log_densities, i, stop, gaussian - squashing - _LOG_SCALE - _LOG_SCALE_REST)
        store(log_density_by_mean, i, stop, _TWO * tanh)
        store(log_density_by_std, i, stop, _TWO * tanh * noise - ONE / std)


def squashed_sample(plan: Any, *arrays: Any) -> None:
    over_items(plan, _squashed_sample, arrays[0].size, 4, arrays)
