"""Allocating an empty ring, after checking that there is room for it."""

import contextlib
import functools
import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from rlcore_backends import Array, Backend, DType, Shape, trees

from .._primitives.tree import new_tree, with_highest
from .ring.options import Options
from .ring.state import State, Step, slot_fields

_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BYTES_OF_BOOKKEEPING = 13  # for each slot: an id and a leaf of each tree


def _memory_limit() -> float:
    """Return the machine's or container's memory. NumPy would allocate more, and die later."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _LIMIT_FILES:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def bytes_of(fields: Step) -> int:
    return sum(
        math.prod(field.shape)
        * (2 if field.dtype == "bfloat16" else np.dtype(field.dtype).itemsize)
        for field in trees.leaves(fields)
    )


def _mapped(directory: Path, shape: Shape, dtype: DType) -> Array:
    """Return zeros in a file that has no name, and so vanishes with them or with the process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size == 0:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a mapped write to a full disk would kill the process
            os.posix_fallocate(file.fileno(), 0, size)
        memory = mmap.mmap(file.fileno(), size)
    if hasattr(mmap, "MADV_RANDOM"):  # reading ahead of a sampled row only evicts others
        memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, dtype).reshape(shape)


def allocate(be: Backend, options: Options, fields: Step, directory: Path | None = None) -> State:
    """Return an empty state, with its steps in `directory` if there is one."""
    fields = slot_fields(options, fields)
    needed = (bytes_of(fields) + _BYTES_OF_BOOKKEEPING) * options.slots
    if directory is not None:
        room, place = float(shutil.disk_usage(directory).free), f"free in {directory}"
    else:
        room, place = _memory_limit() if be.platform == "cpu" else math.inf, "of memory"
    problem = f"capacity {options.capacity} needs {needed / 1e9:,.1f} GB for steps like this one"
    advice = "lower it, share frames with dedup or frame_stack, or pass a roomy directory"
    if needed > room:
        raise ValueError(f"{problem}, but there are {room / 1e9:,.1f} GB {place}; {advice}")

    xp, rows, envs = be.xp, options.slots + 1, (options.envs,)
    zeros = functools.partial(_mapped, directory) if directory else be.zeros
    try:
        return State(
            steps=trees.map(lambda f: zeros((rows, *f.shape), be.dtype(f.dtype)), fields),
            ids=be.full((rows,), -1, xp.int32),
            cursor=be.full(envs, 0, xp.int32),
            sizes=be.full(envs, 0, xp.int32),
            running=be.full(envs, False, xp.bool),
            resetting=be.full(envs, False, xp.bool),
            tree=with_highest(be, new_tree(be, options.slots), 1.0) if options.has_tree else None,
            least=new_tree(be, options.slots) if options.has_minima else None,
            rejected=be.full((), 0, xp.int32),
        )
    except (MemoryError, OSError, RuntimeError) as error:
        raise ValueError(f"{problem}, which cannot be allocated ({error}); {advice}") from error
