"""What each platform's `_platform.py` offers to the kernels in this folder.

These kernels are written once, on flat arrays. `cpu` and `cuda` both have this folder on their
import path, so each compiles its own copy of a module with its own `_platform`.

A *pack* is `LANES` neighbouring entries, on which arithmetic works lane by lane: a vector on the
CPU, and a single number on a GPU. (The 16-byte packs of `cuda/_passes.py` are unrelated.) A Python
float would make a float32 kernel compute in float64, so constants are float32.
"""

from collections.abc import Callable
from typing import Any

Jitted = Callable[..., Any]

LANES: int
ZERO: Any
HALF: Any
ONE: Any
INF: Any
NAN: Any

def over_items(
    plan: Any, loop: Jitted, count: int, nanoseconds: float, arrays: Any, *sizes: int
) -> None:
    """Run ``loop(start, stop, *arrays, *sizes)`` over `count` independent items.

    `nanoseconds` is a rough cost of one item on the CPU.
    """

def loop(function: Jitted) -> Jitted:
    """Declare a function that `over_items` runs."""

def helper(function: Jitted) -> Jitted:
    """Declare a function that only loops and other helpers call."""

def items(start: int, stop: int) -> range:
    """Return the items that this thread of a loop must compute."""

def packs(start: int, stop: int) -> range:
    """Like `items`, where an item is an entry: return the first entry of each pack."""

def unsigned(index: int) -> int:
    """Return an index that numba need not check for being negative. Do no arithmetic with it."""

def real(array: Any, value: Any) -> Any:
    """Convert a number to the precision of `array`."""

def repeated(array: Any, value: Any) -> Any:
    """Like `real`, as a pack."""

def double(value: Any) -> Any:
    """Return a number or a pack as a float64 pack."""

def inside(start: int, stop: int) -> Any:
    """Flag the lanes of the pack at `start` that are below `stop`."""

def load(array: Any, start: int, stop: int, fill: Any) -> Any:
    """Read the pack at `start`, which is below `stop`. Lanes from `stop` on hold `fill`.

    Flags come as numbers, so compare them with 0. Half precision comes as float32.
    """

def store(array: Any, start: int, stop: int, pack: Any) -> None:
    """Write a pack or a number at `start`, leaving out the lanes from `stop` on."""

def where(mask: Any, a: Any, b: Any) -> Any:
    """Choose lane by lane. One of `a` and `b` may be a number."""

def lane(pack: Any, index: int) -> Any: ...
def total(pack: Any) -> Any: ...
def largest(pack: Any) -> Any: ...
def absolute(pack: Any) -> Any: ...
def exp(pack: Any) -> Any:
    """Each number must be at most 80 in float32."""

def log(pack: Any) -> Any: ...
def log1p(pack: Any) -> Any:
    """Each number must lie from -0.5 to 1."""

def sqrt(pack: Any) -> Any: ...
def log_of_number(x: Any) -> Any: ...
def two_normals(key: Any, high: int, first: int) -> Any:
    """Return a float32 pack of normals from each of Threefry's two words.

    The 64-bit counters have the upper half `high`, and the lower halves from `first` on.
    """
