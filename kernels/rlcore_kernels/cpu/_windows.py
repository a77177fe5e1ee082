"""The bookkeeping of replay's windows, write-back and hindsight."""

from typing import Any

import numpy as np

from ..shared import FIRST_GOAL_COUNTER, UNIFORM, UNIFORM_STEPS
from ._goals import goal_slot
from ._jit import compiled
from ._random import threefry

_FIRST_COUNTER = np.array([FIRST_GOAL_COUNTER], np.int32)
_GOLDEN = 0x9E3779B1  # Knuth's multiplier, which spreads neighbouring slots over a hash table


def zero_invalid(plan: None, x: Any, valid: Any) -> None:
    if np.count_nonzero(valid) < valid.size:
        x[~valid] = 0


@compiled
def _rows_to_write(ids: Any, stored: Any, rows: Any, seen: Any) -> None:
    """Go through the ids from the last. `seen` is a hash set of ``slot + 1``, with 0 for empty."""
    spare, mask = np.int32(len(stored) - 1), len(seen) - 1
    for i in range(len(ids) - 1, -1, -1):
        slot, rows[i] = ids[i] % spare, spare
        if stored[slot] == ids[i] >= 0:
            at = (slot * _GOLDEN >> 16) & mask
            while seen[at] != 0 and seen[at] != slot + 1:
                at = (at + 1) & mask
            if seen[at] == 0:
                seen[at], rows[i] = slot + 1, slot


def rows_to_write(plan: None, ids: Any, stored: Any, rows: Any) -> None:
    _rows_to_write(ids, stored, rows, np.zeros(2 << len(ids).bit_length(), np.int32))


@compiled
def _draw_goals(
    uniforms: Any,
    ids: Any,
    stored: Any,
    oldest: Any,
    episode_of: Any,
    firsts: Any,
    lasts: Any,
    out: Any,
    chosen: Any,
    strategy: int,
    step: int,
    period: int,
) -> None:
    slots, envs = len(stored) - 1, len(oldest)
    for i in range(len(ids)):  # in passes, so that the cache misses of many rows overlap
        out[i] = min(max(episode_of[ids[i] % slots], 0), len(lasts) - 1)
        chosen[i] = (i * step + int(uniforms[-1] * UNIFORM_STEPS)) % UNIFORM_STEPS < step
    tables, settings = (stored, oldest, firsts, lasts), (slots, envs, strategy, period)
    for i in range(len(ids)):
        out[i] = goal_slot(tables, ids[i], out[i], uniforms[i], settings)


def draw_goals(
    plan: None, ids: Any, key: Any, *arrays: Any, strategy: int, ratio: float, period: int
) -> None:
    uniforms = np.empty(len(ids) + 1, np.float32)
    threefry(plan, key[None, :], _FIRST_COUNTER, uniforms, count=len(uniforms), form=UNIFORM)
    _draw_goals(uniforms, ids, *arrays, strategy, round(ratio * UNIFORM_STEPS), period)
