"""A few log-probabilities from each row of a large matrix, and their gradient.

One is at the row's own int32 class, such as a label. That may be `NO_CLASS`, or
`SKIP_ROW` for padding. Others are at columns shared by all rows, such as a transducer's blanks:
`column`, and those just below it. With `normalize`, the classes' entries go through a log-softmax.

A row may end in a *tail* of entries that are not classes, such as TDT's duration logits. These are
only copied. Results for shared columns and for the tail have the rows on their last axis.
"""

from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import SKIP_ROW

from .._array_ops import cast_to, select, stacked, widened
from .outputs import like_first
from .softmax import row_statistics


def _gathered(be: Backend, x: Array, classes: Array, **options: int) -> Any:
    rows = classes.shape[0]
    shapes = (rows,), (options["columns"], rows), (options["tail"], rows), (rows,), (rows,)
    return [(shape, widened(be, x.dtype)) for shape in shapes]


@primitive(_gathered)
def gather_scores(
    be: Backend,
    x: Array,
    classes: Array,
    *,
    column: int,
    columns: int,
    tail: int,
    normalize: int,
) -> tuple[Array, ...]:
    """Return the scores at the classes and at the `columns`, the `tail`, the peaks and the masses.

    A score that does not exist is 0. For a row's softmax peak and mass, see `row_statistics`.
    """
    xp, dtype = be.xp, widened(be, x.dtype)
    is_used, width = classes != SKIP_ROW, x.shape[1] - tail
    peaks, masses = be.full(is_used.shape, 0, dtype), be.full(is_used.shape, 1, dtype)
    if normalize:
        peak, _, mass = row_statistics(be, cast_to(be, x[:, :width], dtype))
        peaks = xp.where(is_used & (mass[:, 0] > 0), peak[:, 0], peaks)
        masses = xp.where(is_used, mass[:, 0], masses)

    def score(entries: Array, exists: Array) -> Array:
        entries = cast_to(be, entries, dtype)
        return xp.where(exists, entries - peaks - xp.log(masses), 0.0)

    inside = (classes >= 0) & (classes < width)
    picked = select(be, x, cast_to(be, xp.where(inside, classes, 0), be.index))
    shared = stacked(be, [x[:, column - i] for i in range(columns)])
    if tail:
        tails = xp.where(is_used, cast_to(be, x[:, width:].T, dtype), 0.0)
    else:
        tails = be.full((0, x.shape[0]), 0, dtype)
    return score(picked, inside), score(shared, is_used), tails, peaks, masses


@primitive(like_first, sparse=True)
def scatter_scores(
    be: Backend,
    x: Array,
    classes: Array,
    d_class_scores: Array,
    d_column_scores: Array,
    d_tails: Array,
    peaks: Array,
    masses: Array,
    *,
    column: int,
    normalize: int,
) -> tuple[Array]:
    """Return the gradient of `gather_scores`, given the cotangents of its first three results."""
    xp = be.xp
    is_used, width = classes != SKIP_ROW, x.shape[1] - d_tails.shape[0]
    all_columns = be.arange(width, xp.int32)
    to_class = xp.where(classes >= 0, d_class_scores, 0.0)[:, None]
    gradient = xp.where(all_columns == classes[:, None], to_class, 0.0)
    total, is_zero = to_class, to_class == 0
    for i, d_scores in enumerate(be.unstack(d_column_scores)):
        to_column = xp.where(is_used, d_scores, 0.0)[:, None]
        gradient = xp.where(all_columns == column - i, gradient + to_column, gradient)
        total, is_zero = total + to_column, is_zero & (to_column == 0)
    if normalize:
        weights = xp.exp(cast_to(be, x[:, :width], peaks.dtype) - peaks[:, None])
        gradient = xp.where(is_zero, 0.0, gradient - weights * (total / masses[:, None]))
    if d_tails.shape[0]:
        gradient = xp.concat([gradient, xp.where(is_used, d_tails, 0.0).T], axis=1)
    return (cast_to(be, gradient, x.dtype),)
