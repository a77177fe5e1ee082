"""Temporal-difference errors. The suffix `_tm1` marks the step's start, and `_t` its end.

A `discount_t` of 0 ignores the next values, whatever they hold. `r_t` and `discount_t` may be
scalars. A `mask` gives the legal actions at the step's end; where there is none, the value is 0.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, frozen, pick, select, weighted
from .._compile import fused
from ..distributions._discrete import read_mask
from ..distributions._tables import masked


def read_step(r_t: Array, discount_t: Array, batch: Shape) -> None:
    _checks.scalar_or_shape("r_t", r_t, batch)
    _checks.scalar_or_shape("discount_t", discount_t, batch)


def read_actions(be: Backend, name: str, actions: ArrayLike, batch: Shape, count: int) -> Array:
    return _checks.has_shape(name, _checks.indices(be, name, actions, count), batch)


def _read(a_tm1: ArrayLike, *others: Any, **named: Any) -> tuple[Any, ...]:
    """Return the backend, the actions, `q_tm1`, `r_t`, `discount_t` and the other tables."""
    be = resolve(a_tm1, *others, *named.values())
    q_tm1, r_t, discount_t, *tables = _checks.floats(be, **named)
    *batch, count = _checks.classes("q_tm1", q_tm1).shape
    _checks.same_shape(q_tm1=q_tm1, **dict(zip(list(named)[3:], tables, strict=True)))
    read_step(r_t, discount_t, tuple(batch))
    return (
        be,
        read_actions(be, "a_tm1", a_tm1, tuple(batch), count),
        q_tm1,
        r_t,
        discount_t,
        *tables,
    )


@fused
def _error(
    be: Backend, v_tm1: Array, r_t: Array, discount_t: Array, v_t: Array, *, stop: bool
) -> Array:
    return frozen(be, r_t + weighted(be, discount_t, v_t), stop) - v_tm1


def td_learning(
    v_tm1: ArrayT,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    v_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``r_t + discount_t * v_t - v_tm1`` (Sutton 1988).

    Examples
    --------
    >>> rlcore.losses.td_learning([1.0, 1.0], [1.0, 1.0], [0.5, 0.0], [4.0, np.nan])
    array([2., 0.], dtype=float32)
    """
    be = resolve(v_tm1, r_t, discount_t, v_t)
    before, r_t, discount_t, v_t = _checks.floats(
        be, v_tm1=v_tm1, r_t=r_t, discount_t=discount_t, v_t=v_t
    )
    _checks.same_shape(v_tm1=before, v_t=v_t)
    read_step(r_t, discount_t, before.shape)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _error(be, before, r_t, discount_t, v_t, stop=stop)


def sarsa(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    a_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``r_t + discount_t * q_t[a_t] - q_tm1[a_tm1]``, for Q values of shape ``(..., A)``.

    Examples
    --------
    >>> float(rlcore.losses.sarsa([1.0, 2.0], 0, 1.0, 0.5, [2.0, 6.0], 0))
    1.0
    """
    be, a_tm1, q, r_t, discount_t, q_t = _read(
        a_tm1, a_t, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t
    )
    a_t = read_actions(be, "a_t", a_t, a_tm1.shape, q_t.shape[-1])
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    with be.scope():
        return _error(be, pick(be, q, a_tm1), r_t, discount_t, pick(be, q_t, a_t), stop=stop)


def expected_sarsa(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    probs_a_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``r_t + discount_t * sum(probs_a_t * q_t) - q_tm1[a_tm1]`` (van Seijen et al. 2009).

    An action of probability 0 is ignored, whatever its value.

    Examples
    --------
    >>> float(rlcore.losses.expected_sarsa([1.0, 2.0], 0, 1.0, 0.5, [2.0, 6.0], [0.5, 0.5]))
    2.0
    """
    be, a_tm1, q, r_t, discount_t, q_t, probs = _read(
        a_tm1, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t, probs_a_t=probs_a_t
    )
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    with be.scope():
        v_t = be.xp.sum(weighted(be, probs, q_t), axis=-1)
        return _error(be, pick(be, q, a_tm1), r_t, discount_t, v_t, stop=stop)


def greedy_action(be: Backend, selector: Array, mask: Array) -> tuple[Array, Array]:
    """Return the best legal action, and a factor for its value: 1, 0 without one, or NaN."""
    xp, selector = be.xp, masked(be, be.stop_gradient(selector), mask)
    best = xp.max(selector, axis=-1)
    factor = xp.where(xp.isnan(best), best, xp.astype(best > -math.inf, best.dtype))
    return xp.argmax(selector, axis=-1), factor


@fused
def _greedy_error(be: Backend, mask: Array, a_tm1: Array, *arrays: Array, stop: bool) -> Array:
    q_tm1, r_t, discount_t, *q_t = arrays
    a_t, factor = greedy_action(be, q_t[-1], mask)
    v_t = weighted(be, factor, select(be, q_t[0], a_t))
    return _error(be, pick(be, q_tm1, a_tm1), r_t, discount_t, v_t, stop=stop)


def q_learning(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return ``r_t + discount_t * max(q_t) - q_tm1[a_tm1]`` (Watkins 1989).

    Q values have shape ``(..., A)``, and the rest ``(...)``. Only `q_tm1` carries gradient unless
    ``stop_target_gradients=False``.

    Examples
    --------
    >>> rlcore.losses.q_learning([[1.0, 2.0]], [0], [1.0], [0.5], [[2.0, 6.0]])
    array([3.], dtype=float32)
    """
    be, *arrays = _read(a_tm1, mask, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _greedy_error(be, read_mask(be, mask, arrays[-1]), *arrays, stop=stop)


def double_q_learning(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t_value: ArrayLike,
    q_t_selector: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Like `q_learning`, valuing the best action of `q_t_selector` (van Hasselt et al. 2016).

    Examples
    --------
    >>> rlcore.losses.double_q_learning([[1, 2]], [0], [1], [0.5], [[2, 6]], [[1, 0]])
    array([1.], dtype=float32)
    """
    tables = {"q_t_value": q_t_value, "q_t_selector": q_t_selector}
    be, *arrays = _read(a_tm1, mask, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, **tables)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _greedy_error(be, read_mask(be, mask, arrays[-1]), *arrays, stop=stop)
