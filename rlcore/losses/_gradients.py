"""Functions whose purpose is their gradient."""

import math
from typing import Any, TypeVar

from rlcore_backends import Array, Backend, FirstOrder, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, cast_to, clamp, frozen, widened
from .._compile import fused

TreeT = TypeVar("TreeT")


@fused
def _within_norm(be: Backend, x: Array, limit: Array) -> Array:
    """Scale each vector on the last axis down to an L2 norm of at most `limit`."""
    xp = be.xp
    # Squares overflow from 1e19 on in float32, so they are taken in units of the vector's size.
    unit = be.sum_last(xp.abs(be.stop_gradient(x)), keepdims=True)
    squares = be.sum_last((x / xp.where(unit == 0, 1.0, unit)) ** 2, keepdims=True)
    norm = unit * xp.sqrt(xp.where(unit == 0, 1.0, squares))
    is_within = norm <= limit
    return x * xp.where(
        is_within, 1.0, xp.where(is_within, 0.0, limit) / xp.where(is_within, 1.0, norm)
    )


@fused
def _dpg_loss(be: Backend, a_t: Array, dqda_t: Array) -> Array:
    # Adding `a_t` to `dqda_t` and subtracting it again would round a small gradient away.
    errors = dqda_t - (a_t - be.stop_gradient(a_t))
    return 0.5 * errors * errors


def dpg_loss(
    a_t: ArrayT, dqda_t: ArrayLike, dqda_clipping: ArrayLike = None, use_stop_gradient: bool = True
) -> ArrayT:
    """Return ``dqda_t**2 / 2``, whose gradient in `a_t` is ``-dqda_t`` (Silver et al. 2014).

    Minimising it moves a deterministic policy's actions up the critic's slope.

    Parameters
    ----------
    a_t
        Actions of shape ``(..., D)``.
    dqda_t
        The gradient of Q with respect to them, of the same shape.
    dqda_clipping
        If given, each action's `dqda_t` is first scaled down to an L2 norm of at most this.
    use_stop_gradient
        If True only `a_t` carries gradient. If False, as in rlax, only `dqda_t` does.

    Returns
    -------
    loss
        Shape ``(..., D)``.

    Examples
    --------
    >>> rlcore.losses.dpg_loss([0.0, 0.0], [6.0, 8.0], dqda_clipping=5.0)
    array([4.5, 8. ], dtype=float32)
    """
    be = resolve(a_t, dqda_t, dqda_clipping)
    stop = _checks.switch("use_stop_gradient", use_stop_gradient)
    actions, dqda_t = _checks.floats(be, a_t=a_t, dqda_t=dqda_t)
    _, dqda_t = _checks.like_first(be, 1, a_t=_checks.classes("a_t", actions), dqda_t=dqda_t)
    dqda_t = frozen(be, dqda_t, stop)
    if dqda_clipping is not None:
        limit = _checks.setting(be, "dqda_clipping", dqda_clipping, actions.dtype, allow_bool=False)
        dqda_t = _within_norm(be, dqda_t, be.stop_gradient(limit))
    return _dpg_loss(be, frozen(be, actions, not stop), dqda_t)


def _unchanged(be: Backend, x: Array, low: Array, high: Array, *, save: bool) -> tuple[Array]:
    return (x * 1,)  # a copy, which the caller may change in place


def _clipped(be: Backend, cotangent: Array, x: Array, low: Array, high: Array) -> tuple[Array]:
    clipped = clamp(be, cast_to(be, cotangent, low.dtype), low, high)
    return (cast_to(be, be.xp.where(low <= high, clipped, math.nan), x.dtype),)


_clip_gradient = FirstOrder("clip_gradient", _unchanged, _clipped)


def clip_gradient(x: TreeT, gradient_min: ArrayLike, gradient_max: ArrayLike) -> TreeT:
    """Return `x` unchanged, and clip each entry of the gradient that flows back through it.

    Around a TD error, bounds of -1 and 1 give a squared loss the gradient of `huber_loss`.

    Parameters
    ----------
    x
        An array of floats, or a tree of them.
    gradient_min, gradient_max
        Scalars, which may be traced or infinite.

    Examples
    --------
    >>> rlcore.losses.clip_gradient(np.array([3.0]), -1.0, 1.0)
    array([3.])
    """

    def clip_leaf(leaf: Any) -> Array:
        be = resolve(leaf, gradient_min, gradient_max)
        leaf = _checks.stored_floats(be, "x", leaf)
        low, high = (
            _checks.setting(be, name, bound, widened(be, leaf.dtype), -math.inf, allow_bool=False)
            for name, bound in (("gradient_min", gradient_min), ("gradient_max", gradient_max))
        )
        known_low, known_high = be.known(low), be.known(high)
        if known_low is not None and known_high is not None and known_low > known_high:
            raise ValueError(f"gradient_max must be at least {known_low}, got {known_high}")
        with be.scope():
            return _clip_gradient(be, leaf, low, high)

    _, leaves, rebuild = trees.flatten(x, _checks.is_list_of_numbers)
    return rebuild([clip_leaf(leaf) for leaf in leaves])
