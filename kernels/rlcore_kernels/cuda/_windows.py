"""The bookkeeping of replay's windows, write-back and hindsight, with a thread for each id."""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import FIRST_GOAL_COUNTER, UNIFORM_STEPS
from ._goals import goal_slot
from ._groups import lane_bits_for, place, share, thread_number
from ._jit import device, launch
from ._math import atomic_max, word
from ._random import to_uniform, words

_CLEAR, _CLAIM, _READ = range(3)


def _zero_invalid(x: Any, valid: Any, rows: int, width: int, lane_bits: int) -> None:
    row = place(lane_bits)[0]
    if row < rows and not valid[row]:
        for i in share(row * width, width, lane_bits):
            x[i] = 0


def zero_invalid(plan: Plan, x: View, valid: View) -> None:
    rows, width = valid.size, x.size // max(valid.size, 1)
    # As unsigned integers, all dtypes of one size share a compiled kernel.
    bits = View(x.slot, x.shape, f"uint{8 * np.dtype(x.dtype).itemsize}")
    lane_bits = lane_bits_for(width // 4)
    launch(plan, _zero_invalid, rows << lane_bits, bits, valid, rows, width, lane_bits)


def _rows_to_write(ids: Any, stored: Any, rows: Any, writers: Any, sizes: Any, stage: int) -> None:
    """`writers` has, for each slot that some id names, the last index that names it."""
    (count, spare), i = sizes, thread_number()
    if i >= count:
        return
    slot = ids[i] % spare
    is_stored = stored[slot] == ids[i] >= 0
    if stage == _CLEAR:
        writers[slot] = -1
    elif stage == _CLAIM and is_stored:
        atomic_max(writers, slot, np.int32(i))
    elif stage == _READ:
        rows[i] = slot if is_stored and writers[slot] == i else spare


def rows_to_write(plan: Plan, ids: View, stored: View, rows: View) -> None:
    writers, sizes = plan.scratch(stored.size, "int32"), (ids.size, stored.size - 1)
    for stage in (_CLEAR, _CLAIM, _READ):
        launch(plan, _rows_to_write, ids.size, ids, stored, rows, writers, sizes, stage)


@device
def _goal_bits(key: Any, i: int) -> Any:
    x, y = words(key, 0, word(FIRST_GOAL_COUNTER + i))
    return x ^ y


def _draw_goals(ids: Any, key: Any, tables: Any, out: Any, chosen: Any, sizes: Any) -> None:
    (stored, oldest, episode_of, firsts, lasts), i = tables, thread_number()
    count, slots, envs, episodes, strategy, step, period = sizes
    if i >= count:
        return
    chosen[i] = (i * step + (_goal_bits(key, count) >> 9)) % UNIFORM_STEPS < step
    episode = min(max(episode_of[ids[i] % slots], 0), episodes - 1)
    uniform, settings = to_uniform(_goal_bits(key, i)), (slots, envs, strategy, period)
    out[i] = goal_slot((stored, oldest, firsts, lasts), ids[i], episode, uniform, settings)


def draw_goals(
    plan: Plan, ids: View, key: View, *arrays: View, strategy: int, ratio: float, period: int
) -> None:
    tables, (out, chosen) = arrays[:5], arrays[5:]
    counts = ids.size, tables[0].size - 1, tables[1].size, tables[4].size
    sizes = *counts, strategy, round(ratio * UNIFORM_STEPS), period
    launch(plan, _draw_goals, ids.size, ids, key, tables, out, chosen, sizes)
