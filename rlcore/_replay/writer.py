"""Taking steps in: they are checked, and then appended to the log."""

import abc
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, Shape, trees

from .arguments import check_envs, episode_steps, time_axis
from .fields import is_value
from .log import Plan
from .memory import bytes_of
from .placement import Placement
from .ring import Options, Step, Tail, find_breaks
from .schema import Row, Schema, warn, warn_of_missing_boundary

_MOST_PENDING_STEPS, _MOST_PENDING_BYTES = 256, 1 << 20


def tail_after(schema: Schema, row: Row) -> Tail:
    """Return the `Tail` after the step `row`. It is right only if that is not a reset step."""
    step, _ = schema.stack([row])
    done = (step.terminated | step.truncated)[0]
    return Tail(trees.map(lambda x: x[0], step.next_obs), ~done, done)


class Writer(abc.ABC):
    """The writing methods of a buffer. A subclass says where checked steps go.

    A single step waits in the log as a copy on the host, so that `add` costs little on any
    backend. The log plans together the rows that share a plan, so `row_plans` has one for rows with
    TD errors and one for rows without.
    """

    def __init__(
        self, options: Options, placement: Placement, log: Any, row_plans: list[Plan]
    ) -> None:
        options.check_backend(placement.results)
        self.options, self.placement, self.log, self._row_plans = options, placement, log, row_plans
        self.schema: Schema | None = None  # until the first step
        self._most_pending = 0
        #: Whether a CUDA graph has captured a use of the buffer. Replaying it runs no Python.
        self._captured = False
        #: Whether each write checks that its `obs` is the previous `next_obs`.
        self._checks_continuity = bool(options.history or options.n_step > 1)
        self._has_warned = False
        self._newest: Row | None = None  # the last step added, if it is at hand on the host
        self._obs_places: list[tuple[int, int]] = []  # pairs of obs and next_obs indices in a `Row`
        self._reused_obs: tuple[Array, bytes] = None, b""

    @abc.abstractmethod
    def _before_writing(self) -> None:
        """Make room in the log, and raise if writing is impossible. `add` mostly skips this."""

    @abc.abstractmethod
    def _store_steps(
        self, schema: Schema, checker: Backend, steps: Step, td_errors: Array, new_episode: bool
    ) -> None:
        """Store checked steps, after truncating any running episode if `new_episode`."""

    @abc.abstractmethod
    def _truncate(self, envs: Array) -> None:
        """Truncate the running episodes of the environments whose flags hold."""

    @abc.abstractmethod
    def _stored_tail(self) -> Tail | None:
        """Return, on the host, the `Tail` after all of this writer's steps, if it has any."""

    def _propose_schema(self, schema: Schema) -> bool:
        """Propose the first step's `schema`, and say whether to store the step with it.

        If not, this has set `self.schema` to the buffer's, against which to check the step again.
        """
        return True

    def _set_schema(self, schema: Schema) -> None:
        """Fix the schema, and what follows from it."""
        fitting = _MOST_PENDING_BYTES // (bytes_of(schema.fields) * self.options.envs)
        # A power of two, as JAX compiles for each number of steps.
        self._most_pending = 1 << max(1, min(_MOST_PENDING_STEPS, fitting)).bit_length() - 1
        obs, next_obs = trees.leaves(schema.places.obs), trees.leaves(schema.places.next_obs)
        self._obs_places = list(zip(obs, next_obs, strict=True))
        self.schema = schema

    def add(self, step: tuple[Any, ...], final_obs: Any, td_error: Any) -> None:
        """Add one step, given the values of a `Step`."""
        options, log = self.options, self.log
        with log.lock:
            if step[0] is step[3] and options.num_envs:
                self._warn_of_reused_obs(step[0])
            if not 0 < len(log.writes) < self._most_pending:
                self._before_writing()
            schema = self.schema
            if schema is None or self.placement.on_accelerator:
                checker = self.placement.checker(step, td_error)
                if schema is None or self._captured or not self.placement.is_numpy(checker):
                    with checker.scope():
                        self._commit(checker, Step(*step), final_obs, td_error, options.env_shape)
                    return
            row = schema.copy(step, final_obs, td_error)
            if self._checks_continuity:
                if not self._continues_bytewise(schema, row):
                    self._check_episodes(schema, schema.stack([row])[0], new_episode=False)
                self._newest = None  # or Ctrl-C below could leave the previous step here
            log.append(self._row_plans[td_error is None], row)
            self._newest = row

    def extend(self, step: Step, final_obs: Any, td_error: Any) -> None:
        checker = self.placement.checker(step, td_error)
        with self.log.lock, checker.scope():
            self._before_writing()
            lead = (time_axis(checker, "reward", step.reward), *self.options.env_shape)
            self._commit(checker, step, final_obs, td_error, lead)

    def add_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any,
        td_error: Any,
        extras: dict[str, Any],
    ) -> None:
        if self.options.num_envs or self.options.autoreset not in (None, "disabled"):
            raise ValueError(
                "add_episode needs a buffer without num_envs or autoreset; use extend with this one"
            )
        checker = self.placement.checker(observations, actions, rewards, extras, td_error)
        with self.log.lock, checker.scope():
            self._before_writing()
            episode = observations, actions, rewards, terminated, extras
            step = episode_steps(checker, self.options, *episode)
            self._commit(checker, step, None, td_error, step.reward.shape[:1], new_episode=True)

    def end_episode(self, envs: Any) -> None:
        chosen = check_envs(HOST, self.options, envs)
        with self.log.lock:
            self._before_writing()
            self._newest = None
            self._truncate(chosen)

    def _commit(
        self,
        checker: Backend,
        step: Step,
        final_obs: Any,
        td_error: Any,
        lead: Shape,
        new_episode: bool = False,
    ) -> None:
        """Check steps whose arrays have the leading axes `lead`, and only then store them."""
        options, schema = self.options, self.schema
        if schema is None:
            if 0 in lead:
                return
            schema = Schema.of_step(checker, options, step, lead)
            schema = schema.narrowed_for(self.placement.results)
        steps, td_errors = schema.check(checker, step, final_obs, td_error, lead)
        if 0 in lead:
            return
        newest = None
        if self._checks_continuity and self.placement.is_numpy(checker):
            self._check_episodes(schema, steps, new_episode)
            (newest,) = schema.rows(steps, start=-1)
        if self.schema is None and not self._propose_schema(schema):
            self._commit(checker, step, final_obs, td_error, lead, new_episode)
            return
        self._newest = None
        self._store_steps(schema, checker, steps, td_errors, new_episode)
        self._newest = newest

    def _continues_bytewise(self, schema: Schema, row: Row) -> bool:
        """Say whether, byte for byte, `row` continues the newest step or follows an episode's end.

        If so, the slower `_check_episodes` would find nothing.
        """
        newest, places = self._newest, schema.places
        if newest is None or self.options.history > 1:
            return False
        terminated, truncated = newest[places.terminated], newest[places.truncated]
        for obs, next_obs in self._obs_places:
            new, old = row[obs], newest[next_obs]
            if new == old:
                continue
            if not self.options.num_envs:
                return bool(terminated or truncated)
            # With this dtype, each environment's bytes are compared as one string.
            each_env = f"S{len(new) // self.options.envs}"
            same = np.frombuffer(new, each_env) == np.frombuffer(old, each_env)
            if not (same | np.frombuffer(terminated, bool) | np.frombuffer(truncated, bool)).all():
                return False
        return True

    def _check_episodes(self, schema: Schema, steps: Step, new_episode: bool) -> None:
        """Refuse steps that cannot share frames, and warn of others that continue no episode."""
        options, tail = self.options, None
        newest = None if self._captured else self._newest  # a graph may have added steps since
        if not trees.leaves(schema.fields.obs):
            return
        if newest is not None and not new_episode:
            tail = tail_after(schema, newest)
        breaks = find_breaks(HOST, tail, steps, options=options)
        needs_stored_tail = tail is None or breaks.jumps.any() or breaks.bad_stacks.any()
        if options.history and needs_stored_tail and not new_episode:
            # The newest row does not tell whether it was a reset step, but the storage does.
            breaks = find_breaks(HOST, self._stored_tail(), steps, options=options)
        if schema.check_breaks(HOST, breaks):
            self._warn_of_missing_boundary()

    def _warn_of_missing_boundary(self) -> None:
        if not self._has_warned:
            warn_of_missing_boundary()  # first, so that if it raises, the next such step raises too
            self._has_warned, self._checks_continuity = True, bool(self.options.history)

    def _warn_of_reused_obs(self, obs: Any) -> None:
        """Warn if the environment overwrites `obs`, which was also passed as `next_obs`."""
        first = next(iter(trees.leaves(obs, is_value)), None)
        if isinstance(first, np.ndarray):
            earlier, content = self._reused_obs
            self._reused_obs = first, first.tobytes()
            if earlier is first and content != self._reused_obs[1]:
                warn(
                    "obs and next_obs are one array, which the environment overwrites, so obs is "
                    "lost. Make the environment with copy=True, or copy obs before each step."
                )
