"""How a write survives Ctrl-C, a signal handler that uses the buffer, and `fork`.

A write becomes visible in one step, by joining a list. Whoever reads first applies all the writes
in that list, in order. There are two ways to make that safe, and a class for each. Neither touches
the program's signal handlers.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .._threads import Result, after_fork, start_worker, uninterrupted

#: Changes the storage.
Apply = Callable[[], None]
#: Given the items of consecutive writes, works out their change, and changes nothing yet.
Plan = Callable[[list[Any]], Apply]
#: A plan, an item for it, and a list of results: how many writes were planned together, and their
#: `Apply`. A handler may plan the same write again, and then the first result counts.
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
        self._version = 0  # counts the changes to the storage
        self._unlock()
        after_fork(self, type(self)._unlock)

    def _unlock(self) -> None:
        self.lock, self._flushing = threading.RLock(), False

    def append(self, plan: Plan, item: Any) -> None:
        """Add a write that can wait, since `item` is a copy and planning it cannot be refused."""
        self.writes.append((plan, item, []))

    def defer(self, plan: Callable[[], Apply]) -> None:
        """Like `commit`, for a write that can wait for the next reader."""
        self.flush()
        self.writes.append((lambda _: plan(), None, []))

    def commit(self, plan: Callable[[], Apply]) -> None:
        """Apply a write now. If this raises, all of it has happened or none."""
        results: list[tuple[int, Apply]] = []
        self.flush()
        try:
            self.writes.append((lambda _: plan(), None, results))
            self.flush()
        except BaseException:
            results.append((1, lambda: None))  # cancels the write, unless it is planned already
            self.flush()  # before the caller can change the arrays that the write reads
            raise

    def waiting(self) -> int | None:
        """Count the appended writes that have not begun, or return None if there are others."""
        writes = self.writes[:1]
        return None if writes and (writes[0][1] is None or writes[0][2]) else len(self.writes)

    def forget_unplanned(self) -> None:
        results = self.writes[0][2] if self.writes else []
        del self.writes[results[0][0] if results else 0 :]

    def _plan(self, start: int) -> tuple[int, Apply]:
        plan, item, results = self.writes[start]
        if not results:
            items = [item]
            for next_plan, next_item, _ in self.writes[start + 1 :]:
                if next_plan is not plan:
                    break
                items.append(next_item)
            results.append((len(items), plan(items)))
        return results[0]

    def flush(self) -> None:
        """Apply all writes."""
        if not self.writes:
            return
        # A handler's flush leaves the writes in the list. The flush that it interrupted goes on
        # with an older write, and must then repeat the newer ones.
        in_handler, start = self._flushing, 0
        try:
            self._flushing = True
            while start < len(self.writes):
                count, apply = self._plan(start)
                self._version += 1
                apply()
                if in_handler:
                    start += count
                else:
                    del self.writes[:count]
            self._flushing = in_handler  # not in a `finally`, whose own line is unprotected
        except BaseException:
            self._flushing = in_handler
            raise

    def read(self, function: Callable[[], Result]) -> Result:
        """Return ``function()`` after all writes. It starts again if a handler writes meanwhile."""
        while True:
            self.flush()
            version = self._version
            result = function()
            if version == self._version:
                return result


class WorkerLog(WriteLog):
    """Writes that must happen once, as they donate arrays or send messages.

    They and all reads run where no handler can interrupt them. If the `Apply` of an appended write
    raises, it is called again, and must not repeat what it has done. `carry_settings` takes a
    function, and returns it with the calling thread's settings.
    """

    def __init__(self, carry_settings: Callable[[Any], Any] = lambda function: function) -> None:
        super().__init__()
        self._carry_settings = carry_settings
        start_worker()  # now, since a save at exit is too late to start a thread

    def _unlock(self) -> None:
        super()._unlock()
        self._busy = threading.RLock()  # the worker goes on when Ctrl-C makes its caller let go

    def commit(self, plan: Callable[[], Apply]) -> None:
        """Apply a write now. One that fails is dropped, or every later reader would fail too."""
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
