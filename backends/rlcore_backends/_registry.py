"""Finding the adapter of an array or a library's name, and the backend that a call runs on."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._base import Backend
from ._host_data import read_host_data
from ._numpy import HOST
from ._types import Array

#: The libraries that have an adapter.
INSTALL_COMMANDS = {
    "numpy": "pip install numpy",
    "torch": "pip install torch",
    "jax": "pip install jax",
    "cupy": "pip install cupy-cuda12x (or cupy-cuda13x)",
}
_ON_OFF = {"": True, "1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_KERNELS_KEY = b"RLCORE_KERNELS" if os.supports_bytes_environ else "RLCORE_KERNELS"
_NUMPY_BY_KERNEL_SETTING = {True: HOST, False: HOST.on(None, kernels=False)}


class _Settings(threading.local):
    """What `use_backend` and `use_kernels` have set in this thread."""

    # This is no ContextVar, and has no class-level defaults, as torch.compile can trace neither.
    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.kernels: bool | None = None


_settings = _Settings()
_adapters_by_name: dict[str, Backend] = {}
# None stands for a type that is not an array.
_adapters_by_type: dict[type, Backend | None] = dict.fromkeys(
    (bool, int, float, list, tuple, dict, type(None))
)


def _load(name: str) -> Backend:
    """Import the adapter of a library, and with it the library itself."""
    # These are import statements because torch.compile cannot trace importlib.
    if name == "torch":
        from ._torch import ADAPTER as TORCH

        return TORCH
    if name == "jax":
        from ._jax import ADAPTER as JAX

        return JAX
    if name == "cupy":
        from ._cupy import ADAPTER as CUPY

        return CUPY
    return HOST


def _identify(x: Any) -> Backend | None:
    """Find the adapter for a new type. Only a library that is already imported can own `x`."""
    if sys.modules.get("torch") is not None and _load("torch").owns(x):
        return _load("torch").for_array(x)
    if isinstance(x, np.generic):
        return HOST
    for name in ("jax", "cupy"):
        if sys.modules.get(name) is not None and _load(name).owns(x):
            return _load(name)
    return Backend(x.__array_namespace__()) if hasattr(type(x), "__array_namespace__") else None


def adapter_of(x: Any) -> Backend | None:
    """Return the adapter of the library that `x` belongs to, or None if `x` is no array."""
    if isinstance(x, np.ndarray):  # torch.compile cannot take the type of its NumPy stand-ins
        return HOST
    if type(x) in _adapters_by_type:
        return _adapters_by_type[type(x)]
    adapter = _identify(x)
    if adapter is not None and not adapter.is_tracing():  # a compiler would trace this write too
        _adapters_by_type[type(x)] = adapter
    return adapter


def kernels_enabled() -> bool:
    """Return this thread's kernel setting: that of `use_kernels`, or else `RLCORE_KERNELS`."""
    if _settings.kernels is not None:
        return _settings.kernels
    # For a variable that is not set, `os.environ` raises and catches two errors, which would be a
    # tenth of a small call. So the dict behind it is asked first.
    if _KERNELS_KEY not in getattr(os.environ, "_data", (_KERNELS_KEY,)):
        return True
    setting = os.environ.get("RLCORE_KERNELS", "").strip().lower()
    if setting not in _ON_OFF:
        raise ValueError(f"RLCORE_KERNELS must be 0 or 1, got {setting!r}; unset it for kernels")
    return _ON_OFF[setting]


def host() -> Backend:
    """Return the NumPy backend with this thread's kernel setting."""
    return _NUMPY_BY_KERNEL_SETTING[kernels_enabled()]


def _named(name: Any, device: Any, source: str) -> Backend:
    """Return the backend for a library's name or namespace. Errors call that `source`."""
    if hasattr(name, "__array_namespace_info__"):
        adapter = adapter_of(name.zeros(())) or HOST
    elif not isinstance(name, str) or name.strip().lower() not in INSTALL_COMMANDS:
        raise ValueError(f"{source} must be one of {', '.join(INSTALL_COMMANDS)}, got {name!r}")
    else:
        name = name.strip().lower()
        try:
            adapter = _load(name)
        except ImportError as error:
            raise ValueError(
                f"{source} is {name}, which cannot be imported ({error}); "
                f"run `{INSTALL_COMMANDS[name]}`"
            ) from error
    return adapter.on(adapter.find_device(device), kernels_enabled())


def current() -> Backend:
    """Return the default backend, which serves calls that are given no array."""
    if _settings.backend is not None:
        return _settings.backend.on(_settings.backend.device, kernels_enabled())
    name = os.environ.get("RLCORE_BACKEND", "").strip() or "numpy"
    device = os.environ.get("RLCORE_DEVICE", "").strip().lower() or None
    return _named(name, device, "RLCORE_BACKEND")


def choose(backend: Any, device: Any) -> Backend:
    """Return the backend that a call's `backend` and `device` arguments ask for."""
    if backend is not None:
        return _named(backend, device, "backend")
    be = current()
    return be if device is None else be.on(be.find_device(device), be.kernels)


