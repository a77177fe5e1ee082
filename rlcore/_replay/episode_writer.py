"""One actor's stream of steps, which joins a local ring an episode at a time."""

import collections
import itertools
import threading
import warnings
import weakref
from typing import Any

from rlcore_backends import Array, Backend

from .local_writes import RingWriter
from .log import Plan, Write
from .memory import bytes_of
from .placement import Placement
from .ring import Step, Tail
from .schema import Row, Schema
from .writer import Writer, tail_after

_MOST_HELD_STEPS, _MOST_HELD_BYTES = 1 << 14, 1 << 26


class _HeldWrites:
    """Stands in for a `WriteLog`, but only collects writes. They later move to the ring's log."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.writes: collections.deque[Write] = collections.deque()

    def append(self, plan: Plan, item: Any) -> None:
        self.writes.append((plan, item, []))


def _warn_of_unflushed(writes: collections.deque[Write]) -> None:
    if writes:
        message = f"a writer was dropped with {len(writes)} steps that it never stored; call flush"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class EpisodeWriter(Writer):
    """Holds rows on the host until their episode ends, and then moves them to the ring's log."""

    def __init__(self, ring: RingWriter) -> None:
        options = ring.options
        if options.num_envs:
            raise ValueError(
                "writer() needs a buffer without num_envs, where each environment has a ring of "
                "its own that all of them write in step; give each environment a writer instead"
            )
        if options.autoreset == "next_step":
            raise ValueError(
                "writer() needs a buffer without autoreset='next_step', which takes whatever "
                "follows an episode for a reset; leave the reset steps out yourself"
            )
        super().__init__(options, Placement("numpy", None), _HeldWrites(), ring._row_plans)
        self._ring = ring
        weakref.finalize(self, _warn_of_unflushed, self.log.writes).atexit = False

    def __reduce__(self) -> Any:
        raise TypeError(
            "a local buffer's writer cannot be copied or pickled; call writer() again for another "
            "thread, and use rlcore.distributed for other processes"
        )

    def _before_writing(self) -> None:
        if self.schema is None and self._ring.schema is not None:
            self._set_schema(self._ring.schema)

    def _propose_schema(self, schema: Schema) -> bool:
        self._ring.start(schema.narrowed_for(self._ring.placement.results))
        self._before_writing()
        return False

    def _set_schema(self, schema: Schema) -> None:
        self._terminated, self._truncated = schema.places.terminated, schema.places.truncated
        super()._set_schema(schema)
        room = self.options.slots - self.options.history
        fitting = _MOST_HELD_BYTES // bytes_of(schema.fields)
        self._most_pending = max(1, min(room, fitting, _MOST_HELD_STEPS))

    def _last_row(self) -> Row | None:
        try:
            return self.log.writes[-1][1]
        except IndexError:  # a signal handler could flush between a test for emptiness and here
            return None

    def _stored_tail(self) -> Tail | None:
        schema: Any = self.schema
        return tail_after(schema, row) if (row := self._last_row()) else None

    def _continues_episode(self, row: Row) -> bool:
        return not (row[self._terminated] or row[self._truncated])

    def add(self, step: tuple[Any, ...], final_obs: Any, td_error: Any) -> None:
        Writer.add(self, step, final_obs, td_error)
        row = self._newest  # None if the step has already moved to the ring's log
        if row and (
            row[self._terminated]
            or row[self._truncated]
            or len(self.log.writes) >= self._most_pending
        ):
            self.flush()

    def _store_steps(
        self, schema: Schema, checker: Backend, steps: Step, td_errors: Array, new_episode: bool
    ) -> None:
        held, plan = self.log.writes, self._row_plans[td_errors is None]
        rows = schema.rows(steps, td_errors)
        unfinished = sum(1 for _ in itertools.takewhile(self._continues_episode, reversed(rows)))
        if new_episode:
            self.flush()
        held.extend([(plan, row, []) for row in rows])
        if unfinished < len(rows):
            self._ring.take_episodes(held, max(0, len(held) - unfinished))
        if len(held) >= self._most_pending:
            self.flush()

    def _truncate(self, envs: Array) -> None:
        if envs[0]:
            self.flush()

    def flush(self) -> None:
        """Store all rows that are held. An unfinished episode counts as truncated."""
        with self.log.lock:
            if row := self._last_row():
                if self._continues_episode(row):
                    row[self._truncated] = True
                self._newest = None
                self._ring.take_episodes(self.log.writes, len(self.log.writes))
