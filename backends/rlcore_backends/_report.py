"""Finding out which libraries, devices and kernels work on this machine."""

import contextlib
import importlib
import textwrap
from collections.abc import Iterator
from typing import Any

import rlcore_kernels
from rlcore_kernels.threads import thread_count

from ._base import Backend
from ._cuda import prepare
from ._primitive import Primitive
from ._registry import INSTALL_COMMANDS, choose, current
from ._types import Specs


def runs_as_kernel(be: Backend, primitive: Primitive, arrays: Specs, **options: int) -> bool:
    """Say whether a kernel will compute `primitive` on `arrays`, its inputs and then its outputs.

    Only compiling a CUDA kernel tells that, so this compiles it.
    """
    if be.why_no_kernels() or (kernel := primitive.kernel(be)) is None:
        return False
    return be.platform == "cpu" or prepare(be, primitive, kernel, arrays, options) is not None


def _one_line(text: object) -> str:
    return textwrap.shorten(str(text), 300, placeholder=" ...")


def _kernel_status(be: Backend) -> str:
    """Say whether `be` runs kernels, or else why it takes the portable path."""
    if reason := be.why_no_kernels():
        return f"portable path, as {_one_line(reason)}"
    platform = str(be.platform)
    try:
        rlcore_kernels.compile_one(platform, be.gpu_numbers()[0] if platform == "cuda" else 0)
    except rlcore_kernels.CompileError as error:
        return f"portable path, as {_one_line(error)}"
    except Exception as error:  # from numba, LLVM or the driver; calls would raise it too
        return f"no kernel compiles, so set RLCORE_KERNELS=0: {_one_line(error)}"
    if platform == "cuda" and (failures := rlcore_kernels.cuda_failures):
        first_reason = _one_line(next(iter(failures.values())))
        return f"cuda kernels, except for {', '.join(failures)}: {first_reason}"
    return f"{platform} kernels"


def _backend_per_device(name: str) -> list[tuple[Any, Backend]]:
    be = choose(name, None)
    return [(device, be.on(be.find_device(device), be.kernels)) for device in be.devices()]


def _describe_library(name: str) -> Iterator[str]:
    try:
        version = importlib.import_module(name).__version__
        statuses = [f"  {device}: {_kernel_status(be)}" for device, be in _backend_per_device(name)]
    except Exception as error:  # a broken install or a missing driver can raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        problem = f"not installed; run `{INSTALL_COMMANDS[name]}`" if missing else error
        yield f"{name}: {problem}"
    else:
        yield f"{name} {version}"
        yield from statuses


def with_kernels() -> list[Backend]:
    """Return a backend for each library and device whose kernels load here."""
    found = []
    for name in INSTALL_COMMANDS:
        with contextlib.suppress(Exception):  # `report` gives the cause
            found += [be.on(be.device, True) for _, be in _backend_per_device(name)]
    return [be for be in found if not be.why_no_kernels()]


def report(everything: bool) -> str:
    """Describe the current backend in a line, or else every backend, device and kernel path."""
    be = current()
    where = "" if be.device is None else f" on {be.device}"
    summary = f"{be.name}{where}, {_kernel_status(be)}"
    if not everything:
        return summary
    lines = [f"default: {summary}", f"kernel threads: {thread_count()}", ""]
    for name in INSTALL_COMMANDS:
        lines += _describe_library(name)
    return "\n".join(lines)
