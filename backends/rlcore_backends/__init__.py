"""One small adapter per array library. Private: import `rlcore` instead.

An adapter supplies what the Array API lacks, and one generic way to launch any kernel. It is
loaded only after its library has been imported or asked for.
"""

from . import trees
from ._base import Array, Backend, DType, Shape
from ._nodes import tree_node
from ._numpy import HOST
from ._primitive import FirstOrder, Primitive, primitive
from ._report import report, runs_as_kernel, with_kernels
from ._select import (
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
