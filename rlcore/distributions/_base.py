"""What all distributions share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

from rlcore_backends import Array, Backend, imported

from .. import _checks
from .._array_ops import ArrayT


class Distribution(Generic[ArrayT]):
    """A batch of distributions, whose attributes are arrays, None or the `_CONSTANTS`."""

    _CONSTANTS: ClassVar[tuple[str, ...]] = ("_dtype",)
    _dtype: str  # of the parameters as they were given

    def _record_dtype(self, be: Backend, *parameters: Any) -> None:
        if be.enters_compilers:  # loading a framework's adapter registers this class as a pytree
            imported()
        self._dtype = be.dtype_name(_checks.result_dtype(be, *parameters))

    def _in_given_dtype(self, be: Backend, x: Array) -> Array:
        return be.asarray(x, be.dtype(self._dtype))

    def _flatten(self) -> tuple[list[Array], Any]:
        fields = self.__dict__
        names = tuple(
            k for k in sorted(fields) if k not in self._CONSTANTS and fields[k] is not None
        )
        constants = tuple((k, fields[k]) for k in sorted(fields) if k not in names)
        return [fields[name] for name in names], (names, constants)

    @classmethod
    def _unflatten(cls, static: Any, arrays: Sequence[Array]) -> Self:
        names, constants = static
        self = object.__new__(cls)
        for name, value in (*zip(names, arrays, strict=True), *constants):
            setattr(self, name, value)
        return self
