"""The methods that take steps, which a buffer and each of its writers have."""

from typing import Any, Self

from .._array_ops import ArrayLike
from .._replay import ring


class WritingMethods:
    _store: Any

    def add(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        final_obs: Any = None,
        td_error: ArrayLike = None,
        **extras: Any,
    ) -> None:
        """Add one step, of every environment if there are several.

        `obs`, `action` and each of `extras` may be a dict or tuple of arrays. Consecutive steps
        form one episode until one is terminated or truncated, so add unrelated steps as truncated.

        Parameters
        ----------
        final_obs
            With "same_step" autoreset, ``info.get("final_obs")``: an object array or a dense batch.
        td_error
            For a prioritized buffer. Without it, the step gets the largest priority seen so far.
        """
        step = (obs, action, reward, next_obs, terminated, truncated, extras)
        self._store.add(step, final_obs, td_error)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        final_obs: Any = None,
        td_error: ArrayLike = None,
        **extras: Any,
    ) -> None:
        """Like `add`, for consecutive steps along a leading time axis. There may be any number."""
        step = ring.Step(obs, action, reward, next_obs, terminated, truncated, extras)
        self._store.extend(step, final_obs, td_error)

    def add_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: ArrayLike,
        *,
        terminated: ArrayLike,
        td_error: ArrayLike = None,
        **extras: Any,
    ) -> None:
        """Add an episode: `T` actions and ``T + 1`` observations, truncating any unfinished one.

        `rewards` has one entry per step, or is one number: a final score, placed on the last step.
        ``terminated=False`` records a truncation.
        """
        self._store.add_episode(observations, actions, rewards, terminated, td_error, extras)

    def end_episode(self, envs: ArrayLike = None) -> None:
        """After a manual reset, truncate the episodes of `envs`: indices, bools, or all."""
        self._store.end_episode(envs)


class Writer(WritingMethods):
    """One actor's own stream of steps into a buffer, from `ReplayBuffer.writer`.

    It keeps an unfinished episode on the host, and stores it whole when it ends. It flushes by
    itself before it holds 16,384 steps, 64 MiB, or more than the buffer does, and at the end of a
    ``with`` block.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(100)
    >>> first, second = buffer.writer(), buffer.writer()
    >>> first.add(0, 0, 0.0, 1, False)
    >>> second.add(50, 0, 0.0, 51, True)
    >>> first.add(1, 0, 0.0, 2, True)
    >>> buffer.get(buffer.ids()).obs
    array([50,  0,  1])
    """

    def __init__(self, store: Any) -> None:
        self._store = store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.flush()

    def flush(self) -> None:
        """Store the steps that this writer holds. An unfinished episode counts as truncated."""
        self._store.flush()
