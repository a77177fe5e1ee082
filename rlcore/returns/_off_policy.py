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

    Within each episode, with ``ratio = exp(log_ratios)``::

        rho, c = min(ratio, rho_clip), min(ratio, c_clip)
        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        E[t] = rho[t] * delta[t] + gamma * lam * c[t] * E[t + 1]
        advantages[t] = rho[t] * (delta[t] + gamma * lam * E[t + 1])
        targets = values + E

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `values`,
    `next_values`, `log_ratios`, `gamma`, `lam` and the three clips carry gradient.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    values : array (T, ...)
        The value of the observation at which each step began.
    next_values : array (T, ...)
        The value of the observation that each step led to. After a truncation, that is the
        episode's true last observation, not the first of the next episode. It is ignored at a
        termination.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    log_ratios : array (T, ...)
        ``log(pi / mu)``, where `pi` and `mu` are the target and the behaviour policy's
        probabilities of each step's own action.
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    lam : float or array (T, ...), default 1.0
        The decay of the trace, in ``[0, 1]``. ``lam[t]`` applies to what follows step `t`.
    rho_clip : float, default 1.0
        The largest ratio that weights a TD error, at least 0. Infinity turns this clip off.
    c_clip : float, default 1.0
        The largest ratio in the trace, at least 0. Infinity turns this clip off.
    pg_rho_clip : float, default None
        If given, it replaces `rho_clip` in the leading `rho` of the advantages.
    valid : bool array (T, ...), default None
        True for the steps that count. The others are as if cut out of the sequence: they may hold
        anything, take no discount and give 0. The last valid step bootstraps from its own
        `next_values`.
    axis : int, default 0
        The axis of time, in the arguments and the results. Batch-first arrays take 1.
    stop_target_gradients : bool, default True
        Whether the results are cut off from the gradient.

    Returns
    -------
    advantages : array (T, ...)
        For the policy gradient. They already include the importance weight `rho`.
    targets : array (T, ...)
        For the critic.

    Examples
    --------
    The target policy would take the second action half as often, so its TD error counts half:

    >>> rewards, values, next_values, terminated = [1, 1], [1, 2], [2, 4], [0, 0]
    >>> rlcore.returns.vtrace(
    ...     rewards, values, next_values, terminated, log_ratios=np.log([1, 0.5]), gamma=0.5
    ... )
    (array([1.25, 0.5 ]), array([2.25, 2.5 ]))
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
    if valid is not None:  # an invalid step adds nothing, and passes the later sum on undiscounted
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

    Within each episode::

        G[t] = rewards[t] + gamma * (next_values[t] + traces[t + 1] * (G[t + 1] - q_values[t + 1]))

    The traces choose the method. With `pi` and `mu` the target and the behaviour policy's
    probabilities of a step's action, they are::

        lam * min(1, pi / mu)   Retrace, which `retrace` works out
        lam * pi                tree backup
        lam                     Harutyunyan's Q(lambda)
        lam if greedy else 0    Watkins's Q(lambda), with the best Q value as `next_values`
        pi / mu                 importance sampling

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `q_values`,
    `next_values`, `traces` and `gamma` carry gradient.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    q_values : array (T, ...)
        The Q value of each step's own observation and action.
    next_values : array (T, ...)
        The target policy's expected Q value at the observation that each step led to. After a
        truncation, that is the episode's true last observation. It is ignored at a termination.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    traces : array (T, ...)
        The trace of each step's own action. That of an episode's first step is not used.
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    valid : bool array (T, ...), default None
        True for the steps that count. The others are as if cut out of the sequence: they may hold
        anything, take no discount and give 0. The last valid step bootstraps from its own
        `next_values`.
    axis : int, default 0
        The axis of time, in the arguments and the results. Batch-first arrays take 1.
    stop_target_gradients : bool, default True
        Whether the results are cut off from the gradient.

    Returns
    -------
    targets : array (T, ...)
        `G` above, on which to train `q_values`.

    Examples
    --------
    Tree backup, where the target policy takes the second action half of the time:

    >>> rewards, q_values, next_values, terminated = [1, 1], [0, 2], [2, 4], [0, 0]
    >>> rlcore.returns.off_policy_returns(
    ...     rewards, q_values, next_values, terminated, traces=[1, 0.5], gamma=0.5
    ... )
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
    _, targets = recurrence(be, *steps, *optional_arg(valid), form=OFF_POLICY)
    return targets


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

    Within each episode::

        c[t] = lam[t] * min(1, exp(log_ratios[t]))
        G[t] = rewards[t] + gamma * (next_values[t] + c[t + 1] * (G[t + 1] - q_values[t + 1]))

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `q_values`,
    `next_values`, `log_ratios`, `gamma` and `lam` carry gradient.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    q_values : array (T, ...)
        The Q value of each step's own observation and action.
    next_values : array (T, ...)
        The target policy's expected Q value at the observation that each step led to. After a
        truncation, that is the episode's true last observation. It is ignored at a termination.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    log_ratios : array (T, ...)
        ``log(pi / mu)``, where `pi` and `mu` are the target and the behaviour policy's
        probabilities of each step's own action. That of an episode's first step is not used.
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    lam : float or array (T, ...), default 1.0
        The decay of the trace, in ``[0, 1]``. ``lam[t]`` belongs to step `t`'s own action, as
        ``log_ratios[t]`` does.
    valid : bool array (T, ...), default None
        True for the steps that count. The others are as if cut out of the sequence: they may hold
        anything, take no discount and give 0. The last valid step bootstraps from its own
        `next_values`.
    axis : int, default 0
        The axis of time, in the arguments and the results. Batch-first arrays take 1.
    stop_target_gradients : bool, default True
        Whether the results are cut off from the gradient.

    Returns
    -------
    targets : array (T, ...)
        `G` above, on which to train `q_values`.

    Examples
    --------
    >>> rewards, q_values, next_values, terminated = [1, 1], [0, 2], [2, 4], [0, 0]
    >>> rlcore.returns.retrace(
    ...     rewards, q_values, next_values, terminated, log_ratios=[0, 0], gamma=0.5
    ... )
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
