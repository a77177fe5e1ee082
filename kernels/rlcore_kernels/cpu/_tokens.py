"""Token log-probabilities and entropies from rows of logits, and their gradient."""

from typing import Any

import numpy as np

from ..shared import LOG_OF_ZERO, SKIP_ROW
from ..threads import in_parallel
from ._entropy import mass_and_moment
from ._jit import compiled
from ._math import exp, maximum
from ._memory import load, prefetch, store
from ._rows import peak
from ._vector import LANES, fma, lane, lanes, where

_LOG_OF_ZERO = np.float32(LOG_OF_ZERO)


def _over_tokens(loop: Any, logits: Any, classes: Any, rows: list[Any], *others: Any) -> None:
    nanoseconds = 30 + 0.5 * logits.shape[1]
    numbers = rows[0] if rows else np.arange(len(classes))
    in_parallel(loop, len(classes), nanoseconds, logits, classes, numbers, *others)


@compiled
def _statistics(
    start: int,
    stop: int,
    logits: Any,
    classes: Any,
    rows: Any,
    scale: Any,
    log_probs: Any,
    entropies: Any,
    peaks: Any,
    masses: Any,
) -> None:
    height, width = logits.shape
    for token in range(start, stop):
        log_probs[token], entropies[token], peaks[token], masses[token] = 0, 0, 0, 1
        if classes[token] == SKIP_ROW or not 0 <= rows[token] < height:
            continue
        first = rows[token] * width
        shift = peak(logits, first, first + width)
        mass, moment = mass_and_moment(logits, first, first + width, shift, scale[0])
        if mass == 0:
            peaks[token], mass = -np.inf, 1.0
        elif mass > 0:
            peaks[token] = shift
        log_mass = np.log(mass)
        masses[token], entropies[token] = mass, log_mass - moment / mass
        if 0 <= classes[token] < width:
            own = first + classes[token]
            own_logit = lane(load(logits, own, own + 1, 0), 0)  # `load` widens half precision
            log_probs[token] = (own_logit - shift) * scale[0] - log_mass


def token_statistics(plan: None, logits: Any, classes: Any, scale: Any, *arrays: Any) -> None:
    _over_tokens(_statistics, logits, classes, list(arrays[:-4]), scale, *arrays[-4:])


@compiled
def _gradient(
    start: int,
    stop: int,
    logits: Any,
    classes: Any,
    rows: Any,
    scale: Any,
    d_log_probs: Any,
    d_entropies: Any,
    entropies: Any,
    peaks: Any,
    masses: Any,
    out: Any,
    cleared: int,
) -> None:
    (height, width), factor = logits.shape, scale[0]
    for token in range(start, stop):
        first, end, own = token * width, (token + 1) * width, classes[token]
        to_own, to_entropy = d_log_probs[token] * factor, d_entropies[token] * factor
        if own == SKIP_ROW or not 0 <= rows[token] < height or (to_own == 0 and to_entropy == 0):
            for i in range(first, first if cleared else end, LANES):
                store(out, i, end, 0)
            continue
        # Apart from the token's own term, the gradient is ``exp(z) * (slope * z + intercept)``.
        slope = -to_entropy / masses[token]
        intercept = slope * (entropies[token] - np.log(masses[token])) - to_own / masses[token]
        shift = peaks[token] if peaks[token] > -np.inf else np.float32(0)
        source = rows[token] * width
        for i in range(0, width, LANES):
            prefetch(logits, source + i + 512)
            z = (load(logits, source + i, source + width, -np.inf) - shift) * factor
            value = exp(z) * fma(maximum(z, _LOG_OF_ZERO), slope, intercept)
            store(out, first + i, end, where(lanes() + i == own, value + to_own, value))


def token_gradient(plan: None, logits: Any, classes: Any, *arrays: Any, cleared: int = 0) -> None:
    *rows, out = arrays[6:]
    _over_tokens(_gradient, logits, classes, rows, *arrays[:6], out, cleared)
