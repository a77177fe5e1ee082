"""Policy losses.

`valid` marks the steps that count. The others may hold anything, and get value and gradient 0.
`reduction` is "mean" over the valid steps (0 if there is none), "sum" or "none".
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, DType, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, frozen, pick
from .._compile import fused
from .._reduce import only, read_reduction, read_valid, reduce
from ..distributions import Categorical
from ..distributions._discrete import read_mask
from ._advantages import normalize_advantages  # noqa: F401  (released pickles look for it here)


def _policy(be: Backend, logits: Array, mask: ArrayLike, valid: ArrayLike) -> tuple[Any, Array]:
    valid = read_valid(be, valid, _checks.classes("logits_t", logits).shape[:-1])
    with be.scope():
        return Categorical(only(be, valid, logits), mask=read_mask(be, mask, logits)), valid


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
    """Return ``-w_t * adv_t * log(softmax(logits_t)[a_t])`` (Williams 1992).

    `logits_t` and `mask` have shape ``(..., A)``, and the rest ``(...)``; `w_t` may be a scalar. A
    step with no legal action gives 0. `adv_t` carries gradient only without `use_stop_gradient`.

    Examples
    --------
    >>> float(rlcore.losses.policy_gradient_loss([[0.0, 0.0]], [1], [2.0]))
    1.386...
    """
    be, reduction = resolve(logits_t, a_t, adv_t, w_t, mask, valid), read_reduction(reduction)
    logits, adv_t, w_t = _checks.floats(be, logits_t=logits_t, adv_t=adv_t, w_t=w_t)
    policy, valid = _policy(be, logits, mask, valid)
    a_t = _checks.has_shape("a_t", _checks.integers(be, "a_t", a_t), logits.shape[:-1])
    a_t = _checks.indices(be, "a_t", a_t, logits.shape[-1], valid)
    _checks.same_shape(a_t=a_t, adv_t=adv_t)
    _checks.scalar_or_shape("w_t", w_t, a_t.shape)
    adv_t = frozen(be, adv_t, _checks.switch("use_stop_gradient", use_stop_gradient))
    return _reinforce(be, policy.log_probs, a_t, adv_t, w_t, valid, reduction=reduction)


@fused
def _reinforce(be: Backend, table: Array, a_t: Array, *arrays: Array, reduction: str) -> Array:
    xp, (adv_t, w_t, valid) = be.xp, arrays
    weights = only(be, valid, adv_t) * only(be, valid, xp.broadcast_to(w_t, adv_t.shape))
    log_probs = pick(be, table, only(be, valid, a_t))
    ignored = xp.all(table == -math.inf, axis=-1) | ((weights == 0) & (log_probs == -math.inf))
    return reduce(be, -weights * xp.where(ignored, 0.0, log_probs), valid, reduction)


def entropy_loss(
    logits_t: ArrayT,
    w_t: ArrayLike = 1.0,
    *,
    mask: ArrayLike = None,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return ``-w_t * entropy(softmax(logits_t))``, shaped as for `policy_gradient_loss`.

    Examples
    --------
    >>> float(rlcore.losses.entropy_loss([[0.0, 0.0, 9.0]], mask=[1, 1, 0]))
    -0.693...
    """
    be, reduction = resolve(logits_t, w_t, mask, valid), read_reduction(reduction)
    logits, w_t = _checks.floats(be, logits_t=logits_t, w_t=w_t)
    policy, valid = _policy(be, logits, mask, valid)
    _checks.scalar_or_shape("w_t", w_t, logits.shape[:-1])
    with be.scope():
        w_t = only(be, valid, be.xp.broadcast_to(w_t, logits.shape[:-1]))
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


def read_clips(be: Backend, name: str, clips: tuple[Any, Any], dtype: DType) -> tuple[Array, Array]:
    lower, upper = (_checks.setting(be, name, x, dtype, allow_bool=False) for x in clips)
    return lower, upper


def surrogate(be: Backend, ratios: Array, advantages: Array, lower: Array, upper: Array) -> Array:
    """Return PPO's loss for each step. A ratio of exactly 1 is never clipped."""
    xp = be.xp
    rising = xp.where(ratios <= 1 + upper, ratios, 1 + upper)
    falling = xp.where(ratios >= 1 - lower, ratios, 1 - lower)
    clipped = xp.where(xp.isnan(ratios), ratios, xp.where(advantages >= 0, rising, falling))
    return -advantages * clipped


@fused
def _surrogate_loss(
    be: Backend, ratios: Array, adv_t: Array, valid: Array, *clips: Array, reduction: str
) -> Array:
    losses = surrogate(be, only(be, valid, ratios), only(be, valid, adv_t), *clips)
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
    """Return ``-min(ratio * adv_t, clip(ratio) * adv_t)``, PPO's loss (Schulman et al. 2017).

    Ratios are clipped to ``[1 - lower, 1 + upper]``. `epsilon` is that pair, or one scalar for
    both.

    Examples
    --------
    >>> rlcore.losses.clipped_surrogate_pg_loss([2, 0.1], [1, -1], (0.25, 0.5), reduction="none")
    array([-1.5 ,  0.75], dtype=float32)
    """
    clips, reduction = clip_pair("epsilon", epsilon), read_reduction(reduction)
    be = resolve(prob_ratios_t, adv_t, valid, *clips)
    ratios, adv_t = _checks.floats(be, prob_ratios_t=prob_ratios_t, adv_t=adv_t)
    _checks.same_shape(prob_ratios_t=ratios, adv_t=adv_t)
    valid, clips = (
        read_valid(be, valid, ratios.shape),
        read_clips(be, "epsilon", clips, ratios.dtype),
    )
    adv_t = frozen(be, adv_t, _checks.switch("use_stop_gradient", use_stop_gradient))
    return _surrogate_loss(be, ratios, adv_t, valid, *clips, reduction=reduction)


@fused
def _value_loss(be: Backend, valid: Array, epsilon: Array, *arrays: Array, reduction: str) -> Array:
    xp, (values, old, targets) = be.xp, (only(be, valid, x) for x in arrays)
    old = be.stop_gradient(old)
    near = xp.where(
        xp.isnan(old + epsilon), math.nan, clamp(be, values, old - epsilon, old + epsilon)
    )
    plain, clipped = ((x - be.stop_gradient(targets)) ** 2 for x in (values, near))
    return reduce(be, 0.5 * xp.where(plain >= clipped, plain, clipped), valid, reduction)


def clipped_value_loss(
    values: ArrayT,
    old_values: ArrayLike,
    targets: ArrayLike,
    epsilon: ArrayLike,
    *,
    valid: ArrayLike = None,
    reduction: str | None = "mean",
) -> ArrayT:
    """Return the larger `l2_loss` of `values`, and of `values` kept within `epsilon` of the old.

    Only `values` carries gradient.

    Examples
    --------
    >>> float(rlcore.losses.clipped_value_loss([3.0], [0.0], [3.0], 1.0))
    2.0
    """
    be, reduction = resolve(values, old_values, targets, epsilon, valid), read_reduction(reduction)
    arrays = _checks.floats(be, values=values, old_values=old_values, targets=targets)
    _checks.same_shape(values=arrays[0], old_values=arrays[1], targets=arrays[2])
    epsilon = _checks.setting(be, "epsilon", epsilon, arrays[0].dtype, allow_bool=False)
    return _value_loss(
        be, read_valid(be, valid, arrays[0].shape), epsilon, *arrays, reduction=reduction
    )
