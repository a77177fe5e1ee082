"""The ring of steps, as array code on a `State`. Nothing here checks input or holds a lock."""

from .frames import Tail, find_breaks, is_transition, tail_of
from .options import Options
from .sample import Request, importance_weights, sample, size
from .state import Batch, Field, Sequences, State, Step
from .write import plan_steps, plan_truncation, plan_update, with_counters_in_place, write

__all__ = [
    "Batch",
    "Field",
    "Options",
    "Request",
    "Sequences",
    "State",
    "Step",
    "Tail",
    "find_breaks",
    "importance_weights",
    "is_transition",
    "plan_steps",
    "plan_truncation",
    "plan_update",
    "sample",
    "size",
    "tail_of",
    "with_counters_in_place",
    "write",
]
