"""What all distributions share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np

from rlcore_backends import Array, Backend, adapter_of, imported, tree_node, trees

from .. import _checks
from .._array_ops import ArrayT


def _is_array(x: Any) -> bool:
    """A NumPy scalar, such as the `n` of a Gymnasium space, counts as a number instead."""
    return adapter_of(x) is not None and not isinstance(x, np.generic)


def _holds_arrays(value: Any) -> bool:
    return _is_array(value) or any(
        _is_array(leaf) or isinstance(leaf, Distribution)
        for leaf in trees.leaves(value, is_leaf=lambda x: isinstance(x, Distribution))
    )


def _snapshot(constant: Any) -> Any:
    """Copy lists, dicts and sets, so that changing one in place cannot alter a compiler's cache."""
    if type(constant) in (list, tuple, set):
        return type(constant)([_snapshot(x) for x in constant])
    if type(constant) is dict:
        return {key: _snapshot(x) for key, x in constant.items()}
    return constant


class Distribution(Generic[ArrayT]):
    """A batch of distributions, and a pytree node.

    The attributes that hold arrays are its children. All others are constants to a compiler.

    A user's subclass is registered with its first instance, not when it is defined. A class can be
    registered only once, so that would break the user's own `register_pytree_node_class`.
    """

    _dtype: str  # of the parameters as they were given
    # The attributes that `_flatten` need not inspect. `_unflatten` records all children on the
    # instance, since frameworks put placeholders, such as None or an axis, in place of the arrays.
    _constant_names: ClassVar[tuple[str, ...]] = ("_dtype",)
    _child_names: tuple[str, ...] = ()

    def _set_up(self, be: Backend, *parameters: Any) -> None:
        """Register the class, and record the parameters' dtype. Every `__init__` calls this."""
        tree_node(type(self))
        if be.enters_compilers:  # a framework learns of tree nodes only when its adapter loads
            imported()
        self._dtype = be.dtype_name(_checks.result_dtype(be, *parameters))

    def __setstate__(self, state: Any) -> None:
        """Unpickle as usual, and register the class, since no `__init__` may have run here."""
        tree_node(type(self))
        imported()
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        self.__dict__.update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)

    def _in_given_dtype(self, be: Backend, x: Array) -> Array:
        return be.asarray(x, be.dtype(self._dtype))

    def _flatten(self) -> tuple[list[Any], Any]:
        attributes = self.__dict__
        names, children, constants = [], [], []
        for name in sorted(attributes):
            value = attributes[name]
            if name in self._child_names:
                names.append(name)
                children.append(value)
            elif value is None or name in self._constant_names:
                constants.append((name, value))
            elif name == "_child_names":
                continue
            elif _holds_arrays(value):
                names.append(name)
                children.append(value)
            else:
                constants.append((name, _snapshot(value)))
        return children, (tuple(names), tuple(constants))

    @classmethod
    def _unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        names, constants = static
        self = object.__new__(cls)
        self._child_names = names
        for name, child in zip(names, children, strict=True):
            setattr(self, name, child)
        for name, constant in constants:
            setattr(self, name, constant if name in cls._constant_names else _snapshot(constant))
        return self
