"""One small adapter per array library. Private: import `rlcore` instead.

These words have one meaning throughout the package:

adapter
    The code for one library: a subclass of `Backend`, and one instance of it with no device. It
    supplies what the Array API lacks, and one generic way to launch any kernel. It is loaded only
    after its library has been imported or asked for.
backend
    An adapter together with the device and the kernel setting of one call, usually named `be`.
framework
    An array library other than NumPy.
host data
    A NumPy array, a list or a Python scalar. Every backend accepts it beside its own arrays.
primitive
    An array function with two implementations. Its *portable definition* is Array API code that
    runs anywhere. Its *kernel* is optional numba code from `rlcore_kernels`, which is faster.
tracing
    Running Python code once on stand-ins for arrays, as `jax.jit`, `torch.compile` and `vmap` do.
"""

from . import trees
from ._base import Backend
from ._nodes import tree_node
from ._numpy import HOST
from ._primitive import FirstOrder, Primitive, primitive
from ._registry import (
    adapter_of,
    choose,
    current,
    host,
    imported,
    is_host_data,
    is_tracing,
    kernels_enabled,
    resolve,
    to_host,
    use_backend,
    use_kernels,
)
from ._report import report, runs_as_kernel, with_kernels
from ._types import Array, DType, Shape

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "DType",
    "FirstOrder",
    "Primitive",
    "Shape",
    "adapter_of",
    "choose",
    "current",
    "host",
    "imported",
    "is_host_data",
    "is_tracing",
    "kernels_enabled",
    "primitive",
    "report",
    "resolve",
    "runs_as_kernel",
    "to_host",
    "tree_node",
    "trees",
    "use_backend",
    "use_kernels",
    "with_kernels",
]
