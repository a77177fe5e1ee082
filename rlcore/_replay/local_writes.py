"""The writes to a ring in this process."""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, trees

from .._threads import after_fork, before_fork
from . import ring
from .arguments import check_ids, check_update, check_window_rewrite
from .direct import DirectWriter
from .log import Apply, Write
from .memory import allocate, bytes_of
from .placement import Placement
from .ring import Options, Step, Tail
from .ring.write import Change, apply_change, plan_checked_update
from .schema import Row, Schema
from .store import Store

_MOST_BYTES_AT_ONCE = 1 << 26  # in one compiled write, whose temporaries must fit on the device

#: One of the ring's ``plan_*`` functions, its operands, and the number of steps that it adds.
_Part = tuple[Callable[..., Change], tuple[Any, ...], int]


class RingWriter(Store):
    """The writing half of a `LocalReplay`.

    `state` is None before the first step. Read it only within `log.read`, which first finishes any
    write that is pending or half applied.
    """

    def __init__(self, options: Options, placement: Placement, directory: Path | None) -> None:
        super().__init__(options, placement, placement.new_log())
        self.directory = directory
        self.state: Any = None
        self._direct: DirectWriter | None = None
        # How many steps each environment has added since `clear`. A load sets it to those stored.
        self._added = 0
        self._shares_files = False  # with the process that forked this one
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
            before_fork(self, type(self)._flush_unless_busy)
            after_fork(self, type(self)._leave_files_to_parent)

    def _flush_unless_busy(self) -> None:
        if self.log.lock.acquire(blocking=False):
            try:
                self.log.flush()
            finally:
                self.log.lock.release()

    def _leave_files_to_parent(self) -> None:
        """In a forked child, stop writing to the mapped files, which the parent shares."""
        self.log.forget_unplanned()
        if self.state is not None or self.log.writes:
            self._shares_files, self._most_pending = True, 0

    def _before_writing(self) -> None:
        if self._shares_files:
            raise RuntimeError(
                "a forked process cannot write to a buffer with a directory, as it would overwrite "
                "its parent's steps; write in the parent, or to a copy.deepcopy of the buffer"
            )
        if not self.log.flushes:  # a flush inside a signal handler would not shorten the log
            self.log.flush()

    def _plan(self, be: Backend, parts: list[_Part], schema: Any = None) -> Apply:
        """Plan `parts` as one write. Only the last part may change ids or priorities.

        `schema` is needed to allocate the ring, if this is the first write.
        """
        static, start = {"options": self.options}, self.state
        if start is None:
            if schema is None:
                return lambda: None
            if be.is_capturing():
                raise ValueError("a CUDA graph cannot store a buffer's first step; add one before")
            start = allocate(be, self.options, schema.fields, self.directory)
        if be.donates:
            return lambda: self._write_each(be, parts, start, schema)
        changes: list[Change] = []
        added = self._added
        for plan, operands, count in parts:
            state = start._replace(**changes[-1].counters) if changes else start
            changes.append(be.run(plan, (state, *operands), static))
            added += count
        if self.log.flushes > 1:  # in a signal handler, whose write is replayed after it returns
            changes = trees.map(lambda x: be.xp.asarray(x, copy=True), changes)

        def apply() -> None:
            state = self.state or start
            for change in changes:
                if self._shares_files:  # the parent writes these steps, and may since have moved on
                    change = change._replace(steps=())
                state = be.update(apply_change, (state, change), static)
            self._set_state(state, added, schema)

        return apply

    def _write_each(self, be: Backend, parts: list[_Part], start: ring.State, schema: Any) -> None:
        """Plan and apply each part as one program. The `WorkerLog` lets nothing interrupt this."""
        if not parts:  # the ring has only been allocated
            self._set_state(self.state or start, self._added, schema)
        while parts:
            plan, operands, count = parts[0]
            state = ring.write(be, self.state or start, *operands, plan=plan, options=self.options)
            self._set_state(state, self._added + count, schema)
            del parts[0]

    def _set_state(self, state: ring.State, added: int, schema: Any) -> None:
        """Make `state` the current one, after a write."""
        if self.placement.launches_eagerly and self.state is not None:
            be = self.placement.storage
            self._captured = self._captured or be.is_capturing()
            if self._captured:  # a CUDA graph refers to each array by its address
                state = ring.with_counters_in_place(be, self.state, state)
        self.state, self._added = state, added
        if self.schema is None:
            self._set_schema(schema)

    def _plan_steps(
        self, schema: Schema, checker: Backend, steps: Step, td_errors: Array, new_episode: bool
    ) -> Apply:
        be, count = self.placement.storage, steps.reward.shape[0]
        parts: list[_Part] = []
        if new_episode and self.state is not None:
            parts.append((ring.plan_truncation, (be.full((1,), True, be.xp.bool),), 0))
        runs = [(steps, td_errors)]
        if be.donates:  # lengths that are powers of two bound the number of compilations
            most = max(1, _MOST_BYTES_AT_ONCE // (bytes_of(schema.fields) * self.options.envs))
            runs = [_time_slice(span, runs[0]) for span in _powers_of_two(count, most)]
        for run in runs:
            operands = self.placement.to_storage(be, checker, run)
            parts.append((ring.plan_steps, operands, run[0].reward.shape[0]))
        return self._plan(be, parts, schema)

    def _set_schema(self, schema: Schema) -> None:
        if self.placement.is_numpy(self.placement.storage):
            self._direct = DirectWriter(schema, self.state)
        super()._set_schema(schema)

    def _plan_rows(self, rows: list[Row]) -> Apply:
        if self._direct is None or not self._direct.accepts(self.state, rows):
            return Store._plan_rows(self, rows)  # `self` is a proxy, which `super` would refuse
        store = self._direct.plan_rows(self.placement.storage, self.state, rows)
        added = self._added + len(rows)
        return lambda: self._set_state(store(not self._shares_files), added, None)

    def _plan_truncation(self, envs: Array) -> Apply:
        be = self.placement.storage
        return self._plan(be, [(ring.plan_truncation, (be.operand(envs),), 0)])

    def _stored_tail(self) -> Tail | None:
        be = self.placement.storage

        def read() -> Tail | None:
            tail = self.state and ring.tail_of(be, self.state, options=self.options)
            return trees.map(be.to_host, tail)

        return self.log.read(read)

    def start(self, schema: Schema) -> None:
        """Allocate the ring if there is none yet, for steps that another writer will bring."""
        with self.log.lock:
            self.log.commit(lambda: self._plan(self.placement.storage, [], schema))

    def store(self, steps: Step, td_errors: Array) -> None:
        """Add steps on the host that another writer has checked."""
        schema: Any = self.schema
        self.log.commit(lambda: self._plan_steps(schema, HOST, steps, td_errors, False))

    def take_episodes(self, writes: collections.deque[Write], count: int) -> None:
        """Move the first `count` of another writer's rows, which are whole episodes, to the log."""
        schema: Any = self.schema
        log, places = self.log, schema.places
        with log.lock:
            if not 0 < len(log.writes) < self._most_pending:
                self._before_writing()
            newest, self._newest = None if self._captured else self._newest, None
            if newest is None or not (newest[places.terminated] or newest[places.truncated]):
                self._truncate(np.ones(1, bool))
            with contextlib.suppress(IndexError):  # a signal handler has moved them already
                # All of this line runs in C, so no signal handler can come between two rows.
                log.writes.extend(itertools.islice(iter(writes.popleft, None), count))
                self._newest = log.writes[-1][1]

    def update(self, ids: Any, fields: dict[str, Any]) -> None:
        def check(checker: Backend, schema: Schema, ids: Array) -> tuple[Any, ...]:
            return ids, schema.check_rewrite(checker, fields, tuple(ids.shape))

        self._rewrite(ring.plan_rewrite, check, ids, fields)

    def update_sequences(self, ids: Any, valid: Any, fields: dict[str, Any]) -> None:
        def check(checker: Backend, schema: Schema, ids: Array) -> tuple[Any, ...]:
            return ids, *check_window_rewrite(checker, schema, tuple(ids.shape), valid, fields)

        self._rewrite(ring.plan_window_rewrite, check, ids, (valid, fields))

    def _rewrite(
        self, plan: Callable[..., Change], check: Callable[..., Any], ids: Any, others: Any
    ) -> None:
        be, checker = self.placement.storage, self.placement.checker(ids, others)
        with self.log.lock, checker.scope():
            self._before_writing()
            if self.schema is None:
                raise ValueError("the buffer must hold a step to update, but has never had one")
            operands = check(checker, self.schema, check_ids(checker, ids))
            if any(0 not in x.shape for x in trees.leaves(operands[1])):
                parts: list[_Part] = [(plan, self.placement.to_storage(be, checker, operands), 0)]
                self.log.commit(lambda: self._plan(be, parts))

    def clear(self) -> None:
        be = self.placement.storage
        with self.log.lock:
            self._before_writing()
            self._newest = None
            self.log.commit(lambda: self._plan(be, [(ring.plan_clear, (), -self._added)]))

    def index_episodes(self) -> None:
        """Keep an index of the episodes from now on, unless a CUDA graph has fixed the arrays."""
        if type(self.state) is ring.IndexedState or self._captured:
            return
        be = self.placement.storage

        def plan() -> Apply:
            if self.state is None:
                return lambda: None
            index = ring.build_index(be, self.state, options=self.options)
            return lambda: setattr(self, "state", ring.with_index(self.state, index))

        self.log.commit(plan)

    def update_priorities(self, ids: Any, td_errors: Any) -> None:
        placement, options = self.placement, self.options
        be, checker = placement.storage, placement.checker(ids, td_errors)
        update = check_update(checker, options, ids, td_errors)
        if update[0].shape[0] == 0:
            return
        if self._direct is not None:
            with self.log.lock:
                self.log.commit(functools.partial(self._direct.plan_update, be, *update))
            return
        on_host = placement.is_numpy(checker)
        plan = plan_checked_update if on_host else ring.plan_update
        parts: list[_Part] = [(plan, placement.to_storage(be, checker, update), 0)]
        with self.log.lock:
            if be.donates and on_host:  # these are copies, so they can wait for the next draw
                self.log.defer(functools.partial(RingWriter._plan, weakref.proxy(self), be, parts))
            else:
                self.log.commit(lambda: self._plan(be, parts))


def _powers_of_two(count: int, most: int) -> list[slice]:
    """Cover ``range(count)`` with spans whose lengths are powers of two, and at most `most`."""
    spans, start = [], 0
    while start < count:
        spans.append(slice(start, start + (1 << min(count - start, most).bit_length() - 1)))
        start = spans[-1].stop
    return spans


def _time_slice(span: slice, tree: Any) -> Any:
    return trees.map(lambda x: x[span, ...], tree)
