"""PPO's policy loss from log-probabilities, and the statistics that watch over it."""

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
    """Return ``-min(ratio * advantages, clip(ratio) * advantages)`` (Schulman et al. 2017).

    The ratio is ``exp(log_probs - old_log_probs)``. A step's loss never overflows: it is limited to
    ``exp(80)`` in size, or ``exp(700)`` in float64, beyond which its gradient is 0. A gradient in
    float16 still can, from a log-ratio of about 11 on, unless `dual_clip` is given.

    Parameters
    ----------
    log_probs
        The policy's log-probability of each action, of any shape. They carry gradient.
    old_log_probs, advantages
        Of the same shape. They carry no gradient.
    clip
        A pair ``(lower, upper)``, or one scalar for both. Ratios are clipped to
        ``[1 - lower, 1 + upper]``.
    dual_clip
        If given, a scalar of at least 1 that also caps the ratios of negative advantages, which
        otherwise grow without limit (Ye et al. 2020).
    valid
        True for the steps that count. The others may hold anything, and get value and gradient 0.
    reduction
        "mean" over the valid steps (0 if there is none), "sum", or "none".

    Returns
    -------
    loss
        A scalar, or shaped like `log_probs` without a reduction.

    Examples
    --------
    >>> float(rlcore.losses.ppo_loss([0.0, 0.0], [0.0, -95.0], [1.0, 1.0]))
    -1.1...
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
    return approx_kl, clip_fraction[()]  # on NumPy a scalar, as the first is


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

    Parameters
    ----------
    log_probs, old_log_probs, clip, valid
        As for `ppo_loss`. The results carry no gradient.

    Returns
    -------
    approx_kl
        The mean of ``ratio - 1 - log(ratio)``, which estimates ``KL(old || new)`` (Schulman 2020).
    clip_fraction
        The share of ratios outside the clip's range, whatever their advantages.

    Examples
    --------
    >>> float(rlcore.losses.ratio_statistics([-1.0, -0.5], [-1.0, -1.0])[1])
    0.5
    """
    lower, upper = clip_pair("clip", clip)
    be = resolve(log_probs, old_log_probs, valid, lower, upper)
    log_probs = be.stop_gradient(log_probs) if be.owns(log_probs) else log_probs
    return _checked_statistics(be, log_probs, old_log_probs, lower, upper, valid)
