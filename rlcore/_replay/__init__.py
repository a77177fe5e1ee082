"""The replay engine. Local, pure and distributed buffers import these names, and nothing deeper.

A step goes from a `Writer`, through its `Schema` and its `WriteLog`, into the `ring`. A `Store` is
a writer that also reads, and `LocalReplay` is the store whose ring is in this process.
"""

from . import files, ring
from .arguments import (
    check_envs,
    check_goals,
    check_ids,
    check_n_step,
    check_request,
    check_state,
    check_update,
    check_window_request,
    check_window_rewrite,
    episode_length,
    nothing_to_draw,
    require_stored,
    time_axis,
)
from .fields import detach, is_value
from .fixed_option import FixedOption
from .local import LocalReplay
from .log import Apply, WorkerLog, once
from .memory import allocate
from .placement import Placement
from .rewards import with_new_rewards
from .schema import Schema, warn_of_splice
from .store import EpochReader, Store
from .stream import BetaSchedule, DrawStream, given_key

__all__ = [
    "Apply",
    "BetaSchedule",
    "DrawStream",
    "EpochReader",
    "FixedOption",
    "LocalReplay",
    "Placement",
    "Schema",
    "Store",
    "WorkerLog",
    "allocate",
    "check_envs",
    "check_goals",
    "check_ids",
    "check_n_step",
    "check_request",
    "check_state",
    "check_update",
    "check_window_request",
    "check_window_rewrite",
    "detach",
    "episode_length",
    "files",
    "given_key",
    "is_value",
    "nothing_to_draw",
    "once",
    "require_stored",
    "ring",
    "time_axis",
    "warn_of_splice",
    "with_new_rewards",
]
