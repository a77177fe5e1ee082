"""Epsilon-greedy and squashed Gaussian policies, and PPO's loss."""

import math
from typing import Any

import numpy as np

from ._scalar import (
    HALF,
    INF,
    NAN,
    ONE,
    ZERO,
    entries,
    exp,
    items,
    log,
    log1p,
    loop,
    over_items,
    real,
)  # fmt: skip
from ._targets import is_allowed, mask_and_pitch, pitch

_TWO = np.float32(2)
# log(4) + log(2 pi) / 2, as a sum of two float32 numbers, which is precise enough for float64.
_CONSTANT = np.float32(math.log(4 * math.sqrt(math.tau)))
_CONSTANT_REST = np.float32(math.log(4 * math.sqrt(math.tau)) - float(_CONSTANT))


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
    epsilon_pitch: int,
    mask_pitch: int,
) -> None:
    for row in items(start, stop):
        first, epsilon = row * actions, epsilons[row * epsilon_pitch]
        best, ties, num_legal = real(scores, -INF), 0, 0
        for action in range(actions):
            score = scores[first + action]
            legal[first + action] = is_allowed(mask, mask_pitch, row, action) and score != -INF
            if legal[first + action]:
                num_legal += 1
                if score > best or score != score:
                    best, ties = score, 0
                ties += 1 if score == best else 0
        uniform_share = epsilon / real(scores, max(num_legal, 1))
        of_best, of_others = ZERO - log(real(scores, max(ties, 1))), real(scores, -INF)
        if uniform_share != ZERO:
            of_best = log((ONE - epsilon) * exp(of_best) + uniform_share)
            of_others = log(uniform_share)
        for i in range(first, first + actions):
            log_prob = (of_best if scores[i] == best else of_others) if legal[i] else -INF
            log_probs[i] = log_prob if best == best else NAN


def epsilon_greedy(stream: Any, *arrays: Any) -> None:
    scores, epsilons, *masks, log_probs, legal = arrays
    actions = scores.shape[-1]
    mask, mask_pitch = mask_and_pitch(masks, scores, actions)
    arrays, sizes = (
        (scores, epsilons, mask, log_probs, legal),
        (actions, pitch(epsilons), mask_pitch),
    )
    over_items(stream, _epsilon_greedy, scores.size // actions, 20 + 3 * actions, arrays, *sizes)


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
) -> None:
    for i in entries(start, stop):
        ratio, advantage = ratios[i], advantages[i]
        bound = ONE + upper[0] if advantage >= ZERO else ONE - lower[0]
        within = ratio <= bound if advantage >= ZERO else ratio >= bound
        is_free = within or ratio != ratio
        losses[i] = -advantage * (ratio if is_free else bound)
        slopes[i] = -advantage if is_free else ZERO


def surrogate(stream: Any, *arrays: Any) -> None:
    over_items(stream, _surrogate, arrays[0].size, 2, arrays)


@loop
def _into_bounds(
    start: int, stop: int, x: Any, lows: Any, highs: Any, actions: Any, slopes: Any
) -> None:
    for i in entries(start, stop):
        low, high = lows[i], highs[i]
        centre, radius = high * HALF + low * HALF, high * HALF - low * HALF
        action = _TWO * (centre * HALF + radius * HALF * x[i])
        actions[i] = low if action < low else high if action > high else action
        slopes[i] = ZERO if action < low or action > high else radius


def into_bounds(stream: Any, *arrays: Any) -> None:
    over_items(stream, _into_bounds, arrays[0].size, 2, arrays)


@loop
def _squashed_log_densities(
    start: int,
    stop: int,
    u: Any,
    std: Any,
    noise: Any,
    low: Any,
    high: Any,
    log_densities: Any,
    u_slopes: Any,
    std_slopes: Any,
) -> None:
    for i in entries(start, stop):
        decay, radius = exp(-_TWO * abs(u[i])), high[i] * HALF - low[i] * HALF
        gaussian = -HALF * noise[i] * noise[i] - log(std[i])
        squashing = log(radius) - _TWO * (abs(u[i]) + log1p(decay))
        log_densities[i] = gaussian - squashing - _CONSTANT - _CONSTANT_REST
        abs_tanh = (ONE - decay) / (ONE + decay)
        u_slopes[i], std_slopes[i] = _TWO * (-abs_tanh if u[i] < ZERO else abs_tanh), -ONE / std[i]


def squashed_log_densities(stream: Any, *arrays: Any) -> None:
    over_items(stream, _squashed_log_densities, arrays[0].size, 30, arrays)
