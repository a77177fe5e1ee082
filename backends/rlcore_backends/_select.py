"""Which backend a call runs on."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._base import Array, Backend, read_numbers
from ._numpy import HOST

INSTALL = {
    "numpy": "pip install numpy",
    "torch": "pip install torch",
    "jax": "pip install jax",
    "cupy": "pip install cupy-cuda12x (or cupy-cuda13x)",
}
_SWITCH = {"": True, "1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_HOSTS = {True: HOST, False: HOST.on(None, kernels=False)}


class _Settings(threading.local):
    # torch.compile can trace neither a ContextVar nor class-level defaults.
    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.kernels: bool | None = None


_settings = _Settings()
_frameworks: dict[str, Backend] = {}
_adapters: dict[type, Backend | None] = {
    **dict.fromkeys((bool, int, float, list, tuple, dict, type(None))),
}


def _load(name: str) -> Backend:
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
    if type(x) in _adapters:
        return _adapters[type(x)]
    adapter = _identify(x)
    if adapter is not None and not adapter.is_tracing():  # a compiler would record the write
        _adapters[type(x)] = adapter
    return adapter


def kernels_enabled() -> bool:
    if _settings.kernels is not None:
        return _settings.kernels
    setting = os.environ.get("RLCORE_KERNELS", "").strip().lower()
    if setting not in _SWITCH:
        raise ValueError(f"RLCORE_KERNELS must be 0 or 1, got {setting!r}; unset it for kernels")
    return _SWITCH[setting]


def host() -> Backend:
    """Return NumPy with this thread's kernel setting."""
    return _HOSTS[kernels_enabled()]


def _named(name: Any, device: Any, source: str) -> Backend:
    if hasattr(name, "__array_namespace_info__"):
        adapter = adapter_of(name.zeros(())) or HOST
    elif not isinstance(name, str) or name.strip().lower() not in INSTALL:
        raise ValueError(f"{source} must be one of {', '.join(INSTALL)}, got {name!r}")
    else:
        name = name.strip().lower()
        try:
            adapter = _load(name)
        except ImportError as error:
            raise ValueError(
                f"{source} is {name}, which cannot be imported ({error}); run `{INSTALL[name]}`"
            ) from error
    return adapter.on(adapter.find_device(device), kernels_enabled())


def current() -> Backend:
    """Return the backend of calls in which no array decides."""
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
    """Return the backend of the arrays among `values`. NumPy's yield to any other library's."""
    owner, device, on_host = None, None, False
    for value in values:
        adapter = None if value is None else adapter_of(value)
        if adapter is HOST:
            on_host = True
        elif adapter is not None:
            if owner is not None and adapter.xp is not owner.xp:
                raise TypeError(
                    f"arrays must come from one library, got {owner.name} and {adapter.name}; "
                    "convert with rlcore.asarray"
                )
            if owner is None or isinstance(adapter, type(owner)):  # a subclass knows better
                owner = adapter
            place = adapter.device_of(value)
            if device is None:
                device = place
            elif place is not None and place != device:
                raise ValueError(
                    f"arrays must be on one device, got {device} and {place}; "
                    "move them with rlcore.asarray"
                )
    if owner is not None:
        return owner.on(device, kernels_enabled())
    if not on_host:
        return current()
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():  # NumPy arrays are tensors here
        return _load("torch").on(torch.device("cpu"), kernels_enabled())
    return host()


def to_host(x: Any) -> Array:
    """Return any array, list or scalar as a NumPy array."""
    adapter = adapter_of(x)
    return read_numbers(x) if adapter is None or adapter is HOST else adapter.to_host(x)


def is_host_data(x: Any) -> bool:
    """Say whether every backend's `asarray` takes `x`, as it does lists and NumPy arrays."""
    adapter = adapter_of(x)
    return adapter is None or adapter is HOST


def imported() -> list[Backend]:
    """Return the adapters of the frameworks that the program has imported."""
    return [_load(name) for name in ("torch", "jax") if sys.modules.get(name) is not None]


def is_tracing() -> bool:
    """Say whether any framework is compiling or vectorising the calling code."""
    for name in ("torch", "jax"):
        if sys.modules.get(name) is not None:
            adapter = _frameworks.get(name) or _load(name)
            if adapter.is_tracing():
                return True
            _frameworks[name] = adapter
    return False


@contextlib.contextmanager
def use_backend(name: Any, device: Any = None) -> Iterator[None]:
    """Choose this thread's backend for calls in which no array decides.

    Parameters
    ----------
    name
        "numpy", "torch", "jax" or "cupy", or the namespace of any other Array API library.
    device
        Where new arrays go, such as "cuda:1". By default, where the library puts them.
    """
    previous, _settings.backend = _settings.backend, _named(name, device, "backend")
    try:
        yield
    finally:
        _settings.backend = previous


@contextlib.contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """Turn this thread's kernels on or off. Without them, everything runs as Array API code."""
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    previous, _settings.kernels = _settings.kernels, bool(enabled)
    try:
        yield
    finally:
        _settings.kernels = previous
