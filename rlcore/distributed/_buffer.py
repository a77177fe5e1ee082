"""The handles: the local buffers' classes, on a `ShardedReplay` in place of a local ring."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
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
    """A handle on a `rlcore.replay.ReplayBuffer` that is sharded over Ray actors.

    Pass it to any Ray task or actor. Each copy is a writer with episodes of its own. It sends its
    steps before it reads, on `flush`, or else after a quarter of a second.

    Parameters
    ----------
    capacity
        Slots over all shards, which divide them equally.
    shards
        The number of actors. Ray is asked to spread them over the nodes, and may do so unevenly.
    prefetch
        Fetch this many batches of the last size asked for in one round, and keep one round in
        flight. A batch then misses the steps and updates of up to twice as many calls.
    timeout
        Seconds after which a silent shard counts as down, until it answers again. It also bounds
        `save` and `load`, and a wait for the rate limit, which then raises a `TimeoutError`.
    samples_per_insert
        Make writers and samplers wait for each other, so that this many rows are drawn for each
        step that is added after the first `min_size`.
    min_size
        Make samplers wait until the buffer holds this many steps.
    tolerance
        By how many rows the samplers may be ahead or behind. By default, those that are due for a
        tenth of `min_size` or for 100 steps, whichever is more.
    actor_options
        For Ray's ``Actor.options``, such as `resources` or `memory`.
    **options
        Those of the local buffer. Shards keep steps on the host, so there is no `device`. Without
        `backend` or `sample_device`, batches come on the backend that is current where they are
        drawn.
    """

    _OWN_ATTRIBUTES = ("_store",)

    prefetch = FixedOption()
    timeout = FixedOption()
    samples_per_insert = FixedOption()
    min_size = FixedOption()
    tolerance = FixedOption()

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
        """Only check the arguments: `__init__` starts the shards once all checks have passed."""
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
        """Wait until the shards have this handle's steps and updates.

        Raises a `ConnectionError` if any steps since the last flush were not confirmed.
        """
        self._store.flush()

    def close(self) -> None:
        """End the shards, for every handle.

        Otherwise they end with the last handle, or with the process that made the buffer.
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
        """Ask the shards that are up how many steps they can draw."""
        return self._store.size()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all shards to a directory that every node can reach, for `load`.

        An earlier save there stays until this one is whole. A shard that is restarted later
        reloads its part.
        """
        self._store.save(Path(path).absolute(), self._draw_stream.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **keywords: Any) -> Self:
        """Like `rlcore.distributed.load`, but return this class. Its `__init__` is not called."""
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
    """A handle on a sharded `rlcore.replay.PrioritizedReplayBuffer`, with the options of both.

    Draws and weights follow the priorities of the whole buffer. Each handle has its own `beta`.
    """

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Set priorities from the TD errors of a batch's `ids`, which are rows of two numbers.

        An update for a step since overwritten or lost is dropped. Of duplicates, the last wins.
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
    """Start the shards of the buffer that `save` wrote, and return a handle.

    The keywords are those of `ReplayBuffer`. `samples_per_insert`, `min_size` and `tolerance`
    are as saved unless they are given, and a new rate resets the tolerance. A save that is
    incomplete, corrupt or of a newer format raises a `ValueError`.
    """

    def new(name: str, prioritized: bool) -> ReplayBuffer:
        return object.__new__(PrioritizedReplayBuffer if prioritized else ReplayBuffer)

    keywords = {"prefetch": prefetch, "timeout": timeout, "actor_options": actor_options}
    where = {"backend": backend, "sample_device": sample_device, "directory": directory}
    return _start_saved(path, new, **keywords, **where, **rate_limit)


def _start_saved(
    path: str | os.PathLike[str], new: Callable[[str, bool], Any], **keywords: Any
) -> Any:
    """Start a saved buffer in ``new(its name, whether it is prioritized)``."""
    if unknown := keywords.keys() - _LOAD_KEYWORDS:
        raise TypeError(f"load takes {', '.join(_LOAD_KEYWORDS)}, got {', '.join(sorted(unknown))}")
    options, paths, settings = _saving.read(Path(path).absolute())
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
