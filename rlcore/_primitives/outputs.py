"""The lists of output shapes and dtypes that several primitives declare."""

from typing import Any

from rlcore_backends import Array, Backend


def like_first(be: Backend, x: Array, *others: Array, **options: float) -> Any:
    """One output, with the shape and dtype of the first input."""
    return [(x.shape, x.dtype)]


def two_like_first(be: Backend, x: Array, *others: Array, **options: float) -> Any:
    return [(x.shape, x.dtype)] * 2


def without_last_axis(be: Backend, x: Array, *others: Array) -> Any:
    """One output, with an entry for each row of the first input."""
    return [(x.shape[:-1], x.dtype)]
