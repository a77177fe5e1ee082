"""Returns and advantages of trajectories that the policy being learnt has collected."""

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import ADVANTAGE, LAMBDA_RETURN

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, optional_arg
from .._primitives.recurrence import n_step_sums, recurrence
from ._steps import estimate

#: Beyond this `n` the array code is faster: its work grows with log(n), and the kernel's with n.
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
    """Return generalised advantage estimates (Schulman et al. 2016), and value targets.

    Within each episode::

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[t + 1]

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `values`,
    `next_values`, `gamma` and `lam` carry gradient.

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
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    lam : float or array (T, ...), default 0.95
        The decay of the trace, in ``[0, 1]``. ``lam[t]`` applies to what follows step `t`.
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
        The estimates, not normalised.
    targets : array (T, ...)
        ``advantages + values``, on which to train the critic.

    Examples
    --------
    The second step is truncated, so it bootstraps from 4 and ignores the third:

    >>> rewards, values, next_values = [1, 1, 1], [1, 2, 10], [2, 4, 20]
    >>> terminated, truncated = [0, 0, 0], [0, 1, 0]
    >>> rlcore.returns.gae(rewards, values, next_values, terminated, truncated, gamma=0.5, lam=0.5)
    (array([1.25, 1.  , 1.  ], dtype=float32), array([ 2.25,  3.  , 11.  ], dtype=float32))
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
    """Return the lambda-returns of TD(lambda) (Sutton 1988).

    Within each episode::

        G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])

    At a termination, `G` is the reward alone. At a truncation and at the last step, it is
    ``rewards + gamma * next_values``.

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `next_values`,
    `gamma` and `lam` carry gradient, as Dreamer's imagined returns need.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    next_values : array (T, ...)
        The value of the observation that each step led to. After a truncation, that is the
        episode's true last observation, not the first of the next episode. It is ignored at a
        termination.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    lam : float or array (T, ...), default 0.95
        The decay of the trace, in ``[0, 1]``. ``lam[t]`` applies to what follows step `t`. 0 gives
        one-step targets, and 1 gives `discounted_returns`.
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
    returns : array (T, ...)
        `G` above.

    Examples
    --------
    >>> rlcore.returns.lambda_returns([1, 1], [4, 4], terminated=[0, 1], gamma=0.5, lam=0.5)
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
    """Return the discounted sum of each step's reward and the later rewards of its episode.

    ``G[t] = rewards[t] + gamma * G[t + 1]``

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `next_values` and
    `gamma` carry gradient.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    next_values : array (T, ...), default None
        The value of the observation that each step led to. Only truncated steps and the last step
        use it. Without it, they bootstrap from 0.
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
    returns : array (T, ...)
        `G` above.

    Examples
    --------
    >>> rlcore.returns.discounted_returns([1, 1, 1], terminated=[0, 1, 0], gamma=0.5)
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

    Gradients: none by default. With ``stop_target_gradients=False``, `rewards`, `next_values`,
    `gamma` and `lam` carry gradient.

    Parameters
    ----------
    rewards : array (T, ...)
        The reward of each of `T` steps. The other axes are batch axes, such as environments.
    next_values : array (T, ...)
        The value of the observation that each step led to. After a truncation, that is the
        episode's true last observation, not the first of the next episode. It is ignored at a
        termination.
    terminated : bool array (T, ...)
        True where a step ended its episode for good, so that nothing after it counts.
    truncated : bool array (T, ...), default None
        True where an episode was cut short, as by a time limit. Such a step, like the last one,
        bootstraps from `next_values` and takes nothing from later steps.
    n : int
        The most rewards in a sum, at least 1. It cannot be traced.
    gamma : float or array (T, ...), default 0.99
        The discount, in ``[0, 1]``. ``gamma[t]`` discounts what follows step `t`.
    lam : float or array (T, ...), default 1.0
        In ``[0, 1]``. Below 1, the result mixes the returns of 1 to `k` steps: it is the
        `lambda_returns` of those `k` steps alone.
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
    returns : array (T, ...)
        `G` above.

    Examples
    --------
    >>> rlcore.returns.n_step_returns([1, 1, 1], [8, 8, 8], terminated=[0, 0, 0], n=2, gamma=0.5)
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
