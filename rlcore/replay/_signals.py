"""Holding back Ctrl-C and termination handlers while a buffer is between two whole states.

A handler that raises, or that saves a checkpoint, would otherwise see a write half done.
"""

import signal
import threading
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class SignalsHeld:
    """A context in which Python's handlers wait. They run when it ends."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # where all handlers run
            for number in _SIGNALS:
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._caught.__setitem__)

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number, frame in self._caught.items():
            self._handlers[number](number, frame)
