"""Finding room for a buffer, before the system finds out that there is none."""

import contextlib
import functools
import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from rlcore_backends import Array, Backend, DType, Shape

from ._fields import leaves
from ._spec import Spec
from ._state import State, Step, new_state, stored_fields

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
    itemsizes = (2 if f.dtype == "bfloat16" else np.dtype(f.dtype).itemsize for f in leaves(fields))
    return sum(math.prod(f.shape) * size for f, size in zip(leaves(fields), itemsizes, strict=True))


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


def allocate(be: Backend, spec: Spec, fields: Step, directory: Path | None = None) -> State:
    """Return an empty state, with its steps in `directory` if there is one."""
    needed = (bytes_of(stored_fields(spec, fields)) + _BYTES_OF_BOOKKEEPING) * spec.slots
    if directory is not None:
        room, place = float(shutil.disk_usage(directory).free), f"free in {directory}"
    else:
        room, place = _memory_limit() if be.platform == "cpu" else math.inf, "of memory"
    problem = f"capacity {spec.capacity} needs {needed / 1e9:,.1f} GB for steps like this one"
    advice = "lower it, share frames with dedup or frame_stack, or pass a roomy directory"
    if needed > room:
        raise ValueError(f"{problem}, but there are {room / 1e9:,.1f} GB {place}; {advice}")
    try:
        return new_state(
            be, spec, fields, functools.partial(_mapped, directory) if directory else be.zeros
        )
    except (MemoryError, OSError, RuntimeError) as error:
        raise ValueError(f"{problem}, which cannot be allocated ({error}); {advice}") from error
