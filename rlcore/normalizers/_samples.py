"""Checking samples against a state, and standardising them."""

from collections.abc import Sequence

import numpy as np

from rlcore_backends import Array, Backend, DType, resolve

from .. import _checks
from .._array_ops import ArrayLike, along, widened
from .._compile import eager, fused

#: Added to a variance, so that a feature that never changes is not divided by 0.
EPSILON = 1e-8


def as_constants(be: Backend, *state: ArrayLike) -> Sequence[Array]:
    """Return a state's arrays on `be`, without gradient. They may be host data, as when loaded."""
    if not be.all_float32(state):
        dtype = _checks.working_dtype(be, state[0])
        state = tuple(be.asarray(x, dtype) for x in state)
    return be.stop_gradients(*state)


def check_samples(be: Backend, name: str, x: ArrayLike, like: Array) -> Array:
    """Return `x` in the dtype of `like`, whose shape it must have after any leading axes."""
    x = _checks.array(be, name, x, like.dtype)
    return _checks.ends_with(name, x, like.shape, "like one sample")


def refuse_overflow(be: Backend, name: str, x: Array, valid: Array, statistic: Array) -> None:
    """Raise if `x` has made a known `statistic` NaN or infinite, which no update would undo."""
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


def deviation(be: Backend, var: Array) -> Array:
    return be.xp.sqrt(var + EPSILON)


@fused
def _normalized(be: Backend, x: Array, clip: Array, var: Array, mean: Array = None) -> Array:
    x = (x if mean is None else x - mean) / deviation(be, var)
    return x if clip is None else be.xp.maximum(be.xp.minimum(x, clip), -clip)


@fused
def _unnormalized(be: Backend, x: Array, mean: Array, var: Array) -> Array:
    return x * deviation(be, var) + mean


def _check_scaling(
    be: Backend, name: str, x: ArrayLike, *statistics: ArrayLike
) -> tuple[DType, Array, Sequence[Array]]:
    """Return the dtype of the result, and the arrays in the widest of their dtypes."""
    if be.all_float32((x, *statistics)) and x.shape[1:] == statistics[0].shape:
        return x.dtype, x, be.stop_gradients(*statistics)
    dtype = _checks.working_dtype(be, x, statistics[0])
    constants = be.stop_gradients(*[be.asarray(y, dtype) for y in statistics])
    return _checks.result_dtype(be, x), check_samples(be, name, x, constants[0]), constants


@eager
def normalize(be: Backend, x: ArrayLike, clip: ArrayLike, *statistics: Array, name: str) -> Array:
    """`statistics` are the variance, and then the mean if `x` is to be centred."""
    dtype, x, constants = _check_scaling(be, name, x, *statistics)
    if clip is not None:
        clip = _checks.setting(be, "clip", clip, x.dtype, positive=True, allow_bool=False)
    return be.asarray(_normalized(be, x, clip, *constants), dtype)


def unnormalize(x: ArrayLike, mean: ArrayLike, var: ArrayLike) -> Array:
    """Half precision is widened, since it could hold neither the size nor the digits."""
    be = resolve(x, var)
    dtype, x, (mean, var) = _check_scaling(be, "x", x, mean, var)
    return be.asarray(_unnormalized(be, x, mean, var), widened(be, dtype))
