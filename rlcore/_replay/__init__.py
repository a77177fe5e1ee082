"""The replay engine. Local, pure and distributed buffers import these names, and nothing deeper.

A step goes from a `Writer`, through its `Schema` and its `WriteLog`, into the `ring`.
`LocalReplay` is the writer whose ring is in this process.
"""

from . import files, ring
from .arguments import check_envs, check_request, check_state, check_update, time_axis
from .fields import detach, is_value
from .fixed_option import FixedOption
from .local import LocalReplay
from .log import Apply, WorkerLog, once
from .memory import allocate
from .placement import Placement
from .schema import Schema, warn_of_splice
from .stream import BetaSchedule, DrawStream
from .writer import Writer

__all__ = [
    "Apply",
    "BetaSchedule",
    "DrawStream",
    "FixedOption",
    "LocalReplay",
    "Placement",
    "Schema",
    "WorkerLog",
    "Writer",
    "allocate",
    "check_envs",
    "check_request",
    "check_state",
    "check_update",
    "detach",
    "files",
    "is_value",
    "once",
    "ring",
    "time_axis",
    "warn_of_splice",
]
