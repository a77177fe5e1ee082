"""Registering rlcore's own classes as pytree nodes, with each framework that is in use."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_classes: list[type] = []
_registrars: list[Callable[[type], None]] = []


def tree_node(cls: Class) -> Class:
    """Let instances of a class be arguments and results of compiled or transformed functions.

    The class is registered with each framework as soon as that framework's adapter is loaded. It
    must offer ``_flatten() -> (children, static)`` and ``_unflatten(static, children)``, where
    `static` holds the children's names, and the other attributes as pairs of a name and a value.
    """
    register_once(cls)
    return cls


def is_tree_node(cls: type) -> bool:
    return cls in _classes


def constants_by_name(node: Any) -> dict[str, Any]:
    """Return the attributes of an instance of a `tree_node` class that are not its children."""
    _, (_, constants) = node._flatten()
    return dict(constants)


def register_once(cls: type) -> None:
    if cls not in _classes:
        for register in _registrars:
            _register_unless_known(register, cls)
        _classes.append(cls)


def _register_unless_known(register: Callable[[type], None], cls: type) -> None:
    with contextlib.suppress(ValueError):  # the user has already registered the class
        register(cls)


def register_nodes_with(register: Callable[[Any], None]) -> None:
    """Call a framework's `register` on every `tree_node` class, now and as more are defined."""
    _registrars.append(register)
    for cls in _classes:
        _register_unless_known(register, cls)
