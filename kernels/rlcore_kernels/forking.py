"""Making `fork` wait for a thread that is loading or compiling kernels.

The child would otherwise inherit a lock, of Python's imports or of numba, that nobody releases.
"""

# These two modules have fork hooks that take locks which loading needs, so our hook must run before
# theirs. Hooks that are registered later run earlier, so the modules are imported first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from typing import Any

#: Held while numba and the kernels are imported.
loading = threading.RLock()
#: The locks that a fork waits for, in this order. Loading appends numba's compiler lock.
locks: list[Any] = [loading]


def _acquire() -> None:
    for lock in locks:
        lock.acquire()


def _release() -> None:
    for lock in reversed(locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
