"""The targets of Q-learning: the best legal action, and its discounted value.

`r_t` and `discount_t` have the batch's shape or are scalars. A `mask`, which may be left out, has
the shape of the Q values or is one row that serves all.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive

from .._array_ops import masked, pick, select, weighted
from .outputs import without_last_axis


def greedy_action(be: Backend, q: Array, mask: Array) -> tuple[Array, Array]:
    """Return the best legal action, and `has_action`, a float by which to multiply its value.

    `has_action` is 1 normally, 0 where no action is legal, and NaN where a legal Q value is NaN.
    """
    xp = be.xp
    q = masked(be, be.stop_gradient(q), mask)
    best = xp.max(q, axis=-1)
    has_action = xp.where(xp.isnan(best), best, xp.astype(best > -math.inf, best.dtype))
    return xp.argmax(q, axis=-1), has_action


def of_action(be: Backend, table: Array, action: Array) -> Array:
    """Return ``table[..., :, action]``."""
    return pick(be, table, be.xp.broadcast_to(action[..., None], table.shape[:-1]))


@primitive(without_last_axis, differentiable=True, slopes=1, eager_only=True)
def q_error(
    be: Backend,
    q_tm1: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    q_t: Array,
    selector: Array,
    mask: Array = None,
) -> tuple[Array]:
    """Return ``r_t + discount_t * q_t[argmax(selector)] - q_tm1[a_tm1]``."""
    a_t, has_action = greedy_action(be, selector, mask)
    v_t = weighted(be, has_action, select(be, q_t, a_t))
    return (r_t + weighted(be, discount_t, v_t) - pick(be, q_tm1, a_tm1),)


def _one_per_sample(be: Backend, r_t: Array, discount_t: Array, dist_t: Array, *_: Array) -> Any:
    return [(dist_t.shape[:-1], dist_t.dtype)]


@primitive(_one_per_sample, differentiable=True, eager_only=True)
def greedy_targets(
    be: Backend, r_t: Array, discount_t: Array, dist_t: Array, selector: Array, mask: Array = None
) -> tuple[Array]:
    """Return ``r_t + discount_t * dist_t[..., :, a_t]``, for the `a_t` of highest mean `selector`.

    Both `dist_t` and `selector` have shape ``(..., samples, A)``.
    """
    a_t, has_action = greedy_action(be, be.xp.mean(selector, axis=-2), mask)
    discount_t = weighted(be, discount_t, has_action)[..., None]
    return (r_t[..., None] + weighted(be, discount_t, of_action(be, dist_t, a_t)),)
