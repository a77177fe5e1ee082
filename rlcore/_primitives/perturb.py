"""Perturbing k distinct entries out of n, in time that depends on k alone beyond one copy.

A Feistel network gives a random permutation of slightly more than n numbers, which can be evaluated
at single points. The chosen entries are its first k values below n, all rotated by one uniform
offset, which makes every entry equally likely.
"""

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import (
    FEISTEL_MULTIPLIERS,
    FEISTEL_ROUNDS,
    FIRST_CANDIDATE_COUNTER,
    GATE_COUNTER,
    feistel_domain,
)

from .._array_ops import cast_to, clamp, weighted
from .outputs import like_first
from .threefry import shift_right, to_normal, to_uniform, words

MAX_SIZE = 1 << 30
#: The columns of `settings`.
SETTINGS = ("gate", "limit", "rare_prob", "reset_prob", "rare_scale", "scale", "flat_scale")


def _hash(x: Array, key: Array) -> Array:
    x = (x + key) * FEISTEL_MULTIPLIERS[0]
    return shift_right((x ^ shift_right(x, 15)) * FEISTEL_MULTIPLIERS[1], 16)


def _permute(be: Backend, x: Array, round_keys: Array, high_size: int, low_bits: int) -> Array:
    low_mask = (1 << low_bits) - 1
    high, low = x >> low_bits, x & low_mask
    for i in range(0, FEISTEL_ROUNDS, 2):
        high = high + shift_right(_hash(low, round_keys[:, i : i + 1]) * high_size, 16)
        high = be.xp.where(high >= high_size, high - high_size, high)
        low = (low + _hash(high, round_keys[:, i + 1 : i + 2])) & low_mask
    return (high << low_bits) | low


@primitive(like_first)
def perturb(be: Backend, x: Array, keys: Array, settings: Array, *, count: int) -> tuple[Array]:
    """Change `count` entries of each row of `x`, and clip the row to its `limit`.

    Each row has a key and a row of `SETTINGS`, and is changed with probability `gate`. With `z`
    standard normal, an entry `w` becomes `z` with `reset_prob`, and otherwise
    ``w + z * (abs(w) * scale + flat_scale)``, where `rare_scale` replaces `scale` with `rare_prob`.
    """
    xp = be.xp
    rows, size = x.shape
    gate, limit, rare_prob, reset_prob, rare_scale, scale, flat_scale = (
        settings[:, i : i + 1] for i in range(len(SETTINGS))
    )
    bound = cast_to(be, limit, x.dtype)
    clipped = xp.minimum(xp.maximum(x, -bound), bound)
    if count == 0:
        return (clipped,)

    # Choose the entries. There are enough candidates even if every value out of range comes up.
    high_size, low_bits = feistel_domain(size)
    candidates = be.arange(count + (high_size << low_bits) - size, xp.int32)[None, :]
    round_keys, second_words = words(be, keys, be.arange(GATE_COUNTER + 1, xp.int32)[None, :])
    offset_bits, gate_bits = round_keys[:, GATE_COUNTER:], second_words[:, GATE_COUNTER:]
    index = _permute(be, candidates, round_keys, high_size, low_bits)
    inside = xp.astype(index < size, xp.int32)
    chosen = (inside > 0) & (be.cumsum(inside, 1) <= count)
    # To keep shapes fixed, the other candidates write the first chosen entry's new value again.
    first = xp.astype(xp.argmax(inside, axis=1, keepdims=True), xp.int32)
    candidates = xp.where(chosen, candidates, first)
    index = be.take_along(index, cast_to(be, candidates, be.index), axis=1)
    index = cast_to(be, (index + shift_right(offset_bits, 1) % size) % size, be.index)

    # Compute their new values.
    noise_bits, branch_bits = words(be, keys, FIRST_CANDIDATE_COUNTER + candidates)
    z = cast_to(be, to_normal(be, noise_bits), settings.dtype)
    u = cast_to(be, to_uniform(be, branch_bits), settings.dtype)
    w = cast_to(be, be.take_along(x, index, axis=1), settings.dtype)
    w = xp.where(xp.isinf(w), clamp(be, w, -limit, limit), w)
    std = weighted(be, xp.where(u < rare_prob, rare_scale, scale), xp.abs(w)) + flat_scale
    new = xp.where(u >= 1 - reset_prob, z, w + z * std)
    is_mutated = cast_to(be, to_uniform(be, gate_bits), settings.dtype) < gate
    new = cast_to(be, clamp(be, xp.where(is_mutated, new, w), -limit, limit), x.dtype)
    flat_index = xp.reshape(be.arange(rows)[:, None] * size + index, (-1,))
    flat = be.put(xp.reshape(clipped, (-1,)), flat_index, xp.reshape(new, (-1,)))
    return (xp.reshape(flat, x.shape),)
