"""Replacing a file in one step."""

import contextlib
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

if sys.platform != "win32":  # there, a file that is open cannot be removed in any case
    import fcntl


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a file or folder, until the block or the process ends.

    Yield True if `wait` is False and another holds the lock. Without file locks, yield False.
    """
    with contextlib.ExitStack() as stack:
        taken = False
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                except BlockingIOError:
                    taken = True
                else:
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # for a forked child too
        yield taken


def _remove_killed_saves(path: Path) -> None:
    """Remove the partial files for `path`, except those that a running save has locked."""
    for partial in path.parent.glob(f"{glob.escape(path.name)}.????????.partial"):
        with contextlib.suppress(OSError), locked(partial, wait=False) as running:
            if not running:
                partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _remove_killed_saves(path)
        with contextlib.ExitStack() as stack:
            while True:
                file = stack.enter_context(open(partial, "xb"))
                stack.enter_context(locked(partial))
                if partial.exists():  # or another save removed it before it was locked
                    break
            if path.is_file():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(partial, path)
    except OSError as error:
        message = f"cannot save the buffer ({error.strerror}); any earlier file is unchanged"
        raise OSError(error.errno, message, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # not every system can sync a directory
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
