"""Entropies and means of the rows of a matrix, with no temporary of its size."""

from typing import Any

import numpy as np

from ._jit import compiled, inlined
from ._math import exp
from ._memory import load, prefetch, store
from ._rows import BLOCK, over_rows, peak
from ._vector import LANES, convert, fma, total, where


@inlined
def mass_and_moment(x: Any, start: int, stop: int, shift: Any, scale: Any) -> Any:
    """Return the sums of ``exp(z)`` and ``z * exp(z)``, for ``z = (x - shift) * scale``."""
    mass = moment = 0.0
    for block in range(start, stop, BLOCK):
        masses = moments = convert(0, load(x, block, stop, 0))
        for i in range(block, min(stop, block + BLOCK), LANES):
            prefetch(x, i + max(stop - start, 512))
            z = (load(x, i, stop, -np.inf) - shift) * scale
            weights = exp(z)
            masses += weights
            moments = fma(weights, where(z == -np.inf, 0, z), moments)
        mass += total(masses)
        moment += total(moments)
    return mass, moment


@compiled
def _softmax_mean(start: int, stop: int, x: Any, values: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        first, end = row * width, (row + 1) * width
        shift = peak(x, first, end)
        masses = moments = convert(0, load(x, first, end, 0))
        for i in range(0, width, LANES):
            weights = exp(load(x, first + i, end, -np.inf) - shift)
            masses, moments = masses + weights, fma(weights, load(values, i, width, 0), moments)
        out[row] = total(moments) / (total(masses) or 1)


def softmax_mean(plan: None, x: Any, values: Any, out: Any) -> None:
    over_rows(_softmax_mean, x, values, out)


@compiled
def _entropy(start: int, stop: int, log_probs: Any, out: Any) -> None:
    width = log_probs.shape[1]
    for row in range(start, stop):
        out[row] = 0 - mass_and_moment(log_probs, row * width, (row + 1) * width, 0, 1)[1]


def entropy(plan: None, log_probs: Any, out: Any) -> None:
    over_rows(_entropy, log_probs, out)


@compiled
def _entropy_gradient(start: int, stop: int, log_probs: Any, cotangents: Any, out: Any) -> None:
    width = log_probs.shape[1]
    for row in range(start, stop):
        end = (row + 1) * width
        for i in range(row * width, end, LANES):
            logs = load(log_probs, i, end, 0)
            store(out, i, end, exp(logs) * where(logs == -np.inf, 0, logs + 1) * -cotangents[row])


def entropy_gradient(plan: None, log_probs: Any, cotangents: Any, out: Any) -> None:
    over_rows(_entropy_gradient, log_probs, cotangents, out)


@compiled
def _logit_entropy(start: int, stop: int, x: Any, scales: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        out[row] = 0
        if scales[row] != 0:
            first, end = row * width, (row + 1) * width
            mass, moment = mass_and_moment(x, first, end, peak(x, first, end), scales[row])
            if mass != 0:
                out[row] = np.log(mass) - moment / mass


def logit_entropy(plan: None, x: Any, scales: Any, out: Any) -> None:
    over_rows(_logit_entropy, x, scales, out)


@compiled
def _gradient(start: int, stop: int, x: Any, scales: Any, cotangents: Any, out: Any) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        first, end, scale = row * width, (row + 1) * width, scales[row]
        if scale == 0:
            for i in range(first, end, LANES):
                store(out, i, end, 0)
            continue
        shift = peak(x, first, end)
        mass, moment = mass_and_moment(x, first, end, shift, scale)
        mean, factor = moment / mass, cotangents[row] * scale / mass
        for i in range(first, end, LANES):
            z = (load(x, i, end, -np.inf) - shift) * scale
            store(out, i, end, where(z == -np.inf, 0, exp(z) * (mean - z) * factor))


def logit_entropy_gradient(plan: None, x: Any, scales: Any, cotangents: Any, out: Any) -> None:
    over_rows(_gradient, x, scales, cotangents, out, nanoseconds=1.0)
