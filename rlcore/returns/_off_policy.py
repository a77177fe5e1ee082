"""Returns and advantages of trajectories that another policy has collected."""

import math

from rlcore_backends import Array, Backend
from rlcore_kernels.shared import OFF_POLICY

from .._array_ops import ArrayLike, ArrayT, advanced, optional_arg
from .._primitives.recurrence import discounted_sums, recurrence
from .._reduce import zero_invalid
from ._steps import estimate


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
    pg_rho_clip: ArrayLike = None,
    valid: ArrayLike = None,
    axis: int = 0,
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
        In ``[0, 1]``: scalars, or one per step.
    rho_clip, c_clip
        Scalars of at least 0, which may be traced. Infinity turns a clip off.
    pg_rho_clip
        If given, it replaces `rho_clip` in the leading `rho` of the advantages.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    advantages, targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.vtrace([1, 1], [1, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    (array([1.5, 1. ], dtype=float32), array([2.5, 3. ], dtype=float32))
    """
    steps = {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "log_ratios": log_ratios,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": lam,
        "rho_clip": rho_clip,
        "c_clip": c_clip,
    }
    if pg_rho_clip is not None:
        steps["pg_rho_clip"] = pg_rho_clip
    return estimate(_vtrace, axis, stop_target_gradients, steps)


def _clipped_ratios(be: Backend, log_ratios: Array, clip: Array) -> Array:
    """Return ``min(exp(log_ratios), clip)``. Comparing logs keeps `exp` from overflowing."""
    xp = be.xp
    above = ~(log_ratios <= xp.log(be.stop_gradient(clip))) & ~xp.isnan(log_ratios)
    return xp.where(above, clip, xp.exp(xp.where(above, 0.0, log_ratios)))


def _vtrace(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Array,
    lam: Array,
    rho_clip: Array,
    c_clip: Array,
    pg_rho_clip: Array = None,
) -> tuple[Array, Array]:
    xp, done = be.xp, terminated | truncated
    rho = _clipped_ratios(be, log_ratios, rho_clip)
    c = _clipped_ratios(be, log_ratios, c_clip)
    delta = rewards + gamma * xp.where(terminated, 0.0, next_values) - values
    terms, factors = rho * delta, gamma * lam * c
    if valid is not None:  # such a step adds nothing, and hands on what follows it
        terms, factors, done = (
            xp.where(valid, terms, 0.0),
            xp.where(valid, factors, 1.0),
            done & valid,
        )
    errors = discounted_sums(be, terms, factors, done)
    pg_rho = rho if pg_rho_clip is None else _clipped_ratios(be, log_ratios, pg_rho_clip)
    advantages = pg_rho * (delta + gamma * lam * xp.where(done, 0.0, advanced(be, errors, 0)))
    return zero_invalid(be, valid, advantages), zero_invalid(be, valid, values + errors)


def off_policy_returns(
    rewards: ArrayT,
    q_values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    traces: ArrayLike,
    gamma: ArrayLike = 0.99,
    valid: ArrayLike = None,
    axis: int = 0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return off-policy targets for the actions taken, with any traces (Munos et al. 2016).

    ::

        G[t] = rewards[t] + gamma * (next_values[t] + traces[t + 1] * (G[t + 1] - q_values[t + 1]))

    With `pi` and `mu` the target and behaviour policies' probabilities of a step's action, the
    traces are ``lam * min(1, pi / mu)`` in `retrace`, ``lam * pi`` in tree backup, `lam` in
    Harutyunyan's Q(lambda), and ``pi / mu`` in importance sampling.

    Parameters
    ----------
    rewards, terminated, truncated
        Shape ``(T, ...)``, as for `gae`.
    q_values
        Shape ``(T, ...)``: the Q value of each step's own action.
    next_values
        Shape ``(T, ...)``: the target policy's expected Q at the observation that a step led to.
    traces
        Shape ``(T, ...)``: the trace of each step's own action. That of an episode's first step is
        not used.
    gamma
        In ``[0, 1]``: a scalar, or one per step.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> steps = [1, 1], [0, 2], [2, 4], [0, 0]
    >>> rlcore.returns.off_policy_returns(*steps, traces=[1, 0.5], gamma=0.5)
    array([2.25, 3.  ], dtype=float32)
    """
    steps = {
        "rewards": rewards,
        "q_values": q_values,
        "next_values": next_values,
        "traces": traces,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
    }
    return estimate(_off_policy_returns, axis, stop_target_gradients, steps)


def _off_policy_returns(
    be: Backend,
    rewards: Array,
    q_values: Array,
    next_values: Array,
    traces: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Array,
) -> Array:
    steps = rewards, q_values, next_values, terminated, truncated, gamma, traces
    return recurrence(be, *steps, *optional_arg(valid), form=OFF_POLICY)[1]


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
    valid: ArrayLike = None,
    axis: int = 0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return Retrace's targets for the actions taken (Munos et al. 2016).

    They are the `off_policy_returns` of the traces ``c[t] = lam[t] * min(1, ratio[t])``::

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
        In ``[0, 1]``: scalars, or one per step.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    targets
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.retrace([1, 1], [0, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    array([2.5, 3. ], dtype=float32)
    """
    steps = {
        "rewards": rewards,
        "q_values": q_values,
        "next_values": next_values,
        "log_ratios": log_ratios,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": lam,
    }
    return estimate(_retrace, axis, stop_target_gradients, steps)


def _retrace(be: Backend, log_ratios: Array, lam: Array, **steps: Array) -> Array:
    # The trace of an episode's first step is not used, so a NaN there must not reach a gradient.
    xp, is_nan = be.xp, be.xp.isnan(log_ratios)
    ratios = xp.exp(xp.where(is_nan | (log_ratios > 0), 0.0, log_ratios))
    traces = xp.where(is_nan, math.nan, lam * ratios)
    return _off_policy_returns(be, traces=traces, **steps)
