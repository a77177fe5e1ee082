"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .. import _checks
from .._replay import ring


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Settings for hindsight experience replay (Andrychowicz et al. 2017), to pass to `sample`.

    Observations are dicts with a goal and an achieved goal. Some transitions of a batch get a goal
    that their episode did reach, at a step `k` that `strategy` picks::

        obs[goal] = next_obs[goal] = (next_obs of step k)[achieved]
        reward = compute_reward(next_obs[achieved], obs[goal], extras)

    Nothing stored changes, and a step has one priority for all its goals. `terminated` and
    `discount` stay as stored. So if reaching the goal should end an episode, work the discount out
    from the new reward.

    A buffer's first such draw builds an index of its episodes, at 12 bytes a slot. From then on a
    draw takes the same time however long the episodes are. On a GPU, make that draw before
    capturing a CUDA graph of the buffer, or the index is built anew for each draw.

    Gradients: none. The result of `compute_reward` is detached.

    Parameters
    ----------
    compute_reward : callable
        ``compute_reward(next_achieved, goal, extras)`` takes `N` rows of each, in the library of
        the batch, and returns `N` rewards. It is called once for a batch, with a row for each step
        of each n-step sum, and must not change its arguments.
    ratio : float, default 0.8
        The share of a batch's transitions that get a new goal, from 0 to 1.
    strategy : str, default "future"
        Which stored step of the episode gives the goal: any from the drawn step on, itself
        included ("future"), the last, even of an unfinished episode ("final"), or any ("episode").
    goal : str, default "desired_goal"
        The key of the goal in an observation.
    achieved : str, default "achieved_goal"
        The key of the achieved goal, which has the same shape.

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
    """Check a `hindsight` argument, and return its settings without its function."""
    if hindsight is None:
        return None
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be a replay.Hindsight or None, got {hindsight!r:.60}")
    ratio, strategy = float(hindsight.ratio), hindsight.strategy
    return ring.Relabelling(ratio, strategy, hindsight.goal, hindsight.achieved)
