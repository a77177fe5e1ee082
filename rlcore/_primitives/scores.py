"""Two log-probabilities from each row of a large matrix, and their gradient.

Each row has an int32 class, which may be `NO_CLASS`, or `SKIP_ROW` for padding. One more column is
shared by all rows. `scale` has shape `(1,)` and multiplies the matrix.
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
    """Return the scores at the classes and at `column`, or 0, and then the `row_statistics`."""
    xp, live = be.xp, classes != SKIP_ROW
    shifts, masses = be.full(live.shape, 0, scale.dtype), be.full(live.shape, 1, scale.dtype)
    if normalize:
        peak, _, mass = row_statistics(be, cast_to(be, x, scale.dtype), scale)
        shifts, masses = (
            xp.where(live & (mass[:, 0] > 0), peak[:, 0], shifts),
            xp.where(live, mass[:, 0], masses),
        )

    def score(entries: Array, counted: Array) -> Array:
        entries = cast_to(be, entries, scale.dtype)
        return xp.where(counted, (entries - shifts) * scale - xp.log(masses), 0.0)

    inside = (classes >= 0) & (classes < x.shape[1])
    picked = select(be, x, cast_to(be, xp.where(inside, classes, 0), be.index))
    return score(picked, inside), score(x[:, column], live), shifts, masses


@primitive(lambda be, x, *others, **options: [(x.shape, x.dtype)], sparse=True)
def scatter_scores(
    be: Backend,
    x: Array,
    classes: Array,
    scale: Array,
    d_picked: Array,
    d_fixed: Array,
    shifts: Array,
    masses: Array,
    *,
    column: int,
    normalize: int,
) -> tuple[Array]:
    """Return the gradient of `gather_scores`, given the cotangents of its two scores."""
    xp, places = be.xp, be.arange(x.shape[1], be.xp.int32)
    to_class = xp.where(classes >= 0, d_picked * scale, 0.0)[:, None]
    to_column = xp.where(classes != SKIP_ROW, d_fixed * scale, 0.0)[:, None]
    gradient = xp.where(places == classes[:, None], to_class, 0.0)
    gradient = xp.where(places == column, gradient + to_column, gradient)
    if normalize:
        weights = xp.exp((cast_to(be, x, scale.dtype) - shifts[:, None]) * scale)
        gradient = gradient - weights * ((to_class + to_column) / masses[:, None])
        gradient = xp.where((to_class == 0) & (to_column == 0), 0.0, gradient)
    return (cast_to(be, gradient, x.dtype),)
