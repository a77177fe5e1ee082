"""Decorators that run array code as one compiled program, on backends that compile."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rlcore_backends import Backend

Function = TypeVar("Function", bound=Callable[..., Any])


def fused(function: Function) -> Function:
    """Run ``function(be, *arrays, **static)`` as one compiled program, where `be` compiles.

    Positional arguments are arrays, trees of arrays or None. Keywords are hashable constants.
    """

    @functools.wraps(function)
    def run(be: Backend, *arrays: Any, **static: Any) -> Any:
        return be.run(function, arrays, static)

    return cast(Function, run)


def consuming(function: Function) -> Function:
    """Like `fused`, for a function whose result reuses (donates) the memory of its first array."""

    @functools.wraps(function)
    def update(be: Backend, *arrays: Any, **static: Any) -> Any:
        return be.update(function, arrays, static)

    return cast(Function, update)


def eager(function: Function) -> Function:
    """Like `fused`, but not compiled, for a function that checks values around a `fused` one.

    Small CPU tensors are then viewed as NumPy arrays once, for the checks and the arithmetic alike.
    """

    @functools.wraps(function)
    def run(be: Backend, *arguments: Any, **static: Any) -> Any:
        return be.run_eagerly(function, arguments, static)

    return cast(Function, run)
