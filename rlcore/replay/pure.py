"""Replay as pure functions of a state, for `jax.jit`, `scan` and `vmap`, on any backend.

A write consumes its state: use only the one that it returns. Under a compiler it then updates the
storage in place, provided that the state is donated or carried by a loop, and that each step goes
in the order add, sample, update. Reading an old state after a write makes the compiler copy it. So
may overwriting a field whose drawn values are used, with values that do not depend on them.

Where values cannot be checked, a TD error that is not finite is dropped, as is a step whose stack
of frames did not move on by one; both count in ``state.rejected``. An `obs` that does not continue
shared frames starts a new episode. Sampling an empty buffer gives NaN weights, and reading a step
that is no longer stored gives a NaN weight or priority.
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
    """Return the backend of a call, and `state` on it."""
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
    """The functions that `make` returns. They work as `ReplayBuffer`'s methods do."""

    _options: ring.Options
    _beta: float
    _indexed: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        options, indexed = state.get("_options") or state["_spec"], state.get("_indexed", False)
        vars(self).update(_options=options, _beta=state["_beta"], _indexed=indexed)

    def init(self, example: Mapping[str, Any]) -> State:
        """Return an empty state on the backend of `example`.

        `example` holds the keywords of one `add`, of which only "obs", "action" and the extras are
        needed. It sets their shapes and dtypes, and is not stored.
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
        """Return the state with one more step of every environment."""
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
        """Like `add`, for consecutive steps along a leading time axis."""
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
                _replay.warn_of_splice()
        return ring.write(be, state, steps, td_errors, plan=ring.plan_steps, options=options)

    def end_episode(self, state: State, envs: ArrayLike = None) -> State:
        """Return the state with the running episodes of `envs`, by default all, truncated."""
        be, state = _resolve(self._options, state, envs, writes=True)
        with be.scope():
            chosen = _replay.check_envs(be, self._options, envs)
        return ring.write(be, state, chosen, plan=ring.plan_truncation, options=self._options)

    def size(self, state: State) -> Any:
        """Return the number of steps that can be drawn, as a scalar array."""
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
        """Draw a `Batch`. `beta` and `gamma` may be traced, and default to those of `make`."""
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
        """Draw `Sequences`."""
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
        """Return the ids of all steps that can be drawn, oldest first. This cannot be compiled."""
        _refuse_tracing("ids", "as their number depends on the state")
        be, state = _resolve(self._options, state)
        return be.asarray(ring.stored_ids(be, self._options, state))

    def get(
        self, state: State, ids: ArrayLike, *, n_step: int | None = None, gamma: ArrayLike = None
    ) -> ring.Batch:
        """Return the `Batch` of `ids`."""
        options = self._options
        be, state = _resolve(options, state, ids, gamma)
        with be.scope():
            ids, gamma = _replay.check_ids(be, ids), _check_gamma(be, state, gamma)
        n_step = _replay.check_n_step(options, n_step)
        batch = ring.get(be, state, ids, gamma, options=options, n_step=n_step)
        _require_stored(be, batch.weights)
        return batch

    def priorities(self, state: State, ids: ArrayLike = None) -> Any:
        """Return the priorities of `ids`, or of all steps in the order of `ids`."""
        if not self._options.priority:
            raise TypeError("priorities needs priorities; pass prioritized=True to make")
        be, state = _resolve(self._options, state, ids)
        with be.scope():
            ids = self.ids(state) if ids is None else _replay.check_ids(be, ids)
        return _require_stored(be, ring.priorities(be, state, ids, options=self._options))

    def update(self, state: State, /, ids: ArrayLike, **fields: Any) -> State:
        """Return the state with a new `reward` or extras for the steps of `ids` still there."""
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
        """Like `update`, for the steps of windows from their `ids` on, time first."""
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
        """Return the state without its steps."""
        be, state = _resolve(self._options, state, writes=True)
        return ring.write(be, state, plan=ring.plan_clear, options=self._options)

    def save(self, state: State, path: str | os.PathLike[str]) -> None:
        """Write the file that a buffer's `save` would, which `rlcore.replay.load` opens too."""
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
        """Return the state in a file of `save` or of a buffer, whose options must be these."""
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
        """Return the state with new priorities for the steps of `ids` that are still there."""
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
    """Return the functions of a `ReplayBuffer`, or if `prioritized` of a `PrioritizedReplayBuffer`.

    Parameters
    ----------
    hindsight
        Keep an index of the episodes in the state, at 12 bytes a slot. Without it, each `sample`
        with a `Hindsight` builds that index anew, in a pass over the whole buffer.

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
