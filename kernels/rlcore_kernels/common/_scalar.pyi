"""What each platform's `_scalar.py` offers to the kernels in this folder.

These kernels are written once, in scalar code on flat arrays. `cpu` and `cuda` both have this
folder on their import path, so each compiles its own copy of a module with its own `_scalar`.

A Python float would make a float32 kernel compute in float64, so constants are float32.
"""

from collections.abc import Callable
from typing import Any

Jitted = Callable[..., Any]

def over_items(
    stream: Any, loop: Jitted, count: int, nanoseconds: float, arrays: Any, *sizes: int
) -> None:
    """Run ``loop(start, stop, *arrays, *sizes)`` over `count` independent items.

    `nanoseconds` is a rough cost of one item on the CPU.
    """

def items(start: int, stop: int) -> range:
    """Return the items that this thread of a loop must compute."""

def entries(start: int, stop: int) -> range:
    """Like `items`, as a `span`."""

def span(start: int, stop: int) -> range:
    """Like `range`, and faster, but its numbers are unsigned: index with them, and no more."""

def loop(function: Jitted) -> Jitted:
    """Declare a function that `over_items` runs."""

def helper(function: Jitted) -> Jitted:
    """Declare a function that only loops and other helpers call."""

def summing_helper(function: Jitted) -> Jitted:
    """Like `helper`, but its sums may be taken in any order, which lets a CPU vectorise them."""

def real(array: Any, value: Any) -> Any:
    """Convert a number to the precision of `array`."""

def exp(x: Any) -> Any:
    """Return the exponential of a number of at most 80."""

def log(x: Any) -> Any: ...
def log1p(x: Any) -> Any: ...

ZERO: Any
HALF: Any
ONE: Any
INF: Any
NAN: Any
