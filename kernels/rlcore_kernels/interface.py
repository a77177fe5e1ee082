"""What a kernel is given, and how it says that it cannot run."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

Kernel = Callable[..., None]


class View(NamedTuple):
    """An array in a GPU's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Stream(NamedTuple):
    """Where a CUDA kernel runs.

    Attributes
    ----------
    device
        The GPU's number.
    handle
        The address of the caller's stream. With None, the kernel only compiles.
    scratch
        Returns the address of so many bytes, which last until the kernel's work is done. A kernel
        asks at most once, for an amount that follows from shapes and options.
    """

    device: int
    handle: int | None
    scratch: Callable[[int], int]


class CompileError(Exception):
    """A kernel cannot be built here. The user has been warned, and the portable path should run."""


def warn_of_portable_path(reason: str) -> None:
    warnings.warn(f"rlcore takes its portable path, as {reason}", RuntimeWarning, stacklevel=3)
