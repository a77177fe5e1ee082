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
from ._array_ops import ArrayLike, ArrayT, clamp, delayed, frozen, shaped, weighted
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

_LIMITS = {"gamma": 1.0, "lam": 1.0, "rho_clip": math.inf, "c_clip": math.inf}


def _read(stop: bool, terminated: Any, truncated: Any, **named: Any) -> tuple[Any, ...]:
    """Return the backend, the two flags, and then the series and settings in the order given."""
    be = resolve(terminated, truncated, *named.values())
    series = {name: x for name, x in named.items() if name not in _LIMITS}
    series = dict(zip(series, _checks.floats(be, **series), strict=True))
    terminated = _checks.flags(be, "terminated", terminated)
    truncated = None if truncated is None else _checks.flags(be, "truncated", truncated)
    _checks.same_shape(**series, terminated=terminated, truncated=truncated)
    if terminated.ndim == 0:
        raise ValueError("rewards must have a leading time axis, got a scalar")
    dtype, stop = series["rewards"].dtype, _checks.switch("stop_target_gradients", stop)
    values = (
        series[name] if name in series else _checks.setting(be, name, x, dtype, 0, _LIMITS[name])
        for name, x in named.items()
    )
    return be, terminated, truncated, *(frozen(be, x, stop) for x in values)


def _ends(terminated: Array, truncated: Array) -> Array:
    return terminated if truncated is None else terminated | truncated


def _following(be: Backend, x: Array, last: float, steps: int = 1) -> Array:
    """Return ``x[t + steps]``, and `last` where that lies beyond the end."""
    rest = x[min(steps, x.shape[0]) :, ...]
    return be.xp.concat([rest, be.full((x.shape[0] - rest.shape[0], *x.shape[1:]), last, x.dtype)])


def _accumulate(
    be: Backend,
    series: tuple[Array, Array, Array],
    terminated: Array,
    truncated: Array,
    gamma: Array,
    decay: Array,
) -> tuple[Array, Array]:
    """Sum the TD errors of rewards, values and next values within each episode, fading by `decay`.

    Return the sums, and the sums plus the values.
    """
    shape = terminated.shape
    flat = (shape[0], math.prod(shape[1:]))
    arrays = [
        shaped(be, x, flat)
        for x in (*series, terminated, terminated if truncated is None else truncated)
    ]
    settings = [be.xp.reshape(x, flat if x.ndim else (1, 1)) for x in (gamma, decay)]
    sums, totals = recurrence(be, *arrays, *settings)
    return shaped(be, sums, shape), shaped(be, totals, shape)


def _backup(be: Backend, rewards: Array, gamma: Array, values: Array, terminated: Array) -> Array:
    return rewards + gamma * be.xp.where(terminated, 0.0, values)


def _clipped_ratios(be: Backend, log_ratios: Array, limit: Array) -> Array:
    xp = be.xp
    above = ~(log_ratios <= xp.log(be.stop_gradient(limit))) & ~xp.isnan(log_ratios)
    return xp.where(above, limit, xp.exp(xp.where(above, 0.0, log_ratios)))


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

    Examples
    --------
    >>> advantages, targets = rlcore.returns.gae(
    ...     [1, 1, 1], [1, 2, 10], [2, 4, 20], [0, 0, 0], [0, 1, 0], gamma=0.5, lam=0.5
    ... )
    >>> advantages
    array([1.25, 1.  , 1.  ], dtype=float32)
    """
    series = {"rewards": rewards, "values": values, "next_values": next_values}
    return _gae(
        *_read(stop_target_gradients, terminated, truncated, **series, gamma=gamma, lam=lam)
    )


@fused
def _gae(be: Backend, terminated: Array, truncated: Array, *arrays: Array) -> tuple[Array, Array]:
    rewards, values, next_values, gamma, lam = arrays
    return _accumulate(
        be, (rewards, values, next_values), terminated, truncated, gamma, gamma * lam
    )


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

    Examples
    --------
    >>> rlcore.returns.lambda_returns([1, 1], [4, 4], [0, 1], gamma=0.5, lam=0.5)
    array([2.25, 1.  ], dtype=float32)
    """
    named = {"rewards": rewards, "next_values": next_values, "gamma": gamma, "lam": lam}
    return _lambda_returns(*_read(stop_target_gradients, terminated, truncated, **named))


@fused
def _lambda_returns(be: Backend, terminated: Array, truncated: Array, *arrays: Array) -> Array:
    rewards, next_values, gamma, lam = arrays
    ends = _ends(terminated, truncated) | _following(be, be.xp.zeros_like(terminated), True)
    bootstrap = weighted(be, be.xp.where(ends, 1.0, 1 - lam), next_values)
    series = rewards, be.xp.zeros_like(rewards), bootstrap
    return _accumulate(be, series, terminated, truncated, gamma, gamma * lam)[0]


