"""Turning an `rng` argument into keys, raw draws from keys, and the stateful `Generator`."""

import math
import threading
from typing import Any

import numpy as np

import rlcore_backends
from rlcore_backends import HOST, Array, Backend, DType, Shape
from rlcore_kernels.shared import GAMMA_BOOST, NORMAL, UNIFORM, WORDS

from . import _checks
from ._array_ops import as_rows, cast_to
from ._compile import fused
from ._primitives.threefry import scale_words, sort_words, threefry
from ._threads import after_fork

BLOCK = 256  # keys that a generator derives at once


class _PositionLock:
    """Holds the lock that all generators take to advance their position.

    The lock is reentrant, so that a signal handler may draw. A forked child makes a new one.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()


_position = _PositionLock()
after_fork(_position, _PositionLock.__init__)


def check_draw_count(shape: Shape) -> int:
    """Return the number of values in `shape`, after checking that an int32 can count them."""
    if (count := math.prod(shape)) >= 1 << 31:
        raise ValueError(f"shape must have under 2**31 entries, got {shape}; split the key")
    return count


@fused
def draw(be: Backend, keys: Array, starts: Array = None, *, shape: Shape, form: int) -> Array:
    """Return `shape` random values for each key. The axes of a batch of keys come first.

    Value `i` is Threefry's output for the counter ``starts + i``, where `starts` has one entry
    for each key and is 0 by default. `form` says what a value is: `WORDS` (a last axis of two
    uint32, which also serves as a new key), `BITS`, `UNIFORM` or `NORMAL`.
    """
    xp, batch, count = be.xp, keys.shape[:-1], check_draw_count(shape)
    keys = keys[None, :] if keys.ndim == 1 else as_rows(be, keys)
    starts = be.full(keys.shape[:1], 0, xp.int32) if starts is None else xp.reshape(starts, (-1,))
    (values,) = threefry(be, keys, starts, count=count, form=form)
    return be.reshape(values, (*batch, *shape, *values.shape[2:]))


def gamma_noise(be: Backend, key: Array, shape: Shape, dtype: DType) -> tuple[Array, Array]:
    """Return the noise behind `shape` gamma draws: a normal and `GAMMA_BOOST` uniforms for each.

    The uniforms have shape ``(GAMMA_BOOST, *shape)``.
    """
    normals = draw(be, key, shape=shape, form=NORMAL)
    # The first slice is dropped, because it comes from the same counters as the normals.
    uniforms = draw(be, key, shape=(1 + GAMMA_BOOST, *shape), form=UNIFORM)[1:, ...]
    return cast_to(be, normals, dtype), cast_to(be, uniforms, dtype)


def below(be: Backend, keys: Array, spans: Array, shape: Shape) -> Array:
    """Return uniform int32 values in ``[0, spans)``. The int32 `spans` broadcast to the result."""
    pairs = draw(be, keys, shape=shape, form=WORDS)
    spans = be.xp.broadcast_to(spans, pairs.shape[:-1])
    (values,) = scale_words(be, as_rows(be, pairs), be.xp.reshape(spans, (-1,)))
    return be.xp.reshape(values, spans.shape)


@fused
def permutations(be: Backend, keys: Array, *, shape: Shape) -> Array:
    """Return ``range(shape[-1])`` in random order, for each key and each other index of `shape`."""
    # Sort by 64 random bits. With 32, ties would leave some neighbours of a long axis in order.
    pairs = draw(be, keys, shape=shape, form=WORDS)
    (order,) = sort_words(be, be.reshape(pairs, (math.prod(pairs.shape[:-2]), shape[-1], 2)))
    return be.reshape(order, pairs.shape[:-1])


def seed_words(name: str, seed: Any) -> Array:
    """Return the key of an int seed, on the host."""
    if _checks.count(name, seed, 0) >= 1 << 64:
        raise ValueError(f"{name} must be below 2**64, got {seed}")
    return np.asarray(divmod(int(seed), 1 << 32), dtype=np.uint32)


def block_of_keys(be: Backend, root: Array, block: Array) -> Array:
    """Return the `BLOCK` keys of a generator's stream that start at index ``block * BLOCK``."""
    parent = draw(be, root, be.asarray(block, be.xp.int32), shape=(), form=WORDS)
    return draw(be, parent, shape=(BLOCK,), form=WORDS)


