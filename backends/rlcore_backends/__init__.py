"""One small adapter per array library. Private: import `rlcore` instead.

An adapter supplies what the Array API lacks, and one generic way to launch any kernel. It is
loaded only after its library has been imported or asked for.
"""

from ._base import Array, Backend, DType, Shape
from ._nodes import open_node, tree_node
from ._numpy import HOST
from ._primitive import FirstOrder, Primitive, primitive
from ._report import report, runs_as_kernel, with_kernels
from ._select import (
    adapter_of,
    choose,
    current,
    host,
    imported,
    is_guest,
    kernels_enabled,
    resolve,
    staging,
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
    "is_guest",
    "kernels_enabled",
    "open_node",
    "primitive",
    "report",
    "resolve",
    "runs_as_kernel",
    "staging",
    "to_host",
    "tree_node",
    "use_backend",
    "use_kernels",
    "with_kernels",
]
