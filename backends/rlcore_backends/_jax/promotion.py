"""JAX's rules for broadcasting and for mixing dtypes.

A user may make those rules strict to catch mistakes in their own code. rlcore's array code relies
on the default rules, so it restores them while it runs.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax

from .._types import Array
from .private import current_setting


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Broadcast and promote as JAX does by default."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def with_current_promotion(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return `function` bound to the rules that hold now, even if called in `default_promotion`."""
    rank_rule = current_setting("numpy_rank_promotion")
    dtype_rule = current_setting("numpy_dtype_promotion")

    def bound(*arguments: Array) -> Array:
        with jax.numpy_rank_promotion(rank_rule), jax.numpy_dtype_promotion(dtype_rule):
            return function(*arguments)

    return bound
