"""Random numbers from keys, which give the same bits on every backend.

A key is two uint32 words, and the generator is Threefry-2x32 (Salmon et al. 2011). Keys, integers,
permutations and uniforms are the same on every backend, and other draws agree to rounding. `bits`,
`split`, `fold_in` and float32 `uniform` in ``[0, 1)`` equal JAX's under its default settings.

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
    """Return the key of a seed.

    A key always gives the same draw. For new draws, derive new keys with `split` or `fold_in`, or
    use a `Generator`.

    Parameters
    ----------
    seed : int or int array (...)
        An int in ``[0, 2**64)``, or an array of integers in ``[0, 2**32)``, which may be traced.

    Returns
    -------
    key : uint32 array (2,) or (..., 2)
        One key for each seed. It is on the backend of an array of seeds, and otherwise on the
        current backend. The functions of `rlcore.random` draw on the backend of their key.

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
    """Derive `n` independent keys from a key.

    Use the new keys in place of `key`: a draw from `key` itself is not independent of them.

    Parameters
    ----------
    key : key (..., 2)
        An rlcore or JAX key, or a batch of them. A generator is refused.
    n : int, default 2
        How many keys to derive from each.

    Returns
    -------
    keys : uint32 array (..., n, 2)
        The first keys are the same whatever `n` is.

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
    """Derive a key from a key and an integer, such as the number of a step or of a worker.

    The result is ``split(key, n)[data]``, without making the other keys. So do not both split a key
    and fold integers into it: the two give the same keys.

    Parameters
    ----------
    key : key (..., 2)
        An rlcore or JAX key, or a batch of them. A generator is refused.
    data : int or int array (...)
        In ``[0, 2**32)``, and may be traced. With a single key it may have any shape. With a batch
        of keys it is a scalar, or has the batch's shape.

    Returns
    -------
    keys : uint32 array (..., 2)
        One for each entry of `data`, or for each key of the batch.

    Examples
    --------
    >>> root = rlcore.random.key(0)
    >>> [round(float(rlcore.random.uniform(rlcore.random.fold_in(root, i))), 2) for i in range(3)]
    [0.84, 0.01, 0.9]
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
    """Return random 32-bit words, uniform in ``[0, 2**32)``.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int, default ()
        The shape of one key's draw. It must have fewer than ``2**31`` entries.

    Returns
    -------
    words : uint32 array (..., *shape)
        The axes of a batch of keys come first.

    Examples
    --------
    >>> rlcore.random.bits(rlcore.random.key(0), 2)  # such as seeds for two environments
    array([4070199207, 4202968722], dtype=uint32)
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
    """Return uniform values in ``[low, high)``: ``low + (high - low) * u``, for `u` in ``[0, 1)``.

    `u` is the same on every backend. A compiler may round the scaling differently.

    Gradients: `low` and `high` carry gradient.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int, default ()
        The shape of one key's draw. It must have fewer than ``2**31`` entries.
    low : float or array, default 0.0
        The lower bound: a finite scalar, or an array that matches the last axes of `shape`.
    high : float or array, default 1.0
        The upper bound, likewise, and at least `low`. Both are rounded to `dtype`. Bad bounds
        raise, or give NaN where values cannot be checked.
    dtype : float dtype or str, default None
        None means float32, which has 23 random bits. Half precision rounds the same `u` down.
        float64 has 52 random bits, and gives other values than float32 for the same key.

    Returns
    -------
    values : array (..., *shape)
        The axes of a batch of keys come first. No value equals `high`, unless `low` does.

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
    with be.scope():  # not `@fused`: XLA's fused multiply-add would round differently from NumPy
        return be.xp.minimum(unit * (start + width * u), largest)


