"""Advantages of steps, groups and tokens. No result carries gradient."""

import numpy as np

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import ADVANTAGE, HEADROOM

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, advanced, as_rows, clamp, optional_arg, shaped
from .._compile import eager, fused
from .._primitives.recurrence import discounted_sums, recurrence
from .._primitives.standardize import deviations_and_count, spread, standardize
from .._reduce import check_valid, count_valid, zero_invalid

# The kernels give a row to one thread or block, so longer rows are faster as array code.
_LONGEST_FOR_A_KERNEL = 1 << 14


def _check_finite(be: Backend, name: str, x: Array, valid: Array) -> None:
    """Refuse a valid entry that is not finite, as it would spoil all that share its mean."""
    known_x = be.known(x)
    known_valid = np.True_ if valid is None else be.known(valid)
    if known_x is not None and known_valid is not None:
        good = np.isfinite(known_x) | ~known_valid
        _checks.require(name, known_x, good, "finite, or left out with valid=")


def _in_one_row(be: Backend, x: Array) -> Array:
    return None if x is None else be.reshape(x, (1, -1))


def _standardize_rows(be: Backend, x: Array, valid: Array, eps: Array, ddof: int) -> Array:
    is_long = not be.is_tracing() and x.shape[-1] > _LONGEST_FOR_A_KERNEL  # a traced size may vary
    compute = standardize.portable if is_long else standardize
    return compute(be, x, eps, *optional_arg(valid), ddof=ddof)[0]


@fused
def _normalize(be: Backend, x: Array, valid: Array, eps: Array, *, ddof: int) -> Array:
    normalized = _standardize_rows(be, _in_one_row(be, x), _in_one_row(be, valid), eps, ddof)
    return be.reshape(normalized, x.shape)


@eager
def _checked_normalize(be: Backend, x: Array, valid: Array, eps: float, *, ddof: int) -> Array:
    _check_finite(be, "advantages", x, valid)
    if 0 in x.shape:
        return x
    return _normalize(be, x, valid, _checks.setting(be, "eps", eps, x.dtype), ddof=ddof)


def _centre_groups(
    be: Backend, x: Array, valid: Array, eps: Array, *, scale: str, ddof: int
) -> Array:
    """Centre each row, and divide by the standard deviation of its "group" or of the "batch"."""
    if scale == "group":
        valid_rows = None if valid is None else as_rows(be, valid)
        return shaped(be, _standardize_rows(be, as_rows(be, x), valid_rows, eps, ddof), x.shape)
    deviations, _ = deviations_and_count(be, x, valid)  # divided by HEADROOM, against overflow
    if scale == "none":
        return deviations * HEADROOM
    of_batch = deviations_and_count(be, _in_one_row(be, x), _in_one_row(be, valid))
    return zero_invalid(be, valid, deviations / spread(be, *of_batch, eps, ddof)[0, 0])


@fused
def _group_advantages(
    be: Backend, x: Array, valid: Array, eps: Array, *, scale: str, baseline: str, ddof: int
) -> Array:
    centred = _centre_groups(be, x, valid, eps, scale=scale, ddof=ddof)
    if baseline == "mean":
        return centred
    # A reward lies n / (n - 1) times as far from the mean of the others as from the mean of all n.
    count = be.full((), x.shape[-1], x.dtype)
    if valid is not None:
        count = count_valid(be, valid, x, -1)[..., None]
    return centred * (count / clamp(be, count - 1, 1.0))


def normalize_advantages(
    advantages: ArrayT, *, valid: ArrayLike = None, ddof: int = 1, eps: float = 1e-8
) -> ArrayT:
    """Standardise advantages over the whole batch, as PPO does.

    ``(advantages - mean) / (std + eps)``, where `mean` and `std` are those of all valid entries.
    Equal advantages, or a single one, give exactly 0.

    Gradients: the result carries none.

    Parameters
    ----------
    advantages : array (...)
        Of any shape. A valid one that is NaN or infinite would spoil them all, so it raises a
        ValueError wherever values can be checked.
    valid : bool array (...), default None
        True for the entries that count. The others may hold anything, and give 0.
    ddof : int, default 1
        The variance is the sum of squares over ``count - ddof``. Torch's `std` uses 1, and NumPy's
        and JAX's use 0.
    eps : float, default 1e-8
        A Python number of at least 0.

    Returns
    -------
    normalized : array (...)
        Shaped like `advantages`.

    Examples
    --------
    >>> rlcore.losses.normalize_advantages([1.0, 3.0, 99.0], valid=[1, 1, 0], ddof=0)
    array([-1.,  1.,  0.], dtype=float32)
    """
    be = resolve(advantages, valid)
    ddof = _checks.count("ddof", ddof, 0)
    (x,) = _checks.floats(be, advantages=advantages)
    valid = check_valid(be, valid, x.shape)
    return _checked_normalize(be, be.stop_gradient(x), valid, _checks.number("eps", eps), ddof=ddof)


