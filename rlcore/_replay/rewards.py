"""The rewards of goals that hindsight has replaced, which come from a user's function."""

from collections.abc import Callable
from typing import Any

from rlcore_backends import Backend

from . import ring
from .fields import check_rewards


def with_new_rewards(
    be: Backend, drawn: ring.Relabelled, compute_reward: Callable[..., Any]
) -> ring.Batch:
    """Return the batch that was `drawn`, with the rewards of its new goals."""
    batch, chosen, arguments, factors = drawn
    old, new = batch.reward, compute_reward(*arguments)
    field = ring.Field(tuple(old.shape[1:]), be.dtype_name(old.dtype))
    rows = old.shape[0] * (1 if factors is None else factors.shape[0])
    with be.scope():
        new = check_rewards(be, "compute_reward's result", field, new, (rows,))
    return ring.Batch(*batch[:2], ring.with_rewards(be, old, new, chosen, factors), *batch[3:])
