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
    """Open a saved buffer, on any backend.

    The steps, priorities, options, schedule of beta and random stream all come back. Loading
    streams, with no second copy of the buffer in memory, and executes nothing from the file. So a
    named tuple comes back with its field names but not its class. JAX without x64 loads float64
    as float32. A file that is cut short, corrupt, inconsistent or of a newer format raises a
    `ValueError`.

    An episode that was running at the save still is. If the environment starts afresh, call
    `end_episode` before adding steps.

    Parameters
    ----------
    path : path
        A file that `save` wrote.
    backend : str or Array API module, default None
        The library whose arrays the buffer returns. By default, the current one.
    device : str or device, default None
        Where the steps are kept. By default, on the current device.
    sample_device : str or device, default None
        Where batches go, if not to `device`.
    directory : path, default None
        Keep the steps in memory-mapped scratch files in this directory.

    Returns
    -------
    buffer : ReplayBuffer or PrioritizedReplayBuffer
        Whichever was saved. It goes on to draw the batches that the saved buffer would have drawn.

    Examples
    --------
    >>> import tempfile
    >>> buffer = rlcore.replay.ReplayBuffer(100, rng=0)
    >>> buffer.add_episode(np.arange(11), np.zeros(10), 1.0, terminated=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     buffer.save(f"{folder}/buffer.zip")
    ...     resumed = rlcore.replay.load(f"{folder}/buffer.zip")
    >>> resumed.sample(5).obs.tolist() == buffer.sample(5).obs.tolist()
    True
    """

    def new(name: str, prioritized: bool) -> ReplayBuffer:
        return object.__new__(PrioritizedReplayBuffer if prioritized else ReplayBuffer)

    where = {"backend": backend, "device": device, "sample_device": sample_device}
    return open_saved(path, new, **where, directory=directory)
