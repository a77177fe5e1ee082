"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .. import _checks
from .._replay import ring


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """How `sample` gives some steps a goal that their episode reached. Nothing stored changes.

    The new goal is ``next_obs[achieved]`` of a step in the same episode, and replaces ``obs[goal]``
    and ``next_obs[goal]``. `terminated` and `discount` stay as they were stored.

    Parameters
    ----------
    compute_reward
        ``compute_reward(next_achieved, goal, extras)`` returns the rewards of a batch of steps, in
        the arrays that `sample` returns. It is called once, for all steps of all n-step sums, and
        must not change its arguments.
    ratio
        The share of a batch's rows that get a new goal.
    strategy
        Which step gives the goal: any from this one on ("future"), the episode's last that is
        stored ("final"), or any of the episode ("episode").
    goal, achieved
        Keys of the dict observation.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(100, rng=0)
    >>> observations = {"achieved_goal": [10, 11, 12, 13], "desired_goal": [99] * 4}
    >>> buffer.add_episode(observations, [0, 1, 2], [-1.0] * 3, terminated=False)
    >>> reward = lambda achieved, goal, extras: (achieved == goal) - 1.0
    >>> hindsight = rlcore.replay.Hindsight(reward, ratio=1.0, strategy="final")
    >>> batch = buffer.sample(64, hindsight=hindsight)
    >>> set(batch.obs["desired_goal"].tolist())
    {13}
    >>> sorted(set(zip(batch.action.tolist(), batch.reward.tolist())))
    [(0, -1.0), (1, -1.0), (2, 0.0)]
    """

    compute_reward: Callable[[Any, Any, dict[str, Any]], Any]
    _: dataclasses.KW_ONLY
    ratio: float = 0.8
    strategy: str = "future"
    goal: str = "desired_goal"
    achieved: str = "achieved_goal"

    def __post_init__(self) -> None:
        _checks.function("compute_reward", self.compute_reward)
        _checks.number("ratio", self.ratio, 0, 1)
        _checks.choice("strategy", self.strategy, ring.STRATEGIES)
        if not isinstance(self.goal, str) or not isinstance(self.achieved, str):
            raise TypeError(
                f"goal and achieved must name keys of obs, got {self.goal!r:.40} and "
                f"{self.achieved!r:.40}"
            )
        if self.goal == self.achieved:
            raise ValueError(f"goal and achieved must be two keys of obs, got {self.goal!r} twice")


def settings_of(hindsight: Hindsight | None) -> ring.Relabelling | None:
    """Return what the ring needs to know of a `hindsight` argument."""
    if hindsight is None:
        return None
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be a replay.Hindsight or None, got {hindsight!r:.60}")
    ratio, strategy = float(hindsight.ratio), hindsight.strategy
    return ring.Relabelling(ratio, strategy, hindsight.goal, hindsight.achieved)
