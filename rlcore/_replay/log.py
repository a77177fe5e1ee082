"""How a write survives Ctrl-C, a signal handler that uses the buffer, and `fork`.

A write becomes visible in one step, by joining a list. Whoever reads first applies all the writes
in that list, in order. `WriteLog` makes that safe by repeating a write that was interrupted, and
`WorkerLog` by running it on a thread where nothing interrupts it. Neither touches the program's
signal handlers. Below, "handler" always means a signal handler.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .._threads import Result, after_fork, start_worker, uninterrupted

#: Changes the storage.
Apply = Callable[[], None]
#: Given the items of consecutive writes, returns the `Apply` for all of them. It changes nothing.
Plan = Callable[[list[Any]], Apply]
#: An entry of the log: ``(plan, item, outcomes)``. `outcomes` is empty until the write is planned,
#: and then has the number of writes that were planned together, with their `Apply`. If a handler
#: plans the same write meanwhile, the first outcome counts. A plain tuple is the quickest to make.
Write = tuple[Plan, Any, list[tuple[int, Apply]]]


def once(function: Callable[..., None], *arguments: Any) -> Apply:
    """Return a call that is not repeated after an error."""
    calls = [functools.partial(function, *arguments)]
    return lambda: calls.pop()() if calls else None


class WriteLog:
    """Writes that can be replayed: applied again in order, they give the same storage.

    So whoever finds a write half done simply applies it again. Callers hold `lock`.
    """

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.version = 0  # counts the changes to the storage
        self._reset_locks()
        after_fork(self, type(self)._reset_locks)

    def _reset_locks(self) -> None:
        self.lock = threading.RLock()
        #: The flushes under way. Any beyond the first is a signal handler's.
        self.flushes = 0

    def append(self, plan: Plan, item: Any) -> None:
        """Add a write that can wait, since `item` is a copy and planning it cannot be refused."""
        self.writes.append((plan, item, []))

    def defer(self, plan: Callable[[], Apply]) -> None:
        """Like `commit`, for a write that can wait for the next reader."""
        self.flush()
        self.writes.append((lambda _: plan(), None, []))

    def commit(self, plan: Callable[[], Apply]) -> None:
        """Apply a write now. If this raises, the write has happened either whole or not at all."""
        outcomes: list[tuple[int, Apply]] = []
        self.flush()
        try:
            self.writes.append((lambda _: plan(), None, outcomes))
            self.flush()
        except BaseException:
            outcomes.append((1, lambda: None))  # cancels the write, unless it is planned already
            self.flush()  # before the caller can change the arrays that the write reads
            raise

    def count_pending(self) -> int | None:
        """Count the pending steps. Return None if the first write is planned, or is no step."""
        for _, item, outcomes in self.writes[:1]:
            if item is None or outcomes:
                return None
        return len(self.writes)

    def forget_unplanned(self) -> None:
        """Drop the writes that have not been planned, and keep those that may be half applied."""
        for _, _, outcomes in self.writes[:1]:
            count, _ = outcomes[0] if outcomes else (0, None)
            del self.writes[count:]

    def _plan(self, start: int) -> tuple[int, Apply]:
        """Plan, only once, the write at `start` and those after it that share its `Plan`."""
        plan, item, outcomes = self.writes[start]
        if not outcomes:
            items = [item]
            for next_plan, next_item, _ in self.writes[start + 1 :]:
                if next_plan is not plan:
                    break
                items.append(next_item)
            outcomes.append((len(items), plan(items)))
        return outcomes[0]

    def flush(self) -> None:
        """Apply all writes."""
        if not self.writes:
            return
        # A handler's flush leaves the writes in the list. The flush that it interrupted goes on
        # with an older write, and must then repeat the newer ones.
        interrupted, start = self.flushes, 0
        try:
            self.flushes = interrupted + 1
            while start < len(self.writes):
                count, apply = self._plan(start)
                self.version += 1
                apply()
                if interrupted:
                    start += count
                else:
                    del self.writes[:count]
            self.flushes = interrupted  # not in a `finally`, which Ctrl-C could interrupt
        except BaseException:
            self.flushes = interrupted
            raise

    def read(self, function: Callable[[], Result]) -> Result:
        """Return ``function()`` after all writes. Retry if a signal handler writes meanwhile."""
        while True:
            self.flush()
            version = self.version
            result = function()
            if version == self.version:
                return result


class WorkerLog(WriteLog):
    """Writes that cannot be repeated: they send messages, or give up (donate) their JAX arrays.

    They and all reads are handed over to a worker thread, where no handler can interrupt them.
    Each hand-over costs two switches of thread. If the `Apply` of an appended write raises, it is
    called again, and must not repeat what it has done. `carry_settings` takes a function, and
    returns it with the calling thread's settings.
    """

    def __init__(self, carry_settings: Callable[[Any], Any] = lambda function: function) -> None:
        super().__init__()
        self._carry_settings = carry_settings
        start_worker()  # now, since a save at exit is too late to start a thread

    def _reset_locks(self) -> None:
        super()._reset_locks()
        # The worker needs a lock of its own: it keeps running after Ctrl-C has released `lock`.
        self._busy = threading.RLock()

    def commit(self, plan: Callable[[], Apply]) -> None:
        """Apply a write now. If it fails, the rest is dropped, or each later read would fail."""
        super().commit(lambda: once(plan()))

    def flush(self) -> None:
        if self.writes:
            self.read(lambda: None)

    def read(self, function: Callable[[], Result]) -> Result:
        return uninterrupted(self._carry_settings(functools.partial(self._read_alone, function)))

    def _read_alone(self, function: Callable[[], Result]) -> Result:
        with self._busy:
            super().flush()
            return function()
