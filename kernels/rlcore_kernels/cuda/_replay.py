"""Replay's arithmetic on a batch, which as array code would take a launch for each operator."""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import CROSSING
from ._groups import count_in_block, thread_number
from ._jit import cuda, launch
from ._math import ONE, ZERO, maximum, power


def _discounts(terminated: Any, out: Any, count: int, gamma: Any) -> None:
    i = thread_number()
    if i < count:
        out[i] = ZERO if terminated[i] else gamma


def discounts(plan: Plan, rewards: View, terminated: View, out: View, *, gamma: float) -> None:
    launch(plan, _discounts, out.size, terminated, out, out.size, np.dtype(out.dtype).type(gamma))


def _checked_priorities(
    ids: Any,
    td_errors: Any,
    rejected: Any,
    good_ids: Any,
    priorities: Any,
    now_rejected: Any,
    count: int,
    settings: Any,
) -> None:
    (floor, epsilon, alpha, limit), bad = settings, 0
    for first in range(0, count, cuda.blockDim.x):  # one block does all, to count without atomics
        i, is_bad = first + cuda.threadIdx.x, False
        if i < count:
            is_bad = not abs(td_errors[i]) <= limit
            size = maximum(abs(td_errors[i]), floor) + epsilon
            priority = size if alpha == ONE else power(size, alpha)
            good_ids[i] = -1 if is_bad else ids[i] & ~CROSSING
            priorities[i] = ZERO if is_bad else priority
        bad += count_in_block(is_bad)
    if cuda.threadIdx.x == 0:
        now_rejected[0] = rejected[0] + bad


def checked_priorities(
    plan: Plan, *arrays: View, floor: float, epsilon: float, alpha: float, limit: float
) -> None:
    settings = tuple(map(np.float32, (floor, epsilon, alpha, limit)))
    launch(plan, _checked_priorities, 1, *arrays, arrays[0].size, settings)
