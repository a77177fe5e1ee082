"""The ring of steps, as array code on a `State`. Nothing here checks input or holds a lock."""

from .episodes import build_index
from .frames import Tail, find_breaks, is_transition, tail_of
from .hindsight import STRATEGIES, Relabelled, Relabelling, with_rewards
from .options import Options
from .rewrite import plan_clear, plan_rewrite, plan_window_rewrite
from .sample import Request, get, get_stored, importance_weights, priorities, sample, size
from .state import Batch, Field, IndexedState, Sequences, State, Step, stored_ids, with_index
from .windows import within_episode
from .write import plan_steps, plan_truncation, plan_update, with_counters_in_place, write

__all__ = [
    "STRATEGIES",
    "Batch",
    "Field",
    "IndexedState",
    "Options",
    "Relabelled",
    "Relabelling",
    "Request",
    "Sequences",
    "State",
    "Step",
    "Tail",
    "build_index",
    "find_breaks",
    "get",
    "get_stored",
    "importance_weights",
    "is_transition",
    "plan_clear",
    "plan_rewrite",
    "plan_steps",
    "plan_truncation",
    "plan_update",
    "plan_window_rewrite",
    "priorities",
    "sample",
    "size",
    "stored_ids",
    "tail_of",
    "with_counters_in_place",
    "with_index",
    "with_rewards",
    "within_episode",
    "write",
]
