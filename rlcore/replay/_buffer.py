"""The uniform buffer, whose methods the prioritized one shares."""

import copy
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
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
    """Restore a file into the blank buffer that ``new(file_name, is_prioritized)`` returns."""
    name = os.fspath(path)  # first, as `open` would take an int for a descriptor, and close it
    with open(name, "rb") as file:
        saved = files.SavedBuffer(file, name)
        buffer = new(saved.name, bool(saved.options.priority))
        buffer._restore(saved, **location)
    return buffer


class ReplayBuffer(WritingMethods):
    """A replay buffer that draws its steps uniformly and with replacement.

    Once it is full, each new step overwrites the oldest. The first step sets the shapes and
    dtypes, and raises a `ValueError` if `capacity` such steps exceed the machine's memory or the
    free space in `directory`. The options of storing and drawing can be read as attributes, but
    not assigned.

    A call that raises for bad input changes nothing, the random stream included. Nor does a write
    that runs out of memory, except that a JAX buffer stores an `extend` in parts, largest first,
    and keeps the earlier parts. Threads may share a buffer, and a signal handler may use it at
    any moment: a write that Ctrl-C interrupts has happened whole or not at all. Its methods are
    for eager code. Under `jax.jit` or `torch.compile`, use `rlcore.replay.pure`.

    Gradients: none. Writes detach and copy their input, from any library and device.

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
    >>> buffer = rlcore.replay.ReplayBuffer(1000, n_step=2, gamma=0.5, rng=0)
    >>> buffer.add([0.0], 0, 1.0, [1.0], terminated=False)
    >>> buffer.add([1.0], 1, 4.0, [2.0], terminated=True)
    >>> batch = buffer.sample(64)
    >>> batch.obs.shape
    (64, 1)
    >>> sorted(set(zip(batch.action.tolist(), batch.reward.tolist())))  # 3 is 1 + 0.5 * 4
    [(0, 3.0), (1, 4.0)]
    """

    _OWN_ATTRIBUTES: tuple[str, ...] = ("_store", "_draw_stream")
    _PRIORITIZED = False

    autoreset = FixedOption("How the environments reset themselves, as a string, or None.")
    dedup = FixedOption("Whether each observation is stored once.")
    frame_stack = FixedOption("The number of frames in an observation, a dict of them, or None.")
    frame_axis = FixedOption("The axis along which frames are joined, or None.")
    reward_shape = FixedOption("The shape of one step's reward.")
    float_dtype = FixedOption("The name of the dtype that stores Python floats and float64.")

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
        """Count the stored steps.

        Returns
        -------
        count : int
            The number of steps that can be drawn, over all environments.
        """
        return self._store.size()

    @property
    def rejected(self) -> int:
        """How many non-finite TD errors and broken frame stacks were dropped instead of raising.

        That happens only to values that cannot be checked when they are given, as on a GPU.
        """
        return self._store.read_number(lambda be, state: be.to_host(state.rejected))

    def writer(self) -> Writer:
        """Make a writer for one thread or actor, so that its episodes do not mix with others'.

        A local buffer with `num_envs` or "next_step" autoreset raises a `ValueError`.

        Returns
        -------
        writer : Writer
            It has this buffer's `add`, `extend`, `add_episode` and `end_episode`.
        """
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
        """Draw a batch of n-step transitions, with replacement.

        The learning target of each is ``reward + discount * V(next_obs)``. An empty buffer raises
        a `ValueError`. Forked workers, such as a `DataLoader`'s, all inherit the same random
        stream, so give each an `rng` of its own.

        Parameters
        ----------
        batch_size : int
            The number of transitions, `B`.
        rng : key or generator, default None
            Draw with this, and leave the buffer's own random stream where it is. An int is refused.
            A schedule of `beta` still moves on.
        n_step : int, default None
            The most rewards to sum, if not the buffer's `n_step`.
        gamma : float, default None
            The discount of one step, if not the buffer's `gamma`.
        hindsight : Hindsight, default None
            Give a share of the transitions a goal that their episode reached.

        Returns
        -------
        batch : Batch
            New arrays of shape ``(B, ...)``.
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
        """Draw windows of consecutive steps, for recurrent agents and multi-step returns.

        Any step can be drawn. Where its window reaches beyond the episode or the stored steps, it
        is padded with zeros that are not `valid`. An empty buffer raises a `ValueError`. So does
        `cross_episodes` if no whole window fits, except on a GPU, where the weights are then NaN.

        Parameters
        ----------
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
        rng : key or generator, default None
            Draw with this, and leave the buffer's own random stream where it is. An int is refused.

        Returns
        -------
        windows : Sequences
            New arrays of shape ``(burn_in + length, B, ...)``. Rewards are those of single steps.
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
            # One line reads and advances the count, so that a signal handler draws another key.
            index, stream.draws = stream.draws, stream.draws + (rng is None)
            try:
                key = store.key(stream, index) if rng is None else store.key_from(rng)
                if hindsight is None:
                    batch = store.sample(key, beta, request, gamma)
                else:
                    batch = store.sample(key, beta, request, gamma, hindsight.compute_reward)
                if request.length or request.hindsight or (request.n_step or 1) > 1:
                    store.check_boundaries(key, request, batch)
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
        """List the stored steps.

        An id goes stale when its step is overwritten or cleared. Ids repeat after about ``2**30``
        steps, for which `clear` counts as filling the buffer, so do not keep one for longer.

        Returns
        -------
        ids : int32 array (N,)
            The ids of all `N` steps that can be drawn, oldest first.
        """
        _refuse_tracing()
        return self._store.ids()

    def get(
        self, ids: ArrayLike, *, n_step: int | None = None, gamma: float | None = None
    ) -> ring.Batch:
        """Read the transitions that start at given steps.

        The id of a step that has since been overwritten raises a `ValueError`. On a GPU the call
        waits for that check, except in a CUDA graph, where such a step gets a NaN weight.

        Parameters
        ----------
        ids : int array (...)
            From a batch or from `ids`.
        n_step : int, default None
            The most rewards to sum, if not the buffer's `n_step`. With 1, steps come as stored.
        gamma : float, default None
            The discount of one step, if not the buffer's `gamma`.

        Returns
        -------
        batch : Batch
            Its arrays lead with the axes of `ids`, and its weights are 1.
        """
        _refuse_tracing()
        return self._store.get(ids, check_n_step(self._store.options, n_step), _check_gamma(gamma))

    def epoch(
        self, batch_size: int, *, rng: Any = None, drop_last: bool = False
    ) -> Iterator[ring.Batch]:
        """Go through all stored steps once, in random order, whatever their priorities.

        The epoch covers the steps that are stored at this call. Writing may go on meanwhile: a
        batch has the values of the moment at which it is yielded, and steps that are overwritten
        before their turn are left out.

        Parameters
        ----------
        batch_size : int
            The number of transitions in a batch.
        rng : key or generator, default None
            Shuffle with this, and leave the buffer's own random stream where it is.
        drop_last : bool, default False
            Leave out a last batch that is smaller than the others.

        Returns
        -------
        batches : iterator of Batch
            n-step transitions, with weights of 1.
        """
        _refuse_tracing()
        batch_size = _checks.count("batch_size", batch_size)
        drop_last, store = _checks.switch("drop_last", drop_last), self._store
        with store.log.lock:
            key = self._draw_stream.spend_key(store.key) if rng is None else given_key(rng)
        return store.epoch(to_host(key), batch_size, drop_last)

    def update(self, ids: ArrayLike, **fields: Any) -> None:
        """Overwrite the reward or some extras of stored steps.

        An update for a step since overwritten is dropped. Of duplicate ids, the last wins.

        Parameters
        ----------
        ids : int array (...)
            From a batch or from `ids`.
        **fields : array (...), or dict or tuple of arrays
            New values for `reward`, which is that of the single step, or for extras by their names.
            Each has the axes of `ids` and then its own, or is one number for all. Any other name
            raises a `TypeError`.
        """
        self._store.update(ids, fields)

    def update_sequences(self, ids: ArrayLike, *, valid: ArrayLike = None, **fields: Any) -> None:
        """Overwrite the reward or some extras along windows, such as their recurrent states.

        Writing starts at each window's id, so leave out the burn-in. It stops where the episode
        ends, unless the window was drawn with `cross_episodes`. Where windows overlap, the value
        from later in its window wins. An update for a step since overwritten is dropped.

        Parameters
        ----------
        ids : int array (B,)
            Those of `B` windows from `sample_sequences`.
        valid : bool array (T, B), default None
            Write only where this holds. Pass ``windows.valid[burn_in:]`` if steps were added since
            the draw, as they may lie where a window had only padding.
        **fields : array (T, B, ...), or dict or tuple of arrays
            New values for `reward`, or for extras by their names, for `T` steps of each window.
        """
        self._store.update_sequences(ids, valid, fields)

    def clear(self) -> None:
        """Forget all steps and priorities. The shapes, memory, beta and random stream stay."""
        self._store.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, priorities, options and random stream to a file, for `load`.

        Saving streams, with no second copy of the buffer in memory. An earlier file is replaced
        only once the new one is whole, so a full disk raises an `OSError` and leaves it intact. A
        killed save leaves a ``.partial`` file, which the next save removes. Steps that a `Writer`
        still holds are not saved.

        Parameters
        ----------
        path : path
            The file to write, an uncompressed zip. Its directory must exist.
        """
        with self._store.log.lock, files.replacing(_checks.path("path", path)) as file:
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
        """Open a saved buffer as an instance of this class, without calling its `__init__`.

        This is `rlcore.replay.load` for subclasses. A uniform class raises a `ValueError` for the
        file of a prioritized buffer, and the other way round.

        Parameters
        ----------
        path : path
            A file that `save` wrote.
        backend : str or Array API module, default None
            The library whose arrays the buffer returns. By default, the current one.
        device : str or device, default None
            Where the steps are kept. By default, on the current device.
        sample_device : str or device, default None
            Where batches go, if not to `device`.
        directory : path, default None
            Keep the steps in memory-mapped scratch files in this directory.

        Returns
        -------
        buffer : this class
            It goes on to draw the batches that the saved buffer would have drawn.
        """
        where = {"backend": backend, "device": device, "sample_device": sample_device}
        return open_saved(path, cls._of_kind, **where, directory=directory)

    @classmethod
    def _of_kind(cls, name: str, prioritized: bool) -> Self:
        """Return a blank instance to restore into, if the saved buffer is of this class's kind."""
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
