"""Temporal-difference errors. The suffix `_tm1` marks the step's start, and `_t` its end.

A `discount_t` of 0 ignores the next values, whatever they hold. `r_t` and `discount_t` may be
scalars. A `mask` gives the legal actions at the step's end; where there is none, the value is 0.
"""

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, all_frozen, optional_arg, pick, weighted
from .._compile import fused
from .._primitives.targets import q_error
from ..distributions._discrete import check_mask


def check_reward_and_discount(
    be: Backend, r_t: Array, discount_t: Array, batch: Shape
) -> tuple[Array, Array]:
    return (
        _checks.scalar_or_broadcast(be, "r_t", r_t, batch),
        _checks.scalar_or_broadcast(be, "discount_t", discount_t, batch),
    )


def check_actions(
    be: Backend, name: str, actions: ArrayLike, batch: Shape, num_actions: int
) -> Array:
    return _checks.broadcast(be, name, _checks.indices(be, name, actions, num_actions), batch)


def _check_transition(
    be: Backend, q_tm1: Array, a_tm1: ArrayLike, r_t: Array, discount_t: Array, **like_q_tm1: Array
) -> tuple[Array, ...]:
    """Return `a_tm1` as indices, `r_t`, `discount_t` and the rest, checked against `q_tm1`."""
    shape = tuple(_checks.classes("q_tm1", q_tm1).shape)
    _, *others = _checks.like_first(be, 1, q_tm1=q_tm1, **like_q_tm1)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, shape[:-1])
    return check_actions(be, "a_tm1", a_tm1, shape[:-1], shape[-1]), r_t, discount_t, *others


@fused
def _td_target(be: Backend, r_t: Array, discount_t: Array, v_t: Array) -> Array:
    """Return the target. As a separate helper, it skips autograd when its gradient is stopped."""
    return r_t + weighted(be, discount_t, v_t)


@fused
def _td_error(
    be: Backend, v_tm1: Array, r_t: Array, discount_t: Array, v_t: Array, *, stop: bool
) -> Array:
    return _td_target(be, *all_frozen(be, stop, r_t, discount_t, v_t)) - v_tm1


