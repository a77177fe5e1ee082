"""The uniform buffer, whose methods the prioritized one shares."""

import copy
import io
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlcore_backends import HOST, is_tracing

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import Generator
from . import _archive, _intake, _read
from ._atomic import replacing
from ._place import Place, revive
from ._spec import Spec, read_spec
from ._state import Batch, Sequences, Step
from ._store import Store


class ReplayBuffer:
    """A ring of transitions, drawn uniformly and with replacement. Threads may share one.

    The first step sets the shapes and dtypes. Writers detach and copy from any library and device,
    and a call that raises changes nothing.

    Parameters
    ----------
    capacity
        Slots over all environments, rounded down to a multiple of `num_envs`. With shared frames a
        slot is a frame, and each episode spends `frame_stack` of them, or one, that are never
        drawn.
    n_step, gamma
        A `Batch` sums up to `n_step` rewards, discounted by `gamma`.
    num_envs
        If given, each `add` is one step of this many environments.
    autoreset
        Required with `num_envs`, as a string or Gymnasium's enum. With "next_step", the step after
        an episode's end is left out. With "same_step", an episode's last observation comes as
        `final_obs`. With "disabled", `next_obs` is always the true one.
    dedup
        Store each observation once. Within an episode, `obs` must equal the previous `next_obs`.
    frame_stack
        Observations are stacks of this many frames, oldest first. Store each frame once.
    float_dtype
        The storage of Python floats and float64. Rewards have at least float32.
    directory
        Keep the steps in memory-mapped scratch files here. They last as long as the buffer.
    backend, device
        Where the steps are kept. By default, on the current backend.
    sample_device
        Where batches go, if not to `device`.
    rng
        The seed of the buffer's own stream: an int, a key or a generator. None takes one from
        NumPy's global generator.

    Examples
    --------
    >>> buffer = rlcore.replay.ReplayBuffer(1000, n_step=2, gamma=0.5, rng=0)
    >>> buffer.add_episode([[0.0], [1.0], [2.0]], [0, 1], [1.0, 4.0], terminated=False)
    >>> batch = buffer.sample(64)
    >>> sorted(set(zip(batch.reward.tolist(), batch.discount.tolist())))
    [(3.0, 0.25), (4.0, 0.5)]
    """

    _ARCHIVED: tuple[str, ...] = ("_store", "_lock", "_rng", "_draws", "_schedule")

    def __init__(
        self,
        capacity: int,
        *,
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
        self._open(
            spec, directory=directory, backend=backend, device=device, sample_device=sample_device
        )
        self._rng = Generator(HOST.global_key() if rng is None else rng)

    def _open(
        self, spec: Spec, *, directory: Any, backend: Any, device: Any, sample_device: Any
    ) -> None:
        place = Place(backend, device, sample_device, on_host=directory is not None)
        if directory is not None:
            directory = _checks.path("directory", directory)
            directory.mkdir(parents=True, exist_ok=True)
        self._store, self._lock = Store(spec, place, directory), threading.RLock()
        self._draws = 0

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._store.spec.slots

    @property
    def n_step(self) -> int:
        """The most steps that a `Batch` sums."""
        return self._store.spec.n_step

    @property
    def gamma(self) -> float:
        """The discount of one step."""
        return self._store.spec.gamma

    @property
    def num_envs(self) -> int | None:
        """The number of environments in each `add`, or None for a single one without an axis."""
        return self._store.spec.num_envs

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} steps in {self.capacity} slots>"

    def __len__(self) -> int:
        """Return the number of steps that can be drawn."""
        with self._lock:
            return self._store.size()

    @property
    def rejected(self) -> int:
        """How many bad values were dropped because they could not be checked, as on a GPU."""
        with self._lock:
            be = self._store.flush()
            return 0 if self._store.state is None else int(be.to_host(self._store.state.rejected))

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
        with self._lock:
            store = self._store
            if obs is next_obs and store.spec.num_envs:
                store.notice_shared(obs)
            plain = final_obs is None and td_error is None and not store.place.remote
            if not (plain and store.staging and store.staging.offer(step)):
                reader = store.place.reader(step, td_error)
                with reader.scope():
                    store.write(reader, Step(*step), final_obs, td_error, store.spec.env_shape)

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
        store, step = (
            self._store,
            Step(obs, action, reward, next_obs, terminated, truncated, extras),
        )
        reader = store.place.reader(step, td_error)
        with self._lock, reader.scope():
            lead = (_intake.time_axis(reader, "reward", reward), *store.spec.env_shape)
            store.write(reader, step, final_obs, td_error, lead)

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
        store = self._store
        if store.spec.num_envs is not None:
            raise ValueError(
                "add_episode needs a buffer without num_envs; use extend with this one"
            )
        reader = store.place.reader(observations, actions, rewards, extras, td_error)
        with self._lock, reader.scope():
            step, count = _intake.episode_steps(
                reader, observations, actions, rewards, terminated, extras
            )
            store.write(reader, step, None, td_error, (count,), new_episode=True)

    def end_episode(self, envs: ArrayLike = None) -> None:
        """After a manual reset, truncate the episodes of `envs`: indices, bools, or all."""
        with self._lock:
            self._store.end_episode(envs)

    def sample(self, batch_size: int) -> Batch:
        """Draw a `Batch` of transitions."""
        return self._draw(_read.sample, count=_checks.count("batch_size", batch_size))

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Sequences:
        """Draw `Sequences`: `length` steps from any step on, and the `burn_in` before it."""
        return self._draw(
            _read.sample_sequences, **_intake.read_window(batch_size, length, burn_in)
        )

    @staticmethod
    def _refuse_tracing() -> None:
        if is_tracing():
            raise TypeError("a buffer cannot be sampled under a compiler or vmap; use replay.pure")

    def _draw(self, read: Any, **sizes: Any) -> Any:
        self._refuse_tracing()
        with self._lock:
            store, be = self._store, self._store.flush()
            if store.state is None:
                raise ValueError("the buffer must hold a step to sample, but is empty; check len()")
            beta = self._checked_beta()
            key, beta = be.operand(self._rng._next()), be.operand(np.asarray(beta, np.float32))
            batch = read(be, store.state, key, beta, spec=store.spec, **sizes)
            self._draws += 1
        return store.place.hand_out(batch)

    def _checked_beta(self) -> float:
        return 0.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file for `load`. An old file stays until the new is whole."""
        with self._lock, replacing(Path(path)) as file:
            self._write(file)

    def _write(self, file: Any) -> None:
        with self._lock:
            _archive.write(file, self._store, self._settings())

    def _settings(self) -> dict[str, Any]:
        return {"rng": self._rng.__getstate__(), "draws": self._draws}

    def _restore(self, archive: _archive.Archive, **location: Any) -> None:
        self._open(archive.spec, **location)
        with _archive.reading(archive.name):
            self._resume(archive.settings)
        archive.fill(self._store)

    def _resume(self, settings: dict[str, Any]) -> None:
        """The inverse of `_settings`, with every check."""
        self._rng = Generator.__new__(Generator)
        self._rng.__setstate__(settings["rng"])
        self._draws = _checks.count("draws", settings["draws"], 0)

    def _location(self) -> dict[str, Any]:
        directory = self._store.directory
        return {**self._store.place.arguments(), "directory": directory and str(directory)}

    def _added_attributes(self) -> dict[str, Any]:
        """Return those of a subclass or of the user."""
        return {name: value for name, value in vars(self).items() if name not in self._ARCHIVED}

    def __getstate__(self) -> dict[str, Any]:
        file = io.BytesIO()
        self._write(file)
        return {
            "archive": file.getvalue(),
            "location": self._location(),
            "attributes": self._added_attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        archive = _archive.Archive(io.BytesIO(state["archive"]), "the pickled buffer")
        self._restore(archive, **revive(state["location"]))
        vars(self).update(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin, directory = object.__new__(type(self)), self._store.directory
        memo[id(self)] = twin
        with tempfile.TemporaryFile(dir=directory) if directory else io.BytesIO() as file:
            self._write(file)
            twin._restore(_archive.Archive(file, "the copy"), **revive(self._location()))
        vars(twin).update(copy.deepcopy(self._added_attributes(), memo))
        return twin
