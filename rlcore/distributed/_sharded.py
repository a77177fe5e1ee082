"""The engine behind a handle: a writer whose rings are in the shards."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, trees

from .._replay import Apply, Placement, Schema, WorkerLog, Writer, once, ring
from . import _saving
from ._client import Client
from ._cluster import ray
from ._outbox import Outbox
from ._sampler import WAITING_UPDATES, Sampler, check_rows

_LINGER_SECONDS = 0.25  # the longest that a step or an update waits to be sent with others
_PENDING_WRITES = 16  # small writes that go to the worker thread together


class ShardedReplay(Writer):
    """One handle's steps and draws. All messages are sent and read within `log.read`.

    `destination` is the `Placement.to_dict` of batches, or None for the current backend.
    """

    def __init__(
        self, client: Client, prefetch: int, destination: dict[str, Any] | None, seed: Any = None
    ) -> None:
        super().__init__(client.blueprint.options, Placement("numpy", None), WorkerLog())
        self.client, self.destination = client, destination
        self.sampler = Sampler(client, prefetch, seed)
        self._plan_updates = functools.partial(once, self.sampler.update)
        self._outbox: Any = None  # until the schema is known
        self._courier: threading.Thread | None = None
        self._pinned: list[ShardedReplay] = []  # this object, while it has unconfirmed writes

    def _call(self, function: Callable[[], Any]) -> Any:
        with self.log.lock:
            self.client.check_open()
            return self.log.read(function)

    # Writing

    def _adopt(self, schema: Schema) -> None:
        self._outbox = Outbox(self.client, schema.fields)
        super()._adopt(schema)

    def _known_fields(self) -> Any:
        """Return the fields of the first step, which another handle may have written."""
        if self.schema is None and (fields := self.client.blueprint.notes.get("fields")):
            self._adopt(Schema(self.options, fields.obs, fields.action, fields.extras))
        return self.schema and self.schema.fields

    def _claim(self, schema: Schema) -> bool:
        def claim() -> bool:
            first = self.client.blueprint.notes.put("fields", schema.fields, overwrite=False)
            self._known_fields()
            return first

        return self._call(claim)

    def _before_writing(self) -> None:
        def check() -> None:
            self.client.report()
            self.client.require()
            if self._known_fields():
                self._outbox.no_shard_answers = False
            self._start_courier()

        ready = self._courier and self._outbox and not self._outbox.no_shard_answers
        has_room = len(self.log.writes) < min(_PENDING_WRITES, self._most_pending)
        if ready and has_room and self.client.all_is_well():
            self.client.check_open()  # which needs no hand-over to the worker
            self._start_courier()
        else:
            self._call(check)

    def _store_steps(
        self,
        schema: Schema,
        checker: Backend,
        steps: ring.Step,
        td_errors: Array,
        new_episode: bool,
    ) -> None:
        # A small write waits as a copy, which costs less than a hand-over to the worker thread.
        if steps.reward.shape[0] * _PENDING_WRITES <= self._outbox.block_rows:
            steps, td_errors = trees.map(np.copy, (steps, td_errors))
            send = self._plan_steps(schema, checker, steps, td_errors, new_episode)
            self.log.append(lambda _: send, None)
        else:
            super()._store_steps(schema, checker, steps, td_errors, new_episode)
        if self._outbox.no_shard_answers:
            raise self._call(self.client.failure)

    def _plan_steps(
        self,
        schema: Schema,
        checker: Backend,
        steps: ring.Step,
        td_errors: Array,
        new_episode: bool,
    ) -> Apply:
        def send() -> None:
            if new_episode:
                self._outbox.truncate(self._outbox.tail.running)
            self._outbox.extend(steps, td_errors)

        return once(send)  # after an error, some of its messages have been sent

    def _plan_truncation(self, envs: Array) -> Apply:
        return once(self._outbox.truncate, envs) if self._outbox else lambda: None

    def _stored_tail(self) -> ring.Tail | None:
        """A handle continues only its own steps."""
        return self._outbox.tail if self._outbox and self._outbox.tail.obs is not None else None

    def update_priorities(self, ids: Any, td_errors: Any) -> None:
        update = check_rows(self.options, ids, td_errors)
        with self.log.lock:
            self.client.check_open()
            if self._courier is None or len(self.log.writes) >= WAITING_UPDATES:
                self.log.read(self._start_courier)
            self._pinned[:] = [self]
            self.log.append(self._plan_updates, update)

    # Sending

    def _send_steps(self) -> None:
        if self._outbox:
            self._outbox.send()

    def _send(self, *, wait: bool) -> bool:
        """Send all steps and updates, and say whether the shards have confirmed them."""
        self.client.check_open()
        self._send_steps()
        self.sampler.send()
        return self.client.settle(wait=wait)

    def _settle(self) -> None:
        self._send(wait=True)
        self.client.report()

    def _start_courier(self) -> None:
        """See that writes get sent even if no call follows. Python waits for the thread at exit."""
        self._pinned[:] = [self]
        if self._courier is None:
            arguments = weakref.ref(self), self._pinned
            self._courier = threading.Thread(None, _run_courier, "rlcore", arguments, daemon=False)
            self._courier.start()

    def _deliver(self) -> bool:
        """Send what waits, and say whether the courier's work is done."""
        with self.log.lock:
            self._courier = None
            self._pinned.clear()
            if self.client.closed:  # unsent steps end with the buffer, as the stored ones do
                return True
            try:
                settled = self.log.read(lambda: self._send(wait=False))
            except (ConnectionError, SystemExit):  # the latter if Ray ends during a wait
                self.client.abandon(self._outbox.clear() if self._outbox else 0)
                settled = True
            self.client.announce()
            if not settled:
                self._courier, self._pinned[:] = threading.current_thread(), [self]
            return settled

    def flush(self) -> None:
        with self.log.lock:
            try:
                self._call(self._settle)
            except Exception:  # this error reports the lost steps; Ctrl-C would not
                self.client.lost_steps = 0
                raise
            if not self.log.writes:  # or a signal handler has added some meanwhile
                self._pinned.clear()
            lost, self.client.lost_steps = self.client.lost_steps, 0
        if lost:
            raise ConnectionError(f"{lost} steps since the last flush may not have reached a shard")

    def close(self) -> None:
        """End the shards. This does not queue behind a call that is waiting for one of them."""
        client = self.client
        with self.log.lock:
            if not client.closed and ray().is_initialized():
                for actor in client.actors:
                    with contextlib.suppress(ray().exceptions.ActorHandleNotFoundError):
                        ray().kill(actor)
                client.blueprint.notes.clear()
            client.closed, self._most_pending = True, 0
            self.log.forget_unplanned()
            self._pinned.clear()
            client.announce()

    # Reading

    def size(self) -> int:
        def ask() -> int:
            self._send_steps()
            answers = self.client.ask("reply")
            self.client.settle(wait=False)
            self.client.report()
            return sum(answer.status.size for answer in answers)

        return self._call(ask)

    def sample(self, key: Array, beta: float, request: ring.Request) -> Any:
        """Draw a batch. The shards have keys of their own."""
        where = Placement.keywords(self.destination) if self.destination else {}
        placement = Placement(where.get("backend"), None, where.get("sample_device"), on_host=True)

        def fetch() -> Any:
            self._send_steps()
            self.sampler.fetch(request, self._known_fields)
            self.client.report()
            return self.sampler.take(request)

        self.client.check_open()
        fetched = self.sampler.take(request) or self._call(fetch)
        return placement.to_results(fetched.finish(self.options, beta))

    def save(self, folder: Path, settings: dict[str, Any]) -> None:
        def save() -> None:
            self._settle()
            _saving.write(folder, self.client, settings)

        self._call(save)


def _run_courier(store: "weakref.ref[ShardedReplay]", pinned: list[ShardedReplay]) -> None:
    """Deliver until all is confirmed. Only `pinned` keeps the store alive for that.

    So a handle that is flushed or closed is freed by the thread that drops it. If this thread freed
    its actor handles during `ray.shutdown`, Ray would end the process.
    """
    while True:
        time.sleep(_LINGER_SECONDS)
        if (alive := store()) is None or alive._deliver():
            return
        del alive
