"""The uniform buffer, whose methods the prioritized one shares."""

import copy
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from rlcore_backends import Shape, is_tracing, to_host

from .. import _checks
from .._array_ops import ArrayLike
from .._replay import (
    DrawStream,
    FixedOption,
    LocalReplay,
    Placement,
    check_n_step,
    check_request,
    check_window_request,
    files,
    given_key,
    ring,
)
from ._hindsight import Hindsight, settings_of
from ._writer import Writer, WritingMethods


def _refuse_tracing() -> None:
    if is_tracing():
        raise TypeError("a buffer cannot be sampled under a compiler or vmap; use replay.pure")


def _check_gamma(gamma: float | None) -> float | None:
    return None if gamma is None else _checks.number("gamma", gamma, 0, 1)


def open_saved(
    path: str | os.PathLike[str], new: Callable[[str, bool], Any], **location: Any
) -> Any:
    """Restore a file into ``new(its name, whether it is prioritized)``."""
    with open(path, "rb") as file:
        saved = files.SavedBuffer(file, os.fspath(path))
        buffer = new(saved.name, bool(saved.options.priority))
        buffer._restore(saved, **location)
    return buffer


class ReplayBuffer(WritingMethods):
    """A ring of transitions, drawn uniformly and with replacement. Threads may share one.

    The first step sets the shapes and dtypes. Writes detach and copy from any library and device,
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
        Observations are stacks of this many frames, oldest first. Store each frame once. For a dict
        observation it may map some keys to counts, and the other keys are then stored plainly.
    frame_axis
        The frames are joined along this axis of an observation, as in ``(H, W, 4)`` or
        ``(3 * 3, H, W)``. By default they have a first axis of their own.
    reward_shape
        The shape of one step's reward, such as ``(K,)`` for `K` objectives.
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
    _PRIORITIZED = False

    autoreset = FixedOption()
    dedup = FixedOption()
    frame_stack = FixedOption()
    frame_axis = FixedOption()
    reward_shape = FixedOption()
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
        options = self._store.options
        return options.keywords()[name] if name == "frame_stack" else getattr(options, name)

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

    def writer(self) -> Writer:
        """Return a `Writer`. Give one to each thread or actor, to keep its episodes whole."""
        return Writer(self._store.writer())

    def sample(
        self,
        batch_size: int,
        *,
        rng: Any = None,
        n_step: int | None = None,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
    ) -> ring.Batch:
        """Draw a `Batch` of transitions.

        Parameters
        ----------
        rng
            A key or a generator to draw with. The buffer's own stream stays where it was.
        n_step, gamma
            In place of the buffer's, for this call.
        hindsight
            Give a share of the rows a goal that their episode reached.
        """
        settings = None if hindsight is None else settings_of(hindsight)
        request = check_request(self._store.options, batch_size, n_step, settings)
        return self._draw(request, rng, None if gamma is None else _check_gamma(gamma), hindsight)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        rng: Any = None,
        cross_episodes: bool = False,
    ) -> ring.Sequences:
        """Draw `Sequences`: `length` steps from any step on, and the `burn_in` before it.

        Parameters
        ----------
        cross_episodes
            Run on over the ends of episodes, within one environment, and draw only whole windows.
        """
        sizes = batch_size, length, burn_in
        return self._draw(check_window_request(self._store.options, *sizes, cross_episodes), rng)

    def _draw(
        self,
        request: ring.Request,
        rng: Any,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
    ) -> Any:
        _refuse_tracing()
        store, stream = self._store, self._draw_stream
        with store.log.lock:
            beta = self._next_beta()
            # In one line, so that a handler's draw gets the next key.
            index, stream.draws = stream.draws, stream.draws + (rng is None)
            try:
                key = store.key(stream, index) if rng is None else store.key_from(rng)
                if hindsight is None:
                    batch = store.sample(key, beta, request, gamma)
                else:
                    batch = store.sample(key, beta, request, gamma, hindsight.compute_reward)
                if request.length or request.hindsight or (request.n_step or 1) > 1:
                    store.check_joins(key, request, batch)
            except BaseException:
                if rng is None and stream.draws == index + 1:  # a refused draw spends no key
                    stream.draws = index
                raise
            if rng is not None:
                stream.advance_beta()
        return batch

    def _next_beta(self) -> float:
        return 0.0

    def ids(self) -> Any:
        """Return the ids of all steps that can be drawn, oldest first."""
        _refuse_tracing()
        return self._store.ids()

    def get(
        self, ids: ArrayLike, *, n_step: int | None = None, gamma: float | None = None
    ) -> ring.Batch:
        """Return the `Batch` of `ids`, in their shape and with weights of 1.

        A step that has since been overwritten raises a `ValueError`. `n_step` and `gamma` are as in
        `sample`, so ``n_step=1`` gives the steps as they were stored.
        """
        _refuse_tracing()
        return self._store.get(ids, check_n_step(self._store.options, n_step), _check_gamma(gamma))

    def epoch(
        self, batch_size: int, *, rng: Any = None, drop_last: bool = False
    ) -> Iterator[ring.Batch]:
        """Return an iterator of batches that has each step once, in random order.

        It covers the steps that are stored now, less any that are overwritten before their turn.
        The last batch may be smaller, unless `drop_last`. Priorities play no part.
        """
        _refuse_tracing()
        batch_size = _checks.count("batch_size", batch_size)
        drop_last, store = _checks.switch("drop_last", drop_last), self._store
        with store.log.lock:
            key = self._draw_stream.spend_key(store.key) if rng is None else given_key(rng)
        return store.epoch(to_host(key), batch_size, drop_last)

    def update(self, ids: ArrayLike, **fields: Any) -> None:
        """Overwrite the `reward` or some extras of the steps of `ids`.

        Each field has the axes of `ids` and then its own, or is one number. An update for a step
        since overwritten is dropped. Of duplicate ids, the last wins.
        """
        self._store.update(ids, fields)

    def update_sequences(self, ids: ArrayLike, *, valid: ArrayLike = None, **fields: Any) -> None:
        """Like `update`, for the steps of windows from their `ids` on, so without the burn-in.

        Fields are time first. Writing stops where a window's episode ends, unless it was drawn with
        `cross_episodes`. Pass ``valid[burn_in:]`` too if steps were added since the draw: they
        may lie where a window had only padding.
        """
        self._store.update_sequences(ids, valid, fields)

    def clear(self) -> None:
        """Forget all steps and priorities. The shapes, the memory and the random stream stay."""
        self._store.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file for `load`. An old file stays until the new is whole."""
        with self._store.log.lock, files.replacing(Path(path)) as file:
            self._store.save(file, self._draw_stream.to_dict())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: Any = None,
        device: Any = None,
        sample_device: Any = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Like `rlcore.replay.load`, but return this class. Its `__init__` is not called."""
        where = {"backend": backend, "device": device, "sample_device": sample_device}
        return open_saved(path, cls._of_kind, **where, directory=directory)

    @classmethod
    def _of_kind(cls, name: str, prioritized: bool) -> Self:
        """Return an instance to restore a saved buffer into, unless that is of the other kind."""
        if prioritized != cls._PRIORITIZED:
            kind, other = ("prioritized", "Prioritized") if prioritized else ("uniform", "")
            raise ValueError(f"{name} holds a {kind} buffer; load it with {other}ReplayBuffer.load")
        return object.__new__(cls)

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