def td_learning(
    v_tm1: ArrayT,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    v_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the TD errors of state values (Sutton 1988).

    ``r_t + discount_t * v_t - v_tm1``

    Gradients: only `v_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t` and `v_t` do too.

    Parameters
    ----------
    v_tm1 : array (...)
        The value at the step's start, of any shape.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    v_t : array (...)
        The value at the step's end.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.

    Returns
    -------
    td_errors : array (...)
        Target minus prediction. Pass them to `l2_loss` or `huber_loss` for a loss.

    Examples
    --------
    The second step terminates, so its next value is never used:

    >>> rlcore.losses.td_learning([1.0, 1.0], r_t=1.0, discount_t=[0.5, 0.0], v_t=[4.0, np.nan])
    array([2., 0.], dtype=float32)
    """
    be = resolve(v_tm1, r_t, discount_t, v_t)
    v_tm1, r_t, discount_t, v_t = _checks.floats(
        be, v_tm1=v_tm1, r_t=r_t, discount_t=discount_t, v_t=v_t
    )
    _, v_t = _checks.like_first(be, v_tm1=v_tm1, v_t=v_t)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, v_t.shape)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _td_error(be, v_tm1, r_t, discount_t, v_t, stop=stop)


def sarsa(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    a_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the TD errors of SARSA, which bootstraps from the next action that was taken.

    ``r_t + discount_t * q_t[a_t] - q_tm1[a_tm1]``

    Gradients: only `q_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t` and `q_t` do too.

    Parameters
    ----------
    q_tm1 : array (..., A)
        The Q values of the `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_t : array (..., A)
        The Q values at the step's end, usually from the target network.
    a_t : int array (...)
        The action taken at the step's end. It must be in ``[0, A)`` even after a termination.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.

    Returns
    -------
    td_errors : array (...)
        Target minus prediction. Pass them to `l2_loss` or `huber_loss` for a loss.

    Examples
    --------
    >>> rlcore.losses.sarsa([[1, 2]], a_tm1=[0], r_t=1.0, discount_t=0.5, q_t=[[2, 6]], a_t=[0])
    array([1.], dtype=float32)
    """
    be = resolve(a_tm1, a_t, q_tm1, r_t, discount_t, q_t)
    q_tm1, r_t, discount_t, q_t = _checks.floats(
        be, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t
    )
    a_tm1, r_t, discount_t, q_t = _check_transition(be, q_tm1, a_tm1, r_t, discount_t, q_t=q_t)
    a_t = check_actions(be, "a_t", a_t, a_tm1.shape, q_t.shape[-1])
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    with be.scope():
        return _td_error(be, pick(be, q_tm1, a_tm1), r_t, discount_t, pick(be, q_t, a_t), stop=stop)


def expected_sarsa(
    q_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    probs_a_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the TD errors of expected SARSA (van Seijen et al. 2009).

    ``r_t + discount_t * sum(probs_a_t * q_t) - q_tm1[a_tm1]``

    Gradients: only `q_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t`, `q_t` and `probs_a_t` do too.

    Parameters
    ----------
    q_tm1 : array (..., A)
        The Q values of the `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_t : array (..., A)
        The Q values at the step's end, usually from the target network.
    probs_a_t : array (..., A)
        The policy's probabilities at the step's end. An action of probability 0 is ignored,
        whatever its Q value.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.

    Returns
    -------
    td_errors : array (...)
        Target minus prediction. Pass them to `l2_loss` or `huber_loss` for a loss.

    Examples
    --------
    >>> rlcore.losses.expected_sarsa([[1, 2]], [0], 1.0, 0.5, q_t=[[2, 6]], probs_a_t=[[0.5, 0.5]])
    array([2.], dtype=float32)
    """
    be = resolve(a_tm1, q_tm1, r_t, discount_t, q_t, probs_a_t)
    q_tm1, r_t, discount_t, q_t, probs_a_t = _checks.floats(
        be, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t, probs_a_t=probs_a_t
    )
    a_tm1, r_t, discount_t, q_t, probs_a_t = _check_transition(
        be, q_tm1, a_tm1, r_t, discount_t, q_t=q_t, probs_a_t=probs_a_t
    )
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    with be.scope():
        v_t = be.xp.sum(weighted(be, probs_a_t, q_t), axis=-1)
        return _td_error(be, pick(be, q_tm1, a_tm1), r_t, discount_t, v_t, stop=stop)


@fused
def _q_learning_error(
    be: Backend,
    q_tm1: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    q_t: Array,
    q_t_selector: Array,
    mask: Array,
    *,
    stop: bool,
) -> Array:
    """Without a `q_t_selector`, `q_t` both selects the next action and values it."""
    r_t, discount_t, q_t = all_frozen(be, stop, r_t, discount_t, q_t)
    selector = be.stop_gradient(q_t if q_t_selector is None else q_t_selector)
    return q_error(be, q_tm1, a_tm1, r_t, discount_t, q_t, selector, *optional_arg(mask))[0]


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
    """Return the TD errors of Q-learning (Watkins 1989).

    ``r_t + discount_t * max(q_t) - q_tm1[a_tm1]``

    Gradients: only `q_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t` and `q_t` do too.

    Parameters
    ----------
    q_tm1 : array (..., A)
        The Q values of the `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_t : array (..., A)
        The Q values at the step's end, usually from the target network.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions at the step's end. Where none is legal, the next value is 0.

    Returns
    -------
    td_errors : array (...)
        Target minus prediction. Pass them to `l2_loss` or `huber_loss` for a loss.

    Examples
    --------
    >>> rlcore.losses.q_learning([[1, 2]], a_tm1=[0], r_t=1.0, discount_t=0.5, q_t=[[2, 6]])
    array([3.], dtype=float32)
    """
    be = resolve(a_tm1, mask, q_tm1, r_t, discount_t, q_t)
    q_tm1, r_t, discount_t, q_t = _checks.floats(
        be, q_tm1=q_tm1, r_t=r_t, discount_t=discount_t, q_t=q_t
    )
    a_tm1, r_t, discount_t, q_t = _check_transition(be, q_tm1, a_tm1, r_t, discount_t, q_t=q_t)
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    mask = check_mask(be, mask, q_t.shape)
    return _q_learning_error(be, q_tm1, a_tm1, r_t, discount_t, q_t, None, mask, stop=stop)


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
    """Return the TD errors of double Q-learning (van Hasselt et al. 2016).

    ``r_t + discount_t * q_t_value[argmax(q_t_selector)] - q_tm1[a_tm1]``

    Gradients: only `q_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t` and `q_t_value` do too. `q_t_selector` never does.

    Parameters
    ----------
    q_tm1 : array (..., A)
        The Q values of the `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_t_value : array (..., A)
        The Q values at the step's end that value the next action, usually from the target network.
    q_t_selector : array (..., A)
        The Q values at the step's end that select the next action, usually from the online network.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions at the step's end. Where none is legal, the next value is 0.

    Returns
    -------
    td_errors : array (...)
        Target minus prediction. Pass them to `l2_loss` or `huber_loss` for a loss.

    Examples
    --------
    The selector picks the first action, which is worth 2 and not 6:

    >>> rlcore.losses.double_q_learning(
    ...     [[1, 2]], a_tm1=[0], r_t=1.0, discount_t=0.5, q_t_value=[[2, 6]], q_t_selector=[[1, 0]]
    ... )
    array([1.], dtype=float32)
    """
    be = resolve(a_tm1, mask, q_tm1, r_t, discount_t, q_t_value, q_t_selector)
    q_tm1, r_t, discount_t, q_t_value, q_t_selector = _checks.floats(
        be,
        q_tm1=q_tm1,
        r_t=r_t,
        discount_t=discount_t,
        q_t_value=q_t_value,
        q_t_selector=q_t_selector,
    )
    a_tm1, r_t, discount_t, q_t_value, q_t_selector = _check_transition(
        be, q_tm1, a_tm1, r_t, discount_t, q_t_value=q_t_value, q_t_selector=q_t_selector
    )
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    mask = check_mask(be, mask, q_t_selector.shape)
    return _q_learning_error(
        be, q_tm1, a_tm1, r_t, discount_t, q_t_value, q_t_selector, mask, stop=stop
    )
