"""The handles: the local buffers' classes, with a `ShardedReplay` as their engine."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

from .. import _checks, replay
from .._array_ops import ArrayLike
from .._replay import DrawStream, FixedOption, Placement, files, ring
from . import _saving
from ._actor import Blueprint, Shard
from ._client import Client
from ._cluster import Notes, connect, ray
from ._rate import RateLimit
from ._sharded import ShardedReplay

_ACTOR_DEFAULTS = {
    "num_cpus": 0,
    "scheduling_strategy": "SPREAD",
    "max_restarts": -1,
    "enable_task_events": False,  # recording each message for the dashboard slows it
}
# A retry would hold up its caller until the restart, and a second thread would reorder blocks.
_ACTOR_RULES = {"max_task_retries": 0, "max_concurrency": 1, "allow_out_of_order_execution": False}
_LOAD_KEYWORDS = (
    "prefetch",
    "timeout",
    "actor_options",
    "backend",
    "sample_device",
    "directory",
    *RateLimit._fields,
)


class ReplayBuffer(replay.ReplayBuffer):
    """A handle on a uniform replay buffer that is sharded over Ray actors.

    Pass the handle to any Ray task or actor. A copy or pickle of it is another handle on the same
    shards, whose episodes never mix with this one's. Making a buffer uses the Ray cluster that the
    process is connected to, or else that of ``RAY_ADDRESS``, or else starts one on loopback.

    A handle checks each step at once, and sends steps in blocks: when about 4 MB have gathered,
    after a quarter of a second, or before it reads. Call `flush` before a task returns, or its
    last steps may be lost. With four unconfirmed messages to a shard, a handle waits, so a slow
    shard slows the writers and no queue grows.

    Steps are linked to their neighbours, so n-step returns and windows run across those blocks.
    A new episode goes to the shard to which its handle has sent least. It moves to another only if
    that shard is down or the episode has filled it, and windows end there as at a truncation. So
    do those of an episode that was unfinished in a loaded save. With `dedup` or `frame_stack`,
    each block spends slots on a first observation, as an episode does. A handle that samples
    after every step, or adds under four a second, thus stores a whole stack for each step.

    It has the methods of `rlcore.replay.ReplayBuffer`, with these differences:

    - Draws depend on timing, so a run cannot be repeated exactly. Batches are shuffled. Sampling
      refuses `rng`, `hindsight` and `cross_episodes`.
    - An id is a row of two numbers, so `ids` have a last axis of 2. They go stale when their shard
      restarts, and after `load`. `ids()` goes shard by shard, each oldest first.
    - `update` and `update_sequences` do not wait for the shards. `flush` confirms them.
    - `writer()` gives a handle that only writes, and whose `flush` also truncates its episodes.
    - `clear` needs all shards, and a restarted shard then no longer reloads the last save. Other
      handles keep their unsent steps, prefetched batches and largest known priority.
    - If no shard answers within `timeout`, a call raises a `ConnectionError`. An `extend` may then
      be partly stored.

    Gradients: none. Writes detach and copy their input, from any library and device.

    Parameters
    ----------
    capacity : int
        The number of slots over all shards, which divide them equally.
    shards : int, default 2
        The number of Ray actors that hold the steps. Ray is asked to spread them over the nodes,
        but may do so unevenly, or put all on one.
    prefetch : int, default 0
        Fetch this many batches of the last size asked for in one round of messages, and keep
        another round in flight. A batch then misses the steps and updates of up to twice as many
        calls of `sample`.
    timeout : float, default 60.0
        Seconds after which a silent shard counts as down, until it answers again. It also bounds
        `save` and `load`, and a wait for the rate limit, which then raises a `TimeoutError` and has
        changed nothing.
    samples_per_insert : float, default None
        Make writers and samplers wait for each other, so that this many samples are drawn for each
        step that is added after the first `min_size`. A transition or a window is one sample.
    min_size : int, default 1
        Make samplers wait until the buffer holds this many steps, or all shards are full. This
        also works without `samples_per_insert`. While shards are down, it shrinks in proportion.
    tolerance : float, default None
        By how many samples the samplers may be ahead of that rate, or behind it. By default, those
        due for 100 steps or for a tenth of `min_size`, whichever is more.
    actor_options : dict, default None
        For Ray's ``Actor.options``, such as ``{"resources": {"replay": 1}}``. By default a shard
        reserves nothing.
    **options : keywords
        Those of `rlcore.replay.ReplayBuffer`, such as `n_step` and `frame_stack`, except `device`:
        shards keep steps on the host, or in `directory` on their own node. Without `backend` or
        `sample_device`, batches come on the backend that is current where they are drawn.

    Examples
    --------
    >>> import ray
    >>> buffer = rlcore.distributed.ReplayBuffer(1000, shards=2, n_step=3)
    >>> @ray.remote
    ... def act(buffer):
    ...     buffer.add_episode(list(range(11)), [0] * 10, 1.0, terminated=True)
    ...     buffer.flush()
    >>> ray.get(act.remote(buffer))
    >>> len(buffer), buffer.sample(4).ids.shape
    (10, (4, 2))
    >>> buffer.close()
    """

    _OWN_ATTRIBUTES = ("_store",)

    prefetch = FixedOption("The number of batches that are fetched ahead in one round.")
    timeout = FixedOption("The seconds after which a silent shard counts as down.")
    samples_per_insert = FixedOption("The samples to draw for each added step, or None.")
    min_size = FixedOption("The number of steps that samplers wait for.")
    tolerance = FixedOption("By how many samples the rate may be missed, or None without a rate.")

    def __init__(
        self,
        capacity: int,
        *,
        shards: int = 2,
        prefetch: int = 0,
        timeout: float = 60.0,
        samples_per_insert: float | None = None,
        min_size: int = 1,
        tolerance: float | None = None,
        actor_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        count, prefetch = _checks.count("shards", shards), _checks.count("prefetch", prefetch, 0)
        timeout = _checks.number("timeout", timeout, 0, 1e6, positive=True)
        if not isinstance(actor_options, Mapping | None):
            raise TypeError(f"actor_options must be a dict or None, got {actor_options!r:.60}")
        super().__init__(capacity, **options)
        checked, directory, destination = vars(self).pop("_store")
        if checked.capacity // count < (needed := checked.history + checked.n_step):
            raise ValueError(
                f"capacity must be at least {needed * count}, to hold n_step steps and the frames "
                f"before them in each of {count} shards, got {capacity}"
            )
        slots = checked.capacity // count * count
        limit = RateLimit.check(slots, samples_per_insert, min_size, tolerance)
        connect()
        blueprint = Blueprint(checked, count, directory, Notes(), limit)
        actor = ray().remote(**{**_ACTOR_DEFAULTS, **(actor_options or {}), **_ACTOR_RULES})(Shard)
        actors = [actor.remote(blueprint, i, self._draw_stream.new_seed()) for i in range(count)]
        client = Client(blueprint, actors, timeout, set())
        self._store = ShardedReplay(client, prefetch, destination, self._draw_stream.new_seed())
        try:
            ray().get([actor.reply.remote() for actor in actors], timeout=max(timeout, 60))
            client.ask("reply")
            self._store.limiter.ask("read", limit.opening_balance(0))
        except BaseException:
            self.close()
            raise

    def _open(
        self, options: ring.Options, directory: Any, backend: Any, device: Any, sample_device: Any
    ) -> None:
        """Check the placement, and leave it in `_store` for `__init__`, which starts the shards."""
        if device is not None:
            raise TypeError("device is not for shards, which are on the host; use sample_device")
        directory = None if directory is None else str(_checks.path("directory", directory))
        destination = None
        if backend is not None or sample_device is not None:
            destination = Placement(backend, None, sample_device, on_host=True).to_dict()
        self._store = options, directory, destination

    def _fixed_option(self, name: str) -> Any:
        holders = {"prefetch": self._store.sampler, "timeout": self._store.client}
        holders |= dict.fromkeys(RateLimit._fields, self._store.limiter.limit)
        return getattr(holders[name], name) if name in holders else super()._fixed_option(name)

    def _draw(
        self, request: ring.Request, rng: Any, gamma: float | None = None, hindsight: Any = None
    ) -> Any:
        if rng is not None:
            raise ValueError(
                "rng cannot fix a sharded buffer's draws, which depend on when messages arrive; "
                "leave it out, as each handle already draws its own batches"
            )
        if hindsight is not None or request.cross_episodes:
            raise ValueError(
                f"{'hindsight' if hindsight else 'cross_episodes'} needs a local buffer: in a "
                "shard, the steps of many writers interleave, and each knows only its neighbours "
                "in its episode"
            )
        self._store.wait_to_sample(request, gamma)
        return super()._draw(request, rng, gamma)

    def flush(self) -> None:
        """Send this handle's steps and updates, and wait until the shards have them.

        Call it before a task returns, an actor is dropped or Ray is shut down. A signal handler
        may call it at any moment. It raises a `ConnectionError` if any steps since the last flush
        were not confirmed, and a shard's own error if one refused a write, as for lack of memory.
        """
        self._store.flush()

    def close(self) -> None:
        """End the shards and drop their steps, for every handle.

        Otherwise they end with the last handle, with the process that made the buffer, or with
        ``ray.shutdown()``. Using a handle after that raises a `ConnectionError`.
        """
        self._store.close()

    @property
    def shards(self) -> int:
        """The number of shards."""
        return self._store.client.blueprint.shards

    @property
    def capacity(self) -> int:
        """The number of slots over all shards."""
        return self._store.client.blueprint.shard_options.slots * self.shards

    @property
    def rejected(self) -> int:
        """Always 0, since a handle checks every value on the host."""
        return 0

    def __repr__(self) -> str:
        return (
            f"<distributed {type(self).__name__} of {self.capacity} slots in {self.shards} shards>"
        )

    def __len__(self) -> int:
        """Count the stored steps. This asks every shard, so do not call it at each step.

        Returns
        -------
        count : int
            The number of steps that can be drawn, in the shards that are up.
        """
        return self._store.size()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all shards to a directory, for `load`.

        It needs all shards, and takes the steps that have reached each by then. An earlier save
        there stays until this one is whole. A shard that Ray restarts later reloads its part.

        Parameters
        ----------
        path : path
            The directory, which every node must reach under this path. Its parent must exist.
        """
        self._store.save(_checks.path("path", path), self._draw_stream.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **keywords: Any) -> Self:
        """Start a saved buffer as an instance of this class, without calling its `__init__`.

        This is `rlcore.distributed.load` for subclasses. A uniform class raises a `ValueError` for
        the save of a prioritized buffer, and the other way round.

        Parameters
        ----------
        path : path
            A directory that `save` wrote, which every node must reach under this path.
        **keywords : keywords
            Any of `prefetch`, `timeout`, `actor_options`, `backend`, `sample_device`, `directory`,
            `samples_per_insert`, `min_size` and `tolerance`, as the constructor takes them.

        Returns
        -------
        buffer : this class
            A handle on as many new shards as were saved.
        """
        return _start_saved(path, cls._of_kind, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        store = self._store
        return {
            "client": store.client.arguments(),
            "sampling": (store.sampler.prefetch, store.destination),
            "attributes": self._added_attributes() | {"_draw_stream": copy.copy(self._draw_stream)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._store = ShardedReplay(Client(*state["client"]), *state["sampling"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)


class PrioritizedReplayBuffer(ReplayBuffer, replay.PrioritizedReplayBuffer):
    """A handle on a prioritized replay buffer that is sharded over Ray actors.

    It writes, sends and fails as `rlcore.distributed.ReplayBuffer` does, so call `flush` before a
    task returns. Draws and weights follow the priorities of the whole buffer, by the equations of
    `rlcore.replay.PrioritizedReplayBuffer`. A batch takes one request to each shard, or two if a
    shard's share of the total priority has grown by over 3% since its last reply.

    Each handle has its own `beta`, and counts its own draws for the schedule. A step without a
    `td_error` gets the largest priority that its shard or its handle has heard of, which can lag
    by a message. ``priorities()`` has NaN for a step that is overwritten during the call.

    Gradients: none. Steps and TD errors are detached, and the weights are constants.

    Parameters
    ----------
    capacity : int
        The number of slots over all shards, which divide them equally.
    shards : int, default 2
        The number of Ray actors that hold the steps. Ray is asked to spread them over the nodes,
        but may do so unevenly, or put all on one.
    prefetch : int, default 0
        Fetch this many batches of the last size asked for in one round of messages, and keep
        another round in flight. A batch then misses the steps and updates of up to twice as many
        calls of `sample`.
    timeout : float, default 60.0
        Seconds after which a silent shard counts as down, until it answers again. It also bounds
        `save` and `load`, and a wait for the rate limit, which then raises a `TimeoutError` and has
        changed nothing.
    samples_per_insert : float, default None
        Make writers and samplers wait for each other, so that this many samples are drawn for each
        step that is added after the first `min_size`. A transition or a window is one sample.
    min_size : int, default 1
        Make samplers wait until the buffer holds this many steps, or all shards are full. This
        also works without `samples_per_insert`. While shards are down, it shrinks in proportion.
    tolerance : float, default None
        By how many samples the samplers may be ahead of that rate, or behind it. By default, those
        due for 100 steps or for a tenth of `min_size`, whichever is more.
    actor_options : dict, default None
        For Ray's ``Actor.options``, such as ``{"resources": {"replay": 1}}``. By default a shard
        reserves nothing.
    **options : keywords
        Those of `rlcore.replay.PrioritizedReplayBuffer`, such as `alpha`, `beta` and `n_step`,
        except `device`: shards keep steps on the host, or in `directory` on their own node.

    Examples
    --------
    >>> buffer = rlcore.distributed.PrioritizedReplayBuffer(100, shards=1, alpha=1.0, epsilon=0.0)
    >>> buffer.add_episode([0, 1, 2], [0, 0], 0.0, terminated=True)
    >>> buffer.update_priorities(buffer.ids(), [0.0, 2.0])
    >>> buffer.sample(4).obs
    array([1, 1, 1, 1])
    >>> buffer.close()
    """

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Set the priorities of steps from their new TD errors, without waiting for the shards.

        The update goes with the next request for a batch, or after a quarter of a second. One for
        a step since overwritten or lost is dropped. Of duplicate ids, the last wins.

        Parameters
        ----------
        ids : int array (..., 2)
            Those of a batch, or of windows.
        td_errors : array (...)
            One for each id, of either sign. One that is not finite raises a `ValueError`.
        """
        self._store.update_priorities(ids, td_errors)


def load(
    path: str | os.PathLike[str],
    *,
    prefetch: int = 0,
    timeout: float = 60.0,
    actor_options: dict[str, Any] | None = None,
    backend: Any = None,
    sample_device: Any = None,
    directory: str | os.PathLike[str] | None = None,
    **rate_limit: Any,
) -> Any:
    """Start the shards of a saved distributed buffer.

    The steps, priorities, options and rate limit come back. Ids from before the save do not stay
    valid. A save that is incomplete, corrupt or of a newer format raises a `ValueError`.

    Parameters
    ----------
    path : path
        A directory that `save` wrote, which every node must reach under this path.
    prefetch : int, default 0
        Fetch this many batches in one round of messages, and keep another round in flight.
    timeout : float, default 60.0
        Seconds after which a silent shard counts as down. It also bounds the load itself.
    actor_options : dict, default None
        For Ray's ``Actor.options``.
    backend : str or Array API module, default None
        The library of the batches. By default, the one that is current where they are drawn.
    sample_device : str or device, default None
        Where batches go.
    directory : path, default None
        Keep each shard's steps in memory-mapped scratch files here, on its own node.
    **rate_limit : float
        `samples_per_insert`, `min_size` or `tolerance`, in place of the saved ones. With any of
        them, neither writers nor samplers start ahead. A new `samples_per_insert` resets the
        tolerance to its default, and None turns the rate limit off.

    Returns
    -------
    buffer : ReplayBuffer or PrioritizedReplayBuffer
        A handle on as many new shards as were saved.

    Examples
    --------
    >>> import tempfile
    >>> buffer = rlcore.distributed.ReplayBuffer(100, shards=1)
    >>> buffer.add_episode([0, 1, 2], [0, 0], 1.0, terminated=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     buffer.save(folder)
    ...     buffer.close()
    ...     resumed = rlcore.distributed.load(folder)
    >>> len(resumed)
    2
    >>> resumed.close()
    """

    def new(name: str, prioritized: bool) -> ReplayBuffer:
        return object.__new__(PrioritizedReplayBuffer if prioritized else ReplayBuffer)

    keywords = {"prefetch": prefetch, "timeout": timeout, "actor_options": actor_options}
    where = {"backend": backend, "sample_device": sample_device, "directory": directory}
    return _start_saved(path, new, **keywords, **where, **rate_limit)


def _start_saved(
    path: str | os.PathLike[str], new: Callable[[str, bool], Any], **keywords: Any
) -> Any:
    """Start a saved buffer in the blank handle that ``new(save_name, is_prioritized)`` returns."""
    if unknown := keywords.keys() - _LOAD_KEYWORDS:
        raise TypeError(f"load takes {', '.join(_LOAD_KEYWORDS)}, got {', '.join(sorted(unknown))}")
    options, paths, settings = _saving.read(_checks.path("path", path))
    if missing := [file.name for file in paths if not file.is_file()]:
        raise ValueError(f"{os.fspath(path)} is incomplete: it lacks {', '.join(missing)}")
    with files.reading(path):
        stream, balance = DrawStream.from_dict(settings, bool(options.priority)), None
        saved = RateLimit.check(options.capacity, **settings.get("limit", RateLimit()._asdict()))
        if not keywords.keys() & RateLimit._fields:
            balance = _checks.number("balance", settings.get("balance", 0), -1e30, 1e30)
    if "samples_per_insert" in keywords:
        saved = saved._replace(tolerance=None)  # it was for the old rate
    keywords = saved._asdict() | keywords
    buffer = new(os.fspath(path), bool(options.priority))
    ReplayBuffer.__init__(buffer, **options.keywords(), shards=len(paths), **keywords)
    buffer._draw_stream, client = stream, buffer._store.client
    try:
        _saving.load_shards(client, paths)
        if balance is None:
            balance = client.blueprint.limit.opening_balance(buffer._store.size())
        buffer._store.limiter.ask("read", balance)
    except BaseException:
        buffer.close()
        raise
    return buffer
