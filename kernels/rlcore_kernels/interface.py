"""What a kernel is given, and how it says that it cannot run."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Kernel = Callable[..., None]
#: ``(stream, addresses)``: queues a plan's launches on the arrays at these addresses.
Queue = Callable[[int, list[int]], None]


class View(NamedTuple):
    """An array in a GPU's memory. Its address will be number `slot` of those in a call."""

    slot: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Launch(NamedTuple):
    """One run of a CUDA function. An argument is a `View`, a number, or a tuple of those."""

    function: Callable[..., None]
    blocks: int
    threads: int
    arguments: tuple[Any, ...]


class Plan:
    """The launches of a CUDA kernel, worked out once for all calls with the same shapes.

    Attributes
    ----------
    scratch_bytes
        The sizes of the temporary arrays that it needs. A call lists their addresses last.
    """

    def __init__(
        self, kernel: Kernel, arrays: Sequence[tuple[Any, str]], options: dict[str, Any]
    ) -> None:
        self.launches: list[Launch] = []
        self.scratch_bytes: list[int] = []
        self.slots = len(arrays)
        views = [View(slot, tuple(shape), dtype) for slot, (shape, dtype) in enumerate(arrays)]
        kernel(self, *views, **options)

    def scratch(self, size: int, dtype: str) -> View:
        """Ask for a temporary vector, which starts out as garbage."""
        self.scratch_bytes.append(size * np.dtype(dtype).itemsize)
        self.slots += 1
        return View(self.slots - 1, (size,), dtype)


class CompileError(Exception):
    """A kernel cannot be built here. The user has been warned, and the portable path should run."""


def warn_of_portable_path(reason: str) -> None:
    warnings.warn(f"rlcore takes its portable path, as {reason}", RuntimeWarning, stacklevel=3)
