"""The uniform buffer, whose methods the prioritized one shares."""

import copy
import io
import os
import tempfile
from pathlib import Path
from typing import Any, Self

from rlcore_backends import is_tracing

from .. import _checks
from .._array_ops import ArrayLike
from .._replay import DrawStream, FixedOption, LocalReplay, Placement, check_request, files, ring


class ReplayBuffer:
    """A ring of transitions, drawn uniformly and with replacement. Threads may share one.

    The first step sets the shapes and dtypes. Writers detach and copy from any library and device,
    and a call that is refused changes nothing. A write that Ctrl-C interrupts has happened whole or
    not at all, and a signal handler may use the buffer at any moment.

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
        How the environments reset themselves, as a string or Gymnasium's enum. It is required with
        `num_envs`. With "next_step", the step after an episode's end is left out. With
        "same_step", an episode's last observation comes as `final_obs`. With "disabled",
        `next_obs` is always the true one.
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

    _OWN_ATTRIBUTES: tuple[str, ...] = ("_store", "_draw_stream")

    autoreset = FixedOption()
    dedup = FixedOption()
    frame_stack = FixedOption()
    float_dtype = FixedOption()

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
        options = ring.Options.check(
            capacity, n_step, gamma, num_envs, autoreset, dedup, frame_stack, float_dtype
        )
        self._open(options, directory, backend, device, sample_device)
        self._draw_stream = DrawStream.from_seed(rng)

    def _open(
        self, options: ring.Options, directory: Any, backend: Any, device: Any, sample_device: Any
    ) -> None:
        placement = Placement(backend, device, sample_device, on_host=directory is not None)
        directory = None if directory is None else _checks.path("directory", directory)
        self._store: Any = LocalReplay(options, placement, directory)

    def _fixed_option(self, name: str) -> Any:
        return getattr(self._store.options, name)

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._fixed_option("slots")

    @property
    def n_step(self) -> int:
        """The most steps that a `Batch` sums."""
        return self._fixed_option("n_step")

    @property
    def gamma(self) -> float:
        """The discount of one step."""
        return self._fixed_option("gamma")

    @property
    def num_envs(self) -> int | None:
        """The number of environments in each `add`, or None for a single one without an axis."""
        return self._fixed_option("num_envs")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} steps in {self.capacity} slots>"

    def __len__(self) -> int:
        """Return the number of steps that can be drawn."""
        return self._store.size()

    @property
    def rejected(self) -> int:
        """How many bad values were dropped because they could not be checked, as on a GPU."""
        return self._store.read_number(lambda be, state: be.to_host(state.rejected))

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

    def sample(self, batch_size: int) -> ring.Batch:
        """Draw a `Batch` of transitions."""
        return self._draw(check_request(batch_size))

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> ring.Sequences:
        """Draw `Sequences`: `length` steps from any step on, and the `burn_in` before it."""
        return self._draw(check_request(batch_size, (length, burn_in)))

    def _draw(self, request: ring.Request) -> Any:
        if is_tracing():
            raise TypeError("a buffer cannot be sampled under a compiler or vmap; use replay.pure")
        stream = self._draw_stream
        with self._store.log.lock:
            beta = self._next_beta()
            index, stream.draws = stream.draws, stream.draws + 1  # a handler's draw gets the next
            try:
                batch = self._store.sample(self._store.key(stream, index), beta, request)
                if request.length:
                    self._store.check_sequences(batch)
            except BaseException:
                if stream.draws == index + 1:  # a refused draw leaves the stream where it was
                    stream.draws = index
                raise
        return batch

    def _next_beta(self) -> float:
        return 0.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file for `load`. An old file stays until the new is whole."""
        with self._store.log.lock, files.replacing(Path(path)) as file:
            self._store.save(file, self._draw_stream.to_dict())

    def _restore(self, saved: files.SavedBuffer, **location: Any) -> None:
        self._open(saved.options, **location)
        with files.reading(saved.name):
            self._draw_stream = DrawStream.from_dict(saved.settings, bool(saved.options.priority))
        self._store.load(saved)

    def _location(self) -> dict[str, Any]:
        directory = self._store.directory
        return {**self._store.placement.to_dict(), "directory": directory and str(directory)}

    def _added_attributes(self) -> dict[str, Any]:
        """Return the attributes that a subclass or the user has set."""
        return {name: x for name, x in vars(self).items() if name not in self._OWN_ATTRIBUTES}

    def __getstate__(self) -> dict[str, Any]:
        file = io.BytesIO()
        with self._store.log.lock:
            self._store.save(file, self._draw_stream.to_dict())
        return {
            "archive": file.getvalue(),
            "location": self._location(),
            "attributes": self._added_attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = files.SavedBuffer(io.BytesIO(state["archive"]), "the pickled buffer")
        self._restore(saved, **Placement.keywords(state["location"]))
        vars(self).update(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin, directory = object.__new__(type(self)), self._store.directory
        memo[id(self)] = twin
        with tempfile.TemporaryFile(dir=directory) if directory else io.BytesIO() as file:
            with self._store.log.lock:
                self._store.save(file, self._draw_stream.to_dict())
            twin._restore(
                files.SavedBuffer(file, "the copy"), **Placement.keywords(self._location())
            )
        vars(twin).update(copy.deepcopy(self._added_attributes(), memo))
        return twin
