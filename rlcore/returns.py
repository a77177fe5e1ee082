"""Returns and advantages of trajectories, in Gymnasium's vocabulary.

All arrays have one shape, ``(T, ...)``, with time first. ``next_values[t]`` is the value of the
observation that step `t` led to, which after a truncation is the episode's true last one. A
termination cuts the trace and the bootstrap. A truncation, like the last step, cuts only the trace.

`gamma`, `lam` and the clips are scalars and may be traced. Results carry no gradient unless
``stop_target_gradients=False``.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, resolve

from . import _checks
from ._array_ops import ArrayLike, ArrayT, clamp, delayed, shaped, weighted
from ._compile import fused
from ._primitives.recurrence import recurrence

__all__ = [
    "discounted_returns",
    "gae",
    "lambda_returns",
    "n_step_returns",
    "retrace",
    "valid_steps",
    "vtrace",
]

#: The scalar hyperparameters, each of which lies between 0 and its bound.
_UPPER_BOUNDS = {"gamma": 1.0, "lam": 1.0, "rho_clip": math.inf, "c_clip": math.inf}


def _check_flags(be: Backend, terminated: ArrayLike, truncated: ArrayLike) -> tuple[Array, Array]:
    terminated = _checks.flags(be, "terminated", terminated)
    truncated = None if truncated is None else _checks.flags(be, "truncated", truncated)
    return terminated, truncated


def _check_steps(
    be: Backend,
    terminated: ArrayLike,
    truncated: ArrayLike,
    stop_target_gradients: bool,
    /,
    **named: Any,
) -> list[Array]:
    """Return the two flags, and then the `named` arguments as arrays of one float dtype.

    Those in `_UPPER_BOUNDS` are scalars. The others have one entry per step, like the two flags.
    """
    terminated, truncated = _check_flags(be, terminated, truncated)
    per_step = {name: x for name, x in named.items() if name not in _UPPER_BOUNDS}
    checked = dict(zip(per_step, _checks.floats(be, **per_step), strict=True))
    *floats, terminated, truncated = _checks.like_first(
        be, **checked, terminated=terminated, truncated=truncated
    )
    checked = dict(zip(per_step, floats, strict=True))
    if terminated.ndim == 0:
        raise ValueError("rewards must have a leading time axis, got a scalar")
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    dtype = checked["rewards"].dtype
    for name, x in named.items():
        if name in _UPPER_BOUNDS:
            checked[name] = _checks.setting(be, name, x, dtype, 0, _UPPER_BOUNDS[name])
    floats = [be.stop_gradient(checked[name]) if stop else checked[name] for name in named]
    return [terminated, truncated, *floats]


def _done(terminated: Array, truncated: Array) -> Array:
    return terminated if truncated is None else terminated | truncated


def _shift_left(be: Backend, x: Array, fill: float, steps: int = 1) -> Array:
    """Return ``x[t + steps]``, and `fill` where that lies beyond the last step."""
    rest = x[min(steps, x.shape[0]) :, ...]
    return be.xp.concat([rest, be.full((x.shape[0] - rest.shape[0], *x.shape[1:]), fill, x.dtype)])


def _sum_td_errors(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    decay: Array,
) -> tuple[Array, Array]:
    """Return `S` and ``S + values``, where within each episode::

        S[t] = rewards[t] + gamma * next_values[t] - values[t] + decay[t] * S[t + 1]

    `decay` is a scalar, or has one entry per step.
    """
    shape = terminated.shape
    time_by_batch = (shape[0], math.prod(shape[1:]))
    sums, targets = recurrence(
        be,
        shaped(be, rewards, time_by_batch),
        shaped(be, values, time_by_batch),
        shaped(be, next_values, time_by_batch),
        shaped(be, terminated, time_by_batch),
        shaped(be, terminated if truncated is None else truncated, time_by_batch),
        be.xp.reshape(gamma, (1, 1)),
        be.xp.reshape(decay, time_by_batch if decay.ndim else (1, 1)),
    )
    return shaped(be, sums, shape), shaped(be, targets, shape)


def _backup(be: Backend, rewards: Array, discount: Array, next_values: Array, done: Array) -> Array:
    return rewards + discount * be.xp.where(done, 0.0, next_values)


def _clipped_ratios(be: Backend, log_ratios: Array, clip: Array) -> Array:
    """Return ``min(exp(log_ratios), clip)``. Comparing logs keeps `exp` from overflowing."""
    xp = be.xp
    above = ~(log_ratios <= xp.log(be.stop_gradient(clip))) & ~xp.isnan(log_ratios)
    return xp.where(above, clip, xp.exp(xp.where(above, 0.0, log_ratios)))


def gae(
    rewards: ArrayT,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 0.95,
    stop_target_gradients: bool = True,
) -> tuple[ArrayT, ArrayT]:
    """Return generalised advantages (Schulman et al. 2016), and the value targets ``A + values``.

    ``A[t] = rewards[t] + gamma * next_values[t] - values[t] + gamma * lam * A[t + 1]``

    Parameters
    ----------
    rewards, values
        Shape ``(T, ...)``: each step's reward, and the value of the observation that it began at.
    next_values
        Shape ``(T, ...)``: the value of the observation that each step led to, which after a
        truncation is the episode's true last one. It is ignored at a termination.
    terminated, truncated
        Shape ``(T, ...)``. ``A[t + 1]`` counts as 0 after either, and after the last step.
    gamma, lam
        The discount and the decay of the trace: scalars in ``[0, 1]``, which may be traced.
    stop_target_gradients
        If True the results carry no gradient. If False it reaches every float argument.

    Returns
    -------
    advantages, targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> advantages, targets = rlcore.returns.gae(
    ...     [1, 1, 1], [1, 2, 10], [2, 4, 20], [0, 0, 0], [0, 1, 0], gamma=0.5, lam=0.5
    ... )
    >>> advantages
    array([1.25, 1.  , 1.  ], dtype=float32)
    """
    be = resolve(terminated, truncated, rewards, values, next_values, gamma, lam)
    terminated, truncated, rewards, values, next_values, gamma, lam = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        values=values,
        next_values=next_values,
        gamma=gamma,
        lam=lam,
    )
    return _gae(be, rewards, values, next_values, terminated, truncated, gamma, lam)


@fused
def _gae(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    lam: Array,
) -> tuple[Array, Array]:
    decay = gamma * lam
    return _sum_td_errors(be, rewards, values, next_values, terminated, truncated, gamma, decay)


def lambda_returns(
    rewards: ArrayT,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 0.95,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])``.

    Parameters
    ----------
    rewards, next_values, terminated, truncated
        Shape ``(T, ...)``, as for `gae`. At a termination `G` is the reward alone. At a truncation
        and at the last step it is ``rewards + gamma * next_values``.
    gamma, lam
        Scalars in ``[0, 1]``, which may be traced.
    stop_target_gradients
        If True the result carries no gradient. If False it reaches every float argument.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.lambda_returns([1, 1], [4, 4], [0, 1], gamma=0.5, lam=0.5)
    array([2.25, 1.  ], dtype=float32)
    """
    be = resolve(terminated, truncated, rewards, next_values, gamma, lam)
    terminated, truncated, rewards, next_values, gamma, lam = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        next_values=next_values,
        gamma=gamma,
        lam=lam,
    )
    return _lambda_returns(be, rewards, next_values, terminated, truncated, gamma, lam)


