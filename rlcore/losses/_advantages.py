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


def _by_rows(be: Backend, x: Array, valid: Array, eps: Array, ddof: int) -> Array:
    is_long = not be.is_tracing() and x.shape[-1] > _LONGEST_FOR_A_KERNEL  # a traced size may vary
    compute = standardize.portable if is_long else standardize
    return compute(be, x, eps, *optional_arg(valid), ddof=ddof)[0]


@fused
def _normalize(be: Backend, x: Array, valid: Array, eps: Array, *, ddof: int) -> Array:
    normalized = _by_rows(be, _in_one_row(be, x), _in_one_row(be, valid), eps, ddof)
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
        return shaped(be, _by_rows(be, as_rows(be, x), valid_rows, eps, ddof), x.shape)
    deviations, _ = deviations_and_count(be, x, valid)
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
    """Return ``(advantages - mean) / (std + eps)`` over all valid entries, without gradient.

    Equal advantages, or a single one, give exactly 0.

    Parameters
    ----------
    advantages
        Any shape. Those that are valid must be finite.
    valid
        Of the same shape. The other entries may hold anything, and give 0.
    ddof
        The variance is the sum of squares over ``count - ddof``.

    Returns
    -------
    normalized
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
    """Return each reward minus its group's baseline, over ``std + eps``, without gradient.

    A group of equal rewards gives exactly 0.

    Parameters
    ----------
    rewards
        Shape ``(..., group)``. Those that are valid must be finite.
    scale
        True or "group" takes `std` over each group (Shao et al. 2024), and "batch" over all the
        rewards. False or "none" divides by nothing.
    baseline
        "mean" is the group's mean. "leave_one_out" is the mean of the group's other rewards (Kool
        et al. 2019), which with ``scale=False`` is RLOO. A reward with no others gives 0.
    ddof
        The variance is the sum of squares over ``count - ddof``.
    valid
        Of the same shape: False for a completion with no reward, as when its grader failed. That
        reward may hold anything, counts in no mean or `std`, and gives 0.

    Returns
    -------
    advantages
        Shaped like `rewards`.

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
    (x,) = _checks.floats(be, rewards=rewards)
    valid = check_valid(be, valid, x.shape)
    _check_finite(be, "rewards", x, valid)
    epsilon = _checks.setting(be, "eps", _checks.number("eps", eps), x.dtype)
    if 0 in _checks.classes("rewards", x).shape:
        return x
    return _group_advantages(
        be, be.stop_gradient(x), valid, epsilon, scale=scale, baseline=baseline, ddof=ddof
    )


@fused
def _token_gae(
    be: Backend, rewards: Array, values: Array, valid: Array, gamma: Array, lam: Array
) -> tuple[Array, ...]:
    xp, shape = be.xp, rewards.shape
    rewards, values, valid = (as_rows(be, x).T for x in (rewards, values, valid))
    gamma, lam, never = be.reshape(gamma, (1, 1)), be.reshape(lam, (1, 1)), xp.zeros_like(valid)
    # These sums end at each valid token, so they carry its value back over those that are not.
    own = zero_invalid(be, valid, values)
    nearest = discounted_sums(be, own, be.full((1, 1), 1, own.dtype), valid)
    steps = rewards, values, advanced(be, nearest, 0), never, never, gamma, lam, valid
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
    """Return generalised advantages of a completion's tokens, and the targets ``A + values``.

    ``A[t] = rewards[t] + gamma * values[next] - values[t] + gamma * lam * A[next]``, where `next`
    is the next valid token. After the last one, both terms are 0. No result carries gradient.

    Parameters
    ----------
    rewards, values
        Shape ``(..., T)``, batch first. ``values[..., t]`` is the value before token `t` is chosen.
    valid
        Of the same shape: True for the tokens that the policy chose. The others, such as a prompt,
        tool output or padding, may hold anything, take no discount and give 0. So put a
        completion's reward on its last *valid* token.
    gamma, lam
        The discount and the decay of the trace: scalars in ``[0, 1]``.

    Returns
    -------
    advantages, targets
        Shape ``(..., T)``.

    Examples
    --------
    >>> rlcore.losses.token_gae([0, 0, 1], [0.25, 99, 0.5], [1, 0, 1], lam=0.5)[0]
    array([0.5, 0. , 0.5], dtype=float32)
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
