"""Functions whose purpose is their gradient."""

import math
from typing import Any, TypeVar

from rlcore_backends import Array, Backend, FirstOrder, adapter_of, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, cast_to, frozen, optional_arg, widened
from .._compile import fused
from .._primitives.policy_losses import dpg_losses

TreeT = TypeVar("TreeT")


@fused
def _dpg_loss(be: Backend, a_t: Array, dqda_t: Array, limit: Array) -> Array:
    return dpg_losses(be, a_t, dqda_t, *optional_arg(limit))[0]


def dpg_loss(
    a_t: ArrayT, dqda_t: ArrayLike, dqda_clipping: ArrayLike = None, use_stop_gradient: bool = True
) -> ArrayT:
    """Return the actor's loss of the deterministic policy gradient (Silver et al. 2014).

    Its value is ``dqda_t**2 / 2``, and its gradient in `a_t` is ``-dqda_t``. So minimising it moves
    a deterministic policy's actions up the critic's slope.

    Gradients: only `a_t` carries gradient. With ``use_stop_gradient=False``, only `dqda_t` does, as
    in rlax.

    Parameters
    ----------
    a_t : array (..., D)
        The policy's actions, of `D` dimensions. The leading axes are batch axes.
    dqda_t : array (..., D)
        The gradient of the critic's Q value with respect to those actions.
    dqda_clipping : float, default None
        If given, each action's `dqda_t` is first scaled down to an L2 norm of at most this.
    use_stop_gradient : bool, default True
        Whether `dqda_t` is cut off from the gradient.

    Returns
    -------
    losses : array (..., D)
        One for each dimension of each action. Nothing is reduced.

    Examples
    --------
    >>> rlcore.losses.dpg_loss([0.0, 0.0], dqda_t=[6.0, 8.0], dqda_clipping=5.0)
    array([4.5, 8. ], dtype=float32)
    """
    be = resolve(a_t, dqda_t, dqda_clipping)
    stop = _checks.switch("use_stop_gradient", use_stop_gradient)
    actions, dqda_t = _checks.floats(be, a_t=a_t, dqda_t=dqda_t)
    _, dqda_t = _checks.like_first(be, 1, a_t=_checks.classes("a_t", actions), dqda_t=dqda_t)
    limit = None
    if dqda_clipping is not None:
        limit = _checks.setting(be, "dqda_clipping", dqda_clipping, actions.dtype, allow_bool=False)
        limit = be.stop_gradient(limit)
    return _dpg_loss(be, frozen(be, actions, not stop), frozen(be, dqda_t, stop), limit)


def _identity_forward(
    be: Backend, x: Array, low: Array, high: Array, *, save: bool
) -> tuple[Array]:
    return (x * 1,)  # a copy, which the caller may change in place


def _clip_backward(
    be: Backend, cotangent: Array, x: Array, low: Array, high: Array
) -> tuple[Array]:
    clipped = be.xp.minimum(be.xp.maximum(cast_to(be, cotangent, low.dtype), low), high)
    return (cast_to(be, clipped, x.dtype),)


_clip_gradient = FirstOrder("clip_gradient", _identity_forward, _clip_backward)


def _clip_leaf(x: Any, gradient_min: ArrayLike, gradient_max: ArrayLike) -> Array:
    be = resolve(x, gradient_min, gradient_max)
    if be.owns(x) and _checks.kind(be, x) in ("bool", "integer"):  # it has no gradient
        return x
    x = _checks.stored_floats(be, "x", x)
    dtype = widened(be, x.dtype)
    low = _checks.setting(be, "gradient_min", gradient_min, dtype, -math.inf, allow_bool=False)
    high = _checks.setting(be, "gradient_max", gradient_max, dtype, -math.inf, allow_bool=False)
    with be.scope():
        bounds = gradient_min, gradient_max
        if not all(isinstance(bound, int | float) for bound in bounds):
            bounds = be.known(low), be.known(high)
        if bounds[0] is None or bounds[1] is None:  # traced: the wrong order gives NaN gradients
            low = be.xp.where(low <= high, low, math.nan)
        elif bounds[0] > bounds[1]:
            raise ValueError(f"gradient_max must be at least {bounds[0]}, got {bounds[1]}")
        return _clip_gradient(be, x, low, high)


def clip_gradient(x: TreeT, gradient_min: ArrayLike, gradient_max: ArrayLike) -> TreeT:
    """Return `x` unchanged, and clip each entry of the gradient that flows back through it.

    Around a TD error, bounds of -1 and 1 give a summed `l2_loss` the gradient of `huber_loss`.

    Gradients: `x` gets ``clip(gradient, gradient_min, gradient_max)``, and the bounds get none.
    Forward mode and second derivatives raise.

    Parameters
    ----------
    x : array, or tree of arrays
        Integer and bool arrays have no gradient, and are returned as they are.
    gradient_min, gradient_max : float
        The bounds, which may be traced or infinite. The first must not exceed the second.

    Returns
    -------
    same : array, or tree of arrays
        The values of `x`.

    Examples
    --------
    >>> import torch
    >>> errors = torch.tensor([-3.0, 0.5], requires_grad=True)
    >>> rlcore.losses.l2_loss(rlcore.losses.clip_gradient(errors, -1.0, 1.0)).sum().backward()
    >>> errors.grad
    tensor([-1.0000,  0.5000])
    """
    if adapter_of(x) is not None:
        return _clip_leaf(x, gradient_min, gradient_max)
    _, leaves, rebuild = trees.flatten(x, _checks.is_list_of_numbers)
    return rebuild([_clip_leaf(leaf, gradient_min, gradient_max) for leaf in leaves])
