"""Distributions over several independent choices."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from rlcore_backends import Array, Backend, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from .._compile import fused
from . import _tables
from ._discrete import Discrete, read_logits, read_mask


@fused
def _padded(be: Backend, logits: Array, mask: Array, *, sizes: tuple[int, ...]) -> Array:
    """Lay the choices out as the rows of a rectangle, filled up with illegal actions."""
    xp, batch, width = be.xp, logits.shape[:-1], max(sizes)
    logits = _tables.masked(be, logits, mask)
    if min(sizes) < width:
        filler = be.full((*batch, width), -math.inf, logits.dtype)
        pieces = []
        for end, size in zip(itertools.accumulate(sizes), sizes, strict=True):
            pieces += [logits[..., end - size : end], filler[..., : width - size]]
        logits = xp.concat(pieces, axis=-1)
    return xp.reshape(logits, (*batch, len(sizes), width))


@tree_node
class MultiCategorical(Discrete[ArrayT]):
    """Independent categorical choices, as for Gymnasium's `MultiDiscrete`.

    `logits`, `mask`, `probs` and `log_probs` have shape ``(..., sum(sizes))``, and actions have
    shape ``(..., len(sizes))``. Log-probabilities, entropy and KL are summed over the choices.

    Examples
    --------
    >>> rlcore.distributions.MultiCategorical([0, 9, 9, 0, 0], (2, 3)).mode()
    array([1, 0])
    """

    _CONSTANTS = ("_dtype", "_sizes")
    _factors = 1

    def __init__(self, logits: ArrayT, sizes: Sequence[int], *, mask: ArrayLike = None) -> None:
        be = resolve(logits, mask)
        self._sizes = _checks.dimensions("sizes", sizes)
        if min(self._sizes, default=0) < 1:
            raise ValueError(f"sizes must be one or more positive ints, got {sizes}")
        (values,) = _checks.floats(be, logits=logits)
        _checks.ends_with("logits", values, (sum(self._sizes),), "the sum of sizes")
        self._note_dtype(be, logits)
        mask = read_mask(be, mask, values)
        self._fill(be, "logits", _padded(be, values, mask, sizes=self._sizes), None)

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of every option of every choice."""
        pieces = [self._table[..., i, :size] for i, size in enumerate(self._sizes)]
        be = resolve(self._table)
        with be.scope():
            return be.xp.concat(pieces, axis=-1)

    def _actions(self, be: Backend, x: ArrayLike) -> Array:
        x = _checks.integers(be, "x", x)
        _checks.ends_with("x", x, (len(self._sizes),), "one for each of sizes")
        if (known := be.known(x)) is not None:
            _checks.require(
                "x", known, (known >= 0) & (known < self._sizes), f"below {self._sizes}"
            )
        x = be.asarray(x, be.index)
        with be.scope():
            return be.xp.where(x < be.asarray(list(self._sizes), be.index), x, -1)

    def _space(self) -> Any:
        return self._sizes


@fused
def _two_scores(be: Backend, x: Array, *, are_probs: bool) -> Array:
    xp = be.xp
    if are_probs:
        return _tables.logits_of(be, xp.stack([1 - x, x], axis=-1), None)
    return xp.stack([xp.where(x > 0, -x, 0.0), xp.where(x > 0, 0.0, x)], axis=-1)


@tree_node
class Bernoulli(Discrete[ArrayT]):
    """A choice between 0 and 1 for every entry of `logits`, or of `probs`, the chances of 1.

    Nothing is summed: results have the shape of the parameters. Logits may be infinite.

    Examples
    --------
    >>> rlcore.distributions.Bernoulli([0.0, np.inf]).probs
    array([0.5, 1. ], dtype=float32)
    """

    def __init__(self, logits: ArrayT | None = None, *, probs: ArrayT | None = None) -> None:
        be = resolve(logits, probs)
        name, values = read_logits(be, logits, probs)
        if probs is not None:
            values = _checks.setting(be, "probs", values, values.dtype, 0, 1, shape=None)
        self._note_dtype(be, logits, probs)
        self._fill(be, name, _two_scores(be, values, are_probs=probs is not None), None)

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of 1."""
        return self._table[..., 1]

    def _actions(self, be: Backend, x: ArrayLike) -> Array:
        ones = be.asarray(_checks.flags(be, "x", x), be.index)
        holder, x = _checks.array_without_moving(be, "x", x)
        if _checks.kind(holder, x) == "bool" or holder.known(x) is not None:  # checked by `flags`
            return ones
        with be.scope():
            return be.xp.where((x == 0) | (x == 1), ones, -1)
