"""Loops over tuples, unrolled so that their entries stay in registers.

Each function has two bodies, of which the first is what numba's simulator runs.
"""

from typing import Any

from ._jit import Jitted, overload


def each(function: Jitted, xs: Any, ys: Any, constants: Any) -> Any:
    """Return ``function(x, y, constants)`` for the entries of two tuples."""
    return tuple(function(x, y, constants) for x, y in zip(xs, ys, strict=True))


@overload(each, strict=False)  # type: ignore[untyped-decorator]
def _each_unrolled(function: Any, xs: Any, ys: Any, constants: Any) -> Jitted:
    half = len(xs) // 2
    if not half:
        return lambda function, xs, ys, constants: (function(xs[0], ys[0], constants),)
    return lambda function, xs, ys, constants: (
        each(function, xs[:half], ys[:half], constants)
        + each(function, xs[half:], ys[half:], constants)
    )


def reduced(combine: Jitted, xs: Any) -> Any:
    """Combine the entries of a tuple in pairs."""
    half = len(xs) // 2
    return combine(reduced(combine, xs[:half]), reduced(combine, xs[half:])) if half else xs[0]


@overload(reduced, strict=False)  # type: ignore[untyped-decorator]
def _reduced_unrolled(combine: Any, xs: Any) -> Jitted:
    half = len(xs) // 2
    if not half:
        return lambda combine, xs: xs[0]
    return lambda combine, xs: combine(reduced(combine, xs[:half]), reduced(combine, xs[half:]))


def scanned(step: Jitted, state: Any, xs: Any, constants: Any) -> Any:
    """Run ``state, y = step(state, x, constants)`` over a tuple. Return the state and all `y`."""
    ys = []
    for x in xs:
        state, y = step(state, x, constants)
        ys.append(y)
    return state, tuple(ys)


@overload(scanned, strict=False)  # type: ignore[untyped-decorator]
def _scanned_unrolled(step: Any, state: Any, xs: Any, constants: Any) -> Jitted:
    half = len(xs) // 2

    def of_one(step: Any, state: Any, xs: Any, constants: Any) -> Any:
        after, y = step(state, xs[0], constants)
        return after, (y,)

    def of_halves(step: Any, state: Any, xs: Any, constants: Any) -> Any:
        between, first = scanned(step, state, xs[:half], constants)
        after, second = scanned(step, between, xs[half:], constants)
        return after, first + second

    return of_halves if half else of_one
