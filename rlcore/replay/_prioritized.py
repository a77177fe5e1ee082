"""The prioritized buffer."""

import os
from collections.abc import Mapping
from typing import Any

from rlcore_backends import Shape

from .._array_ops import ArrayLike
from .._replay import BetaSchedule, DrawStream, FixedOption, ring
from ._buffer import ReplayBuffer


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose steps are drawn in proportion to their priorities.

    Draws are stratified over equal shares of the total, so a batch comes in storage order: shuffle
    it before splitting it.

    Parameters
    ----------
    priority
        "proportional" is ``(abs(td_error) + epsilon) ** alpha`` (Schaul et al. 2016). "lap" is
        ``max(abs(td_error), 1) ** alpha``, for a Huber loss with no weights (Fujimoto et al. 2020).
    beta
        The weight of a step drawn with probability `P` is ``(len * P) ** -beta``, over its maximum.
    beta_end, beta_steps
        With `beta_steps`, beta moves linearly to `beta_end` over that many draws of a batch.
    normalize
        Whether that maximum is over the "batch" or the whole "buffer".

    Examples
    --------
    >>> buffer = rlcore.replay.PrioritizedReplayBuffer(8, alpha=1.0, beta=1.0, epsilon=0.0, rng=0)
    >>> buffer.add_episode([0, 1, 2], [0, 0], 0.0, terminated=True, td_error=[1.0, 3.0])
    >>> batch = buffer.sample(4)
    >>> batch.obs, batch.weights.round(2)
    (array([0, 1, 1, 1]), array([1.  , 0.33, 0.33, 0.33], dtype=float32))
    >>> buffer.update_priorities(batch.ids, [0.0, 1.0, 1.0, 1.0])
    >>> buffer.sample(4).obs
    array([1, 1, 1, 1])
    """

    _PRIORITIZED = True

    priority = FixedOption()
    alpha = FixedOption()
    epsilon = FixedOption()
    normalize = FixedOption()
    beta_end = FixedOption()
    beta_steps = FixedOption()

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_end: float = 1.0,
        beta_steps: int | None = None,
        epsilon: float = 1e-6,
        normalize: str = "batch",
        priority: str = "proportional",
        n_step: int = 1,
        gamma: float = 0.99,
        num_envs: int | None = None,
        autoreset: Any = None,
        dedup: bool = False,
        frame_stack: int | Mapping[Any, int] | None = None,
        frame_axis: int | None = None,
        reward_shape: int | Shape = (),
        float_dtype: Any = "float32",
        directory: str | os.PathLike[str] | None = None,
        backend: Any = None,
        device: Any = None,
        sample_device: Any = None,
        rng: Any = None,
    ) -> None:
        options = ring.Options.check(
            capacity,
            n_step,
            gamma,
            num_envs,
            autoreset,
            dedup,
            frame_stack,
            float_dtype,
            reward_shape,
            frame_axis,
        ).with_priorities(priority, alpha, epsilon, normalize)
        schedule = BetaSchedule.check(beta, beta_end, beta_steps)
        self._open(options, directory, backend, device, sample_device)
        self._draw_stream = DrawStream.from_seed(rng, schedule)

    def _fixed_option(self, name: str) -> Any:
        if name.startswith("beta_"):
            return getattr(self._draw_stream.schedule, name.removeprefix("beta_"))
        return super()._fixed_option(name)

    @property
    def beta(self) -> float:
        """The exponent of the next batch's weights. Assigning to it ends the schedule."""
        return self._draw_stream.schedule.at(self._draw_stream.draws)

    @beta.setter
    def beta(self, value: float) -> None:
        self._draw_stream.schedule = BetaSchedule.check(value, self._draw_stream.schedule.end, None)

    def _next_beta(self) -> float:
        return self.beta  # which a subclass may override

    def priorities(self, ids: ArrayLike = None) -> Any:
        """Return the priorities of `ids`, or of all steps in the order of `ids()`.

        A step is drawn in proportion to this value, which already has `alpha` and `epsilon` in it.
        """
        return self._store.priorities(ids)

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Set priorities from the TD errors of a batch's `ids`, which have the same shape.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins.
        """
        self._store.update_priorities(ids, td_errors)
