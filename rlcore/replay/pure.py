"""Replay as pure functions of a state, for `jax.jit`, `scan`, `vmap` and `torch.compile`.

`make` returns the functions, as the methods of a `Replay`. They work on any backend.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, choose, is_tracing, resolve, trees

from .. import _checks, _replay
from .._array_ops import ArrayLike
from .._keys import single_key
from .._replay import BetaSchedule, DrawStream, Schema, files, ring
from ._hindsight import Hindsight, settings_of

__all__ = ["Replay", "State", "make"]

State = ring.State


def _resolve(
    options: ring.Options, state: State, *inputs: Any, writes: bool = False
) -> tuple[Backend, State]:
    """Check `state`, and return the backend of a call with the state on that backend."""
    _replay.check_state(options, state)
    be = resolve(state.ids, *trees.leaves(inputs, _replay.is_value))
    if not be.owns(state.ids):
        return be, trees.map(be.asarray, state)
    if writes and be.is_frozen(state.ids):  # as from `jax.device_get`
        return be, trees.map(lambda x: be.xp.asarray(x, copy=True), state)
    return be, state


def _check_gamma(be: Backend, state: State, gamma: ArrayLike) -> Array:
    if gamma is None:
        return None
    return _checks.setting(be, "gamma", gamma, state.steps.reward.dtype, 0, 1)


def _require_stored(be: Backend, values: Array) -> Array:
    if (known := be.known(values)) is not None:
        _replay.require_stored(known)
    return values


def _refuse_tracing(name: str, reason: str) -> None:
    if is_tracing():
        raise TypeError(f"{name} cannot run under a compiler or vmap, {reason}; call it outside")


@dataclasses.dataclass(frozen=True)
class Replay:
    """The functions of a replay buffer whose contents are a `State`. Get one from `make`.

    It holds only options, so a compiled function may close over it. Its methods compute what
    `ReplayBuffer`'s do. There is no `epoch` or `writer`, and `ids`, `save` and `load` cannot be
    compiled.

    A write consumes its state: use only the one that it returns. Under a compiler it then updates
    the storage in place, provided that the state is donated or carried by a loop, and that each
    step goes in the order add, sample, update. Reading an old state after a write makes the
    compiler copy it. XLA may also copy a field that `update` overwrites, if its drawn values are
    used elsewhere and the new values do not depend on them.

    Under a compiler or on a GPU, values cannot be checked, so bad ones do not raise:

    - A TD error that is not finite is dropped, and so is a step whose stack of frames did not move
      on by one. Both count in ``state.rejected``.
    - An `obs` that does not continue the shared frames before it starts a new episode.
    - Integers are cast to their storage, whether they fit or not.
    - Sampling an empty buffer gives NaN weights, and reading a step that is no longer stored gives
      a NaN weight or priority.

    Gradients: writes detach their input, so none flows through the state. A `gamma` or `beta`
    that is passed as an array carries gradient into the batch.

    Examples
    --------
    >>> import jax
    >>> replay = rlcore.replay.pure.make(100)
    >>> def collect(state, t):
    ...     return replay.add(state, t, 0, 1.0, t + 1, False), None
    >>> state = replay.init({"obs": jax.numpy.zeros(()), "action": 0})
    >>> state, _ = jax.lax.scan(collect, state, jax.numpy.arange(30.0))
    >>> int(replay.size(state)), replay.sample(state, jax.random.key(0), 8).obs.shape
    (30, (8,))
    """

    _options: ring.Options
    _beta: float
    _indexed: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        options, indexed = state.get("_options") or state["_spec"], state.get("_indexed", False)
        vars(self).update(_options=options, _beta=state["_beta"], _indexed=indexed)

    def init(self, example: Mapping[str, Any]) -> State:
        """Allocate an empty buffer.

        Parameters
        ----------
        example : dict
            The keywords of one `add`, of which only "obs", "action" and the extras are needed. With
            `num_envs`, its arrays have that leading axis. It sets the shapes, dtypes, backend and
            device, so give JAX arrays for a JAX state. It is not stored.

        Returns
        -------
        state : State
            A buffer with no steps.
        """
        if not isinstance(example, Mapping) or not {"obs", "action"} <= set(example.keys()):
            raise TypeError(f"example must be a dict with 'obs' and 'action', got {example!r:.60}")
        others = (*ring.Step._fields[:-1], "final_obs", "td_error")
        extras = {name: value for name, value in example.items() if name not in others}
        step = ring.Step(example["obs"], example["action"], None, None, None, None, extras)
        be, options = resolve(*trees.leaves(step, _replay.is_value)), self._options
        options.check_backend(be)
        schema = Schema.of_step(be, options, step, options.env_shape)
        return self._with_index(be, _replay.allocate(be, options, schema.fields))

    def _with_index(self, be: Backend, state: State) -> State:
        if not self._indexed:
            return state
        return ring.with_index(state, ring.build_index(be, state, options=self._options))

    def add(
        self,
        state: State,
        /,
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
    ) -> State:
        """Add one step.

        With `num_envs` this is one step of every environment: each argument has a leading axis of
        that length, though one flag may stand for all. Consecutive steps form one episode until
        one is terminated or truncated, so add unrelated steps as truncated.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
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
            a dense batch, shaped like `obs`. A truncation without it raises a `ValueError`. Under
            a compiler or on a GPU, so does any array of `truncated`, whose values are unknown.
        td_error : float, default None
            Sets the priority, in a prioritized buffer. By default it is the largest seen so far.
        **extras : array (...), or dict or tuple of arrays
            Anything else to store, under the same names at every step. See it in ``batch.extras``.

        Returns
        -------
        state : State
            The buffer with the step.
        """
        step = ring.Step(obs, action, reward, next_obs, terminated, truncated, extras)
        return self._write(state, step, final_obs, td_error, timed=False)

    def extend(
        self,
        state: State,
        /,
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
    ) -> State:
        """Add `T` consecutive steps at once, as `T` calls of `add` would.

        With `num_envs`, the axis of environments comes after that of time.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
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
            a dense batch, shaped like `obs`. A truncation without it raises a `ValueError`. Under
            a compiler or on a GPU, so does any array of `truncated`, whose values are unknown.
        td_error : array (T,), default None
            Sets the priority, in a prioritized buffer. By default it is the largest seen so far.
        **extras : array (T, ...), or dict or tuple of arrays
            Anything else to store, under the same names at every step. See it in ``batch.extras``.

        Returns
        -------
        state : State
            The buffer with the steps, or with the last of them if not all fit.
        """
        step = ring.Step(obs, action, reward, next_obs, terminated, truncated, extras)
        return self._write(state, step, final_obs, td_error, timed=True)

    def _write(
        self, state: State, step: ring.Step, final_obs: Any, td_error: Any, *, timed: bool
    ) -> State:
        options = self._options
        be, state = _resolve(options, state, step, final_obs, td_error, writes=True)
        with be.scope():
            time = (_replay.time_axis(be, "reward", step.reward),) if timed else ()
            schema, lead = Schema.of_state(be, options, state), (*time, *options.env_shape)
            steps, td_errors = schema.check(be, step, final_obs, td_error, lead)
        if 0 in lead:
            return state
        joins_steps = (options.history or options.n_step > 1) and trees.leaves(steps.obs)
        if joins_steps and be.known(steps.reward) is not None:
            tail = ring.tail_of(be, state, options=options)
            if schema.check_breaks(be, ring.find_breaks(be, tail, steps, options=options)):
                _replay.warn_of_missing_boundary()
        return ring.write(be, state, steps, td_errors, plan=ring.plan_steps, options=options)

    def end_episode(self, state: State, envs: ArrayLike = None) -> State:
        """Mark the last step of running episodes as truncated. Call this after a manual reset.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
        envs : int array (n,) or bool array (num_envs,), default None
            The environments that were reset, as distinct indices or as flags. By default, all.

        Returns
        -------
        state : State
            The buffer with those episodes ended.
        """
        be, state = _resolve(self._options, state, envs, writes=True)
        with be.scope():
            chosen = _replay.check_envs(be, self._options, envs)
        return ring.write(be, state, chosen, plan=ring.plan_truncation, options=self._options)

    def size(self, state: State) -> Any:
        """Count the stored steps.

        Parameters
        ----------
        state : State
            The state to read.

        Returns
        -------
        count : int array ()
            The number of steps that can be drawn, over all environments.
        """
        return ring.size(*_resolve(self._options, state))

    def sample(
        self,
        state: State,
        rng: Any,
        batch_size: int,
        *,
        beta: ArrayLike = None,
        n_step: int | None = None,
        gamma: ArrayLike = None,
        hindsight: Hindsight | None = None,
    ) -> ring.Batch:
        """Draw a batch of n-step transitions, with replacement.

        The learning target of each is ``reward + discount * V(next_obs)``. An empty buffer raises
        a `ValueError`, or under a compiler gives NaN weights.

        Gradients: `gamma` carries gradient into the rewards and discounts, and `beta` into the
        weights. The stored steps carry none.

        Parameters
        ----------
        state : State
            The state to read.
        rng : key or generator
            The source of the draw. Under a compiler it must be a key.
        batch_size : int
            The number of transitions, `B`.
        beta : float or array (), default None
            The exponent of the weights, if not that of `make`. It may be traced, for a schedule.
        n_step : int, default None
            The most rewards to sum, if not the `n_step` of `make`.
        gamma : float or array (), default None
            The discount of one step, if not the `gamma` of `make`. It may be traced.
        hindsight : Hindsight, default None
            Give a share of the transitions a goal that their episode reached. Unless `make` had
            ``hindsight=True``, this passes over the whole buffer.

        Returns
        -------
        batch : Batch
            Arrays of shape ``(B, ...)``.
        """
        request = _replay.check_request(self._options, batch_size, n_step, settings_of(hindsight))
        return self._draw(state, rng, beta, request, gamma, hindsight)

    def sample_sequences(
        self,
        state: State,
        rng: Any,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: ArrayLike = None,
        cross_episodes: bool = False,
    ) -> ring.Sequences:
        """Draw windows of consecutive steps, for recurrent agents and multi-step returns.

        Any step can be drawn. Where its window reaches beyond the episode or the stored steps, it
        is padded with zeros that are not `valid`. If there is no window to draw, this raises a
        `ValueError`, or under a compiler gives NaN weights.

        Parameters
        ----------
        state : State
            The state to read.
        rng : key or generator
            The source of the draw. Under a compiler it must be a key.
        batch_size : int
            The number of windows, `B`.
        length : int
            The number of steps from the drawn one on, itself included.
        burn_in : int, default 0
            The number of steps before the drawn one, for warming up a recurrent state.
        cross_episodes : bool, default False
            Let windows run on over the ends of episodes, within one environment, as in Dreamer. All
            their steps are then valid, and steps too near the oldest or the newest start no window.
            The ids of such windows work wherever ids do, but do not equal those that `ids` returns.
        beta : float or array (), default None
            The exponent of the weights, if not that of `make`. It may be traced, for a schedule.

        Returns
        -------
        windows : Sequences
            Arrays of shape ``(burn_in + length, B, ...)``. Rewards are those of single steps.
        """
        sizes = batch_size, length, burn_in
        request = _replay.check_window_request(self._options, *sizes, cross_episodes)
        return self._draw(state, rng, beta, request)

    def _draw(
        self,
        state: State,
        rng: Any,
        beta: ArrayLike,
        request: ring.Request,
        gamma: ArrayLike = None,
        hindsight: Hindsight | None = None,
    ) -> Any:
        options = self._options
        be, state = _resolve(options, state, rng, beta, gamma)
        beta = (
            self._beta if beta is None else _checks.setting(be, "beta", beta, be.xp.float32, 0, 1)
        )
        gamma = _check_gamma(be, state, gamma)
        if request.hindsight is not None:
            _replay.check_goals(Schema.of_state(be, options, state), request.hindsight)
        key = single_key(be, rng)
        drawn = ring.sample(be, state, key, beta, gamma, options=options, request=request)
        weights: Array = be.known(drawn.weights if hindsight is None else drawn.batch.weights)
        if weights is not None and np.isnan(weights[0]):
            raise _replay.nothing_to_draw(request, "state")
        if hindsight is None:
            return drawn
        return _replay.with_new_rewards(be, drawn, hindsight.compute_reward)

    def ids(self, state: State) -> Any:
        """List the stored steps. This cannot be compiled, as their number depends on the state.

        Parameters
        ----------
        state : State
            The state to read.

        Returns
        -------
        ids : int32 array (N,)
            The ids of all `N` steps that can be drawn, oldest first.
        """
        _refuse_tracing("ids", "as their number depends on the state")
        be, state = _resolve(self._options, state)
        return be.asarray(ring.stored_ids(be, self._options, state))

    def get(
        self, state: State, ids: ArrayLike, *, n_step: int | None = None, gamma: ArrayLike = None
    ) -> ring.Batch:
        """Read the transitions that start at given steps.

        Parameters
        ----------
        state : State
            The state to read.
        ids : int array (...)
            From a batch or from `ids`. That of a step since overwritten raises a `ValueError`, or
            under a compiler gives a NaN weight.
        n_step : int, default None
            The most rewards to sum, if not the `n_step` of `make`.
        gamma : float or array (), default None
            The discount of one step, if not the `gamma` of `make`. It may be traced.

        Returns
        -------
        batch : Batch
            Its arrays lead with the axes of `ids`, and its weights are 1.
        """
        options = self._options
        be, state = _resolve(options, state, ids, gamma)
        with be.scope():
            ids, gamma = _replay.check_ids(be, ids), _check_gamma(be, state, gamma)
        n_step = _replay.check_n_step(options, n_step)
        batch = ring.get(be, state, ids, gamma, options=options, n_step=n_step)
        _require_stored(be, batch.weights)
        return batch

    def priorities(self, state: State, ids: ArrayLike = None) -> Any:
        """Read the priorities of stored steps. This needs ``prioritized=True``.

        Parameters
        ----------
        state : State
            The state to read.
        ids : int array (...), default None
            That of a step since overwritten raises a `ValueError`, or under a compiler gives NaN.
            By default all steps, in the order that `ids` returns, which cannot be compiled.

        Returns
        -------
        priorities : float32 array (...)
            What draws are proportional to, with `alpha` and `epsilon` already applied.
        """
        if not self._options.priority:
            raise TypeError("priorities needs priorities; pass prioritized=True to make")
        be, state = _resolve(self._options, state, ids)
        with be.scope():
            ids = self.ids(state) if ids is None else _replay.check_ids(be, ids)
        return _require_stored(be, ring.priorities(be, state, ids, options=self._options))

    def update(self, state: State, /, ids: ArrayLike, **fields: Any) -> State:
        """Overwrite the reward or some extras of stored steps.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
        ids : int array (...)
            From a batch or from `ids`.
        **fields : array (...), or dict or tuple of arrays
            New values for `reward`, which is that of the single step, or for extras by their names.
            Each has the axes of `ids` and then its own, or is one number for all.

        Returns
        -------
        state : State
            The buffer with the new values.
        """
        options = self._options
        be, state = _resolve(options, state, ids, fields, writes=True)
        with be.scope():
            ids, schema = _replay.check_ids(be, ids), Schema.of_state(be, options, state)
            values = schema.check_rewrite(be, fields, tuple(ids.shape))
        if 0 in ids.shape:
            return state
        return ring.write(be, state, ids, values, plan=ring.plan_rewrite, options=options)

    def update_sequences(
        self, state: State, /, ids: ArrayLike, *, valid: ArrayLike = None, **fields: Any
    ) -> State:
        """Overwrite the reward or some extras along windows, such as their recurrent states.

        Writing starts at each window's id, so leave out the burn-in. It stops where the episode
        ends, unless the window was drawn with `cross_episodes`. Where windows overlap, the value
        from later in its window wins. An update for a step since overwritten is dropped.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
        ids : int array (B,)
            Those of `B` windows from `sample_sequences`.
        valid : bool array (T, B), default None
            Write only where this holds. Pass ``windows.valid[burn_in:]`` if steps were added since
            the draw, as they may lie where a window had only padding.
        **fields : array (T, B, ...), or dict or tuple of arrays
            New values for `reward`, or for extras by their names, for `T` steps of each window.

        Returns
        -------
        state : State
            The buffer with the new values.
        """
        options = self._options
        be, state = _resolve(options, state, ids, valid, fields, writes=True)
        with be.scope():
            ids, schema = _replay.check_ids(be, ids), Schema.of_state(be, options, state)
            values, valid = _replay.check_window_rewrite(
                be, schema, tuple(ids.shape), valid, fields
            )
        if all(0 in x.shape for x in trees.leaves(values)):
            return state
        plan = ring.plan_window_rewrite
        return ring.write(be, state, ids, values, valid, plan=plan, options=options)

    def clear(self, state: State) -> State:
        """Forget all steps and priorities.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.

        Returns
        -------
        state : State
            An empty buffer of the same shapes, in which the old ids are stale.
        """
        be, state = _resolve(self._options, state, writes=True)
        return ring.write(be, state, plan=ring.plan_clear, options=self._options)

    def save(self, state: State, path: str | os.PathLike[str]) -> None:
        """Write a state to a file, for `load` or `rlcore.replay.load`. This cannot be compiled.

        An earlier file is replaced only once the new one is whole.

        Parameters
        ----------
        state : State
            The state to save. It stays usable.
        path : path
            The file to write, an uncompressed zip. Its directory must exist.
        """
        _refuse_tracing("save", "as it writes a file")
        options = self._options
        be, state = _resolve(options, state)
        schedule = BetaSchedule(self._beta, 1.0, None) if options.priority else None
        settings = DrawStream.from_seed(0, schedule).to_dict()
        with files.replacing(_checks.path("path", path)) as file:
            files.write_buffer(
                file, be, options, settings, Schema.of_state(be, options, state), state
            )

    def load(
        self, path: str | os.PathLike[str], *, backend: Any = None, device: Any = None
    ) -> State:
        """Read a state from a file. Call this outside compiled code.

        A file that is damaged, that has other options than those of `make`, or that a buffer saved
        before its first step raises a `ValueError`. Unlike the classes, this keeps bfloat16.

        Parameters
        ----------
        path : path
            A file that `save` wrote, or that of a `ReplayBuffer` or `PrioritizedReplayBuffer`.
        backend : str or Array API module, default None
            The library of the state. By default, the current one.
        device : str or device, default None
            Where the state is kept. By default, on the current device.

        Returns
        -------
        state : State
            The saved steps and priorities.
        """
        be, name = choose(backend, device), os.fspath(path)
        self._options.check_backend(be)
        with open(path, "rb") as file:
            saved = files.SavedBuffer(file, name)
            ours, theirs = self._options.to_dict(), saved.options.to_dict()
            if differing := [f"{key}={x!r}" for key, x in theirs.items() if x != ours[key]]:
                raise ValueError(f"{name} was saved with other options: {', '.join(differing)}")
            if not saved.has_steps:
                raise ValueError(f"{name} was saved before any step set the shapes; use init")
            schema = saved.checked_schema().narrowed_for(be, through_numpy=False)
            return self._with_index(be, saved.load(be, schema, None))

    def update_priorities(self, state: State, ids: ArrayLike, td_errors: ArrayLike) -> State:
        """Set the priorities of steps from their new TD errors. This needs ``prioritized=True``.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins.

        Parameters
        ----------
        state : State
            The state to write to. It is consumed: use only the one that is returned.
        ids : int array (...)
            Those of a batch, or of windows.
        td_errors : array (...)
            One for each id, of either sign. They are detached. One that is not finite raises a
            `ValueError`, or under a compiler is dropped and counted in ``state.rejected``.

        Returns
        -------
        state : State
            The buffer with the new priorities.
        """
        if not self._options.priority:
            raise TypeError("update_priorities needs priorities; pass prioritized=True to make")
        be, state = _resolve(self._options, state, ids, td_errors, writes=True)
        ids, td_errors = _replay.check_update(be, self._options, ids, td_errors)
        if ids.shape[0] == 0:
            return state
        return ring.write(be, state, ids, td_errors, plan=ring.plan_update, options=self._options)


def make(
    capacity: int,
    *,
    n_step: int = 1,
    gamma: float = 0.99,
    num_envs: int | None = None,
    autoreset: Any = None,
    dedup: bool = False,
    frame_stack: int | Mapping[Any, int] | None = None,
    frame_axis: int | None = None,
    reward_shape: int | Shape = (),
    float_dtype: Any = "float32",
    hindsight: bool = False,
    prioritized: bool = False,
    priority: str = "proportional",
    alpha: float = 0.6,
    beta: float = 0.4,
    epsilon: float = 1e-6,
    normalize: str = "batch",
) -> Replay:
    """Make a replay buffer as pure functions of a state, for use under a compiler.

    They compute what `ReplayBuffer` does, or with `prioritized` what `PrioritizedReplayBuffer`
    does. Start with ``replay.init(example)``. Each write consumes its state and returns the next.

    Parameters
    ----------
    capacity : int
        The number of slots over all environments, at most ``2**29``, rounded down to a multiple of
        `num_envs`. A step takes one slot. With `dedup` or `frame_stack`, each episode also takes 1
        or `frame_stack` slots for its first observation, which are never drawn.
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
    hindsight : bool, default False
        Keep an index of the episodes in the state, at 12 bytes a slot. Without it, each `sample`
        with a `Hindsight` builds that index anew, in a pass over the whole buffer.
    prioritized : bool, default False
        Draw steps in proportion to their priorities. A step drawn with probability `P` from `N`
        has the weight ``(N * P) ** -beta``, over the largest. The five options below need this.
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
    normalize : str, default "batch"
        Whether weights are divided by the largest in the "batch" or in the whole "buffer".

    Returns
    -------
    replay : Replay
        The functions, as its methods. It holds no steps.

    Examples
    --------
    >>> replay = rlcore.replay.pure.make(100, prioritized=True)
    >>> state = replay.init({"obs": np.zeros(2), "action": 0})
    >>> state = replay.add(state, np.zeros(2), 1, 0.5, np.ones(2), False)
    >>> batch = replay.sample(state, rlcore.random.key(0), 3)
    >>> state = replay.update_priorities(state, batch.ids, batch.reward)
    >>> int(replay.size(state))
    1
    """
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
    )
    if _checks.switch("prioritized", prioritized):
        options = options.with_priorities(priority, alpha, epsilon, normalize)
    elif (priority, alpha, beta, epsilon, normalize) != ("proportional", 0.6, 0.4, 1e-6, "batch"):
        raise ValueError(
            "prioritized must be True to use priority, alpha, beta, epsilon or normalize"
        )
    return Replay(
        options, _checks.number("beta", beta, 0, 1), _checks.switch("hindsight", hindsight)
    )
