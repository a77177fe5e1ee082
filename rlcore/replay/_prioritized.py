"""The prioritized buffer."""

import os
from typing import Any

from rlcore_backends import HOST

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import Generator
from . import _intake
from ._buffer import ReplayBuffer
from ._spec import read_spec, with_priorities


def _read_schedule(start: float, end: float, steps: int | None) -> dict[str, Any]:
    return {
        "start": _checks.number("beta", start, 0, 1),
        "end": _checks.number("beta_end", end, 0, 1),
        "steps": None if steps is None else _checks.count("beta_steps", steps),
    }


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
        frame_stack: int | None = None,
        float_dtype: Any = "float32",
        directory: str | os.PathLike[str] | None = None,
        backend: Any = None,
        device: Any = None,
        sample_device: Any = None,
        rng: Any = None,
    ) -> None:
        spec = read_spec(
            capacity, n_step, gamma, num_envs, autoreset, dedup, frame_stack, float_dtype
        )
        spec = with_priorities(spec, priority, alpha, epsilon, normalize)
        self._schedule = _read_schedule(beta, beta_end, beta_steps)
        self._open(
            spec, directory=directory, backend=backend, device=device, sample_device=sample_device
        )
        self._rng = Generator(HOST.global_key() if rng is None else rng)

    @property
    def beta(self) -> float:
        """The exponent of the next batch's weights. Assigning to it ends the schedule."""
        schedule = self._schedule
        if schedule["steps"] is None:
            return schedule["start"]
        progress = min(1, self._draws / schedule["steps"])
        return (1 - progress) * schedule["start"] + progress * schedule["end"]

    @beta.setter
    def beta(self, value: float) -> None:
        with self._lock:
            self._schedule = _read_schedule(value, self._schedule["end"], None)

    def _checked_beta(self) -> float:
        store = self._store
        if store.spec.may_vanish and not store.place.remote and not store.state.tree[0] > 0:
            raise ValueError("the buffer must hold a positive priority to sample; use epsilon > 0")
        return self.beta

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Set priorities from the TD errors of a batch's `ids`, which have the same shape.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins.
        """
        store = self._store
        reader = store.place.reader(ids, td_errors)
        with self._lock, reader.scope():
            update = _intake.read_update(reader, store.spec, ids, td_errors)
            store.update_priorities(reader, *update)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "beta": self._schedule}

    def _resume(self, settings: dict[str, Any]) -> None:
        super()._resume(settings)
        self._schedule = _read_schedule(**settings["beta"])