def group_advantages(
    rewards: ArrayT,
    *,
    scale: bool | str = True,
    baseline: str = "mean",
    ddof: int = 1,
    eps: float = 1e-4,
    valid: ArrayLike = None,
) -> ArrayT:
    """Return each completion's advantage over the others of its prompt, as in GRPO.

    ``(rewards - baseline) / (std + eps)`` (Shao et al. 2024). A group of equal rewards gives
    exactly 0.

    Gradients: the result carries none.

    Parameters
    ----------
    rewards : array (..., G)
        The rewards of each prompt's group of `G` completions. A valid one that is NaN or infinite
        raises a ValueError wherever values can be checked.
    scale : bool or str, default True
        True or "group" takes `std` over each group, and "batch" over all the rewards. False or
        "none" divides by nothing.
    baseline : str, default "mean"
        "mean" is the group's mean. "leave_one_out" is the mean of the group's other rewards (Kool
        et al. 2019), which with ``scale=False`` is RLOO. A reward with no others gives 0.
    ddof : int, default 1
        The variance is the sum of squares over ``count - ddof``. Torch's `std` uses 1, and NumPy's
        and JAX's use 0.
    eps : float, default 1e-4
        A Python number of at least 0.
    valid : bool array (..., G), default None
        False for a completion with no reward, as when its grader failed. That reward may hold
        anything, counts in no mean or `std`, and gives 0.

    Returns
    -------
    advantages : array (..., G)
        One for each completion.

    Examples
    --------
    >>> rlcore.losses.group_advantages([[0.0, 1.0], [0.7, 0.7]], scale=False)
    array([[-0.5,  0.5],
           [ 0. ,  0. ]], dtype=float32)
    """
    be = resolve(rewards, valid)
    ddof = _checks.count("ddof", ddof, 0)
    _checks.choice("baseline", baseline, ("mean", "leave_one_out"))
    if isinstance(scale, str):
        _checks.choice("scale", scale, ("group", "batch", "none"))
    else:
        scale = "group" if _checks.switch("scale", scale) else "none"
    x = be.stop_gradient(*_checks.floats(be, rewards=rewards))
    valid = check_valid(be, valid, x.shape)
    _check_finite(be, "rewards", x, valid)
    epsilon = _checks.setting(be, "eps", _checks.number("eps", eps), x.dtype)
    if 0 in _checks.classes("rewards", x).shape:
        return x
    return _group_advantages(be, x, valid, epsilon, scale=scale, baseline=baseline, ddof=ddof)


@fused
def _token_gae(
    be: Backend, rewards: Array, values: Array, valid: Array, gamma: Array, lam: Array
) -> tuple[Array, ...]:
    xp, shape = be.xp, rewards.shape
    rewards, values, valid = (as_rows(be, x).T for x in (rewards, values, valid))
    gamma, lam, never = be.reshape(gamma, (1, 1)), be.reshape(lam, (1, 1)), xp.zeros_like(valid)
    # An undiscounted sum that stops at each valid token gives every position the value of the first
    # valid token from there on.
    valid_values = zero_invalid(be, valid, values)
    first_valid_values = discounted_sums(be, valid_values, be.full((1, 1), 1, values.dtype), valid)
    next_values = advanced(be, first_valid_values, 0)
    steps = rewards, values, next_values, never, never, gamma, lam, valid
    results = recurrence(be, *steps, form=ADVANTAGE)
    # Flattening copies, so that the results are contiguous.
    return tuple(be.reshape(be.reshape(x.T, (-1,)), shape) for x in results)


def token_gae(
    rewards: ArrayT,
    values: ArrayLike,
    valid: ArrayLike,
    *,
    gamma: ArrayLike = 1.0,
    lam: ArrayLike = 1.0,
) -> tuple[ArrayT, ArrayT]:
    """Return generalised advantages (Schulman et al. 2016) and value targets of a model's tokens.

    With `next` the next valid token after token `t`::

        delta[t] = rewards[t] + gamma * values[next] - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[next]

    After the last valid token, ``values[next]`` and ``advantages[next]`` are 0.

    Gradients: the results carry none.

    Parameters
    ----------
    rewards : array (..., T)
        The reward of each of `T` tokens, batch first. Put a completion's reward on its last *valid*
        token: a reward on padding is ignored.
    values : array (..., T)
        ``values[..., t]`` is the critic's value before token `t` is chosen.
    valid : bool array (..., T)
        True for the tokens that the policy chose. The others, such as a prompt, tool output or
        padding, may hold anything, take no discount and give 0.
    gamma : float, default 1.0
        The discount, in ``[0, 1]``.
    lam : float, default 1.0
        The decay of the trace, in ``[0, 1]``.

    Returns
    -------
    advantages : array (..., T)
        The estimates, not normalised.
    targets : array (..., T)
        ``advantages + values``, on which to train the critic.

    Examples
    --------
    The middle token is tool output, and is skipped:

    >>> rlcore.losses.token_gae([0, 0, 1], values=[0.25, 99, 0.5], valid=[1, 0, 1], lam=0.5)
    (array([0.5, 0. , 0.5], dtype=float32), array([0.75, 0.  , 1.  ], dtype=float32))
    """
    be = resolve(rewards, values, valid, gamma, lam)
    x, values = _checks.floats(be, rewards=rewards, values=values)
    valid = _checks.flags(be, "valid", valid)
    _, values, valid = _checks.like_first(
        be, rewards=_checks.classes("rewards", x), values=values, valid=valid
    )
    gamma = _checks.setting(be, "gamma", gamma, x.dtype, 0, 1)
    lam = _checks.setting(be, "lam", lam, x.dtype, 0, 1)
    return _token_gae(be, *be.stop_gradients(x, values, valid, gamma, lam))
