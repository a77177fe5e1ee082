"""A ring in this process, behind a writer."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from rlcore_backends import HOST, Array, Backend, trees

from .._threads import after_fork, before_fork
from . import ring
from .arguments import check_update
from .direct import DirectWriter
from .files import SavedBuffer, write_buffer
from .log import Apply
from .memory import allocate, bytes_of
from .placement import Placement
from .ring import Options, Request, Step, Tail
from .ring.write import Change, apply_change, plan_checked_update
from .schema import Row, Schema
from .stream import DrawStream
from .writer import Writer

_MOST_BYTES_AT_ONCE = 1 << 26  # in one compiled write, whose temporaries must fit on the device

#: One of the ring's ``plan_*`` functions, its operands, and the number of steps that it adds.
_Part = tuple[Callable[..., Change], tuple[Any, ...], int]


class LocalReplay(Writer):
    """The steps of a buffer. `state` is None until the first, and is whole only in `log.read`."""

    def __init__(self, options: Options, placement: Placement, directory: Path | None) -> None:
        super().__init__(options, placement, placement.new_log())
        self.directory = directory
        self.state: Any = None
        self._direct: DirectWriter | None = None
        # The steps that each environment has added. After a load, exact until the ring is full.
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
        self.log.forget_unplanned()
        if self.state is not None or self.log.writes:
            self._shares_files, self._most_pending = True, 0

    def _before_writing(self) -> None:
        if self._shares_files:
            raise RuntimeError(
                "a forked process cannot write to a buffer with a directory, as it would overwrite "
                "its parent's steps; write in the parent, or to a copy.deepcopy of the buffer"
            )
        if not self.log.flushes:  # a handler's flush would make no room
            self.log.flush()

    def _plan(self, be: Backend, parts: list[_Part], schema: Any = None) -> Apply:
        """Plan writes to the ring. Only the last of them may change ids or priorities."""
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
        if self.log.flushes > 1:  # a handler's write is replayed after the handler has returned
            changes = trees.map(lambda x: be.xp.asarray(x, copy=True), changes)

        def apply() -> None:
            state = self.state or start
            for change in changes:
                if self._shares_files:  # the parent writes these steps, and may since have moved on
                    change = change._replace(steps=())
                state = be.update(apply_change, (state, change), static)
            self._keep(state, added, schema)

        return apply

    def _write_each(self, be: Backend, parts: list[_Part], start: ring.State, schema: Any) -> None:
        """Plan and apply each part as one program. The `WorkerLog` lets nothing interrupt this."""
        while parts:
            plan, operands, count = parts[0]
            state = ring.write(be, self.state or start, *operands, plan=plan, options=self.options)
            self._keep(state, self._added + count, schema)
            del parts[0]

    def _keep(self, state: ring.State, added: int, schema: Any) -> None:
        if self.placement.launches_eagerly and self.state is not None:
            be = self.placement.storage
            self._captured = self._captured or be.is_capturing()
            if self._captured:  # a graph knows each array by its address
                state = ring.with_counters_in_place(be, self.state, state)
        self.state, self._added = state, added
        if self.schema is None:
            self._adopt(schema)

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
            runs = [_during(span, runs[0]) for span in _powers_of_two(count, most)]
        for run in runs:
            operands = self.placement.to_storage(be, checker, run)
            parts.append((ring.plan_steps, operands, run[0].reward.shape[0]))
        return self._plan(be, parts, schema)

    def _adopt(self, schema: Schema) -> None:
        if self.placement.is_numpy(self.placement.storage):
            self._direct = DirectWriter(schema, self.state)
        super()._adopt(schema)

    def _plan_rows(self, rows: list[Row]) -> Apply:
        if self._direct is None or not self._direct.takes(rows):
            return Writer._plan_rows(self, rows)  # `self` is a proxy, which `super` would refuse
        store = self._direct.plan_rows(self.placement.storage, self.state, rows)
        added = self._added + len(rows)
        return lambda: self._keep(store(not self._shares_files), added, None)

    def _plan_truncation(self, envs: Array) -> Apply:
        be = self.placement.storage
        return self._plan(be, [(ring.plan_truncation, (be.operand(envs),), 0)])

    def _stored_tail(self) -> Tail | None:
        if self.state is None:
            return None
        be = self.placement.storage
        return trees.map(be.to_host, ring.tail_of(be, self.state, options=self.options))

    def start(self, schema: Schema) -> None:
        """Allocate the ring, for steps that `store` will bring."""
        self.log.commit(lambda: self._plan(self.placement.storage, [], schema))

    def store(self, steps: Step, td_errors: Array) -> None:
        """Add steps on the host that another writer has checked."""
        schema: Any = self.schema
        self.log.commit(lambda: self._plan_steps(schema, HOST, steps, td_errors, False))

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
                self.log.defer(functools.partial(LocalReplay._plan, weakref.proxy(self), be, parts))
            else:
                self.log.commit(lambda: self._plan(be, parts))

    def size(self) -> int:
        """Count the steps that can be drawn. Loops ask at each step, so this avoids a flush."""
        options = self.options
        with self.log.lock:
            if options.shares_cursor and not self._captured:
                added, waiting = self._added, self.log.waiting()
                if waiting is not None and added == self._added:
                    return min((added + waiting) * options.envs, options.slots)
            return self.read_number(ring.size)

    def read_number(self, function: Callable[[Backend, ring.State], Array]) -> int:
        """Return the integer that `function` reads from the state, or 0 before the first step."""
        be = self.placement.storage
        with self.log.lock:
            return self.log.read(lambda: int(function(be, self.state)) if self.state else 0)

    def key(self, stream: DrawStream, index: int) -> Array:
        if not self.placement.launches_eagerly:
            return stream.key_of_draw(index)
        be = self.placement.storage
        key = stream.key_on_gpu(be, index)
        self._captured = self._captured or be.is_capturing()
        return key

    def sample(self, key: Array, beta: float, request: Request, **settings: Any) -> Any:
        """Draw with what the method `key` has given. The caller holds the log's lock."""
        options, placement = self.options, self.placement
        be = placement.storage
        key = key if placement.launches_eagerly else be.operand(key)

        def draw() -> Any:
            state = self.state
            if state is None:
                raise ValueError("the buffer must hold a step to sample, but is empty; check len()")
            if options.priority_can_be_zero and not (placement.on_accelerator or state.tree[0] > 0):
                raise ValueError(
                    "the buffer must hold a positive priority to sample; use epsilon > 0"
                )
            return ring.sample(
                be, state, key, float(beta), options=options, request=request, **settings
            )

        return placement.to_results(self.log.read(draw))

    def save(self, file: IO[bytes], settings: dict[str, Any]) -> None:
        be = self.placement.storage

        def write() -> None:
            file.seek(0)
            file.truncate()
            write_buffer(file, be, self.options, settings, self.schema, self.state)

        with self.log.lock:
            self.log.read(write)

    def load(self, saved: SavedBuffer) -> None:
        """Take the steps of a saved buffer, before any other use."""
        if saved.has_steps:
            be = self.placement.storage
            schema, self.state = saved.load(be, self.placement.results, self.directory)
            self._added = saved.steps_added
            self._adopt(schema)


def _powers_of_two(count: int, most: int) -> list[slice]:
    """Cover ``range(count)`` with spans whose lengths are powers of two, and at most `most`."""
    spans, start = [], 0
    while start < count:
        spans.append(slice(start, start + (1 << min(count - start, most).bit_length() - 1)))
        start = spans[-1].stop
    return spans


def _during(span: slice, tree: Any) -> Any:
    return trees.map(lambda x: x[span, ...], tree)
