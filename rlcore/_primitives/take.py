"""The same rows of several tables.

XLA hands even the smallest gather from a large table to its thread pool, which costs more than a
whole batch. One kernel call for all tables avoids that, and copies large rows on several threads.
"""

from typing import Any

from rlcore_backends import Array, Backend, primitive


def _outputs(be: Backend, rows: Array, *tables: Array) -> Any:
    count = tuple(rows.shape)
    return [(count + tuple(table.shape[1:]), table.dtype) for table in tables]


@primitive(_outputs, plain_gather=True)
def take_rows(be: Backend, rows: Array, *tables: Array) -> tuple[Array, ...]:
    """Return ``table[rows]`` of each table, for a vector of indices in range."""
    return tuple(be.take(table, rows) for table in tables)