@fused
def _scaling(be: Backend, low: Array, high: Array) -> tuple[Array, ...]:
    """Return `unit`, `start`, `width` and `largest`, for ``unit * (start + width * u)``.

    `unit` is 2 where ``high - low`` would overflow, and otherwise 1. `largest` is the largest value
    below `high`. Bad bounds that could not be checked give NaN.
    """
    xp = be.xp
    wide = high / 2 - low / 2 > float(xp.finfo(low.dtype).max) / 2
    # `full_like`, because beside a Python float NumPy widens bfloat16.
    unit = xp.where(wide, xp.full_like(low, 2), xp.ones_like(low))
    constant_high = be.stop_gradient(high)  # nextafter has no gradient, so add back that of `high`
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
    """Return standard normal values, with mean 0 and standard deviation 1.

    Each is the normal quantile of one float32 uniform, so all lie within 5.5 of 0.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int, default ()
        The shape of one key's draw. It must have fewer than ``2**31`` entries.
    dtype : float dtype or str, default None
        None means float32. Any other dtype holds the same float32 values, converted.

    Returns
    -------
    values : array (..., *shape)
        The axes of a batch of keys come first.

    Examples
    --------
    >>> action = np.float32([0.5, -0.5])
    >>> (action + 0.1 * rlcore.random.normal(rlcore.random.key(0), action.shape)).round(2)
    array([ 0.66, -0.3 ], dtype=float32)
    """
    be = resolve(rng)
    shape = _checks.dimensions("shape", shape)
    dtype = _check_float_dtype(be, dtype)
    return be.asarray(draw(be, as_keys(be, rng), shape=shape, form=NORMAL), dtype)


def gumbel(rng: Any, shape: int | Shape = (), *, dtype: Any = None) -> Any:
    """Return standard Gumbel values, ``-log(-log(u))`` for `u` uniform in ``(0, 1)``.

    The argmax of logits plus this noise is a draw from their softmax.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int, default ()
        The shape of one key's draw. It must have fewer than ``2**31`` entries.
    dtype : float dtype or str, default None
        None means float32. Any other dtype holds the same float32 values, converted.

    Returns
    -------
    values : array (..., *shape)
        All finite. The axes of a batch of keys come first.

    Examples
    --------
    >>> logits = np.log([0.25, 0.75])
    >>> actions = np.argmax(logits + rlcore.random.gumbel(rlcore.random.key(0), (10_000, 2)), -1)
    >>> float(actions.mean().round(2))
    0.75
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

    The density of a vector `p` is proportional to ``prod(p**(alpha - 1))``.

    Gradients: `alpha` carries gradient through the draws.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy or
        Torch generator, which advances; or None for the array library's global generator (JAX has
        none). Under a compiler or `vmap` it must be a key.
    alpha : array (..., A)
        The concentrations of `A` actions: finite, and at least 0. A concentration of 0 masks its
        action, which then has probability exactly 0.
    shape : int or tuple of int, default ()
        How many vectors to draw from each distribution.

    Returns
    -------
    probs : array (*shape, ..., A)
        In the dtype of `alpha`. Each vector sums to 1, or is all 0 if every action is masked.

    Examples
    --------
    >>> rlcore.random.dirichlet(rlcore.random.key(0), [0.3, 0.0, 0.3]).round(2)
    array([0.99, 0.  , 0.01], dtype=float32)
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
    """Return uniform integers in ``[low, high)``.

    Each value uses 64 random bits, so no range has a measurable bias.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int
        The shape of one key's draw. It must have fewer than ``2**31`` entries.
    low, high : int or int array
        Integers that fit int32, or arrays of them that match the last axes of `shape`. An empty
        range raises, or gives `low` where values cannot be checked.

    Returns
    -------
    values : int array (..., *shape)
        In the array library's default integer type. The axes of a batch of keys come first.

    Examples
    --------
    >>> rlcore.random.randint(rlcore.random.key(0), 4, 0, 10)
    array([4, 2, 9, 5])
    """
    be = resolve(rng, low, high)
    shape = _checks.dimensions("shape", shape)
    low, high = _check_integer_bound(be, "low", low), _check_integer_bound(be, "high", high)
    _check_bounds(be, shape, low, high, allow_equal=False)
    return _integers_between(be, as_keys(be, rng), low, high, shape=shape)


@fused
def _integers_between(be: Backend, keys: Array, low: Array, high: Array, *, shape: Shape) -> Array:
    low, high = cast_to(be, low, be.xp.int32), cast_to(be, high, be.xp.int32)
    spans = be.xp.where(high > low, high - low, 0)
    return cast_to(be, low + below(be, keys, spans, shape), be.index)


def permutation(rng: Any, shape: int | Shape) -> Any:
    """Return ``range(n)`` in random order, such as the indices that shuffle a batch.

    Parameters
    ----------
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX; an rlcore, NumPy or Torch generator; or None for the
        array library's global generator (JAX has none). Under a compiler or `vmap` it must be a
        key. A batch of keys, of shape ``(..., 2)``, gives one draw for each.
    shape : int or tuple of int
        The length `n`, or a shape that ends in `n`. Each row is shuffled independently.

    Returns
    -------
    order : int array (..., *shape)
        In the array library's default integer type. The axes of a batch of keys come first.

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
