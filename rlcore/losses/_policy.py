"""Policy losses from logits or probability ratios, and PPO's value loss."""

import math
from typing import Any

from rlcore_backends import Array, Backend, DType, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, frozen, pick
from .._compile import fused
from .._primitives.policy_losses import surrogate
from .._reduce import check_reduction, check_valid, reduce, zero_invalid
from ..distributions import Categorical
from ..distributions._discrete import check_mask
from ._advantages import normalize_advantages  # noqa: F401  (released pickles look for it here)


def _check_policy(
    be: Backend, logits: Array, mask: ArrayLike, valid: ArrayLike
) -> tuple[Categorical[Any], Array]:
    """Return the policy, whose logits are 0 at invalid steps, and `valid` as an array or None."""
    valid = check_valid(be, valid, _checks.classes("logits_t", logits).shape[:-1])
    with be.scope():
        logits = zero_invalid(be, valid, logits)
        return Categorical(logits, mask=check_mask(be, mask, logits.shape)), valid


def policy_gradient_loss(
    logits_t: ArrayT,
    a_t: ArrayLike,
    adv_t: ArrayLike,
    w_t: ArrayLike = 1.0,
    use_stop_gradient: bool = True,
    *,
    mask: ArrayLike = None,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return the policy-gradient loss of REINFORCE and A2C (Williams 1992).

    ``-w_t * adv_t * log(softmax(logits_t)[a_t])``

    Gradients: `logits_t` and `w_t` carry gradient. With ``use_stop_gradient=False``, `adv_t` does
    too.

    Parameters
    ----------
    logits_t : array (..., A)
        The policy's logits of `A` actions. The leading axes are batch axes, such as time.
    a_t : int array (...)
        The actions taken, in ``[0, A)``. One that `mask` forbids has an infinite loss.
    adv_t : array (...)
        Their advantages.
    w_t : float or array (...), default 1.0
        The weight of each step. A mean still divides by the number of steps, not by their weights.
    use_stop_gradient : bool, default True
        Whether `adv_t` is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions. The others have probability 0, and a step with none gives 0.
    valid : bool array (...), default None
        True for the steps that count. The others may hold anything, and get loss and gradient 0.
    reduction : str, default "mean"
        "mean" over the valid steps (0 if there is none), "sum", or "none".

    Returns
    -------
    loss : array () or (...)
        A scalar, or one for each step with ``reduction="none"``.

    Examples
    --------
    >>> float(rlcore.losses.policy_gradient_loss([[0.0, 0.0]], a_t=[1], adv_t=[2.0]))  # 2 * log(2)
    1.386...
    """
    be = resolve(logits_t, a_t, adv_t, w_t, mask, valid)
    reduction = check_reduction(reduction)
    logits, adv_t, w_t = _checks.floats(be, logits_t=logits_t, adv_t=adv_t, w_t=w_t)
    policy, valid = _check_policy(be, logits, mask, valid)
    a_t = _checks.broadcast(be, "a_t", _checks.integers(be, "a_t", a_t), logits.shape[:-1])
    a_t = _checks.indices(be, "a_t", a_t, logits.shape[-1], valid)
    _, adv_t = _checks.like_first(be, a_t=a_t, adv_t=adv_t)
    w_t = _checks.scalar_or_broadcast(be, "w_t", w_t, a_t.shape)
    adv_t = frozen(be, adv_t, _checks.switch("use_stop_gradient", use_stop_gradient))
    return _reinforce(be, policy.log_probs, a_t, adv_t, w_t, valid, reduction=reduction)


@fused
def _reinforce(
    be: Backend,
    log_probs: Array,
    a_t: Array,
    adv_t: Array,
    w_t: Array,
    valid: Array,
    *,
    reduction: str,
) -> Array:
    xp = be.xp
    adv_t = zero_invalid(be, valid, adv_t)
    weights = adv_t * zero_invalid(be, valid, xp.broadcast_to(w_t, adv_t.shape))
    log_prob_a_t = pick(be, log_probs, zero_invalid(be, valid, a_t))
    no_legal_action = xp.all(log_probs == -math.inf, axis=-1)
    zero_times_infinity = (weights == 0) & (log_prob_a_t == -math.inf)
    losses = -weights * xp.where(no_legal_action | zero_times_infinity, 0.0, log_prob_a_t)
    return reduce(be, losses, valid, reduction)


def entropy_loss(
    logits_t: ArrayT,
    w_t: ArrayLike = 1.0,
    *,
    mask: ArrayLike = None,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return minus the entropy of a discrete policy. Minimising it encourages exploration.

    ``-w_t * entropy(softmax(logits_t))``

    Gradients: `logits_t` and `w_t` carry gradient.

    Parameters
    ----------
    logits_t : array (..., A)
        The policy's logits of `A` actions. The leading axes are batch axes, such as time.
    w_t : float or array (...), default 1.0
        The weight of each step. A mean still divides by the number of steps, not by their weights.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions. The others have probability 0, and a step with none gives 0.
    valid : bool array (...), default None
        True for the steps that count. The others may hold anything, and get loss and gradient 0.
    reduction : str, default "mean"
        "mean" over the valid steps (0 if there is none), "sum", or "none".

    Returns
    -------
    loss : array () or (...)
        A scalar, or one for each step with ``reduction="none"``.

    Examples
    --------
    >>> float(rlcore.losses.entropy_loss([[0.0, 0.0, 9.0]], mask=[1, 1, 0]))  # -log(2)
    -0.693...
    """
    be = resolve(logits_t, w_t, mask, valid)
    reduction = check_reduction(reduction)
    logits, w_t = _checks.floats(be, logits_t=logits_t, w_t=w_t)
    policy, valid = _check_policy(be, logits, mask, valid)
    w_t = _checks.scalar_or_broadcast(be, "w_t", w_t, logits.shape[:-1])
    with be.scope():
        w_t = zero_invalid(be, valid, be.xp.broadcast_to(w_t, logits.shape[:-1]))
        return reduce(be, -w_t * policy.entropy(), valid, reduction)


def clip_pair(name: str, clip: Any) -> tuple[Any, Any]:
    """Return the lower and upper clip, given a pair or one value for both."""
    if not isinstance(clip, tuple | list):
        return clip, clip
    if len(clip) != 2:
        raise ValueError(
            f"{name} must be a scalar or a (lower, upper) pair, got {len(clip)} values"
        )
    return clip[0], clip[1]


def check_clips(
    be: Backend, name: str, lower: Any, upper: Any, dtype: DType
) -> tuple[Array, Array]:
    checked = _checks.setting(be, name, lower, dtype, allow_bool=False)
    if upper is lower:
        return checked, checked
    return checked, _checks.setting(be, name, upper, dtype, allow_bool=False)


@fused
def _surrogate_loss(
    be: Backend,
    ratios: Array,
    adv_t: Array,
    lower: Array,
    upper: Array,
    valid: Array,
    *,
    reduction: str,
) -> Array:
    ratios = zero_invalid(be, valid, ratios)
    adv_t = zero_invalid(be, valid, adv_t)
    divisor = 1
    if valid is None and reduction == "mean":  # the kernel divides, which saves autograd two steps
        divisor, reduction = max(math.prod(ratios.shape), 1), "sum"
    (losses,) = surrogate(be, ratios, adv_t, lower, upper, divisor=divisor)
    return reduce(be, losses, valid, reduction)


def clipped_surrogate_pg_loss(
    prob_ratios_t: ArrayT,
    adv_t: ArrayLike,
    epsilon: ArrayLike,
    use_stop_gradient: bool = True,
    *,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return PPO's policy loss from probability ratios, as in rlax (Schulman et al. 2017).

    ``-min(ratio * adv_t, clip(ratio, 1 - lower, 1 + upper) * adv_t)``

    `ppo_loss` is the same loss from log-probabilities. Prefer it, as its ratios cannot overflow.

    Gradients: `prob_ratios_t` and `epsilon` carry gradient. With ``use_stop_gradient=False``,
    `adv_t` does too.

    Parameters
    ----------
    prob_ratios_t : array (...)
        The new policy's probability of each action over the old policy's, of any shape.
    adv_t : array (...)
        The advantages.
    epsilon : float or pair of floats
        Ratios are clipped to ``[1 - lower, 1 + upper]``. Give the tuple ``(lower, upper)``, or one
        number for both. Each is at least 0, and infinity turns that side off.
    use_stop_gradient : bool, default True
        Whether `adv_t` is cut off from the gradient.
    valid : bool array (...), default None
        True for the steps that count. The others may hold anything, and get loss and gradient 0.
    reduction : str, default "mean"
        "mean" over the valid steps (0 if there is none), "sum", or "none".

    Returns
    -------
    loss : array () or (...)
        A scalar, or one for each step with ``reduction="none"``.

    Examples
    --------
    >>> rlcore.losses.clipped_surrogate_pg_loss([2, 0.1], [1, -1], (0.25, 0.5), reduction="none")
    array([-1.5 ,  0.75], dtype=float32)
    """
    lower, upper = clip_pair("epsilon", epsilon)
    reduction = check_reduction(reduction)
    be = resolve(prob_ratios_t, adv_t, valid, lower, upper)
    ratios, adv_t = _checks.floats(be, prob_ratios_t=prob_ratios_t, adv_t=adv_t)
    _, adv_t = _checks.like_first(be, prob_ratios_t=ratios, adv_t=adv_t)
    valid = check_valid(be, valid, ratios.shape)
    lower, upper = check_clips(be, "epsilon", lower, upper, ratios.dtype)
    adv_t = frozen(be, adv_t, _checks.switch("use_stop_gradient", use_stop_gradient))
    return _surrogate_loss(be, ratios, adv_t, lower, upper, valid, reduction=reduction)


@fused
def _value_loss(
    be: Backend,
    values: Array,
    old_values: Array,
    targets: Array,
    epsilon: Array,
    valid: Array,
    *,
    reduction: str,
) -> Array:
    xp = be.xp
    values = zero_invalid(be, valid, values)
    old_values = be.stop_gradient(zero_invalid(be, valid, old_values))
    targets = be.stop_gradient(zero_invalid(be, valid, targets))
    bound_is_nan = xp.isnan(old_values + epsilon)  # `clamp` would ignore such a bound
    clipped_values = clamp(be, values, old_values - epsilon, old_values + epsilon)
    clipped_values = xp.where(bound_is_nan, math.nan, clipped_values)
    error = (values - targets) ** 2
    clipped_error = (clipped_values - targets) ** 2
    losses = 0.5 * xp.where(error >= clipped_error, error, clipped_error)
    return reduce(be, losses, valid, reduction)


def clipped_value_loss(
    values: ArrayT,
    old_values: ArrayLike,
    targets: ArrayLike,
    epsilon: ArrayLike,
    *,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return PPO's value loss, which gains nothing from moving far from the old values.

    It is the larger of two squared errors::

        clipped = clip(values, old_values - epsilon, old_values + epsilon)
        loss = max((values - targets)**2, (clipped - targets)**2) / 2

    Gradients: `values` and `epsilon` carry gradient. `old_values` and `targets` do not.

    Parameters
    ----------
    values : array (...)
        The critic's current predictions, of any shape.
    old_values : array (...)
        Its predictions when the steps were collected.
    targets : array (...)
        The value targets, such as those of `rlcore.returns.gae`.
    epsilon : float
        How far a value may move, at least 0, in the units of the values. Infinity turns the clip
        off.
    valid : bool array (...), default None
        True for the steps that count. The others may hold anything, and get loss and gradient 0.
    reduction : str, default "mean"
        "mean" over the valid steps (0 if there is none), "sum", or "none".

    Returns
    -------
    loss : array () or (...)
        A scalar, or one for each step with ``reduction="none"``.

    Examples
    --------
    The value has reached its target of 3, but only a move of 1 counts:

    >>> float(rlcore.losses.clipped_value_loss([3.0], old_values=[0.0], targets=[3.0], epsilon=1.0))
    2.0
    """
    be = resolve(values, old_values, targets, epsilon, valid)
    reduction = check_reduction(reduction)
    values, old_values, targets = _checks.floats(
        be, values=values, old_values=old_values, targets=targets
    )
    _, old_values, targets = _checks.like_first(
        be, values=values, old_values=old_values, targets=targets
    )
    epsilon = _checks.setting(be, "epsilon", epsilon, targets.dtype, allow_bool=False)
    valid = check_valid(be, valid, targets.shape)
    return _value_loss(be, values, old_values, targets, epsilon, valid, reduction=reduction)
