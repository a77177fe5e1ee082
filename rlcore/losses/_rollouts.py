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
    # `capped` and `clamp` take care over gradients. There are none here, and this is faster.
    cap = be.full((), MAX_LOG_RATIO[be.dtype_name(low.dtype)], low.dtype)
    ratios, high = xp.exp(xp.minimum(log_ratios, cap)), xp.where(low <= high, high, math.nan)
    weights = xp.minimum(xp.maximum(ratios, low), high)
    if mode == "mask":
        valid = valid & ~((ratios < low) | (ratios > high))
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
    """Return importance weights ``exp(old_log_probs - rollout_log_probs)``, without gradient.

    An inference engine and the learner give different probabilities even with the same parameters
    (Yao et al. 2025). Pass the result to `grpo_loss` as `weights`.

    Parameters
    ----------
    old_log_probs
        Shape ``(..., T)``: the learner's, before its update.
    rollout_log_probs
        Of the same shape: the sampler's. NaN says that it reported none, and counts as no gap.
    valid
        Of the same shape. The other tokens may hold anything, and give 0.
    level
        "token" gives each token its own ratio, and "sequence" the product of its sequence's.
    mode
        A ratio outside the bounds is clipped to them with "truncate", and 0 with "mask".
    bounds
        The lowest and the highest ratio. Either may be None.

    Returns
    -------
    weights
        Shape ``(..., T)``.

    Examples
    --------
    >>> rlcore.losses.rollout_weights([-1.0, -1, -1], [-1.0, -5, 99], [1, 1, 0])
    array([1., 2., 0.], dtype=float32)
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
