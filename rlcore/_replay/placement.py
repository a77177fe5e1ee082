"""Where a buffer keeps its arrays, and where it hands them out."""

import importlib
from collections.abc import Callable
from typing import Any

from rlcore_backends import HOST, Backend, choose, host, kernels_enabled, trees, use_kernels

from .fields import is_value
from .log import WorkerLog, WriteLog


class Placement:
    """A backend and device for storage, and a device for results.

    A library whose arrays can wrap host memory for free leaves the storage to NumPy, whose calls
    cost a fraction of its own. Input is checked in NumPy too, unless it comes from the storage's
    own GPU. So this class, alone in `rlcore`, asks whether a backend is NumPy.
    """

    def __init__(
        self, backend: Any, device: Any, sample_device: Any = None, *, on_host: bool = False
    ) -> None:
        self._requested = self.results = choose(backend, device)
        if sample_device is not None:
            try:
                self.results = self._requested.on(self._requested.find_device(sample_device), True)
            except ValueError as error:
                raise ValueError(f"sample_device is not usable: {error}") from None
        if on_host and device is not None and self._requested.platform != "cpu":
            raise ValueError(
                f"directory keeps steps on the host, got device={device!r}; use sample_device"
            )
        self._in_numpy = on_host or self._requested.wraps_host_memory
        self._converts_results = (
            not self.is_numpy(self.results) if self._in_numpy else sample_device is not None
        )
        self.on_accelerator = not self._in_numpy and self._requested.platform not in ("cpu", None)
        #: Whether each operation on the storage is a launch on a GPU, which a graph may capture.
        self.launches_eagerly = self._requested.platform == "cuda" and not (
            on_host or self._requested.compiles
        )

    @staticmethod
    def is_numpy(be: Backend) -> bool:
        return be.xp is HOST.xp

    @property
    def storage(self) -> Backend:
        """The storage's backend, with the calling thread's kernel setting."""
        return (
            host()
            if self._in_numpy
            else self._requested.on(self._requested.device, kernels_enabled())
        )

    def new_log(self) -> WriteLog:
        """Return the kind of log that makes writes to this storage safe to interrupt."""
        return WorkerLog(self._carry_settings) if self.storage.donates else WriteLog()

    def _carry_settings(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap `function` so that the worker thread runs it with the calling thread's settings."""
        return use_kernels(kernels_enabled())(self._requested.with_settings(function))

    def checker(self, *inputs: Any) -> Backend:
        """Return the backend to check `inputs` on: the storage's if any is on a GPU, or NumPy."""
        if self.on_accelerator and any(map(self._requested.owns, trees.leaves(inputs, is_value))):
            return self.storage
        return HOST

    def to_storage(self, be: Backend, checker: Backend, tree: Any) -> Any:
        """Return what `checker` has checked as operands of `be`, the storage's backend."""
        return tree if self.is_numpy(checker) == self.is_numpy(be) else trees.map(be.operand, tree)

    def to_results(self, tree: Any) -> Any:
        """Convert arrays just read from the storage to the library and device of results."""
        if not self._converts_results:
            return tree
        return trees.map(self.results.adopt if self._in_numpy else self.results.move, tree)

    def to_dict(self) -> dict[str, Any]:
        """Return this placement as plain data. A library without an adapter goes by its module."""

        def device_name(be: Backend) -> str | None:
            return None if be.device is None or not be.platform else str(be.device)

        requested = self._requested
        return {
            "backend": requested.name if requested.platform else (requested.name,),
            "device": device_name(requested),
            "sample_device": None if self.results is requested else device_name(self.results),
        }

    @staticmethod
    def keywords(saved: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of a buffer's constructor, given the result of `to_dict`."""
        name = saved["backend"]
        return {
            **saved,
            "backend": name if isinstance(name, str) else importlib.import_module(*name),
        }
