"""Experience replay: uniform or prioritized, with n-step returns, sequences and shared frames.

The classes serve eager code. `rlcore.replay.pure` has the same arithmetic as functions of a state,
for use inside `jax.jit`, `scan` and `vmap`.
"""

from .._replay import ring as _ring
from . import pure
from ._buffer import ReplayBuffer
from ._hindsight import Hindsight
from ._load import load
from ._prioritized import PrioritizedReplayBuffer
from ._sequence_errors import sequence_errors
from ._sum_tree import SumTree
from ._writer import Writer

Batch, Sequences = _ring.Batch, _ring.Sequences

__all__ = [
    "Batch",
    "Hindsight",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "Sequences",
    "SumTree",
    "Writer",
    "load",
    "pure",
    "sequence_errors",
]
