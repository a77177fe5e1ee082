"""Opening a saved buffer."""

import os
from typing import Any

from ._buffer import ReplayBuffer, open_saved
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

    def new(name: str, prioritized: bool) -> ReplayBuffer:
        return object.__new__(PrioritizedReplayBuffer if prioritized else ReplayBuffer)

    where = {"backend": backend, "device": device, "sample_device": sample_device}
    return open_saved(path, new, **where, directory=directory)
