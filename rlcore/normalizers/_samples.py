"""Checking samples against a state, and standardising them."""

from collections.abc import Sequence

import numpy as np

from rlcore_backends import Array, Backend, DType, resolve

from .. import _checks
from .._array_ops import ArrayLike, along, widened
from .._compile import fused
from .._primitives.moments import deviation, normalized_by


def as_constants(be: Backend, *state: ArrayLike) -> Sequence[Array]:
    """Return a state's arrays on `be`, without gradient. A loaded state may be in NumPy."""
    if not be.all_float32(state):
        dtype = _checks.working_dtype(be, state[0])
        state = tuple(be.asarray(x, dtype) for x in state)
    return be.stop_gradients(*state)


def check_samples(be: Backend, name: str, x: ArrayLike, like: Array) -> Array:
    """Return `x` in the dtype of `like`, whose shape it must have after any leading axes."""
    x = _checks.array(be, name, x, like.dtype)
    return _checks.ends_with(name, x, like.shape, "like one sample")


def check_stayed_finite(be: Backend, name: str, x: Array, valid: Array, statistic: Array) -> None:
    """Raise if the samples `x` have made `statistic` NaN or infinite, which no update would undo.

    Reading the statistic is cheaper than reading the samples. Traced or on a GPU, it is not read.
    """
    known = be.known(statistic)
    if known is None or np.count_nonzero(np.isfinite(known)) == known.size:
        return
    if valid is not None:
        with be.scope():
            x = be.xp.where(along(be, valid, x), x, 0.0)
    values = be.to_host(x)
    _checks.require(name, values, np.isfinite(values), "finite, or left out with valid=")
    raise ValueError(
        f"{name} must keep the statistics finite, but they overflow or were NaN already"
    )


@fused
def _normalized(be: Backend, x: Array, mean: Array, var: Array, *clip: Array) -> Array:
    return normalized_by(be, x, mean, var, *clip)[0]


@fused
def _unnormalized(be: Backend, x: Array, mean: Array, var: Array) -> Array:
    return x * deviation(be, var) + mean


def _check_scaling(
    be: Backend, name: str, x: ArrayLike, mean: ArrayLike, var: ArrayLike
) -> tuple[DType, Array, Array, Array]:
    """Return the dtype of the result, and the three arrays in the widest of their dtypes."""
    if be.all_float32((x, mean, var)) and x.shape[1:] == var.shape:  # the usual batch
        dtype = x.dtype
    else:
        dtype, working = _checks.result_dtype(be, x), _checks.working_dtype(be, x, var)
        mean, var = be.asarray(mean, working), be.asarray(var, working)
        x = check_samples(be, name, x, var)
    mean, var = be.stop_gradients(mean, var)
    return dtype, x, mean, var


def normalize(name: str, x: ArrayLike, mean: ArrayLike, var: ArrayLike, clip: ArrayLike) -> Array:
    """Standardise one array, and keep its float dtype. Errors call it `name`."""
    be = resolve(x, var, clip)
    dtype, x, mean, var = _check_scaling(be, name, x, mean, var)
    if clip is None:
        return be.asarray(_normalized(be, x, mean, var), dtype)
    clip = _checks.setting(be, "clip", clip, x.dtype, positive=True, allow_bool=False)
    return be.asarray(_normalized(be, x, mean, var, clip), dtype)


def unnormalize(x: ArrayLike, mean: ArrayLike, var: ArrayLike) -> Array:
    """Undo `normalize`. Half precision gives float32, as unnormalised values may not fit in it."""
    be = resolve(x, var)
    dtype, x, mean, var = _check_scaling(be, "x", x, mean, var)
    return be.asarray(_unnormalized(be, x, mean, var), widened(be, dtype))
