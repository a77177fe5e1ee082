"""The prioritized buffer."""

import os
from collections.abc import Mapping
from typing import Any

from rlcore_backends import Shape

from .._array_ops import ArrayLike
from .._replay import BetaSchedule, DrawStream, FixedOption, ring
from ._buffer import ReplayBuffer


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that draws steps in proportion to their priorities (Schaul et al. 2016).

    With the default `priority`, step `i` of `N` is drawn with probability `P`::

        priority[i] = (abs(td_error[i]) + epsilon) ** alpha
        P[i] = priority[i] / sum(priority)
        weight[i] = (N * P[i]) ** -beta / (the largest such value in the batch)

    Multiply each step's loss by ``batch.weights``, and pass its TD error to `update_priorities`.
    A step that is added without a `td_error` gets the largest priority seen so far, 1 at first.
    Draws are stratified over equal shares of the total priority, so a batch comes in storage
    order: shuffle it before splitting it. Of the options, only `beta` can be assigned later.

    Gradients: none. Steps and TD errors are detached, and the weights are constants.

    Parameters
    ----------
    capacity : int
        The number of slots over all environments, at most ``2**29``, rounded down to a multiple of
        `num_envs`. A step takes one slot. With `dedup` or `frame_stack`, each episode also takes 1
        or `frame_stack` slots for its first observation, which are never drawn.
    priority : str, default "proportional"
        "proportional" is ``(abs(td_error) + epsilon) ** alpha`` (Schaul et al. 2016). "lap" is
        ``max(abs(td_error), 1) ** alpha``, for a Huber loss; its weights are all 1 (Fujimoto et
        al. 2020).
    alpha : float, default 0.6
        How strongly priorities follow the TD errors, from 0 (not at all) to 16.
    epsilon : float, default 1e-6
        From 0 to 1. With 0, a step whose TD error is 0 is never drawn.
    beta : float, default 0.4
        The exponent of the weights, from 0 (all weights are 1) to 1 (they undo all the bias).
    beta_end : float, default 1.0
        The value at which the schedule of `beta_steps` ends.
    beta_steps : int, default None
        If given, beta moves linearly from `beta` to `beta_end` over this many batches.
    normalize : str, default "batch"
        Whether weights are divided by the largest in the "batch" or in the whole "buffer".
    n_step : int, default 1
        The most rewards that a `Batch` sums.
    gamma : float, default 0.99
        The discount of one step, from 0 to 1.
    num_envs : int, default None
        If given, each `add` is one step of this many environments, along a leading axis.
    autoreset : str or gymnasium.vector.AutoresetMode, default None
        How the environments reset themselves. It is required with `num_envs`. With "next_step",
        the reset step after an episode's end is left out and takes no slot; this also suits a
        single environment in Gymnasium's `Autoreset` wrapper. With "same_step", an episode's last
        observation comes as `final_obs`. With "disabled", `next_obs` is always the true one.
    dedup : bool, default False
        Store each observation once, not as both `obs` and `next_obs`. Within an episode, an `obs`
        that differs from the previous `next_obs` is refused.
    frame_stack : int or dict, default None
        Observations are stacks of this many frames, oldest first, as `FrameStackObservation`
        makes them. Store each frame once, with the same condition as `dedup`. For a dict
        observation, ``{"pixels": 4}`` names the keys that are stacks. The other keys are then
        stored twice, or once with `dedup`.
    frame_axis : int, default None
        The axis of an observation along which its frames are joined: -1 for ``(H, W, 4)``, or 0
        for three RGB frames as ``(9, H, W)``. By default the frames have a first axis of their own.
    reward_shape : int or tuple of int, default ()
        The shape of one step's reward, such as ``(K,)`` for `K` objectives.
    float_dtype : str or dtype, default "float32"
        How Python floats and float64 arrays are stored: "float16", "float32" or "float64".
        Rewards are stored in at least float32.
    directory : path, default None
        Keep the steps in memory-mapped files in this directory. The files have no name, and vanish
        with the buffer or the process. A forked child cannot write to such a buffer, and its
        batches are right only until the parent writes again.
    backend : str or Array API module, default None
        The library whose arrays the buffer returns, such as "torch". By default, the current one.
    device : str or device, default None
        Where the steps are kept. By default, on the current device.
    sample_device : str or device, default None
        Where batches go, if not to `device`. This lets a buffer on the host feed a GPU.
    rng : int, key or generator, default None
        The seed of the buffer's own random stream. None takes one from NumPy's global generator.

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

    priority = FixedOption('How a TD error becomes a priority: "proportional" or "lap".')
    alpha = FixedOption("The exponent of the priorities.")
    epsilon = FixedOption("What is added to the size of a TD error.")
    normalize = FixedOption('Whether the largest weight is 1 in each "batch" or in the "buffer".')
    beta_end = FixedOption("The value at which the schedule of beta ends.")
    beta_steps = FixedOption("The number of batches over which beta moves, or None.")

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
        """Read the priorities of stored steps.

        The id of a step that has since been overwritten raises a `ValueError`. On a GPU the call
        waits for that check, except in a CUDA graph, where such a step gets NaN.

        Parameters
        ----------
        ids : int array (...), default None
            From a batch or from `ids`. By default all steps, in the order that `ids` returns.

        Returns
        -------
        priorities : float32 array (...)
            What draws are proportional to, with `alpha` and `epsilon` already applied.
        """
        return self._store.priorities(ids)

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Set the priorities of steps from their new TD errors.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins. An
        error that is not finite, or so large that the sum of priorities could overflow, raises a
        `ValueError`. If both it and the buffer are on a GPU, it is dropped and counted in
        `rejected` instead.

        Parameters
        ----------
        ids : int array (...)
            Those of a batch, or of windows.
        td_errors : array (...)
            One for each id, of either sign. Pass the errors themselves: the buffer applies `abs`,
            `epsilon` and `alpha`, and detaches them.
        """
        self._store.update_priorities(ids, td_errors)
