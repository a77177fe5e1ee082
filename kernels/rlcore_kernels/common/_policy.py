"""Epsilon-greedy and squashed Gaussian policies."""

import math
from typing import Any

import numpy as np

from ._helpers import is_allowed, mask_and_stride, stride
from ._platform import (
    HALF,
    INF,
    NAN,
    ONE,
    ZERO,
    absolute,
    exp,
    items,
    load,
    log,
    log1p,
    log_of_number,
    loop,
    over_items,
    packs,
    real,
    store,
    where,
)
from ._series import split

_TWO = np.float32(2)
# The constant terms of a squashed log-density: log(4) from tanh's slope, and the Gaussian's
# log(2 pi) / 2.
_LOG_SCALE, _LOG_SCALE_REST = split(math.log(4 * math.sqrt(math.tau)))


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
    arrays = scores, epsilons, mask, log_probs, legal
    sizes = actions, stride(epsilons), mask_stride
    over_items(plan, _epsilon_greedy, scores.size // actions, 20 + 3 * actions, arrays, *sizes)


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
