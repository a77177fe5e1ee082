"""Replay that is sharded over Ray actors, for many writers and more steps than one machine holds.

It needs the `ray` extra. A Ray cluster runs whatever code it is sent: keep it on a trusted network.
"""

from ._buffer import PrioritizedReplayBuffer, ReplayBuffer, load
from ._client import ShardWarning

__all__ = ["PrioritizedReplayBuffer", "ReplayBuffer", "ShardWarning", "load"]
