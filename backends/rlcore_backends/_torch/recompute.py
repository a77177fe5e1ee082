"""Gradient checkpointing: the backward pass runs a function again, so nothing need be saved."""

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .._types import Array, Arrays
from .private import in_func_or_forward_mode

# Each call frees large temporary tensors and keeps a few small autograd nodes. glibc's malloc puts
# those nodes in the freed blocks, which are then too small for the next call's tensors. So memory
# would grow with every call, unless `malloc_trim` returns the free pages to the system.
_CALLS_BETWEEN_TRIMS = 12
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def autocast_with(device: str, **changes: bool) -> Any:
    """Return a context that changes the settings of autocast, if it is on."""
    if device == "meta" or not torch.is_autocast_enabled(device):
        return contextlib.nullcontext()
    return torch.autocast(device, torch.get_autocast_dtype(device), **changes)


def recomputed(function: Callable[..., Arrays], device: str) -> Callable[..., Arrays]:
    """Return `function` with checkpointing, for tensors on a `device` such as "cpu"."""
    if in_func_or_forward_mode():  # torch.func cannot checkpoint
        return function
    calls = itertools.count(1)

    def with_heap_trims(*arrays: Array) -> Arrays:
        if _trim_heap and next(calls) % _CALLS_BETWEEN_TRIMS == 0:
            _trim_heap(0)
        return function(*arrays)

    def run(*arrays: Array) -> Arrays:
        uses_malloc = device == "cpu" and not torch.compiler.is_compiling()
        # Autocast's cache would give all calls the same half-precision copy of a weight, and their
        # gradients would then be summed in half precision.
        with autocast_with(device, cache_enabled=False):
            chosen = with_heap_trims if uses_malloc else function
            return checkpoint(chosen, *arrays, use_reentrant=False)

    return run
