"""Hindsight replay: choosing the step whose achieved goal becomes a sampled step's new goal."""

from typing import Any

import numpy as np

from ..shared import FINAL, FUTURE
from ._platform import helper


@helper
def goal_slot(tables: Any, own_id: int, episode: int, uniform: Any, settings: Any) -> int:
    """Return the slot that a `uniform` picks among the steps that the strategy admits."""
    (stored, oldest, firsts, lasts), (slots, envs, strategy, period) = tables, settings
    last, earliest = np.int64(lasts[episode]), np.int64(own_id)
    if strategy == FINAL:
        earliest = last
    elif strategy != FUTURE:
        first = np.int64(firsts[episode])
        first_is_stored = stored[first % slots] == first >= 0
        earliest = first if first_is_stored else np.int64(oldest[earliest % envs])
    later = (last - earliest) % period // envs  # how many of the episode's steps follow `earliest`
    offset = min(np.int64(uniform * np.float32(later + 1)), later)
    return (earliest + offset * envs) % slots
