"""Containers that a framework's own tree utilities know, or should know."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
Node = tuple[Sequence[Any], Sequence[Any], Callable[[Sequence[Any]], Any]]

_classes: list[type] = []
_registries: list[Callable[[type], None]] = []


def tree_node(cls: Class) -> Class:
    """Let a class pass through compilers, each of which learns of it when its adapter loads.

    The class offers ``_flatten() -> (children, static)`` and ``_unflatten(static, children)``.
    """
    _classes.append(cls)
    for register in _registries:
        register(cls)
    return cls


def add_registry(register: Callable[[Any], None]) -> None:
    _registries.append(register)
    for cls in _classes:
        register(cls)


def open_node(node: Any) -> Node | None:
    """Return the keys, children and rebuilder of a container registered with JAX, or None."""
    if sys.modules.get("jax") is None:
        return None
    from ._jax import open_registered

    return open_registered(node)
