"""What works on this machine."""

import importlib
from collections.abc import Iterator

import rlcore_kernels
from rlcore_kernels.threads import thread_count

from ._base import Backend
from ._select import INSTALL, choose, current


def _path(be: Backend) -> str:
    if not be.kernels:
        return "portable path, as kernels are turned off (RLCORE_KERNELS or use_kernels)"
    reason = rlcore_kernels.unavailable(be.platform) if be.platform else "no kernel reaches it"
    return f"portable path, as {reason}" if reason else f"{be.platform} kernels"


def _library(name: str) -> Iterator[str]:
    try:
        version = importlib.import_module(name).__version__
        be = choose(name, None)
        paths = [f"  {d}: {_path(be.on(be.find_device(d), be.kernels))}" for d in be.devices()]
    except Exception as error:  # a broken install or a missing driver can raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        yield f"{name}: not installed; run `{INSTALL[name]}`" if missing else f"{name}: {error}"
    else:
        yield f"{name} {version}"
        yield from paths


def report(everything: bool) -> str:
    """Describe the current backend in a line, or else every backend, device and kernel path."""
    be = current()
    summary = f"{be.name}{'' if be.device is None else f' on {be.device}'}, {_path(be)}"
    if not everything:
        return summary
    lines = [f"default: {summary}", f"kernel threads: {thread_count()}", ""]
    return "\n".join(lines + [line for name in INSTALL for line in _library(name)])
