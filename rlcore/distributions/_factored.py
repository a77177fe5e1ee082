"""Distributions over several independent choices."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from rlcore_backends import Array, Backend, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, masked
from .._compile import fused
from . import _tables
from ._base import Readable
from ._discrete import Discrete, check_logits_or_probs, check_mask


@fused
def _padded(be: Backend, logits: Array, mask: Array, *, sizes: tuple[int, ...]) -> Array:
    """Lay the choices out as the rows of a rectangle, filled up with illegal actions."""
    xp = be.xp
    batch = logits.shape[:-1]
    width = max(sizes)
    logits = masked(be, logits, mask)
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

    Actions have shape ``(..., len(sizes))``, and `log_prob`, entropy and KL are summed over the
    choices. `probs` and `log_probs` are laid out like `logits`.

    Parameters
    ----------
    logits
        Shape ``(..., sum(sizes))``: those of each choice, one after another. They carry gradient.
    sizes
        The number of options in each choice.
    mask
        True for legal options, shaped like `logits` or like its last axis.

    Examples
    --------
    >>> rlcore.distributions.MultiCategorical([0, 9, 9, 0, 0], (2, 3)).mode()
    array([1, 0])
    """

    _constant_names = ("_dtype", "_sizes")
    _choice_axes = 1

    def __init__(self, logits: ArrayT, sizes: Sequence[int], *, mask: ArrayLike = None) -> None:
        be = resolve(logits, mask)
        self._sizes = _checks.dimensions("sizes", sizes)
        if min(self._sizes, default=0) < 1:
            raise ValueError(f"sizes must be one or more positive ints, got {sizes}")
        (values,) = _checks.floats(be, logits=logits)
        _checks.ends_with("logits", values, (sum(self._sizes),), "the sum of sizes")
        self._set_up(be, logits)
        mask = check_mask(be, mask, values.shape)
        self._set_table(be, "logits", _padded(be, values, mask, sizes=self._sizes), mask=None)

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of every option of every choice."""
        pieces = [self._table[..., i, :size] for i, size in enumerate(self._sizes)]
        be = resolve(self._table)
        with be.scope():
            return be.xp.concat(pieces, axis=-1)

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        x = _checks.integers(be, "x", x)
        _checks.ends_with("x", x, (len(self._sizes),), "one for each of sizes")
        if (known := be.known(x)) is not None:
            _checks.require(
                "x", known, (known >= 0) & (known < self._sizes), f"below {self._sizes}"
            )
        x = be.asarray(x, be.index)
        with be.scope():  # an unchecked action beyond its own choice's size must not read padding
            # Made on the device, since a CUDA graph cannot capture a copy from the host.
            runs = [(size, len(list(run))) for size, run in itertools.groupby(self._sizes)]
            sizes = be.xp.concat([be.full((count,), size, be.index) for size, count in runs])
            return be.xp.where(x < sizes, x, -1)

    def _num_actions(self) -> tuple[int, ...]:
        return self._sizes


@fused
def _logits_of_0_and_1(be: Backend, x: Array, *, are_probs: bool) -> Array:
    """Return a pair of logits for each entry. Neither is positive, so `x` may be infinite."""
    xp = be.xp
    if are_probs:
        return _tables.logits_of(be, xp.stack([1 - x, x], axis=-1), None)
    return xp.stack([xp.where(x > 0, -x, 0.0), xp.where(x > 0, 0.0, x)], axis=-1)


@tree_node
class Bernoulli(Discrete[ArrayT]):
    """An independent choice between 0 and 1 for every entry.

    Nothing is summed: results have the shape of the parameters.

    Parameters
    ----------
    logits
        The log-odds of 1, of any shape. They may be infinite, and carry gradient.
    probs
        Instead of `logits`: the probabilities of 1.

    Examples
    --------
    >>> rlcore.distributions.Bernoulli([0.0, np.inf]).probs
    array([0.5, 1. ], dtype=float32)
    """

    def __init__(self, logits: ArrayT | None = None, *, probs: ArrayT | None = None) -> None:
        be = resolve(logits, probs)
        name, values = check_logits_or_probs(be, logits, probs)
        if probs is not None:
            values = _checks.setting(be, "probs", values, values.dtype, 0, 1, shape=None)
        self._set_up(be, logits, probs)
        pairs = _logits_of_0_and_1(be, values, are_probs=probs is not None)
        self._set_table(be, name, pairs, mask=None)

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of 1."""
        return self._table[..., 1]

    @Readable
    def logits(self) -> ArrayT:
        """The log-odds of 1."""
        with resolve(self._table).scope():
            return self._table[..., 1] - self._table[..., 0]

    def _sizes_shown(self) -> dict[str, Any]:
        return {"batch_shape": self.batch_shape}

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        ones = be.asarray(_checks.flags(be, "x", x), be.index)
        holder, x = _checks.array_without_moving(be, "x", x)
        if _checks.kind(holder, x) == "bool" or holder.known(x) is not None:  # checked by `flags`
            return ones
        with be.scope():
            return be.xp.where((x == 0) | (x == 1), ones, -1)
