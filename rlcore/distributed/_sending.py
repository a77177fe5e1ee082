"""The writes of a handle, whose rings are in the shards."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, trees

from .._replay import (
    Apply,
    Placement,
    Schema,
    Store,
    WorkerLog,
    check_window_rewrite,
    episode_length,
    once,
    ring,
    time_axis,
)
from ._client import Client
from ._cluster import ray
from ._ids import by_shard, check_rows
from ._limiter import Limiter
from ._outbox import Outbox
from ._sampler import WAITING_UPDATES, Sampler, check_updates

_LINGER_SECONDS = 0.25  # the longest that a step or an update waits to be sent with others
_PENDING_WRITES = 16  # small writes that go to the worker thread together


class Sender(Store):
    """The writing half of a `ShardedReplay`. All messages are sent and read within `log.read`."""

    def __init__(self, client: Client, prefetch: int, seed: Any) -> None:
        super().__init__(client.blueprint.options, Placement("numpy", None), WorkerLog())
        self.client, self.limiter = client, Limiter(client)
        self.sampler = Sampler(client, prefetch, seed)
        self._is_limited = client.blueprint.limit.samples_per_insert is not None
        self._plan_updates = functools.partial(once, self.sampler.update)
        self._outbox: Any = None  # until the schema is known
        self._background_thread: threading.Thread | None = None
        self._keep_alive: list[Sender] = []  # holds this object while writes are unconfirmed

    def _call(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the worker thread, after all pending writes."""
        with self.log.lock:
            self.client.check_open()
            return self.log.read(function)

    # Writing

    def _wait_until(self, allowed: Callable[[], bool], *, writing: bool) -> None:
        """Wait for the rate limit without the lock, so that another thread can end the wait."""

        def ask() -> bool:
            if allowed():
                return True
            self._send_steps()
            self.client.report()
            return False

        self.limiter.wait(lambda: self._call(ask), writing=writing)

    def _write(self, write: Callable[..., None], steps: int, *arguments: Any) -> None:
        """Call `write` for `steps` of each environment, once the rate limit allows them."""
        limiter, steps = self.limiter, steps * self.options.envs
        if limiter.leased < steps:
            self._wait_until(lambda: limiter.may_insert(steps, self._send_steps), writing=True)
        with self.log.lock:
            try:
                write(self, *arguments)
            except (TypeError, ValueError):  # refused steps must not earn samples meanwhile
                if limiter.leased:
                    self._call(limiter.give_back)
                raise
            limiter.leased -= steps

    def add(self, step: tuple[Any, ...], final_obs: Any, td_error: Any) -> None:
        if not self._is_limited:
            return Store.add(self, step, final_obs, td_error)
        return self._write(Store.add, 1, step, final_obs, td_error)

    def extend(self, step: ring.Step, final_obs: Any, td_error: Any) -> None:
        count = time_axis(HOST, "reward", step.reward) if self._is_limited else 0
        self._write(Store.extend, count, step, final_obs, td_error)

    def add_episode(self, observations: Any, actions: Any, *others: Any) -> None:
        count = episode_length(HOST, actions) if self._is_limited else 0
        self._write(Store.add_episode, count, observations, actions, *others)

    def _set_schema(self, schema: Schema) -> None:
        self._outbox = Outbox(self.client, schema.fields)
        super()._set_schema(schema)

    def _known_fields(self) -> Any:
        """Return the fields of the first step, which another handle may have written."""
        if self.schema is None and (fields := self.client.blueprint.notes.get("fields")):
            self._set_schema(Schema(self.options, fields.obs, fields.action, fields.extras))
        return self.schema and self.schema.fields

    def _propose_schema(self, schema: Schema) -> bool:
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
            self._start_background_sending()

        ready = self._background_thread and self._outbox and not self._outbox.no_shard_answers
        has_room = len(self.log.writes) < min(_PENDING_WRITES, self._most_pending)
        if ready and has_room and self.client.all_is_well():
            self.client.check_open()  # which needs no hand-over to the worker
            self._start_background_sending()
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
            left_out = self._outbox.extend(steps, td_errors)
            self.limiter.leased += left_out if self._is_limited else 0

        return once(send)  # after an error, some of its messages have been sent

    def _plan_truncation(self, envs: Array) -> Apply:
        return once(self._outbox.truncate, envs) if self._outbox else lambda: None

    def _stored_tail(self) -> ring.Tail | None:
        """Return the tail of this handle's own steps, which other handles do not affect."""
        self.log.flush()
        return self._outbox.tail if self._outbox and self._outbox.tail.obs is not None else None

    def update_priorities(self, ids: Any, td_errors: Any) -> None:
        update = check_updates(self.options, ids, td_errors)
        with self.log.lock:
            self.client.check_open()
            if self._background_thread is None or len(self.log.writes) >= WAITING_UPDATES:
                self.log.read(self._start_background_sending)
            self._keep_alive[:] = [self]
            self.log.append(self._plan_updates, update)

    def _schema_to_update(self) -> Schema:
        if self.schema is None and not self._call(self._known_fields):
            raise ValueError("the buffer must hold a step to update, but has never had one")
        schema: Any = self.schema
        return schema

    def update(self, ids: Any, fields: dict[str, Any]) -> None:
        ids, shape = check_rows(ids)
        values = self._schema_to_update().check_rewrite(HOST, fields, shape)
        values = trees.map(lambda x: x.reshape(len(ids), *x.shape[len(shape) :]), values)
        self._rewrite(ids, lambda places: (trees.map(lambda x: x[places], values), None))

    def update_sequences(self, ids: Any, valid: Any, fields: dict[str, Any]) -> None:
        ids, shape = check_rows(ids)
        values, valid = check_window_rewrite(HOST, self._schema_to_update(), shape, valid, fields)
        if any(x.size for x in trees.leaves(values)):
            checked = (
                values,
                np.ones(trees.leaves(values)[0].shape[:2], bool) if valid is None else valid,
            )
            self._rewrite(ids, lambda places: trees.map(lambda x: x[:, places], checked))

    def _rewrite(self, ids: Array, arguments_for: Callable[[Array], Any]) -> None:
        def send() -> None:
            self.client.report()
            for shard, places in by_shard(self.client, ids):
                self.client.post(shard, "rewrite", ids[places], *arguments_for(places))
            self._start_background_sending()

        self._call(send)

    def clear(self) -> None:
        def clear() -> None:
            client, self._newest = self.client, None
            self._send_and_confirm()
            balance = client.blueprint.limit.opening_balance(0)
            client.ask_each("clear", [balance] + [0.0] * (len(client.actors) - 1))
            client.blueprint.notes.put("files", None)  # or a restart would bring steps back
            client.highest = 1.0
            self.sampler.forget()

        self._call(clear)

    # Sending

    def _send_steps(self) -> None:
        if self._outbox:
            self._outbox.send()

    def _send(self, *, wait: bool) -> bool:
        """Send all steps and updates, and say whether the shards have confirmed them."""
        self.client.check_open()
        self._send_steps()
        self.sampler.send()
        self.limiter.give_back()
        return self.client.read_confirmations(wait=wait)

    def _send_and_confirm(self) -> None:
        """Send all steps and updates, wait for the confirmations, and raise any shard's error."""
        self._send(wait=True)
        self.client.report()

    def _start_background_sending(self) -> None:
        """Start a thread that sends pending writes if no call follows. Exit waits for it."""
        self._keep_alive[:] = [self]
        if self._background_thread is None:
            arguments = weakref.ref(self), self._keep_alive
            self._background_thread = threading.Thread(
                None, _send_in_background, "rlcore", arguments, daemon=False
            )
            self._background_thread.start()

    def _send_pending(self) -> bool:
        """Send the pending writes, and say whether the background thread can stop."""
        with self.log.lock:
            self._background_thread = None
            self._keep_alive.clear()
            if self.client.closed:  # unsent steps end with the buffer, as the stored ones do
                return True
            try:
                confirmed = self.log.read(lambda: self._send(wait=False))
            except (ConnectionError, SystemExit):  # the latter if Ray ends during a wait
                self.client.abandon(self._outbox.clear() if self._outbox else 0)
                confirmed = True
            self.client.emit_warnings()
            if not confirmed:
                self._background_thread, self._keep_alive[:] = threading.current_thread(), [self]
            return confirmed

    def flush(self) -> None:
        with self.log.lock:
            try:
                self._call(self._send_and_confirm)
            except Exception:  # it reports the lost steps, so forget them; after Ctrl-C they stay
                self.client.lost_steps = 0
                raise
            if not self.log.writes:  # or a signal handler has added some meanwhile
                self._keep_alive.clear()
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
            self._keep_alive.clear()
            client.emit_warnings()


def _send_in_background(store: "weakref.ref[Sender]", keep_alive: list[Sender]) -> None:
    """Send in the background until all is confirmed. Only `keep_alive` holds the store meanwhile.

    So a handle that is flushed or closed is freed by the thread that drops it. If this thread freed
    its actor handles during `ray.shutdown`, Ray would end the process.
    """
    while True:
        time.sleep(_LINGER_SECONDS)
        if (alive := store()) is None or alive._send_pending():
            return
        del alive