@fused
def _lambda_returns(
    be: Backend,
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    lam: Array,
) -> Array:
    xp = be.xp
    done_or_last = _done(terminated, truncated) | _shift_left(be, xp.zeros_like(terminated), True)
    bootstrap = weighted(be, xp.where(done_or_last, 1.0, 1 - lam), next_values)
    no_baseline = xp.zeros_like(rewards)
    returns, _ = _sum_td_errors(
        be, rewards, no_baseline, bootstrap, terminated, truncated, gamma, gamma * lam
    )
    return returns


def discounted_returns(
    rewards: ArrayT,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    next_values: ArrayLike = None,
    gamma: ArrayLike = 0.99,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``G[t] = rewards[t] + gamma * G[t + 1]``, within each episode.

    Parameters
    ----------
    rewards, terminated, truncated
        Shape ``(T, ...)``.
    next_values
        Shape ``(T, ...)``. Truncations and the last step bootstrap from it, or from 0 without it.
    gamma
        A scalar in ``[0, 1]``, which may be traced.
    stop_target_gradients
        If True the result carries no gradient. If False it reaches every float argument.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.discounted_returns([1, 1, 1], [0, 1, 0], gamma=0.5)
    array([1.5, 1. , 1. ], dtype=float32)
    """
    be = resolve(terminated, truncated, rewards, next_values, gamma)
    if next_values is None:
        with be.scope():
            next_values = be.xp.zeros_like(*_checks.floats(be, rewards=rewards))
    terminated, truncated, rewards, next_values, gamma, lam = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        next_values=next_values,
        gamma=gamma,
        lam=1.0,
    )
    return _lambda_returns(be, rewards, next_values, terminated, truncated, gamma, lam)


def n_step_returns(
    rewards: ArrayT,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    n: int,
    gamma: ArrayLike = 0.99,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the discounted sum of up to `n` rewards, plus the discounted value after them.

    With `k` the lesser of `n` and the steps that are left in the episode and in the arrays::

        G[t] = sum(gamma**i * rewards[t + i] for i in range(k)) + gamma**k * next_values[t + k - 1]

    Parameters
    ----------
    rewards, next_values, terminated, truncated
        Shape ``(T, ...)``, as for `gae`. The value after a termination counts as 0.
    n
        A positive int.
    gamma
        A scalar in ``[0, 1]``, which may be traced.
    stop_target_gradients
        If True the result carries no gradient. If False it reaches every float argument.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.n_step_returns([1, 1, 1], [8, 8, 8], [0, 0, 0], n=2, gamma=0.5)
    array([3.5, 3.5, 5. ], dtype=float32)
    """
    be = resolve(terminated, truncated, rewards, next_values, gamma)
    terminated, truncated, rewards, next_values, gamma = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        next_values=next_values,
        gamma=gamma,
    )
    n = _checks.count("n", n)
    return _n_step_returns(be, rewards, next_values, terminated, truncated, gamma, n=n)


