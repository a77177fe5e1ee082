"""A token's log-probability and the entropy, from each row of logits, and their gradient.

`classes` has one int32 for each token. That is `NO_CLASS` for a token whose own logit is not in
its row, and `SKIP_ROW` for padding, whose row is never read. `scale` has shape `(1,)` and
multiplies the logits. If `rows` is given, token `i` reads ``logits[rows[i]]``, so that a slice of
a larger array need not be copied.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import SKIP_ROW

from .._array_ops import cast_to, select
from .softmax import finite_logs, row_statistics


def _own_rows(be: Backend, logits: Array, rows: Array, like: Array) -> Array:
    return cast_to(be, logits if rows is None else be.take(logits, rows), like.dtype)


@primitive(lambda be, logits, classes, scale, *rows: [(classes.shape, scale.dtype)] * 4)
def token_statistics(
    be: Backend, logits: Array, classes: Array, scale: Array, rows: Array = None
) -> tuple[Array, Array, Array, Array]:
    """Return the log-probabilities, the entropies, and each row's softmax peak and mass.

    For the last two see `row_statistics`, except that a row that is all -inf has the peak -inf.
    A log-probability that does not exist is 0. A skipped row gives 0, 0, 0 and 1.
    """
    xp = be.xp
    logits, is_used = _own_rows(be, logits, rows, scale), classes != SKIP_ROW
    peaks, z, masses = row_statistics(be, logits, scale)
    peaks, masses = peaks[:, 0], masses[:, 0]
    entropies = xp.log(masses) - be.sum_last(xp.exp(z) * finite_logs(be, z)) / masses
    has_class = (classes >= 0) & (classes < logits.shape[1])
    picked = select(be, z, cast_to(be, xp.where(has_class, classes, 0), be.index))
    peaks = xp.where(xp.max(z, axis=-1) == -math.inf, -math.inf, peaks)
    return (
        xp.where(has_class, picked - xp.log(masses), 0.0),
        xp.where(is_used, entropies, 0.0),
        xp.where(is_used & (masses > 0), peaks, 0.0),
        xp.where(is_used, masses, 1.0),
    )


def _one_row_per_token(
    be: Backend, logits: Array, classes: Array, *others: Array, **options: int
) -> Any:
    return [((classes.shape[0], logits.shape[1]), logits.dtype)]


@primitive(_one_row_per_token, sparse=True)
def token_gradient(
    be: Backend,
    logits: Array,
    classes: Array,
    scale: Array,
    d_log_probs: Array,
    d_entropies: Array,
    entropies: Array,
    peaks: Array,
    masses: Array,
    rows: Array = None,
) -> tuple[Array]:
    """Return the gradient of each token's row, given the cotangents of its two results.

    The statistics may be those of the whole vocabulary, where `logits` holds only some classes.
    """
    xp = be.xp
    shifts = xp.where(peaks == -math.inf, 0.0, peaks)
    z = (_own_rows(be, logits, rows, scale) - shifts[:, None]) * scale
    log_probs_plus_entropy = finite_logs(be, z) + (entropies - xp.log(masses))[:, None]
    per_probability = d_log_probs[:, None] + d_entropies[:, None] * log_probs_plus_entropy
    is_own = be.arange(logits.shape[1], xp.int32) == classes[:, None]
    through_softmax = xp.exp(z) * (per_probability / masses[:, None])
    gradient = xp.where(is_own, d_log_probs[:, None], 0.0) - through_softmax
    is_used = (classes != SKIP_ROW) & ((d_log_probs != 0) | (d_entropies != 0))
    return (cast_to(be, xp.where(is_used[:, None], gradient * scale, 0.0), logits.dtype),)
