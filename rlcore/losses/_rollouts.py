"""Correcting for a sampler whose probabilities differ from the learner's."""

import math
from typing import Any

from rlcore_backends import Array, Backend, DType, resolve
from rlcore_kernels.shared import MAX_LOG_RATIO

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from .._compile import fused
from .._reduce import zero_invalid


@fused
def _weights(
    be: Backend,
    old_log_probs: Array,
    rollout_log_probs: Array,
    valid: Array,
    low: Array,
    high: Array,
    *,
    level: str,
    mode: str,
) -> Array:
    xp = be.xp
    is_reported = valid & ~xp.isnan(rollout_log_probs)
    log_ratios = zero_invalid(be, is_reported, old_log_probs - rollout_log_probs)
    if level == "sequence":
        log_ratios = be.sum_last(log_ratios, keepdims=True)
    # No gradient passes here, so `minimum` and `maximum` serve. They are faster than `clamp`.
    cap = be.full((), MAX_LOG_RATIO[be.dtype_name(low.dtype)], low.dtype)
    ratios = xp.exp(xp.minimum(log_ratios, cap))
    high = xp.where(low <= high, high, math.nan)  # traced bounds have not been checked
    weights = xp.minimum(xp.maximum(ratios, low), high)
    if mode == "mask":
        # Bad bounds make both comparisons false, so that they give NaN instead of a silent 0.
        valid = valid & ~((ratios < xp.minimum(low, high)) | (ratios > high))
    return xp.where(valid, weights, 0.0)


def _check_bounds(be: Backend, low: Any, high: Any, dtype: DType) -> list[Array]:
    low, high = 0.0 if low is None else low, math.inf if high is None else high
    bounds = [_checks.setting(be, "bounds", x, dtype, allow_bool=False) for x in (low, high)]
    low, high = (be.known(x) if be.owns(x) else x for x in (low, high))
    if low is not None and high is not None and low > high:
        raise ValueError(f"bounds must be (low, high) with low <= high, got ({low}, {high})")
    return bounds


def rollout_weights(
    old_log_probs: ArrayT,
    rollout_log_probs: ArrayLike,
    valid: ArrayLike,
    *,
    level: str = "token",
    mode: str = "truncate",
    bounds: tuple[ArrayLike, ArrayLike] = (0, 2),
) -> ArrayT:
    """Return importance weights that correct for the gap between a sampler and the learner.

    An inference engine and the learner give different probabilities even with the same parameters
    (Yao et al. 2025). Pass the result to `grpo_loss` as `weights`. By default::

        weight = clip(exp(old_log_probs - rollout_log_probs), *bounds)

    So that no ratio overflows, a log-ratio is capped at 80, or at 700 in float64.

    Gradients: nothing carries gradient.

    Parameters
    ----------
    old_log_probs : array (..., T)
        The learner's log-probabilities of the `T` tokens of each sequence, before its update.
    rollout_log_probs : array (..., T)
        The sampler's. NaN marks a token for which it reported none, and counts as a ratio of 1.
    valid : bool array (..., T)
        The tokens that the policy chose. The others may hold anything.
    level : str, default "token"
        "token" gives each token its own ratio. "sequence" gives it the product of the ratios of all
        valid tokens in its sequence.
    mode : str, default "truncate"
        "truncate" clips a ratio to the bounds. "mask" gives 0 for a ratio outside them.
    bounds : pair of floats, default (0, 2)
        The lowest and the highest ratio. Either may be traced, or None for no bound.

    Returns
    -------
    weights : array (..., T)
        0 where not valid.

    Examples
    --------
    To the learner, the second token is 1.5 times as likely as to the sampler, the third 4 times:

    >>> learner, sampler = np.log([0.5, 0.3, 0.4]), np.log([0.5, 0.2, 0.1])
    >>> rlcore.losses.rollout_weights(learner, sampler, [True] * 3)
    array([1. , 1.5, 2. ])
    >>> rlcore.losses.rollout_weights(learner, sampler, [True] * 3, mode="mask")
    array([1. , 1.5, 0. ])
    """
    _checks.choice("level", level, ("token", "sequence"))
    _checks.choice("mode", mode, ("truncate", "mask"))
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds must be a (low, high) pair, got {bounds!r:.60}")
    be = resolve(old_log_probs, rollout_log_probs, valid, *bounds)
    old, rollout = _checks.floats(
        be, old_log_probs=old_log_probs, rollout_log_probs=rollout_log_probs
    )
    arrays = _checks.like_first(
        be,
        old_log_probs=_checks.classes("old_log_probs", old),
        rollout_log_probs=rollout,
        valid=_checks.flags(be, "valid", valid),
    )
    arrays += _check_bounds(be, *bounds, old.dtype)
    return _weights(be, *be.stop_gradients(*arrays), level=level, mode=mode)
