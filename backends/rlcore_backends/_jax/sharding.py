"""Arrays that are spread over several devices."""

import jax

from .._types import Array, Arrays
from .private import auto_axis_sizes, varying_axes


def varying_like(x: Array, others: Arrays) -> Array:
    """Under `shard_map`, mark `x` as differing between devices wherever any of `others` does.

    That is part of an array's type there. It must agree between the branches of a `cond`, between
    the carry that enters a `scan` step and the one that leaves, and between a value and its
    gradient.
    """
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def is_partitioned_by_xla(x: Array) -> bool:
    """Say whether XLA may split `x` over devices. To run a kernel, it would copy all to each."""
    return any(size > 1 for size in auto_axis_sizes(x))
