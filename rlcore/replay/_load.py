"""Opening a saved buffer."""

import os
from typing import Any

from .._replay import files
from ._buffer import ReplayBuffer
from ._prioritized import PrioritizedReplayBuffer


def load(
    path: str | os.PathLike[str],
    *,
    backend: Any = None,
    device: Any = None,
    sample_device: Any = None,
    directory: str | os.PathLike[str] | None = None,
) -> Any:
    """Return the buffer that `save` wrote, on any backend. It goes on to draw the same batches.

    The keywords are those of `ReplayBuffer`. A file that is cut, corrupt or of a newer format
    raises a `ValueError`. Nothing in a file is executed.
    """
    with open(path, "rb") as file:
        saved = files.SavedBuffer(file, os.fspath(path))
        buffer = object.__new__(PrioritizedReplayBuffer if saved.options.priority else ReplayBuffer)
        buffer._restore(
            saved,
            backend=backend,
            device=device,
            sample_device=sample_device,
            directory=directory,
        )
    return buffer
