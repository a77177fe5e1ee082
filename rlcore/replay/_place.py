"""Where an object keeps its arrays, and where it hands them out."""

import importlib
from typing import Any

from rlcore_backends import HOST, Array, Backend, choose, host, kernels_enabled

from ._fields import apply, leaves


class Place:
    """A backend and device for storage, and a device for results.

    A library whose arrays can wrap host memory for free leaves the storage to NumPy, whose calls
    cost a fraction of its own. Steps are checked and staged in NumPy too, unless they come from the
    storage's own GPU. So this class, alone in `rlcore`, asks whether a backend is NumPy.
    """

    def __init__(
        self, backend: Any, device: Any, result_device: Any = None, *, on_host: bool = False
    ) -> None:
        self._asked = choose(backend, device)
        self.results = self._asked
        if result_device is not None:
            try:
                self.results = self._asked.on(self._asked.find_device(result_device), True)
            except ValueError as error:
                raise ValueError(f"sample_device is not usable: {error}") from None
        if on_host and device is not None and self._asked.platform != "cpu":
            raise ValueError(
                f"directory keeps steps on the host, got device={device!r}; use sample_device"
            )
        self._on_host = on_host or self._asked.wraps_host_memory
        self._hands_over = (
            not self.is_numpy(self.results) if self._on_host else result_device is not None
        )
        self.remote = not self._on_host and self._asked.platform not in ("cpu", None)

    @staticmethod
    def is_numpy(be: Backend) -> bool:
        """Say whether the arrays of `be` are NumPy's, which replay can read and stage directly."""
        return be.xp is HOST.xp

    @property
    def storage(self) -> Backend:
        """The storage's backend, with the calling thread's kernel setting."""
        return host() if self._on_host else self._asked.on(self._asked.device, kernels_enabled())

    def reader(self, *trees: Any) -> Backend:
        """Return the backend on which to check input: NumPy, unless it is on the storage's GPU."""
        if self.remote and any(map(self._asked.owns, leaves(trees))):
            return self.storage
        return HOST

    def store(self, be: Backend, reader: Backend, tree: Any) -> Any:
        """Return what `reader` checked as operands of `be`, the storage's backend."""
        return tree if self.is_numpy(reader) == self.is_numpy(be) else apply(be.operand, tree)

    def hand_out(self, tree: Any) -> Any:
        if not self._hands_over:
            return tree
        convert = self.results.adopt if self._on_host else self.results.move
        return apply(convert, tree)

    def arguments(self) -> dict[str, Any]:
        """Return this place as plain data, for `revive`."""
        asked, results = self._asked, self.results
        devices = [
            None if be.device is None or not be.platform else str(be.device)
            for be in (asked, results)
        ]
        return {
            "backend": asked.name if asked.platform else (asked.name,),
            "device": devices[0],
            "sample_device": None if results is asked else devices[1],
        }


def revive(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of a constructor. A library without an adapter goes by its module."""
    name: Array = arguments["backend"]
    return {
        **arguments,
        "backend": name if isinstance(name, str) else importlib.import_module(*name),
    }
