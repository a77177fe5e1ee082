"""Replay as pure functions of a state, for `jax.jit`, `scan` and `vmap`, on any backend.

A writer consumes its state: use only the one that it returns. Under a compiler it then updates the
storage in place, provided that the state is donated or carried by a loop, and that each step goes
in the order add, sample, update. Reading an old state after a write makes the compiler copy it.

Where values cannot be checked, a TD error that is not finite is dropped, as is a step whose stack
of frames did not move on by one; both count in ``state.rejected``. An `obs` that does not continue
shared frames starts a new episode. Sampling an empty buffer gives NaN weights.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve, trees

from .. import _checks, _replay
from .._array_ops import ArrayLike
from .._keys import single_key
from .._replay import Schema, ring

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


@dataclasses.dataclass(frozen=True)
class Replay:
    """The functions that `make` returns. They work as `ReplayBuffer`'s methods do."""

    _options: ring.Options
    _beta: float

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_options=state.get("_options") or state["_spec"], _beta=state["_beta"])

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
        return _replay.allocate(be, options, schema.fields)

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
        self, state: State, rng: Any, batch_size: int, *, beta: ArrayLike = None
    ) -> ring.Batch:
        """Draw a `Batch`. `beta` may be traced, and defaults to that of `make`."""
        return self._draw(state, rng, beta, _replay.check_request(batch_size))

    def sample_sequences(
        self,
        state: State,
        rng: Any,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: ArrayLike = None,
    ) -> ring.Sequences:
        """Draw `Sequences`."""
        return self._draw(state, rng, beta, _replay.check_request(batch_size, (length, burn_in)))

    def _draw(self, state: State, rng: Any, beta: ArrayLike, request: ring.Request) -> Any:
        be, state = _resolve(self._options, state, rng, beta)
        beta = (
            self._beta if beta is None else _checks.setting(be, "beta", beta, be.xp.float32, 0, 1)
        )
        key = single_key(be, rng)
        batch = ring.sample(be, state, key, beta, options=self._options, request=request)
        weights: Array = be.known(batch.weights)
        if weights is not None and np.isnan(weights[0]):
            raise ValueError(
                "state must hold a step of positive priority to sample; add steps first"
            )
        return batch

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
    frame_stack: int | None = None,
    float_dtype: Any = "float32",
    prioritized: bool = False,
    priority: str = "proportional",
    alpha: float = 0.6,
    beta: float = 0.4,
    epsilon: float = 1e-6,
    normalize: str = "batch",
) -> Replay:
    """Return the functions of a `ReplayBuffer`, or if `prioritized` of a `PrioritizedReplayBuffer`.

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
        capacity, n_step, gamma, num_envs, autoreset, dedup, frame_stack, float_dtype
    )
    if _checks.switch("prioritized", prioritized):
        options = options.with_priorities(priority, alpha, epsilon, normalize)
    elif (priority, alpha, beta, epsilon, normalize) != ("proportional", 0.6, 0.4, 1e-6, "batch"):
        raise ValueError(
            "prioritized must be True to use priority, alpha, beta, epsilon or normalize"
        )
    return Replay(options, _checks.number("beta", beta, 0, 1))
