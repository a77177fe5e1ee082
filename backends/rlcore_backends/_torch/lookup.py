"""Finding the backend again from inside a compiled graph.

A graph can pass tensors, text and numbers to our code, but not a `Backend`. The code that a graph
calls is itself imported by the adapter, so the adapter registers here once it exists.
"""

from .._cuda import EagerCudaBackend
from .._types import Array

_adapter: EagerCudaBackend


def register_adapter(adapter: EagerCudaBackend) -> None:
    global _adapter
    _adapter = adapter


def backend_of(x: Array, kernels: bool = True) -> EagerCudaBackend:
    """Return the Torch backend for the device of `x`."""
    return _adapter.on(x.device, kernels)
