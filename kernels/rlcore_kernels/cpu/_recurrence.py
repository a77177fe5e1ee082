"""The reverse linear recurrence, sixteen independent columns at a time."""

from typing import Any

from ..threads import in_parallel
from ._jit import compiled
from ._memory import load, store
from ._vector import LANES, fma, where

_COLUMNS = 1024  # per item of work: each step then streams whole pages


@compiled
def _recurrence(start: int, stop: int, terms: Any, factors: Any, out: Any) -> None:
    steps, width = terms.shape
    left, right = start * _COLUMNS, min(width, stop * _COLUMNS)
    if right - left <= LANES:  # a single vector stays in its register from step to step
        value = load(terms, 0, 0, 0)
        for at in range((steps - 1) * width + left, -1, -width):
            end = at + right - left
            term, factor = load(terms, at, end, 0), load(factors, at, end, 0)
            value = where(
                (factor == 0) | (at >= (steps - 1) * width), term, fma(factor, value, term)
            )
            store(out, at, end, value)
        return
    for t in range(steps - 1, -1, -1):
        end = t * width + right
        for at in range(t * width + left, end, LANES):
            value = load(terms, at, end, 0)
            if t < steps - 1:
                factor, later = load(factors, at, end, 0), load(out, at + width, end + width, 0)
                value = where(factor == 0, value, fma(factor, later, value))
            store(out, at, end, value)


def recurrence(stream: None, terms: Any, factors: Any, out: Any) -> None:
    steps, width = terms.shape
    in_parallel(_recurrence, -(-width // _COLUMNS), 0.5 * steps * _COLUMNS, terms, factors, out)