def discounted_returns(
    rewards: ArrayT,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    next_values: ArrayLike = None,
    gamma: ArrayLike = 0.99,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``G[t] = rewards[t] + gamma * G[t + 1]``.

    Truncations and the last step bootstrap from `next_values`, or from 0 without it.

    Examples
    --------
    >>> rlcore.returns.discounted_returns([1, 1, 1], [0, 1, 0], gamma=0.5)
    array([1.5, 1. , 1. ], dtype=float32)
    """
    if next_values is None:
        be = resolve(rewards, terminated, truncated, gamma)
        with be.scope():
            next_values = be.xp.zeros_like(*_checks.floats(be, rewards=rewards))
    named = {"rewards": rewards, "next_values": next_values, "gamma": gamma, "lam": 1.0}
    return _lambda_returns(*_read(stop_target_gradients, terminated, truncated, **named))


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

    Examples
    --------
    >>> rlcore.returns.n_step_returns([1, 1, 1], [8, 8, 8], [0, 0, 0], n=2, gamma=0.5)
    array([3.5, 3.5, 5. ], dtype=float32)
    """
    named = {"rewards": rewards, "next_values": next_values, "gamma": gamma}
    arrays = _read(stop_target_gradients, terminated, truncated, **named)
    return _n_step_returns(*arrays, n=_checks.count("n", n))


@fused
def _n_step_returns(
    be: Backend, terminated: Array, truncated: Array, *arrays: Array, n: int
) -> Array:
    rewards, next_values, gamma = arrays
    ends = _ends(terminated, truncated) | _following(be, be.xp.zeros_like(terminated), True)
    returns = _backup(be, rewards, gamma, next_values, terminated)
    # The other n - 1 steps are put in front in spans of 1, 2, 4 and so on. Unlike adding one reward
    # at a time, that takes log(n) passes and keeps a long sum accurate. `sums` is the return of a
    # span, which bootstraps only if the episode `ends` within it.
    sums, span, missing = be.xp.where(ends, returns, rewards), 1, min(n, rewards.shape[0]) - 1
    while missing > 0:
        # In JAX a large int exponent loses digits, since it is applied by repeated squaring, and a
        # small float exponent makes higher derivatives NaN at a gamma of 0.
        discount = gamma ** (span if span < 16 else float(span))
        if missing % 2:
            returns = _backup(be, sums, discount, _following(be, returns, 0, span), ends)
        if missing > 1:
            sums = _backup(be, sums, discount, _following(be, sums, 0, span), ends)
            ends = ends | _following(be, ends, True, span)
        span, missing = 2 * span, missing // 2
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

    `log_ratios` is the log of the target over the behaviour policy's probability of each action.
    With `rho` and `c` the ratios under their clips, and `delta` the TD error::

        E[t] = rho[t] * delta[t] + gamma * lam * c[t] * E[t + 1]
        advantages[t] = rho[t] * (delta[t] + gamma * lam * E[t + 1])
        targets = values + E

    Examples
    --------
    >>> rlcore.returns.vtrace([1, 1], [1, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    (array([1.5, 1. ], dtype=float32), array([2.5, 3. ], dtype=float32))
    """
    series = {"rewards": rewards, "values": values, "next_values": next_values}
    named = {"log_ratios": log_ratios, "gamma": gamma, "lam": lam}
    clips = {"rho_clip": rho_clip, "c_clip": c_clip}
    for name, clip in clips.items():
        _checks.refuse_bool(name, clip)
    return _vtrace(*_read(stop_target_gradients, terminated, truncated, **series, **named, **clips))


@fused
def _vtrace(
    be: Backend, terminated: Array, truncated: Array, *arrays: Array
) -> tuple[Array, Array]:
    rewards, values, next_values, log_ratios, gamma, lam, rho_clip, c_clip = arrays
    rho, c = _clipped_ratios(be, log_ratios, rho_clip), _clipped_ratios(be, log_ratios, c_clip)
    ends = _ends(terminated, truncated)
    delta = _backup(be, rewards, gamma, next_values, terminated) - values
    zeros = be.xp.zeros_like(delta)
    errors, _ = _accumulate(be, (rho * delta, zeros, zeros), ends, None, gamma, gamma * lam * c)
    return rho * _backup(be, delta, gamma * lam, _following(be, errors, 0), ends), values + errors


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

    `q_values` and `log_ratios` belong to each step's own action, and `next_values` is the target
    policy's expected Q at the next observation. With ``c = lam * min(1, ratio)``::

        G[t] = rewards[t] + gamma * (next_values[t] + c[t + 1] * (G[t + 1] - q_values[t + 1]))

    Examples
    --------
    >>> rlcore.returns.retrace([1, 1], [0, 2], [2, 4], [0, 0], log_ratios=[0, 0], gamma=0.5)
    array([2.5, 3. ], dtype=float32)
    """
    series = {"rewards": rewards, "q_values": q_values, "next_values": next_values}
    named = {"log_ratios": log_ratios, "gamma": gamma, "lam": lam}
    return _retrace(*_read(stop_target_gradients, terminated, truncated, **series, **named))


@fused
def _retrace(be: Backend, terminated: Array, truncated: Array, *arrays: Array) -> Array:
    rewards, q_values, next_values, log_ratios, gamma, lam = arrays
    c = lam * be.xp.exp(clamp(be, _following(be, log_ratios, 0), high=0.0))
    return _accumulate(
        be, (rewards, q_values, next_values), terminated, truncated, gamma, gamma * c
    )[1]


def valid_steps(terminated: ArrayT, truncated: ArrayLike, previous_done: ArrayLike) -> ArrayT:
    """Return False on the steps in which a next-step autoreset environment only resets.

    `previous_done`, a scalar or of shape ``terminated.shape[1:]``, says whether the step before
    the first one ended an episode.

    Examples
    --------
    >>> rlcore.returns.valid_steps([0, 1, 0, 0], [0, 0, 0, 0], False)
    array([ True,  True, False,  True])
    """
    be = resolve(terminated, truncated, previous_done)
    ended = _checks.flags(be, "terminated", terminated)
    cut = None if truncated is None else _checks.flags(be, "truncated", truncated)
    _checks.same_shape(terminated=ended, truncated=cut)
    if ended.ndim == 0:
        raise ValueError("terminated must have a leading time axis, got a scalar")
    previous = _checks.flags(be, "previous_done", previous_done)
    _checks.scalar_or_shape("previous_done", previous, ended.shape[1:])
    with be.scope():
        return ~delayed(be, _ends(ended, cut), previous)
