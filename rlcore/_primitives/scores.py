"""Two log-probabilities from each row of a large matrix, and their gradient.

One is at the row's own int32 class, such as a token or a label. That may be `NO_CLASS`, or
`SKIP_ROW` for padding. The other is at a `column` shared by all rows, such as a transducer's blank.
`scale` has shape `(1,)` and multiplies the matrix. With `normalize`, rows go through a log-softmax.
"""

from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import SKIP_ROW

from .._array_ops import cast_to, select
from .softmax import row_statistics


def _four_per_row(be: Backend, x: Array, classes: Array, scale: Array, **options: int) -> Any:
    return [(classes.shape, scale.dtype)] * 4


@primitive(_four_per_row)
def gather_scores(
    be: Backend, x: Array, classes: Array, scale: Array, *, column: int, normalize: int
) -> tuple[Array, ...]:
    """Return the scores at the classes and at `column`, and each row's softmax peak and mass.

    A score that does not exist is 0. For the peak and the mass, see `row_statistics`.
    """
    xp = be.xp
    is_used = classes != SKIP_ROW
    peaks, masses = be.full(is_used.shape, 0, scale.dtype), be.full(is_used.shape, 1, scale.dtype)
    if normalize:
        peak, _, mass = row_statistics(be, cast_to(be, x, scale.dtype), scale)
        peaks = xp.where(is_used & (mass[:, 0] > 0), peak[:, 0], peaks)
        masses = xp.where(is_used, mass[:, 0], masses)

    def score(entries: Array, exists: Array) -> Array:
        entries = cast_to(be, entries, scale.dtype)
        return xp.where(exists, (entries - peaks) * scale - xp.log(masses), 0.0)

    inside = (classes >= 0) & (classes < x.shape[1])
    picked = select(be, x, cast_to(be, xp.where(inside, classes, 0), be.index))
    return score(picked, inside), score(x[:, column], is_used), peaks, masses


@primitive(lambda be, x, *others, **options: [(x.shape, x.dtype)], sparse=True)
def scatter_scores(
    be: Backend,
    x: Array,
    classes: Array,
    scale: Array,
    d_class_scores: Array,
    d_column_scores: Array,
    peaks: Array,
    masses: Array,
    *,
    column: int,
    normalize: int,
) -> tuple[Array]:
    """Return the gradient of `gather_scores`, given the cotangents of its two scores."""
    xp = be.xp
    columns = be.arange(x.shape[1], xp.int32)
    to_class = xp.where(classes >= 0, d_class_scores * scale, 0.0)[:, None]
    to_column = xp.where(classes != SKIP_ROW, d_column_scores * scale, 0.0)[:, None]
    gradient = xp.where(columns == classes[:, None], to_class, 0.0)
    gradient = xp.where(columns == column, gradient + to_column, gradient)
    if normalize:
        weights = xp.exp((cast_to(be, x, scale.dtype) - peaks[:, None]) * scale)
        gradient = gradient - weights * ((to_class + to_column) / masses[:, None])
        gradient = xp.where((to_class == 0) & (to_column == 0), 0.0, gradient)
    return (cast_to(be, gradient, x.dtype),)
