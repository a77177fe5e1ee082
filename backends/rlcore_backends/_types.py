"""Names for the types that all adapters share."""

from collections.abc import Sequence
from typing import Any

Array = Any
DType = Any
Shape = tuple[int, ...]
Arrays = tuple[Array, ...]
#: Keyword arguments that are constants, not arrays.
Options = dict[str, Any]
#: The shape and dtype of each of several arrays.
Specs = Sequence[tuple[Shape, DType]]

DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
)  # fmt: skip
