"""Drawing from the rows of a matrix of log-probabilities."""

import math
from typing import Any

import numpy as np

from ..shared import UNIFORM
from ._jit import compiled, inlined
from ._math import exp
from ._memory import load
from ._random import threefry
from ._rows import BLOCK, over_rows, sum_exp
from ._vector import LANES, lane, leading_false, running_total, trailing_false

_FIRST_COUNTER = np.zeros(1, np.int32)


@inlined
def _search(log_probs: Any, start: int, stop: int, mass: float) -> int:
    """Return the offset at which `mass` is used up, or else the last with any probability."""
    found = start
    for i in range(start, stop, LANES):
        probs = exp(load(log_probs, i, stop, -np.inf))
        ends = running_total(probs)
        first = leading_false((ends > mass) & (probs > 0))
        if first < LANES:
            return i + int(first)
        if lane(ends, LANES - 1) > 0:
            found = i + LANES - 1 - trailing_false(probs > 0)
        mass -= lane(ends, LANES - 1)
    return found


@compiled
def _choose(start: int, stop: int, log_probs: Any, uniforms: Any, out: Any, ends: Any) -> None:
    # One pass sums the row in blocks; each draw then bisects the sums and scans a single block.
    width, blocks = log_probs.shape[1], ends.shape[1] - 1
    for row in range(start, stop):
        first, end = row * width, (row + 1) * width
        for block in range(blocks):
            at = first + block * BLOCK
            mass = sum_exp(log_probs, at, min(end, at + BLOCK), 0, BLOCK)
            ends[row, block + 1] = ends[row, block] + mass
        for draw in range(uniforms.shape[1]):
            mass = uniforms[row, draw] * ends[row, blocks]
            low, high = 0, blocks - 1
            while low < high:
                middle = (low + high) // 2
                if ends[row, middle + 1] > mass:
                    high = middle
                else:
                    low = middle + 1
            at = first + low * BLOCK
            found = _search(log_probs, at, min(end, at + BLOCK), mass - ends[row, low])
            out[row, draw] = found - first if ends[row, blocks] > 0 else -1


def choose(plan: None, log_probs: Any, uniforms: Any, out: Any) -> None:
    rows, width = log_probs.shape
    ends = np.zeros((rows, 1 + math.ceil(width / BLOCK)))
    cost = 0.5 + 30 * uniforms.shape[1] / width
    over_rows(_choose, log_probs, uniforms, out, ends, nanoseconds=cost)


def sample_rows(plan: None, log_probs: Any, key: Any, out: Any, *, draws: int) -> None:
    uniforms = np.empty(out.shape, np.float32)
    threefry(plan, key[None], _FIRST_COUNTER, uniforms, count=out.size, form=UNIFORM)
    choose(plan, log_probs, uniforms, out)