def root_key(name: str, seed: Any) -> Array:
    """Return the key, on the host, from which a stream starts. `seed` is an int or a key."""
    if isinstance(seed, int | np.integer):
        return seed_words(name, seed)
    if isinstance(seed, float | str | list | tuple):
        raise TypeError(f"{name} must be an int or a key, got {seed!r:.40}")
    be = rlcore_backends.resolve(seed)
    return be.to_host(single_key(be, seed, name))


class Generator:
    """A stream of keys for eager code: pass it as `rng`, and each call draws new numbers.

    One seed gives the same stream on every backend, and threads may share a generator. A pickle or
    a copy continues from the same position. So does a forked process, so give each worker its own
    seed.

    Under a compiler or `vmap` it raises a `TypeError`, because its one draw would be frozen into
    the program. Pass the result of its `key` method in as an argument instead.

    Parameters
    ----------
    seed : int or key
        An int in ``[0, 2**64)``, or a single rlcore or JAX key.

    Examples
    --------
    >>> rng = rlcore.random.Generator(0)
    >>> bool(rlcore.random.uniform(rng) != rlcore.random.uniform(rng))
    True
    """

    _used: int  # how many keys have been handed out
    _cached: tuple[int, Array]  # the index of the latest block of keys, and its keys

    def __init__(self, seed: Any) -> None:
        self.__setstate__({"root": root_key("seed", seed).tolist(), "used": 0})

    def key(self) -> Any:
        """Return the next key of the stream, such as for a compiled function's argument.

        Returns
        -------
        key : uint32 array (2,)
            On the current backend.
        """
        _refuse_tracing()
        return rlcore_backends.current().from_host(self._next().copy())

    def _at(self, index: int) -> Array:
        """Return the stream's key at `index`, on the host, without advancing the stream."""
        block, place = divmod(index, BLOCK)
        cached_block, keys = self._cached
        if block != cached_block:
            keys = block_of_keys(rlcore_backends.host(), self._root, np.array(block))
            self._cached = block, keys
        return keys[place]

    def _next(self) -> Array:
        with _position.lock:
            index = self._used = self._used + 1
        return self._at(index - 1)

    def __getstate__(self) -> dict[str, Any]:
        return {"root": self._root.tolist(), "used": self._used}

    def __setstate__(self, state: dict[str, Any]) -> None:
        root = _checks.has_shape("root", _checks.integers(HOST, "root", state["root"]), (2,))
        self._root, self._used = root.astype(np.uint32), _checks.count("used", state["used"], 0)
        self._cached = -1, None


def _refuse_tracing() -> None:
    if rlcore_backends.is_tracing():
        raise TypeError(
            "rng must be a key under a compiler or vmap, got a generator or None, whose one draw "
            "would be repeated; pass rlcore.random.key(seed) as an argument"
        )


def _key_from_generator(be: Backend, rng: Any) -> Array:
    """Draw a key from a generator, or from the array library's global one if `rng` is None."""
    _refuse_tracing()
    if rng is None:
        return be.global_key()
    if isinstance(rng, Generator):
        return rng._next()
    for adapter in (HOST, *rlcore_backends.imported()):
        if (key := adapter.generator_key(rng)) is not None:
            return key
    raise TypeError(f"rng must be a key, a generator or None, got {type(rng).__name__}")


def as_keys(be: Backend, rng: Any, name: str = "rng", *, stateful: bool = True) -> Array:
    """Return `rng` as a key or a batch of keys on `be`.

    A generator or None gives a new key, or is refused if `stateful` is False.
    """
    if isinstance(rng, int | np.integer):
        raise TypeError(
            f"{name} must be a key or a generator, got the int {rng}, which in a loop would repeat "
            f"one draw; pass rlcore.random.key({rng}) or rlcore.random.Generator({rng})"
        )
    adapter = rlcore_backends.adapter_of(rng)
    if adapter is None:
        if not stateful:
            raise TypeError(f"{name} must come from rlcore.random.key, got {type(rng).__name__}")
        return be.asarray(_key_from_generator(be, rng))
    keys = be.asarray(adapter.key_words(rng))
    if be.dtype_name(keys.dtype) != "uint32" or tuple(keys.shape[-1:]) != (2,):
        raise TypeError(
            f"{name} must be a Threefry key, uint32 of shape (..., 2), got {keys.dtype} of shape "
            f"{tuple(keys.shape)}; make one with rlcore.random.key"
        )
    return keys


def single_key(be: Backend, rng: Any, name: str = "rng") -> Array:
    key = as_keys(be, rng, name)
    if key.ndim != 1:
        raise ValueError(f"{name} must be a single key, got a batch of {tuple(key.shape[:-1])}")
    return key
