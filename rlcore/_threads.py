"""Hooks around `fork`, and a worker thread for calls that no signal handler may interrupt."""

import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
Owner = TypeVar("Owner")

_Hooks = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]
_before_fork, _after_fork = _Hooks(), _Hooks()


def before_fork(owner: Owner, hook: Callable[[Owner], None]) -> None:
    """Call ``hook(owner)`` before each fork, for as long as `owner` lives."""
    _before_fork[owner] = hook


def after_fork(owner: Owner, hook: Callable[[Owner], None]) -> None:
    """Call ``hook(owner)`` in each forked child, for as long as `owner` lives.

    A child has none of its parent's other threads, so a lock that they held must be replaced.
    """
    _after_fork[owner] = hook


def _call_hooks(hooks: _Hooks) -> None:
    for reference in hooks.keyrefs():  # a snapshot, as other threads may be adding to them
        if (owner := reference()) is not None:
            hooks[owner](owner)


def _run_job(job: list[Callable[[], Any]], outcome: "queue.SimpleQueue[Any]") -> None:
    """Call the one function in `job`, and put its result or its error in `outcome`.

    It is popped from the list, so that its arguments are freed before the waiting caller resumes.
    """
    try:
        outcome.put((job.pop()(), None))
    except BaseException as error:
        outcome.put((None, error))


@functools.cache
def start_worker() -> "queue.SimpleQueue[Any]":
    """Start the thread behind `uninterrupted` if it is not running, and return its queue."""
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _run_job(*jobs.get())

    threading.Thread(target=serve, name="rlcore-worker", daemon=True).start()
    return jobs


def uninterrupted(function: Callable[[], Result]) -> Result:
    """Return ``function()``, called where no signal handler can run in the middle of it.

    Python runs handlers in the main thread only, so that thread hands the call to a worker and
    waits. Ctrl-C ends the wait but not the call.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return function()
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
    start_worker().put(([function], outcome))
    result, error = outcome.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # or this frame and the traceback would keep each other alive


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=start_worker.cache_clear)
    os.register_at_fork(
        before=functools.partial(_call_hooks, _before_fork),
        after_in_child=functools.partial(_call_hooks, _after_fork),
    )
