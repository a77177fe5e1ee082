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
from ._base import OverridableProperty
from ._discrete import Discrete, check_logits_or_probs, check_mask


@fused
def _padded(be: Backend, logits: Array, mask: Array, *, sizes: tuple[int, ...]) -> Array:
    """Return logits as ``(..., choices, max(sizes))``, with ``-inf`` after shorter choices."""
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
    """Several independent categorical choices, as for Gymnasium's `MultiDiscrete`.

    Actions have shape ``(..., len(sizes))``. Log-probabilities, entropy and KL are summed over the
    choices. `probs` and `log_probs` are laid out like `logits`.

    Every choice is padded to the size of the largest. If one is far larger than the others, a
    `Joint` of `Categorical` parts takes less memory.

    Gradients: `logits` carry gradient into probabilities, log-probabilities, entropy and KL.
    Actions carry none.

    Parameters
    ----------
    logits : array (..., sum(sizes))
        The logits of each choice, one after another. A logit of ``-inf`` masks its option.
    sizes : sequence of int
        The number of options in each choice, such as a space's `nvec`.
    mask : bool array (..., sum(sizes)) or (sum(sizes),), default None
        True for legal options. To draw an action, every choice needs one.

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
        """The log-probability of every option of every choice, of shape ``(..., sum(sizes))``."""
        pieces = [self._table[..., i, :size] for i, size in enumerate(self._sizes)]
        be = resolve(self._table)
        with be.scope():
            return be.xp.concat(pieces, axis=-1)

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        x = _checks.integers(be, "x", x)
        _checks.ends_with("x", x, (len(self._sizes),), "one for each of sizes")
        if (known := be.known(x)) is not None:
            in_range = (known >= 0) & (known < self._sizes)
            _checks.require("x", known, in_range, f"at least 0 and below {self._sizes}")
        x = be.asarray(x, be.index)
        with be.scope():  # an unchecked action beyond its own choice's size must not read padding
            # `sizes` is filled on the device, since a CUDA graph cannot capture a host copy.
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
    """An independent choice between 0 and 1 for every entry, with ``P(1) = sigmoid(logits)``.

    Nothing is summed: actions, log-probabilities, entropy and KL have the shape of the parameters.
    For Gymnasium's `MultiBinary`, sum over the last axis, or put this in a `Joint`. `log_prob`
    takes booleans, or zeros and ones of any dtype.

    Gradients: `logits` or `probs` carry gradient into probabilities, log-probabilities, entropy and
    KL. Actions carry none.

    Parameters
    ----------
    logits : array (...), default None
        The log-odds of 1, of any shape. They may be infinite.
    probs : array (...), default None
        Instead of `logits`: the probabilities of 1, in ``[0, 1]``. Give exactly one of the two.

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
        """The log-probability of 1, of shape `batch_shape`."""
        return self._table[..., 1]

    @OverridableProperty
    def logits(self) -> ArrayT:
        """The log-odds of 1, of shape `batch_shape`."""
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
