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
    """Estimate the KL divergence from a policy to a reference, from its samples (Schulman 2020).

    For each sample, with ``x = ref_log_probs - log_probs``::

        k1 = -x
        k2 = x**2 / 2
        k3 = exp(x) - 1 - x

    So that `exp` is finite, "k3" caps `x` at 80, or at 700 in float64.

    Gradients: `log_probs` and `ref_log_probs` both carry gradient, so compute the reference's
    without one. Beyond the cap the gradient is 0. In float16, that of "k3" can overflow once `x` is
    about 11.

    Parameters
    ----------
    log_probs, ref_log_probs : array (...)
        The log-probabilities under the policy and under the reference, of samples from the policy.
    estimator : str, default "k3"
        "k1" is unbiased, but noisy and often negative. "k2" is biased, and never negative. "k3" is
        unbiased, and never negative.
    valid : bool array (...), default None
        The samples that count, or None for all. The others may hold anything.
    reduction : str, default "mean"
        "mean" or "sum" over the valid samples, or "none" or None to keep each one's estimate.

    Returns
    -------
    kl : array () or (...)
        A scalar, which is 0 if no sample is valid. Without a reduction, it is 0 where not valid.

    Examples
    --------
    The samples are in the policy's own proportions, so the estimate is the exact KL:

    >>> policy, reference, samples = np.array([0.75, 0.25]), np.array([0.5, 0.5]), [0, 0, 0, 1]
    >>> kl = rlcore.losses.kl_estimate(np.log(policy[samples]), np.log(reference[samples]))
    >>> round(float(kl), 4), round(float(policy @ np.log(policy / reference)), 4)
    (0.1308, 0.1308)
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
    """Return the number of tokens or sequences to average over. A `denominator` of 0 gives inf."""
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

    # Adding 0 makes a copy. Torch saves the inputs of `token_losses` for a backward pass with
    # `create_graph=True`, which would raise if the caller had since changed them in place.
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
    if x.ndim == len(shape):
        return _checks.broadcast(be, name, x, shape, ", or have one entry for each sequence")
    return _checks.broadcast(be, name, x, shape[:-1], ", or have one entry for each token")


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
    """Return the loss of group-relative policy optimisation (Shao et al. 2024), or of a variant.

    For each valid token, with the default `ratio` and `objective`::

        r = exp(log_probs - old_log_probs)
        policy_loss = -min(r * advantages, clip(r, 1 - lower, 1 + upper) * advantages)
        x = ref_log_probs - log_probs
        loss = weights * policy_loss + kl_coef * (exp(x) - 1 - x)

    `normalize` says how these are averaged. So that `exp` is finite, both log-ratios are capped at
    80, or at 700 in float64. Options that are numbers may be traced.

    Gradients: `log_probs` carries gradient. `old_log_probs`, `ref_log_probs`, `advantages` and
    `weights` do not, so on fresh samples `log_probs` may be passed as `old_log_probs` too. Options
    such as `kl_coef` and `clip` do, if they are arrays. Beyond the cap the gradient is 0. In
    float16 it can overflow once a log-ratio is about 11.

    Parameters
    ----------
    log_probs : array (..., T)
        The policy's log-probabilities of the `T` tokens of each sequence.
    old_log_probs : array (..., T)
        The same under the policy that sampled the tokens.
    advantages : array (...), (..., 1) or (..., T)
        One for each sequence, as from `group_advantages`, or one for each token. They are not
        checked: an infinite or NaN advantage of a valid token makes the loss infinite or NaN.
    valid : bool array (..., T)
        The tokens that the policy chose. Prompts, tool output and padding may hold anything.
    normalize : str
        "sequence" averages within each sequence and then over those with a valid token, as GRPO
        does. "token" averages over all valid tokens, as DAPO does. "fixed" divides their sum by the
        size of `log_probs`, padding included, as Dr. GRPO does. "none" returns each token's loss.
    denominator : float, default None
        Replaces the number of sequences, of valid tokens, or the size. When accumulating gradients,
        pass the whole batch's. With "fixed", pass sequences times the generation limit, unless
        every batch is padded to that limit. 0 gives a loss of 0. It must be None with "none".
    clip : float or pair of floats, default 0.2
        ``(lower, upper)``, or one number for both. Each is at least 0.
    ref_log_probs : array (..., T), default None
        The log-probabilities under the reference model. Needed unless `kl_coef` is the number 0.
    kl_coef : float, default 0.0
        The weight of the KL penalty, which is the "k3" of `kl_estimate`. At least 0.
    ratio : str, default "token"
        "token" gives each token its own ratio `r`. "sequence" gives all of them the exponential of
        their sequence's mean log-ratio, as GSPO does (Zheng et al. 2025).
    objective : str, default "clip"
        "clip" is PPO's, as above. "cispo" is ``-clipped_r * advantages * log_probs``, with no
        gradient through the ratio, so that clipped tokens still learn (Chen et al. 2025).
    dual_clip : float, default None
        Caps `r` where the advantage is negative (Ye et al. 2020). At least 1, and only with "clip".
    weights : array (...), (..., 1) or (..., T), default None
        Importance weights of at least 0, as from `rollout_weights`. None means 1.

    Returns
    -------
    loss : array () or (..., T)
        A scalar to minimise. With "none" it is each token's loss, and 0 where not valid.

    Examples
    --------
    A good completion of three tokens and a bad one of one token. The first token has become 1.5
    times as likely, which is clipped to 1.2:

    >>> old_log_probs = np.log(np.full((2, 3), 0.4))
    >>> log_probs = np.log([[0.6, 0.4, 0.4], [0.4, 0.4, 0.4]])
    >>> batch = log_probs, old_log_probs, [1.0, -1.0], [[1, 1, 1], [1, 0, 0]]
    >>> rlcore.losses.grpo_loss(*batch, normalize="none")
    array([[-1.2, -1. , -1. ],
           [ 1. ,  0. ,  0. ]])
    >>> round(float(rlcore.losses.grpo_loss(*batch, normalize="token")), 2)
    -0.55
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
            is_used = valid if weights.ndim == valid.ndim else be.xp.any(valid, axis=-1)
        weights = _checks.in_range(be, "weights", weights, 0, math.inf, valid=is_used)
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
