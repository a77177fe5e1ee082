"""Containers that a framework's own tree utilities know, or should know."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_classes: list[type] = []
_registries: list[Callable[[type], None]] = []


def tree_node(cls: Class) -> Class:
    """Let a class pass through compilers, each of which learns of it when its adapter loads.

    The class offers ``_flatten() -> (children, static)`` and ``_unflatten(static, children)``.
    """
    _register_once(cls)
    return cls


def _register_once(cls: type) -> None:
    if cls not in _classes:
        for register in _registries:
            _register_unless_known(register, cls)
        _classes.append(cls)


# Torch's compiler cannot trace a registration. This is the mark of `assume_constant_result`, which
# makes it run the function instead, and needs no import of Torch.
_register_once._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _register_unless_known(register: Callable[[type], None], cls: type) -> None:
    with contextlib.suppress(ValueError):  # the user has registered it, and that stands
        register(cls)


def add_registry(register: Callable[[Any], None]) -> None:
    _registries.append(register)
    for cls in _classes:
        _register_unless_known(register, cls)
