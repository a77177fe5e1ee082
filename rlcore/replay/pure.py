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

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import single_key
from . import _frames, _intake, _priorities, _read, _write
from ._fields import apply, leaves
from ._memory import allocate
from ._spec import Spec, check_float_dtype, read_spec, with_priorities
from ._state import Batch, Sequences, State, Step, check_state, step_fields

__all__ = ["Replay", "State", "make"]


def _resolve(spec: Spec, state: State, *trees: Any, writes: bool = False) -> tuple[Backend, State]:
    check_state(spec, state)
    be = resolve(state.ids, *leaves(trees))
    if not be.owns(state.ids):
        return be, apply(be.asarray, state)
    if writes and be.is_frozen(state.ids):  # as from `jax.device_get`
        return be, apply(lambda x: be.xp.asarray(x, copy=True), state)
    return be, state


@dataclasses.dataclass(frozen=True)
class Replay:
    """The functions that `make` returns. They work as `ReplayBuffer`'s methods do."""

    _spec: Spec
    _beta: float

    def init(self, example: Mapping[str, Any]) -> State:
        """Return an empty state on the backend of `example`.

        `example` holds the keywords of one `add`, of which only "obs", "action" and the extras are
        needed. It sets their shapes and dtypes, and is not stored.
        """
        if not isinstance(example, Mapping) or not {"obs", "action"} <= set(example):
            raise TypeError(f"example must be a dict with 'obs' and 'action', got {example!r:.60}")
        others = (*Step._fields[:-1], "final_obs", "td_error")
        extras = {name: value for name, value in example.items() if name not in others}
        step = Step(example["obs"], example["action"], None, None, None, None, extras)
        be = resolve(*leaves(step))
        check_float_dtype(be, self._spec)
        return allocate(
            be, self._spec, _intake.first_fields(be, self._spec, step, self._spec.env_shape)
        )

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
        step = Step(obs, action, reward, next_obs, terminated, truncated, extras)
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
        step = Step(obs, action, reward, next_obs, terminated, truncated, extras)
        return self._write(state, step, final_obs, td_error, timed=True)

    def _write(
        self, state: State, step: Step, final_obs: Any, td_error: Any, *, timed: bool
    ) -> State:
        (be, state), spec = (
            _resolve(self._spec, state, step, final_obs, td_error, writes=True),
            self._spec,
        )
        with be.scope():
            time = (_intake.time_axis(be, "reward", step.reward),) if timed else ()
            fields, lead = step_fields(be, spec, state), (*time, *spec.env_shape)
            steps = _intake.read_steps(be, spec, fields, step, final_obs, lead)
            td_errors = _intake.read_step_errors(be, spec, td_error, lead)
        if 0 in lead:
            return state
        if spec.history and be.known(steps.reward) is not None:
            links = _frames.link(be, _frames.tail_of(be, state, spec=spec), steps, spec=spec)
            _frames.check_links(be, spec, links)
        return _write.extend(be, state, steps, td_errors, spec=spec)

    def end_episode(self, state: State, envs: ArrayLike = None) -> State:
        """Return the state with the running episodes of `envs`, by default all, truncated."""
        be, state = _resolve(self._spec, state, envs, writes=True)
        with be.scope():
            chosen = _intake.read_envs(be, self._spec, envs)
        return _write.end_episode(be, state, chosen, spec=self._spec)

    def size(self, state: State) -> Any:
        """Return the number of steps that can be drawn, as a scalar array."""
        return _read.size(*_resolve(self._spec, state))

    def sample(self, state: State, rng: Any, batch_size: int, *, beta: ArrayLike = None) -> Batch:
        """Draw a `Batch`. `beta` may be traced, and defaults to that of `make`."""
        return self._draw(
            _read.sample, state, rng, beta, count=_checks.count("batch_size", batch_size)
        )

    def sample_sequences(
        self,
        state: State,
        rng: Any,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: ArrayLike = None,
    ) -> Sequences:
        """Draw `Sequences`."""
        return self._draw(
            _read.sample_sequences,
            state,
            rng,
            beta,
            **_intake.read_window(batch_size, length, burn_in),
        )

    def _draw(self, read: Any, state: State, rng: Any, beta: ArrayLike, **sizes: int) -> Any:
        be, state = _resolve(self._spec, state, rng, beta)
        beta = _checks.setting(
            be, "beta", self._beta if beta is None else beta, be.xp.float32, 0, 1
        )
        batch = read(be, state, single_key(be, rng), beta, spec=self._spec, **sizes)
        weights: Array = be.known(batch.weights)
        if weights is not None and np.isnan(weights[0]):
            raise ValueError(
                "state must hold a step of positive priority to sample; add steps first"
            )
        return batch

    def update_priorities(self, state: State, ids: ArrayLike, td_errors: ArrayLike) -> State:
        """Return the state with new priorities for the steps of `ids` that are still there."""
        if not self._spec.priority:
            raise TypeError("update_priorities needs priorities; pass prioritized=True to make")
        be, state = _resolve(self._spec, state, ids, td_errors, writes=True)
        with be.scope():
            ids, td_errors = _intake.read_update(be, self._spec, ids, td_errors)
        if ids.shape[0] == 0:
            return state
        return _priorities.update(be, state, ids, td_errors, spec=self._spec, checked=False)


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
    spec = read_spec(capacity, n_step, gamma, num_envs, autoreset, dedup, frame_stack, float_dtype)
    if _checks.switch("prioritized", prioritized):
        spec = with_priorities(spec, priority, alpha, epsilon, normalize)
    elif (priority, alpha, beta, epsilon, normalize) != ("proportional", 0.6, 0.4, 1e-6, "batch"):
        raise ValueError(
            "prioritized must be True to use priority, alpha, beta, epsilon or normalize"
        )
    return Replay(spec, _checks.number("beta", beta, 0, 1))