@fused
def _n_step_returns(
    be: Backend,
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    *,
    n: int,
) -> Array:
    """Start from one-step returns, and prepend the other ``n - 1`` rewards in spans of 1, 2, 4...

    Unlike adding one reward at a time, that takes log(n) passes and keeps a long sum accurate.
    """
    xp = be.xp
    # `span_returns[t]` covers the `span` steps from `t` on. It includes a bootstrap only if the
    # episode or the arrays end within those steps, which `span_ends[t]` says.
    span_ends = _done(terminated, truncated) | _shift_left(be, xp.zeros_like(terminated), True)
    returns = _backup(be, rewards, gamma, next_values, terminated)
    span_returns = xp.where(span_ends, returns, rewards)
    span = 1
    spans_left = min(n, rewards.shape[0]) - 1
    while spans_left > 0:
        # In JAX a large int exponent loses digits, since it is applied by repeated squaring, and a
        # small float exponent makes higher derivatives NaN at a gamma of 0.
        discount = gamma ** (span if span < 16 else float(span))
        if spans_left % 2:
            later_returns = _shift_left(be, returns, 0, span)
            returns = _backup(be, span_returns, discount, later_returns, span_ends)
        if spans_left > 1:
            next_span = _shift_left(be, span_returns, 0, span)
            span_returns = _backup(be, span_returns, discount, next_span, span_ends)
            span_ends = span_ends | _shift_left(be, span_ends, True, span)
        span *= 2
        spans_left //= 2
    return returns


def vtrace(
    rewards: ArrayT,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    log_ratios: ArrayLike,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 1.0,
    rho_clip: ArrayLike = 1.0,
    c_clip: ArrayLike = 1.0,
    stop_target_gradients: bool = True,
) -> tuple[ArrayT, ArrayT]:
    """Return V-trace's policy-gradient advantages and value targets (Espeholt et al. 2018).

    With ``rho = min(ratio, rho_clip)``, ``c = min(ratio, c_clip)`` and `delta` the TD error::

        E[t] = rho[t] * delta[t] + gamma * lam * c[t] * E[t + 1]
        advantages[t] = rho[t] * (delta[t] + gamma * lam * E[t + 1])
        targets = values + E

    Parameters
    ----------
    rewards, values, next_values, terminated, truncated
        Shape ``(T, ...)``, as for `gae`.
    log_ratios
        Shape ``(T, ...)``: the log of the target policy's probability of each action over the
        behaviour policy's.
    gamma, lam
        Scalars in ``[0, 1]``, which may be traced.
    rho_clip, c_clip
        Scalars of at least 0, which may be traced. Infinity turns a clip off.
    stop_target_gradients
        If True the results carry no gradient. If False it reaches every float argument.

    Returns
    -------
    advantages, targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.vtrace([1, 1], [1, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    (array([1.5, 1. ], dtype=float32), array([2.5, 3. ], dtype=float32))
    """
    _checks.refuse_bool("rho_clip", rho_clip)
    _checks.refuse_bool("c_clip", c_clip)
    be = resolve(
        terminated,
        truncated,
        rewards,
        values,
        next_values,
        log_ratios,
        gamma,
        lam,
        rho_clip,
        c_clip,
    )
    (
        terminated,
        truncated,
        rewards,
        values,
        next_values,
        log_ratios,
        gamma,
        lam,
        rho_clip,
        c_clip,
    ) = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        values=values,
        next_values=next_values,
        log_ratios=log_ratios,
        gamma=gamma,
        lam=lam,
        rho_clip=rho_clip,
        c_clip=c_clip,
    )
    return _vtrace(
        be,
        rewards,
        values,
        next_values,
        terminated,
        truncated,
        log_ratios,
        gamma,
        lam,
        rho_clip,
        c_clip,
    )


