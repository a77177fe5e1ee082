"""Worker threads for kernels that release the GIL.

numba's own thread layers are no option: one kills forked DataLoader workers, and the other aborts
when two threads call at once.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Waking a worker costs tens of microseconds, so each must get at least this much to do.
_NANOSECONDS_PER_THREAD = 150_000
# Padding makes some stretches nearly free. Handing out several per thread evens that out.
_CHUNKS_PER_THREAD = 24
_MAX_THREADS = 256
_SUBNORMAL = 5e-324  # twice this is 0 on a thread that flushes subnormal numbers to zero


def thread_count() -> int:
    """Return `RLCORE_NUM_THREADS`, or else the number of cores that this process may use."""
    setting = os.environ.get("RLCORE_NUM_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return min(int(setting), _MAX_THREADS)
    if setting:
        message = f"RLCORE_NUM_THREADS must be a positive integer, got {setting!r}; using all cores"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


@functools.cache
def _pool(flushes_to_zero: bool) -> ThreadPoolExecutor:
    """Return the workers for callers that flush subnormal numbers to zero, or for the others.

    XLA's threads flush them, and a new thread inherits that from the thread that starts it. With a
    single pool, a result would depend on which caller had happened to start each worker.
    """
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="rlcore")  # started on demand


def in_parallel(loop: Callable[..., None], items: int, nanoseconds: float, *args: Any) -> None:
    """Call ``loop(start, stop, *args)`` over ``range(items)``, on threads if the work repays it.

    `nanoseconds` is a rough cost of one item. Items must be independent, which also makes the
    result the same for any number of threads.
    """
    worthwhile = 1
    if items * nanoseconds >= 2 * _NANOSECONDS_PER_THREAD:
        worthwhile = min(items, int(items * nanoseconds) // _NANOSECONDS_PER_THREAD)
    if worthwhile == 1 or (threads := min(worthwhile, thread_count())) == 1:
        loop(0, items, *args)
        return
    step = -(-items // min(worthwhile, threads * _CHUNKS_PER_THREAD))
    starts = iter(range(0, items, step))

    def drain() -> None:
        for start in starts:
            loop(start, min(start + step, items), *args)

    def help_out(job: Future[None]) -> None:
        if job.set_running_or_notify_cancel():
            try:
                drain()
                job.set_result(None)
            except BaseException as error:  # or the caller would wait for ever
                job.set_exception(error)

    # The futures are made here, since a pool that raises for want of a thread still keeps the job.
    helpers: list[Future[None]] = [Future() for _ in range(threads - 1)]
    with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is shutting down
        for helper in helpers:
            _pool(_SUBNORMAL * 2 == 0).submit(help_out, helper)
    try:
        drain()
    finally:
        # The arrays belong to the caller, so no helper may outlive this call.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
