"""Replay's arithmetic on a batch. On a GPU, kernels save a launch for each operator."""

from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import CROSSING

from .._array_ops import clamp, count_true
from .outputs import like_first


@primitive(like_first, eager_only=True)
def discounts(be: Backend, rewards: Array, terminated: Array, *, gamma: float) -> tuple[Array]:
    """Return `gamma`, or 0 where `terminated`, in the dtype of `rewards`."""
    return (be.asarray(~terminated, rewards.dtype) * gamma,)


def to_priorities(
    be: Backend, td_errors: Array, floor: float, epsilon: float, alpha: float
) -> Array:
    """Return ``(max(abs(td_errors), floor) + epsilon) ** alpha``."""
    sizes = clamp(be, abs(td_errors), floor) if floor else abs(td_errors)
    return (sizes + epsilon if epsilon else sizes) ** alpha


def _like_inputs(be: Backend, *inputs: Array, **options: float) -> Any:
    return [(x.shape, x.dtype) for x in inputs]


@primitive(_like_inputs, eager_only=True)
def checked_priorities(
    be: Backend,
    ids: Array,
    td_errors: Array,
    rejected: Array,
    *,
    floor: float,
    epsilon: float,
    alpha: float,
    limit: float,
) -> tuple[Array, ...]:
    """Return the ids of steps, their priorities, and `rejected` plus the number of bad TD errors.

    A TD error is bad if it is NaN or above `limit`. Its step gets the id -1 and the priority 0.
    """
    xp, good = be.xp, abs(td_errors) <= limit
    priorities = xp.where(good, to_priorities(be, td_errors, floor, epsilon, alpha), 0.0)
    return xp.where(good, ids & ~CROSSING, -1), priorities, rejected + count_true(be, ~good)
