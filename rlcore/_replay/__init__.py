"""The replay engine. Local, pure and distributed buffers import these names, and nothing deeper.

A `Writer` checks each step against the `Schema`, and appends it to a `WriteLog`. Applying the log
stores the step in the `ring`. A `Store` is a writer that also reads, and `LocalReplay` is the store
whose ring is in this process.

Some words that the engine uses throughout:

- A *slot* is a row of the ring's arrays. A step's *id* names it for as long as it is stored.
- A *pending* step is a copy on the host (a `Row`) that waits in the log, to be stored with others.
- The *tail* is the last observation and flags of each environment, which the next step continues.
- A *reset step* is the step after an episode's end under next-step autoreset. It is not stored.
- The *checker* is the backend on which input is validated: NumPy, or the storage's own GPU.
- *Captured* means recorded in a CUDA graph, whose replays run no Python.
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
from .schema import Schema, warn_of_missing_boundary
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
    "warn_of_missing_boundary",
    "with_new_rewards",
]
