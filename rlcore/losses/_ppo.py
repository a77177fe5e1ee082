"""PPO's policy loss from log-probabilities, and statistics of its ratios."""

import math

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, optional_arg
from .._compile import eager, fused
from .._primitives.policy_losses import ppo_losses, ratio_means
from .._reduce import check_reduction, check_valid, count_valid, reduce
from ._policy import check_clips, clip_pair


@fused
def _ppo_loss(
    be: Backend,
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    lower: Array,
    upper: Array,
    dual: Array,
    valid: Array,
    *,
    reduction: str,
) -> Array:
    # Each loss is divided by the count inside the primitive. That saves autograd two operations,
    # and the sum that gives the mean cannot then overflow.
    if valid is not None and reduction == "mean":
        divisor = count_valid(be, valid, log_probs)
    else:
        count = max(math.prod(log_probs.shape), 1) if reduction == "mean" else 1
        divisor = be.full((), count, log_probs.dtype)
    settings = lower, upper, dual, divisor
    (losses,) = ppo_losses(
        be, log_probs, old_log_probs, advantages, *settings, *optional_arg(valid)
    )
    return reduce(be, losses, None, "none" if reduction == "none" else "sum")


def ppo_loss(
    log_probs: ArrayT,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    clip: ArrayLike = 0.2,
    *,
    dual_clip: ArrayLike = None,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return PPO's clipped policy loss, from log-probabilities (Schulman et al. 2017).

    For each step::

        ratio = exp(log_probs - old_log_probs)
        loss = -min(ratio * advantages, clip(ratio, 1 - lower, 1 + upper) * advantages)

    A step's loss never overflows. Its ratio is capped so that neither the ratio nor the loss
    exceeds ``exp(80)``, about 5e34, or ``exp(700)`` in float64. A capped step has a gradient of 0.
    Advantages must stay below that size themselves: a larger one gives a finite loss that is not
    the formula's, even at a ratio of 1. A gradient in float16 can still overflow, from a log-ratio
    of about 11 on, unless `dual_clip` is given.

    Gradients: `log_probs`, `clip` and `dual_clip` carry gradient. `old_log_probs` and `advantages`
    do not.

    Parameters
    ----------
    log_probs : array (...)
        The current policy's log-probability of each action taken, of any shape.
    old_log_probs : array (...)
        The same under the policy that collected the steps.
    advantages : array (...)
        Used as they are. `normalize_advantages` standardises them.
    clip : float or pair of floats, default 0.2
        Ratios are clipped to ``[1 - lower, 1 + upper]``. Give the tuple ``(lower, upper)``, or one
        number for both. Each is at least 0, and infinity turns that side off.
    dual_clip : float, default None
        If given, at least 1: the largest ratio of a step with a negative advantage, whose loss
        otherwise grows without limit (Ye et al. 2020).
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
    The first ratio is 1. The second is far too large for float32, and is clipped to 1.2:

    >>> rlcore.losses.ppo_loss([0.0, 0.0], [0.0, -95.0], advantages=[1.0, 1.0], reduction="none")
    array([-1. , -1.2], dtype=float32)
    """
    lower, upper = clip_pair("clip", clip)
    reduction = check_reduction(reduction)
    be = resolve(log_probs, old_log_probs, advantages, valid, lower, upper, dual_clip)
    new, old, advantages = _checks.floats(
        be, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )
    _, old, advantages = _checks.like_first(
        be, log_probs=new, old_log_probs=old, advantages=advantages
    )
    valid = check_valid(be, valid, new.shape)
    lower, upper = check_clips(be, "clip", lower, upper, new.dtype)
    if dual_clip is None:
        dual = be.full((), math.inf, new.dtype)
    else:
        dual = _checks.setting(be, "dual_clip", dual_clip, new.dtype, 1, allow_bool=False)
    old, advantages = be.stop_gradients(old, advantages)
    return _ppo_loss(be, new, old, advantages, lower, upper, dual, valid, reduction=reduction)


@fused
def _ratio_statistics(
    be: Backend, log_probs: Array, old_log_probs: Array, lower: Array, upper: Array, valid: Array
) -> tuple[Array, Array]:
    approx_kl, clip_fraction = ratio_means(
        be, log_probs, old_log_probs, lower, upper, *optional_arg(valid)
    )
    return approx_kl, clip_fraction[()]  # on NumPy, `[()]` makes it a scalar like `approx_kl`


@eager
def _checked_statistics(
    be: Backend,
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    valid: ArrayLike,
) -> tuple[Array, Array]:
    new, old = _checks.floats(be, log_probs=log_probs, old_log_probs=old_log_probs)
    _, old = _checks.like_first(be, log_probs=new, old_log_probs=old)
    clips = check_clips(be, "clip", lower, upper, new.dtype)
    return _ratio_statistics(be, new, old, *clips, check_valid(be, valid, new.shape))


def ratio_statistics(
    log_probs: ArrayT, old_log_probs: ArrayLike, clip: ArrayLike = 0.2, *, valid: ArrayLike = None
) -> tuple[ArrayT, ArrayT]:
    """Return how far a policy has moved, for logging and for stopping PPO's epochs early.

    Both results are means over the valid steps, of functions of
    ``ratio = exp(log_probs - old_log_probs)``. They are 0 if no step is valid.

    Gradients: the results carry none.

    Parameters
    ----------
    log_probs : array (...)
        The current policy's log-probability of each action taken, of any shape.
    old_log_probs : array (...)
        The same under the policy that collected the steps.
    clip : float or pair of floats, default 0.2
        The `clip` given to `ppo_loss`: the tuple ``(lower, upper)``, or one number for both.
    valid : bool array (...), default None
        True for the steps that count. The others may hold anything.

    Returns
    -------
    approx_kl : array ()
        The mean of ``ratio - 1 - log(ratio)``, which estimates ``KL(old || new)`` (Schulman 2020).
    clip_fraction : array ()
        The share of ratios outside ``[1 - lower, 1 + upper]``, whatever their advantages.

    Examples
    --------
    >>> approx_kl, clip_fraction = rlcore.losses.ratio_statistics([-1.0, -0.5], [-1.0, -1.0])
    >>> float(approx_kl), float(clip_fraction)
    (0.0743..., 0.5)
    """
    lower, upper = clip_pair("clip", clip)
    be = resolve(log_probs, old_log_probs, valid, lower, upper)
    log_probs = be.stop_gradient(log_probs) if be.owns(log_probs) else log_probs
    return _checked_statistics(be, log_probs, old_log_probs, lower, upper, valid)
