"""Random numbers that are the same on every backend.

A key is two uint32 words. `bits`, `split`, `fold_in` and float32 `uniform` equal JAX's, and other
draws agree between backends to rounding. A batch of keys puts its axes before the result's.

Wherever rlcore takes an `rng`, it accepts a key, a JAX key, a `Generator`, a NumPy or Torch
generator, or None for the library's global generator. Under a compiler or `vmap`, pass a key.
"""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, DType, Shape, current, resolve
from rlcore_kernels.shared import BITS, NORMAL, UNIFORM, WORDS

from . import _checks
from ._array_ops import ArrayLike, ArrayT, broadcast_all, cast_to
from ._compile import fused
from ._keys import (
    Generator,
    as_keys,
    below,
    draw,
    gamma_noise,
    permutations,
    seed_words,
    single_key,
)
from ._primitives.beta import log_gamma_draws
from ._primitives.softmax import normalized
from ._primitives.threefry import shift_right

__all__ = [
    "Generator",
    "bits",
    "dirichlet",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

_INT32 = 1 << 31


def key(seed: ArrayLike) -> Any:
    """Return the key of a seed, on the current backend.

    Parameters
    ----------
    seed
        An int in ``[0, 2**64)``, or an array of them in ``[0, 2**32)``, which may be traced.

    Returns
    -------
    key
        uint32 of shape ``(2,)``, or ``(..., 2)`` for an array of seeds.

    Examples
    --------
    >>> rlcore.random.key(7)
    array([0, 7], dtype=uint32)
    """
    if isinstance(seed, int | np.integer):
        return current().asarray(seed_words("seed", seed))
    be = resolve(seed)
    low = _check_word(be, "seed", seed)
    with be.scope():
        return be.xp.astype(be.xp.stack([be.xp.zeros_like(low), low], axis=-1), be.xp.uint32)


def _check_word(be: Backend, name: str, x: Any) -> Array:
    """Return unsigned 32-bit integers as the int32 of the same bits."""
    if isinstance(x, int):
        if not 0 <= x < 2 * _INT32:
            raise ValueError(f"{name} must be in [0, 2**32), got {x}")
        return be.full((), x if x < _INT32 else x - 2 * _INT32, be.xp.int32)
    x = _checks.integers(be, name, x)
    if (values := be.known(x)) is not None:
        _checks.require(name, values, (values >= 0) & (values < 2 * _INT32), "in [0, 2**32)")
    return be.asarray(x, be.xp.int32)


def split(key: ArrayT, n: int = 2) -> ArrayT:
    """Return `n` independent keys.

    Parameters
    ----------
    key
        Shape ``(..., 2)``: a key, or a batch of them.
    n
        How many to derive from each.

    Returns
    -------
    keys
        Shape ``(..., n, 2)``.

    Examples
    --------
    >>> first, second = rlcore.random.split(rlcore.random.key(0))
    >>> first
    array([1797259609, 2579123966], dtype=uint32)
    """
    be = resolve(key)
    keys = as_keys(be, key, "key", stateful=False)
    return draw(be, keys, shape=(_checks.count("n", n, 0),), form=WORDS)


def fold_in(key: ArrayT, data: ArrayLike) -> ArrayT:
    """Return the key that an integer derives from `key`, which is ``split(key, n)[data]``.

    Parameters
    ----------
    key
        Shape ``(..., 2)``: a key, or a batch of them.
    data
        An integer in ``[0, 2**32)``, or an array of them, of shape ``(...)`` for a batch of keys.

    Returns
    -------
    key
        One for each entry of `data`, or for each of the batch of keys.
    """
    be = resolve(key, data)
    keys = as_keys(be, key, "key", stateful=False)
    data = _check_word(be, "data", data)
    if keys.ndim > 1:
        _checks.scalar_or_shape("data", data, keys.shape[:-1])
    shape = tuple(keys.shape[:-1] if keys.ndim > 1 else data.shape)
    keys, data = be.xp.broadcast_to(keys, (*shape, 2)), be.xp.broadcast_to(data, shape)
    return draw(be, keys, data, shape=(), form=WORDS)


def bits(rng: Any, shape: int | Shape = ()) -> Any:
    """Return uniform uint32 values.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.
    """
    be = resolve(rng)
    shape = _checks.dimensions("shape", shape)
    return draw(be, as_keys(be, rng), shape=shape, form=BITS)


def _check_float_dtype(be: Backend, dtype: Any) -> DType:
    name = "float32" if dtype is None else _checks.dtype_name(dtype)
    if "float" not in name:
        raise TypeError(f"dtype must be a float type, got {dtype}")
    return be.dtype(name)


@fused
def _unit_interval(be: Backend, keys: Array, *, shape: Shape, dtype_name: str) -> Array:
    xp = be.xp
    dtype = be.dtype(dtype_name)
    if dtype_name == "float64":  # 26 bits from each of two words
        words = xp.astype(draw(be, keys, shape=shape, form=WORDS), xp.int32)
        high, low = (xp.astype(shift_right(words[..., i], 6), dtype) for i in (0, 1))
        return (high + low * 2.0**-26) * 2.0**-26
    u = draw(be, keys, shape=shape, form=UNIFORM)
    if dtype_name == "float32":
        return u
    # Round down to half precision, since rounding to the nearest could give 1.
    steps = 2.0 ** (10 if dtype_name == "float16" else 7)
    return xp.astype(xp.floor(u * steps) / steps, dtype)


def uniform(
    rng: Any,
    shape: int | Shape = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    dtype: Any = None,
) -> Any:
    """Return ``low + (high - low) * u``, for `u` uniform in ``[0, 1)``.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.
    low, high
        Finite scalars, or arrays that match the last axes of `shape`. They are rounded to the
        dtype, and carry gradient. No value equals `high`, unless `low` does.
    dtype
        A float type. The default is float32, with 23 random bits.

    Examples
    --------
    >>> rlcore.random.uniform(rlcore.random.key(0), 2)
    array([0.947667 , 0.9785799], dtype=float32)
    """
    be = resolve(rng, low, high)
    shape = _checks.dimensions("shape", shape)
    dtype = _check_float_dtype(be, dtype)
    if isinstance(low, float) and isinstance(high, float) and (low, high) == (0, 1):
        return _unit_interval(be, as_keys(be, rng), shape=shape, dtype_name=be.dtype_name(dtype))
    low, high = _checks.array(be, "low", low, dtype), _checks.array(be, "high", high, dtype)
    _check_bounds(be, shape, low, high, allow_equal=True)
    u = _unit_interval(be, as_keys(be, rng), shape=shape, dtype_name=be.dtype_name(dtype))
    unit, start, width, largest = _scaling(be, low, high)
    with be.scope():  # not fused: XLA would join product and sum, and round differently from NumPy
        return be.xp.minimum(unit * (start + width * u), largest)


@fused
def _scaling(be: Backend, low: Array, high: Array) -> tuple[Array, ...]:
    """Return a unit, the start and the width in that unit, and the largest value below `high`.

    The unit is 2 where ``high - low`` would overflow. Bad bounds that were not checked give NaN.
    """
    xp = be.xp
    wide = high / 2 - low / 2 > float(xp.finfo(low.dtype).max) / 2
    # `full_like`, because beside a Python float NumPy widens bfloat16.
    unit = xp.where(wide, xp.full_like(low, 2), xp.ones_like(low))
    constant_high = be.stop_gradient(high)  # nextafter has no gradient, so that of `high` is added
    below_high = xp.nextafter(constant_high, be.stop_gradient(low)) + (high - constant_high)
    is_good = (low <= high) & xp.isfinite(low) & xp.isfinite(high)
    start = xp.where(is_good, low / unit, xp.full_like(low, math.nan))
    return unit, start, high / unit - low / unit, below_high


def _check_bounds(be: Backend, shape: Shape, low: Array, high: Array, *, allow_equal: bool) -> None:
    for name, bound in (("low", low), ("high", high)):
        if bound.ndim > len(shape) or tuple(bound.shape) != shape[len(shape) - bound.ndim :]:
            raise ValueError(
                f"{name} must match the last axes of {shape}, got {tuple(bound.shape)}"
            )
    low, high = be.known(low), be.known(high)
    if low is not None and high is not None:
        low, high = np.broadcast_arrays(low, high)
        for name, bound in (("low", low), ("high", high)):
            _checks.require(name, bound, np.isfinite(bound), "finite in the dtype of the result")
        _checks.require("high", high, high >= low if allow_equal else high > low, "above low")


def normal(rng: Any, shape: int | Shape = (), *, dtype: Any = None) -> Any:
    """Return standard normal values. They have float32's resolution whatever the dtype.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.
    dtype
        A float type, by default float32.
    """
    be = resolve(rng)
    shape = _checks.dimensions("shape", shape)
    dtype = _check_float_dtype(be, dtype)
    return be.asarray(draw(be, as_keys(be, rng), shape=shape, form=NORMAL), dtype)


def gumbel(rng: Any, shape: int | Shape = (), *, dtype: Any = None) -> Any:
    """Return standard Gumbel values, ``-log(-log(u))``: all finite, with float32's resolution.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.
    dtype
        A float type, by default float32.
    """
    be = resolve(rng)
    shape = _checks.dimensions("shape", shape)
    dtype = _check_float_dtype(be, dtype)
    with be.scope():
        u = draw(be, as_keys(be, rng), shape=shape, form=UNIFORM) + 2.0**-24
        return cast_to(be, -be.xp.log(-be.xp.log(u)), dtype)


@fused
def _dirichlet(be: Backend, key: Array, alpha: Array, *, shape: Shape) -> Array:
    noise = gamma_noise(be, key, (*shape, *alpha.shape), alpha.dtype)
    is_masked = alpha == 0
    (alpha,) = broadcast_all(be, noise[0].shape, be.xp.where(is_masked, 1.0, alpha))
    (logs,) = log_gamma_draws(be, alpha, *noise)
    return be.xp.exp(normalized(be, be.xp.where(is_masked, -math.inf, logs)))


def dirichlet(rng: Any, alpha: ArrayT, shape: int | Shape = ()) -> ArrayT:
    """Return random probability vectors, such as the noise at the root of AlphaZero's search.

    Parameters
    ----------
    rng
        A single key, a generator, or None for the array library's global generator.
    alpha
        The concentrations, of shape ``(..., A)``. One of 0 masks its action. They carry gradient.
    shape
        How many to draw from each distribution. These axes come before those of `alpha`.

    Examples
    --------
    >>> rlcore.random.dirichlet(rlcore.random.key(0), [0.0, 0.3, 0.0])
    array([0., 1., 0.], dtype=float32)
    """
    be = resolve(rng, alpha)
    values = _checks.classes("alpha", *_checks.floats(be, alpha=alpha))
    values = _checks.in_range(be, "alpha", values, 0, math.inf)
    shape = _checks.dimensions("shape", shape)
    probs = _dirichlet(be, single_key(be, rng), values, shape=shape)
    return be.asarray(probs, _checks.result_dtype(be, alpha))


def _check_integer_bound(be: Backend, name: str, value: Any) -> Array:
    value = _checks.integers(be, name, value)
    if (known := be.known(value)) is not None:
        _checks.require(name, known, (known >= -_INT32) & (known < _INT32), "in [-2**31, 2**31)")
    return value


def randint(rng: Any, shape: int | Shape, low: ArrayLike, high: ArrayLike) -> Any:
    """Return integers in ``[low, high)``, in the library's default integer type.

    Each value uses 64 random bits, so no range has a measurable bias.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.
    low, high
        Integers that fit int32, or arrays of them that match the last axes of `shape`. An empty
        range raises, or gives `low` if it is traced.

    Examples
    --------
    >>> rlcore.random.randint(rlcore.random.key(0), 4, 0, 10)
    array([4, 2, 9, 5])
    """
    be = resolve(rng, low, high)
    shape = _checks.dimensions("shape", shape)
    low, high = _check_integer_bound(be, "low", low), _check_integer_bound(be, "high", high)
    _check_bounds(be, shape, low, high, allow_equal=False)
    return _between(be, as_keys(be, rng), low, high, shape=shape)


@fused
def _between(be: Backend, keys: Array, low: Array, high: Array, *, shape: Shape) -> Array:
    low, high = cast_to(be, low, be.xp.int32), cast_to(be, high, be.xp.int32)
    spans = be.xp.where(high > low, high - low, 0)
    return cast_to(be, low + below(be, keys, spans, shape), be.index)


def permutation(rng: Any, shape: int | Shape) -> Any:
    """Return ``range(shape[-1])`` in random order, independently for each leading index.

    Parameters
    ----------
    rng
        A key, a batch of keys, a generator, or None for the array library's global generator.
    shape
        The result's shape, after the axes of a batch of keys.

    Examples
    --------
    >>> rlcore.random.permutation(rlcore.random.key(0), 4)
    array([3, 2, 1, 0])
    """
    be = resolve(rng)
    shape = _checks.dimensions("shape", shape)
    if not shape:
        raise ValueError("shape must have an axis to permute, got ()")
    return permutations(be, as_keys(be, rng), shape=shape)
