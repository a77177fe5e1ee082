"""Returns and advantages of trajectories that the policy being learnt has collected."""

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import ADVANTAGE, LAMBDA_RETURN

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, optional_arg
from .._primitives.recurrence import n_step_sums, recurrence
from ._steps import estimate

#: The kernel's work grows with `n`, and that of the definition with its logarithm.
_LONGEST_FOR_KERNEL = 64


def gae(
    rewards: ArrayT,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 0.95,
    valid: ArrayLike = None,
    axis: int = 0,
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
        The discount and the decay of the trace, in ``[0, 1]``: scalars, or one per step.
        ``gamma[t]`` and ``lam[t]`` apply to what follows step `t`.
    valid
        True for the steps that count, of shape ``(T, ...)``. The others are as if cut out of the
        sequence: they may hold anything, take no discount and give 0.
    axis
        The axis of time, in the arguments and the results.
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
    steps = {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": lam,
    }
    return estimate(_gae, axis, stop_target_gradients, steps)


def _gae(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Array,
    lam: Array,
) -> tuple[Array, ...]:
    steps = rewards, values, next_values, terminated, truncated, gamma, lam
    return recurrence(be, *steps, *optional_arg(valid), form=ADVANTAGE)


def lambda_returns(
    rewards: ArrayT,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 0.95,
    valid: ArrayLike = None,
    axis: int = 0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return ``G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])``.

    Parameters
    ----------
    rewards, next_values, terminated, truncated
        Shape ``(T, ...)``, as for `gae`. At a termination `G` is the reward alone. At a truncation
        and at the last step it is ``rewards + gamma * next_values``.
    gamma, lam
        In ``[0, 1]``: scalars, or one per step.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.lambda_returns([1, 1], [4, 4], [0, 1], gamma=0.5, lam=0.5)
    array([2.25, 1.  ], dtype=float32)
    """
    steps = {
        "rewards": rewards,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": lam,
    }
    return estimate(_lambda_returns, axis, stop_target_gradients, steps)


def _lambda_returns(
    be: Backend,
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Array,
    lam: Array,
) -> Array:
    no_values = be.full((1, 1), 0, rewards.dtype)
    steps = rewards, no_values, next_values, terminated, truncated, gamma, lam
    return recurrence(be, *steps, *optional_arg(valid), form=LAMBDA_RETURN)[0]


def discounted_returns(
    rewards: ArrayT,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    next_values: ArrayLike = None,
    gamma: ArrayLike = 0.99,
    valid: ArrayLike = None,
    axis: int = 0,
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
        In ``[0, 1]``: a scalar, or one per step.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.discounted_returns([1, 1, 1], [0, 1, 0], gamma=0.5)
    array([1.5, 1. , 1. ], dtype=float32)
    """
    if next_values is None:
        be = resolve(rewards, terminated, truncated, valid, gamma)
        with be.scope():
            next_values = be.xp.zeros_like(*_checks.floats(be, rewards=rewards))
    steps = {
        "rewards": rewards,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": 1.0,
    }
    return estimate(_lambda_returns, axis, stop_target_gradients, steps)


def n_step_returns(
    rewards: ArrayT,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike = None,
    *,
    n: int,
    gamma: ArrayLike = 0.99,
    lam: ArrayLike = 1.0,
    valid: ArrayLike = None,
    axis: int = 0,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the discounted sum of up to `n` rewards, plus the discounted value after them.

    With `k` the lesser of `n` and the steps that are left in the episode and in the arrays::

        G[t] = sum(gamma**i * rewards[t + i] for i in range(k)) + gamma**k * next_values[t + k - 1]

    With `lam` below 1, it is the `lambda_returns` of those `k` steps alone.

    Parameters
    ----------
    rewards, next_values, terminated, truncated
        Shape ``(T, ...)``, as for `gae`. The value after a termination counts as 0.
    n
        A positive int.
    gamma, lam
        In ``[0, 1]``: scalars, or one per step.
    valid, axis, stop_target_gradients
        As for `gae`.

    Returns
    -------
    returns
        Shape ``(T, ...)``.

    Examples
    --------
    >>> rlcore.returns.n_step_returns([1, 1, 1], [8, 8, 8], [0, 0, 0], n=2, gamma=0.5)
    array([3.5, 3.5, 5. ], dtype=float32)
    """
    steps = {
        "rewards": rewards,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
        "gamma": gamma,
        "lam": lam,
    }
    return estimate(_n_step_returns, axis, stop_target_gradients, steps, n=_checks.count("n", n))


def _n_step_returns(
    be: Backend,
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Array,
    lam: Array,
    n: int,
) -> Array:
    sums = n_step_sums if n <= _LONGEST_FOR_KERNEL else n_step_sums.portable
    steps = rewards, next_values, terminated, truncated, gamma, lam
    return sums(be, *steps, *optional_arg(valid), n=n)[0]
