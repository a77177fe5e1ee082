"""Containers that a framework's own tree utilities know, or should know."""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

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
