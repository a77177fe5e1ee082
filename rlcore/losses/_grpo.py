"""Group-relative policy optimisation (Shao et al. 2024) and its parts."""

import math

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, along
from .._compile import fused
from .._primitives.policy_losses import k3, token_losses
from .._reduce import check_reduction, check_valid, count_valid, reduce, zero_invalid
from ._advantages import group_advantages  # noqa: F401  (released pickles look for it here)
from ._policy import check_clips, clip_pair


@fused
def _kl_estimate(
    be: Backend,
    log_probs: Array,
    ref_log_probs: Array,
    valid: Array,
    *,
    estimator: str,
    reduction: str,
) -> Array:
    x = zero_invalid(be, valid, ref_log_probs - log_probs)
    if estimator == "k1":
        estimates = -x
    elif estimator == "k2":
        estimates = 0.5 * x * x
    else:
        estimates = k3(be, x)
    return reduce(be, estimates, valid, reduction)


def kl_estimate(
    log_probs: ArrayT,
    ref_log_probs: ArrayLike,
    estimator: str = "k3",
    *,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Estimate the KL divergence to a reference, from samples of the policy (Schulman 2020).

    With ``x = ref_log_probs - log_probs``, "k1" is ``-x``, "k2" is ``x**2 / 2`` and "k3" is
    ``exp(x) - 1 - x``. Both arguments carry gradient. So that `exp` is finite, "k3" caps `x` at 80,
    or at 700 in float64; beyond the cap its gradient is 0.

    Parameters
    ----------
    log_probs, ref_log_probs
        The log-probabilities of the samples under the policy and the reference, of any one shape.
    estimator
        "k1", "k2" or "k3".
    valid, reduction
        As for `policy_gradient_loss`.

    Returns
    -------
    kl
        A scalar, or shaped like `log_probs` without a reduction.

    Examples
    --------
    >>> float(rlcore.losses.kl_estimate([-1.0, -1.0], [-3.0, 99.0], "k2", valid=[1, 0]))
    2.0
    """
    be = resolve(log_probs, ref_log_probs, valid)
    reduction = check_reduction(reduction)
    _checks.choice("estimator", estimator, ("k1", "k2", "k3"))
    log_probs, ref_log_probs = _checks.floats(be, log_probs=log_probs, ref_log_probs=ref_log_probs)
    _, ref_log_probs = _checks.like_first(be, log_probs=log_probs, ref_log_probs=ref_log_probs)
    valid = check_valid(be, valid, ref_log_probs.shape)
    return _kl_estimate(
        be, log_probs, ref_log_probs, valid, estimator=estimator, reduction=reduction
    )


def _divisor(be: Backend, like: Array, valid: Array, denominator: Array, normalize: str) -> Array:
    """Return the number of terms that the loss is a mean of: tokens, or sequences."""
    if denominator is not None:
        return be.xp.where(denominator == 0, math.inf, denominator)
    if normalize == "fixed":
        return max(math.prod(like.shape), 1)
    return count_valid(be, valid if normalize == "token" else be.xp.any(valid, axis=-1), like)


@fused
def _grpo_loss(
    be: Backend,
    log_probs: Array,
    old_log_probs: Array,
    ref_log_probs: Array,
    advantages: Array,
    weights: Array,
    valid: Array,
    settings: tuple[Array, Array, Array, Array],
    denominator: Array,
    *,
    normalize: str,
    ratio: str,
    objective: str,
    has_reference: int,
) -> Array:
    xp = be.xp

    def for_each_token(x: Array) -> Array:
        return xp.broadcast_to(along(be, x, log_probs), log_probs.shape)

    # Torch saves a kernel's inputs. These copies let the caller change its own in place.
    log_probs, ref_log_probs, advantages = log_probs + 0, ref_log_probs + 0, advantages + 0
    log_ratios = log_probs - be.stop_gradient(old_log_probs)
    if "sequence" in (ratio, normalize):
        lengths = count_valid(be, valid, log_probs, -1)[..., None]
    if ratio == "sequence":
        sums = be.sum_last(zero_invalid(be, valid, log_ratios), keepdims=True)
        log_ratios = for_each_token(sums / lengths)
    constants = [for_each_token(x) for x in be.stop_gradients(ref_log_probs, advantages, weights)]
    inputs = log_ratios, log_probs, *constants, valid, *settings
    (losses,) = token_losses(
        be, *inputs, cispo=int(objective == "cispo"), has_reference=has_reference
    )
    if normalize == "none":
        return losses
    divisor = _divisor(be, log_probs, valid, denominator, normalize)
    return xp.sum(losses / (divisor * lengths if normalize == "sequence" else divisor))


def _check_per_token_or_sequence(be: Backend, name: str, x: Array, shape: Shape) -> Array:
    return _checks.broadcast(be, name, x, shape if x.ndim == len(shape) else shape[:-1])


def grpo_loss(
    log_probs: ArrayT,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    valid: ArrayLike,
    *,
    normalize: str,
    denominator: ArrayLike = None,
    clip: ArrayLike = 0.2,
    ref_log_probs: ArrayLike = None,
    kl_coef: ArrayLike = 0.0,
    ratio: str = "token",
    objective: str = "clip",
    dual_clip: ArrayLike = None,
    weights: ArrayLike = None,
) -> ArrayT:
    """Return a clipped policy loss over tokens, plus `kl_coef` times the k3 estimate of the KL.

    Only `log_probs` carries gradient, so it may stand in for `old_log_probs` on fresh samples.
    The log-ratios to the old and the reference policy are capped as in `kl_estimate`, so that no
    ratio overflows.

    Parameters
    ----------
    log_probs, old_log_probs, valid, ref_log_probs
        Shape ``(..., T)``.
    advantages
        One per sequence, ``(...)`` or ``(..., 1)``, or one per token.
    normalize
        "sequence" averages within each sequence and then over those with a valid token, as GRPO
        does. "token" averages over all valid tokens, as DAPO does. "fixed" divides their sum by the
        size of `log_probs`, padding included, as Dr. GRPO does. "none" returns each token's loss.
    denominator
        Replaces the number of sequences, of valid tokens, or the size. When accumulating gradients,
        pass the whole batch's. With "fixed", pass sequences times the generation limit, unless
        every batch is padded to that limit.
    clip
        A scalar or a ``(lower, upper)`` pair. Ratios are clipped to ``[1 - lower, 1 + upper]``.
    ratio
        "token" gives each token its own ratio to the old policy. "sequence" gives all of them the
        exponential of their sequence's mean log-ratio, as GSPO does (Zheng et al. 2025).
    objective
        "clip" is PPO's. "cispo" is ``-clipped_ratio * advantage * log_prob``, with no gradient
        through the ratio, so that clipped tokens still learn (Chen et al. 2025).
    dual_clip
        Caps the ratios of negative advantages (Ye et al. 2020). At least 1, and only with "clip".
    weights
        Multiply the policy term, but not the KL. At least 0, and one per sequence or one per token.
        See `rollout_weights`.

    Returns
    -------
    loss
        A scalar, or with "none" shaped like `log_probs`, and 0 where not valid.

    Examples
    --------
    >>> log_probs, valid = np.zeros((2, 3)), [[1, 1, 1], [1, 0, 0]]
    >>> float(rlcore.losses.grpo_loss(log_probs, log_probs, [1, -1], valid, normalize="token"))
    -0.5
    """
    _checks.choice("normalize", normalize, ("sequence", "token", "fixed", "none"))
    _checks.choice("ratio", ratio, ("token", "sequence"))
    _checks.choice("objective", objective, ("clip", "cispo"))
    if normalize == "none" and denominator is not None:
        raise ValueError('denominator must be None with normalize="none", which divides by nothing')
    if objective == "cispo" and dual_clip is not None:
        raise ValueError(
            'dual_clip must be None with objective="cispo", where clip caps all ratios'
        )
    lower, upper = clip_pair("clip", clip)
    be = resolve(
        log_probs,
        old_log_probs,
        advantages,
        valid,
        denominator,
        ref_log_probs,
        kl_coef,
        lower,
        upper,
        dual_clip,
        weights,
    )
    log_probs, old_log_probs, advantages = _checks.floats(
        be, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )
    dtype = advantages.dtype
    if ref_log_probs is not None:
        ref_log_probs = _checks.array(be, "ref_log_probs", ref_log_probs, dtype)
    elif not isinstance(kl_coef, int | float) or kl_coef != 0:
        raise ValueError("ref_log_probs must be given with a kl_coef other than 0, got None")
    valid = _checks.flags(be, "valid", valid)
    shape = _checks.classes("log_probs", log_probs).shape
    _, old_log_probs, valid, ref_log_probs = _checks.like_first(
        be,
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        valid=valid,
        ref_log_probs=ref_log_probs,
    )
    advantages = _check_per_token_or_sequence(be, "advantages", advantages, shape)
    if weights is None:
        weights = be.full((), 1, dtype)
    else:
        weights = _checks.array(be, "weights", weights, dtype)
        weights = _check_per_token_or_sequence(be, "weights", weights, shape)
        with be.scope():
            counted = valid if weights.ndim == valid.ndim else be.xp.any(valid, axis=-1)
        weights = _checks.in_range(be, "weights", weights, 0, math.inf, valid=counted)
    dual_clip = math.inf if dual_clip is None else dual_clip
    dual_clip = _checks.setting(be, "dual_clip", dual_clip, dtype, 1, allow_bool=False)
    kl_coef = _checks.setting(be, "kl_coef", kl_coef, dtype)
    if denominator is not None:
        denominator = _checks.setting(be, "denominator", denominator, dtype, allow_bool=False)
    lower, upper = check_clips(be, "clip", lower, upper, dtype)
    return _grpo_loss(
        be,
        log_probs,
        old_log_probs,
        old_log_probs if ref_log_probs is None else ref_log_probs,  # unread, as `kl_coef` is 0
        advantages,
        weights,
        valid,
        (lower, upper, dual_clip, kl_coef),
        denominator,
        normalize=normalize,
        ratio=ratio,
        objective=objective,
        has_reference=int(ref_log_probs is not None),
    )