@fused
def _vtrace(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    log_ratios: Array,
    gamma: Array,
    lam: Array,
    rho_clip: Array,
    c_clip: Array,
) -> tuple[Array, Array]:
    rho = _clipped_ratios(be, log_ratios, rho_clip)
    c = _clipped_ratios(be, log_ratios, c_clip)
    done = _done(terminated, truncated)
    delta = _backup(be, rewards, gamma, next_values, terminated) - values
    # With values of 0, the "TD errors" that are summed are just the weighted deltas.
    zeros = be.xp.zeros_like(delta)
    errors, _ = _sum_td_errors(be, rho * delta, zeros, zeros, done, None, gamma, gamma * lam * c)
    advantages = rho * _backup(be, delta, gamma * lam, _shift_left(be, errors, 0), done)
    return advantages, values + errors


def retrace(
    rewards: ArrayT,
    q_values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    log_ratios: ArrayLike,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 1.0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return Retrace's targets for the actions taken (Munos et al. 2016).

    With ``c = lam * min(1, ratio)``::

        G[t] = rewards[t] + gamma * (next_values[t] + c[t + 1] * (G[t + 1] - q_values[t + 1]))

    Parameters
    ----------
    rewards, terminated, truncated
        Shape ``(T, ...)``, as for `gae`.
    q_values
        Shape ``(T, ...)``: the Q value of each step's own action.
    next_values
        Shape ``(T, ...)``: the target policy's expected Q at the observation that a step led to.
    log_ratios
        Shape ``(T, ...)``: the log of the target policy's probability of each step's own action
        over the behaviour policy's.
    gamma, lam
        Scalars in ``[0, 1]``, which may be traced.
    stop_target_gradients
        If True the result carries no gradient. If False it reaches every float argument.

    Returns
    -------
    targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.retrace([1, 1], [0, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    array([2.5, 3. ], dtype=float32)
    """
    be = resolve(terminated, truncated, rewards, q_values, next_values, log_ratios, gamma, lam)
    terminated, truncated, rewards, q_values, next_values, log_ratios, gamma, lam = _check_steps(
        be,
        terminated,
        truncated,
        stop_target_gradients,
        rewards=rewards,
        q_values=q_values,
        next_values=next_values,
        log_ratios=log_ratios,
        gamma=gamma,
        lam=lam,
    )
    return _retrace(
        be, rewards, q_values, next_values, terminated, truncated, log_ratios, gamma, lam
    )


@fused
def _retrace(
    be: Backend,
    rewards: Array,
    q_values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    log_ratios: Array,
    gamma: Array,
    lam: Array,
) -> Array:
    next_c = lam * be.xp.exp(clamp(be, _shift_left(be, log_ratios, 0), high=0.0))
    _, targets = _sum_td_errors(
        be, rewards, q_values, next_values, terminated, truncated, gamma, gamma * next_c
    )
    return targets


def valid_steps(terminated: ArrayT, truncated: ArrayLike, previous_done: ArrayLike) -> ArrayT:
    """Return False on the steps in which a next-step autoreset environment only resets.

    ``valid[t] = not (terminated[t - 1] or truncated[t - 1])``

    Parameters
    ----------
    terminated, truncated
        Shape ``(T, ...)``.
    previous_done
        A scalar, or of shape ``(...)``: whether the step before the first one ended an episode.

    Returns
    -------
    valid
        Booleans of shape ``(T, ...)``, to pass to a loss as `valid`.

    Examples
    --------
    >>> rlcore.returns.valid_steps([0, 1, 0, 0], [0, 0, 0, 0], False)
    array([ True,  True, False,  True])
    """
    be = resolve(terminated, truncated, previous_done)
    is_terminated, is_truncated = _check_flags(be, terminated, truncated)
    _, is_truncated = _checks.like_first(be, terminated=is_terminated, truncated=is_truncated)
    if is_terminated.ndim == 0:
        raise ValueError("terminated must have a leading time axis, got a scalar")
    previous_done = _checks.flags(be, "previous_done", previous_done)
    previous_done = _checks.scalar_or_broadcast(
        be, "previous_done", previous_done, is_terminated.shape[1:]
    )
    with be.scope():
        return ~delayed(be, _done(is_terminated, is_truncated), previous_done)