def resolve(*values: Any) -> Backend:
    """Return the backend for a call with these arguments.

    That is the library and device of the arrays among `values`. NumPy arrays count only if there
    are no others, since every backend accepts them. With no arrays at all, it is `current()`.
    """
    owner: Any = None
    owned_type, device, has_numpy = None, None, False
    for value in values:
        if value is None:
            continue
        if isinstance(value, np.ndarray):
            has_numpy = True
            continue
        if type(value) is not owned_type:  # most arrays of a call have one type
            adapter = adapter_of(value)
            if adapter is None or adapter is HOST:
                has_numpy = has_numpy or adapter is HOST
                continue
            if owner is not None and adapter.xp is not owner.xp:
                raise TypeError(
                    f"arrays must come from one library, got {owner.name} and {adapter.name}; "
                    "convert with rlcore.asarray"
                )
            # The special adapter of an array subclass takes over from the library's general one.
            if owner is None or isinstance(adapter, type(owner)):
                owner = adapter
            owned_type = type(value)
        value_device = owner.device_of(value)
        if device is None:
            device = value_device
        elif value_device is not None and value_device != device:
            raise ValueError(
                f"arrays must be on one device, got {device} and {value_device}; "
                "move them with rlcore.asarray"
            )
    if owner is not None:
        return owner.on(device, kernels_enabled())
    if not has_numpy:
        return current()
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        # torch.compile traces NumPy arrays as CPU tensors.
        return _load("torch").on(torch.device("cpu"), kernels_enabled())
    return host()


def to_host(x: Any) -> Array:
    """Return any array, list or scalar as a NumPy array."""
    adapter = adapter_of(x)
    return read_host_data(x) if adapter is None or adapter is HOST else adapter.to_host(x)


def is_host_data(x: Any) -> bool:
    """Say whether `x` is no framework's array, so that every backend's `asarray` may take it."""
    adapter = adapter_of(x)
    return adapter is None or adapter is HOST


def imported() -> list[Backend]:
    """Load and return the adapters of Torch and JAX, if the program has imported them."""
    return [_load(name) for name in ("torch", "jax") if sys.modules.get(name) is not None]


def is_tracing() -> bool:
    """Say whether any framework is compiling or vectorising the calling code."""
    for name in ("torch", "jax"):
        if sys.modules.get(name) is not None:
            adapter = _adapters_by_name.get(name) or _load(name)
            if adapter.is_tracing():
                return True
            _adapters_by_name[name] = adapter  # only now: a compiler would trace this write too
    return False


@contextlib.contextmanager
def use_backend(name: Any, device: Any = None) -> Iterator[None]:
    """Choose the library for calls whose arguments include no array, inside a `with` block.

    Such calls make a key or a replay buffer, or take only lists and numbers. A call with an array,
    even a NumPy array, follows that array instead. Outside any block, the environment variables
    `RLCORE_BACKEND` and `RLCORE_DEVICE` decide, and without them NumPy is used.

    The choice holds for the current thread only, and blocks may be nested. Without `with`, this
    call does nothing.

    Parameters
    ----------
    name : str or module
        "numpy", "torch", "jax" or "cupy", or the namespace of any other Array API library.
    device : str or device, default None
        Where new arrays go, such as "cuda:1". None leaves that to the library.

    Returns
    -------
    context : context manager
        It restores the previous choice on exit. It also works as a decorator.

    Raises
    ------
    ValueError
        On entering the block, if the library or the device is not available.

    Examples
    --------
    >>> with rlcore.use_backend("numpy"):  # with "torch", the key and the draw are tensors
    ...     rlcore.random.uniform(rlcore.random.key(0), 2).dtype
    dtype('float32')
    """
    previous, _settings.backend = _settings.backend, _named(name, device, "backend")
    try:
        yield
    finally:
        _settings.backend = previous


@contextlib.contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """Turn the compiled kernels on or off, inside a `with` block.

    Without kernels, every function takes its portable path, which is plain Array API code. Results
    agree up to rounding. That is usually slower, but waits for no kernel to compile, and lets
    `jax.export` serialise a function. Outside any block, kernels are on unless the environment
    variable `RLCORE_KERNELS` is 0.

    The setting holds for the current thread only, and blocks may be nested. `jax.jit` reads it
    while tracing, so a function that is already compiled keeps its setting.

    Parameters
    ----------
    enabled : bool
        Whether kernels may run.

    Returns
    -------
    context : context manager
        It restores the previous setting on exit. It also works as a decorator.

    Examples
    --------
    >>> with rlcore.use_kernels(False):
    ...     rlcore.describe()
    'numpy, portable path, as kernels are turned off (RLCORE_KERNELS or use_kernels)'
    """
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    previous, _settings.kernels = _settings.kernels, bool(enabled)
    try:
        yield
    finally:
        _settings.kernels = previous
