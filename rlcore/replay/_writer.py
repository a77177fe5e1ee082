"""The methods that take steps, which a buffer and each of its writers have."""

from typing import Any, Self

from .._array_ops import ArrayLike
from .._replay import ring


class WritingMethods:
    """The base of buffers and writers, whose methods call the engine in `_store`."""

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
        """Add one step.

        With `num_envs` this is one step of every environment: each argument has a leading axis of
        that length, though one flag may stand for all.

        Consecutive steps form one episode until one is terminated or truncated, so add unrelated
        steps as truncated. If an `obs` is not the previous `next_obs` and no flag lies between
        them, the buffer warns once: on the write if `n_step` is above 1, or else when it notices
        such a pair while drawing windows, longer sums or goals. It looks only at values on the
        host.

        The first step sets the shapes and dtypes, with bfloat16 stored as float32 and rewards
        always as floats. Later, another shape, floats for integer storage and integers that do not
        fit are refused. Dicts, TensorDicts and named tuples are matched by name. A list counts as
        an array, and a list of dicts as a dict of arrays. A trailing axis of 1 on rewards and flags
        is dropped. All input is detached and copied.

        Parameters
        ----------
        obs : array (...), or dict or tuple of arrays
            The observation that the action was chosen from.
        action : array (...), or dict or tuple of arrays
            The action taken.
        reward : float
            The reward for it, with further axes if the buffer has a `reward_shape`.
        next_obs : array (...), or dict or tuple of arrays
            The observation that followed, shaped like `obs`.
        terminated : bool
            Whether the episode reached a terminal state, so that nothing is bootstrapped.
        truncated : bool, default False
            Whether it was cut off, as by a time limit. The target still bootstraps from `next_obs`.
        final_obs : array (...), default None
            With "same_step" autoreset, the true last observations, as in ``info.get("final_obs")``:
            an object array, or a dense batch. A truncation without it raises a `ValueError`.
        td_error : float, default None
            Sets the priority, in a prioritized buffer. By default it is the largest seen so far.
        **extras : array (...), or dict or tuple of arrays
            Anything else to store, under the same names at every step. See it in ``batch.extras``.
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
        """Add `T` consecutive steps at once, as `T` calls of `add` would.

        With `num_envs`, the axis of environments comes after that of time. `T` may be 0, or more
        than the buffer holds. The steps continue any running episode, and may span several.

        Parameters
        ----------
        obs : array (T, ...), or dict or tuple of arrays
            The observation that the action was chosen from.
        action : array (T, ...), or dict or tuple of arrays
            The action taken.
        reward : array (T,)
            The reward for it, with further axes if the buffer has a `reward_shape`.
        next_obs : array (T, ...), or dict or tuple of arrays
            The observation that followed, shaped like `obs`.
        terminated : bool or bool array (T,)
            Whether the episode reached a terminal state, so that nothing is bootstrapped.
        truncated : bool or bool array (T,), default False
            Whether it was cut off, as by a time limit. The target still bootstraps from `next_obs`.
        final_obs : array (T, ...), default None
            With "same_step" autoreset, the true last observations, as in ``info.get("final_obs")``:
            an object array, or a dense batch. A truncation without it raises a `ValueError`.
        td_error : array (T,), default None
            Sets the priority, in a prioritized buffer. By default it is the largest seen so far.
        **extras : array (T, ...), or dict or tuple of arrays
            Anything else to store, under the same names at every step. See it in ``batch.extras``.
        """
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
        """Add a whole episode of `T` steps, after truncating any episode that is still running.

        A buffer with `num_envs`, or with "next_step" or "same_step" autoreset, raises a
        `ValueError`: use `extend` there.

        Parameters
        ----------
        observations : array (T + 1, ...), or dict or tuple of arrays
            From the first to the one after the last action. A list of dicts will do.
        actions : array (T, ...), or dict or tuple of arrays
            At least one.
        rewards : array (T,) or float
            One for each step, or a final score, which goes to the last step while the others get 0.
            A reward has further axes if the buffer has a `reward_shape`.
        terminated : bool
            Whether the episode ended in a terminal state. False records a truncation.
        td_error : array (T,), default None
            Sets the priorities, in a prioritized buffer. By default they are the largest so far.
        **extras : array (T, ...), or dict or tuple of arrays
            Anything else to store, under the same names at every step.
        """
        self._store.add_episode(observations, actions, rewards, terminated, td_error, extras)

    def end_episode(self, envs: ArrayLike = None) -> None:
        """Mark the last step of running episodes as truncated. Call this after a manual reset.

        Parameters
        ----------
        envs : int array (n,) or bool array (num_envs,), default None
            The environments that were reset, as distinct indices or as flags. By default, all.
        """
        self._store.end_episode(envs)


class Writer(WritingMethods):
    """One actor's own stream of steps into a buffer. Get one from the buffer's `writer` method.

    Steps that several threads `add` to a buffer directly would interleave, and be taken for one
    episode. A writer keeps its unfinished episode on the host, and stores it whole when it ends.
    That truncates any episode that the buffer's own `add` has left running.

    It calls `flush` by itself at the end of a ``with`` block, and once it holds 16,384 steps,
    64 MiB, or as many steps as fit in the buffer. Until then, the buffer's `len`, `save` and
    `clear` do not see the steps that it holds. A local buffer's writer cannot be pickled.

    Parameters
    ----------
    store : object
        The engine behind the writer, which the buffer's `writer` method supplies.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(100)
    >>> first, second = buffer.writer(), buffer.writer()
    >>> first.add(0, 0, 0.0, 1, False)
    >>> second.add(50, 0, 0.0, 51, True)
    >>> first.add(1, 0, 0.0, 2, True)
    >>> buffer.get(buffer.ids()).obs  # each episode lies in one piece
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
