"""The handles. They take the local buffers' writers and checks as they are."""

import contextlib
import copy
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .. import _checks, replay
from .._array_ops import ArrayLike
from ..replay._archive import reading
from ..replay._place import Place, revive
from ..replay._spec import Spec
from . import _saving
from ._cluster import Notes, connect, ray
from ._draws import Draws
from ._outbox import Outbox
from ._shard import Plan, Shard
from ._shards import Shards

_LINGER_SECONDS = 0.25  # the longest that a step or an update waits for company
_ACTOR_DEFAULTS = {
    "num_cpus": 0,
    "scheduling_strategy": "SPREAD",
    "max_restarts": -1,
    "enable_task_events": False,  # recording each message for the dashboard slows it
}
# A retry would hold up its caller until the restart, and a second thread would reorder blocks.
_ACTOR_RULES = {"max_task_retries": 0, "max_concurrency": 1, "allow_out_of_order_execution": False}


class ReplayBuffer(replay.ReplayBuffer):
    """A handle on a `rlcore.replay.ReplayBuffer` that is sharded over Ray actors.

    Pass it to any Ray task or actor. Each copy is a writer with episodes of its own. It sends its
    steps before it reads, on `flush`, or else after a quarter of a second.

    Parameters
    ----------
    capacity
        Slots over all shards, which divide them equally.
    shards
        The number of actors. They are spread over the cluster's nodes.
    prefetch
        Fetch this many batches of the last size asked for in one round, and keep one round in
        flight. A batch then misses the steps and updates of up to twice as many calls.
    timeout
        Seconds after which a silent shard counts as down, until it answers again. It also bounds
        `save` and `load`.
    actor_options
        For Ray's ``Actor.options``, such as `resources` or `memory`.
    **options
        Those of the local buffer. Shards keep steps on the host, so there is no `device`. Without
        `backend` or `sample_device`, batches come on the backend that is current where they are
        drawn.
    """

    _ARCHIVED = ("_store", "_lock", "_shards", "_sampler", "_courier")
    _store: Any

    def __init__(
        self,
        capacity: int,
        *,
        shards: int = 2,
        prefetch: int = 0,
        timeout: float = 60.0,
        actor_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        count, prefetch = _checks.count("shards", shards), _checks.count("prefetch", prefetch, 0)
        timeout = _checks.number("timeout", timeout, 0, 1e6, positive=True)
        if not isinstance(actor_options, Mapping | None):
            raise TypeError(f"actor_options must be a dict or None, got {actor_options!r:.60}")
        super().__init__(capacity, **options)
        spec, directory = vars(self).pop("_opened")
        if spec.capacity // count < (least := spec.history + spec.n_step):
            raise ValueError(
                f"capacity must be at least {least * count}, to hold n_step steps and the frames "
                f"before them in each of {count} shards, got {capacity}"
            )
        connect()
        plan = Plan(spec, count, directory, Notes())
        actor_settings = {**_ACTOR_DEFAULTS, **(actor_options or {}), **_ACTOR_RULES}
        actor, seeds = ray().remote(**actor_settings)(Shard), [self._seed() for _ in range(count)]
        actors = [actor.remote(plan, i, seed) for i, seed in enumerate(seeds)]
        self._attach(plan, actors, timeout, set(), prefetch, self._seed())
        self._await_shards()

    def _seed(self) -> int:
        return int.from_bytes(self._rng._next().tobytes(), "little")

    def _open(
        self, spec: Spec, *, directory: Any, backend: Any, device: Any, sample_device: Any
    ) -> None:
        if device is not None:
            raise TypeError("device is not for shards, which are on the host; use sample_device")
        self._opened = (
            spec,
            None if directory is None else str(_checks.path("directory", directory)),
        )
        self._draws, self._destination = 0, None
        if backend is not None or sample_device is not None:
            self._destination = Place(backend, None, sample_device, on_host=True).arguments()

    def _attach(
        self,
        plan: Plan,
        actors: list[Any],
        timeout: float,
        lives: set[int],
        prefetch: int,
        seed: int | None = None,
    ) -> None:
        self._shards, self._lock = Shards(plan, actors, timeout, lives), threading.RLock()
        self._store, self._sampler = (
            Outbox(self._shards, self._wake),
            Draws(self._shards, prefetch, seed),
        )
        self._courier: threading.Thread | None = None

    def _await_shards(self) -> None:
        calls = [actor.reply.remote() for actor in self._shards.actors]
        try:
            ray().get(calls, timeout=max(self._shards.timeout, 60))
            self._shards.ask("reply")
        except BaseException:
            self.close()
            raise

    def _wake(self) -> None:
        """See that what waits gets sent, even if no call follows. Python waits for it at exit."""
        if self._courier is None:
            self._courier = threading.Thread(target=self._deliver, name="rlcore", daemon=False)
            self._courier.start()

    def _deliver(self) -> None:
        while True:
            time.sleep(_LINGER_SECONDS)
            with self._lock:
                self._courier = None
                if self._shards.closed:  # what waits goes the way of all other steps
                    return
                try:
                    self._shards.check_open()
                    self._send()
                    settled = self._shards.settle(wait=False)
                except (ConnectionError, SystemExit):  # the latter if Ray ends during a wait
                    self._store.abandon()
                    self._shards.abandon()
                    settled = True
                self._shards.announce()
                if settled:
                    return
                self._courier = threading.current_thread()

    def _send(self) -> None:
        self._store.send()
        self._sampler.send()

    def _settle(self) -> None:
        self._shards.check_open()
        self._send()
        self._shards.settle(wait=True)
        self._shards.report()

    def flush(self) -> None:
        """Wait until the shards have this handle's steps and updates.

        Raises a `ConnectionError` if any steps since the last flush were not confirmed.
        """
        with self._lock:
            try:
                self._settle()
            finally:
                lost, self._shards.lost_steps = self._shards.lost_steps, 0
        if lost:
            raise ConnectionError(f"{lost} steps since the last flush may not have reached a shard")

    def close(self) -> None:
        """End the shards, for every handle. Otherwise they end with the last, or their maker."""
        with self._lock:
            if not self._shards.closed and ray().is_initialized():
                for actor in self._shards.actors:
                    with contextlib.suppress(ray().exceptions.ActorHandleNotFoundError):
                        ray().kill(actor)
                self._shards.plan.notes.clear()
            self._shards.closed, self._store.staging = True, None
            self._shards.announce()

    @property
    def shards(self) -> int:
        """The number of shards."""
        return self._shards.plan.shards

    @property
    def capacity(self) -> int:
        """The number of slots over all shards."""
        return self._shards.plan.shard_spec.slots * self.shards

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
        with self._lock:
            self._shards.check_open()
            self._store.send()
            answers = self._shards.ask("reply")
            self._shards.settle(wait=False)
            self._shards.report()
        return sum(answer.status.size for answer in answers)

    def _checked_beta(self) -> float:
        return getattr(self, "beta", 0.0)

    def _draw(self, read: Any, **sizes: int) -> Any:
        self._refuse_tracing()
        where = revive(self._destination) if self._destination else {}
        place = Place(where.get("backend"), None, where.get("sample_device"), on_host=True)
        with self._lock:
            self._shards.check_open()
            self._store.send()
            batch = self._sampler.batch(self._store.known_fields, sizes, self._checked_beta())
            self._shards.report()
            self._draws += 1
        return place.hand_out(batch)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all shards to a directory that every node can reach, for `load`.

        An earlier save there stays until this one is whole. A shard that is restarted later
        reloads its part.
        """
        with self._lock:
            self._settle()
            _saving.write(Path(path).absolute(), self._shards, self._settings())

    def __getstate__(self) -> dict[str, Any]:
        shards = self._shards
        link = shards.plan, shards.actors, shards.timeout, set(shards.lives), self._sampler.prefetch
        return {"link": link, "attributes": self._added_attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._attach(*state["link"])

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
        with self._lock:
            self._shards.check_open()
            self._sampler.update(ids, td_errors)
            self._wake()


def load(
    path: str | os.PathLike[str],
    *,
    prefetch: int = 0,
    timeout: float = 60.0,
    actor_options: dict[str, Any] | None = None,
    backend: Any = None,
    sample_device: Any = None,
    directory: str | os.PathLike[str] | None = None,
) -> Any:
    """Start the shards of the buffer that `save` wrote, and return a handle.

    The keywords are those of `ReplayBuffer`. A save that is incomplete, corrupt or of a newer
    format raises a `ValueError`.
    """
    spec, files, settings = _saving.read(Path(path).absolute())
    if missing := [file.name for file in files if not file.is_file()]:
        raise ValueError(f"{os.fspath(path)} is incomplete: it lacks {', '.join(missing)}")
    kind = PrioritizedReplayBuffer if spec.priority else ReplayBuffer
    buffer = kind(
        **spec.keywords(),
        shards=len(files),
        prefetch=prefetch,
        timeout=timeout,
        actor_options=actor_options,
        backend=backend,
        sample_device=sample_device,
        directory=directory,
    )
    try:
        with reading(path):
            buffer._resume(settings)
        shards, names = buffer._shards, [str(file) for file in files]
        for answer in shards.ask_each("load", names):
            if answer.result is not None:
                shards.plan.notes.put("fields", answer.result)
        shards.plan.notes.put("files", names)
    except BaseException:
        buffer.close()
        raise
    return buffer
