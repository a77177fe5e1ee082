"""Where the cells of a padded transducer batch lie, and which class each one emits.

As array code this is thirty operations, during which a GPU would wait for its first real work.
"""

from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import NO_CLASS, SKIP_ROW

from .._array_ops import cast_to
from .._compile import fused


def is_blank(classes: Array, blank: int, big_blanks: int) -> Array:
    """Say which of `classes` are the blank, or one of the big blanks below it."""
    return (classes <= blank) & (classes >= blank - big_blanks)


def is_label(labels: Array, vocabulary: int, blank: int, big_blanks: int) -> Array:
    return (labels >= 0) & (labels < vocabulary) & ~is_blank(labels, blank, big_blanks)


@fused
def padded_samples(
    be: Backend, frames_lengths: Array, labels_lengths: Array, *, grid: tuple[int, int]
) -> Array:
    """Return the `samples` that `lattice` takes. One that does not fit the `grid` gets 0 frames."""
    xp = be.xp
    max_frames, positions = grid
    frames = cast_to(be, frames_lengths, be.index)
    num_labels = cast_to(be, labels_lengths, be.index)
    fits = (frames <= max_frames) & (num_labels >= 0) & (num_labels < positions)
    offsets = be.arange(frames.shape[0]) * (max_frames * positions)
    strides = xp.full_like(frames, positions)
    return xp.stack([offsets, strides, xp.where(fits, frames, 0), num_labels], axis=1)


def _outputs(be: Backend, labels: Array, *lengths: Array, max_frames: int, **options: int) -> Any:
    batch, max_labels = labels.shape
    return [((batch, 4), be.index), ((batch * max_frames * (max_labels + 1),), be.xp.int32)]


@primitive(_outputs, eager_only=True)
def padded_cells(
    be: Backend,
    labels: Array,
    frames_lengths: Array,
    labels_lengths: Array,
    *,
    max_frames: int,
    vocabulary: int,
    blank: int,
    big_blanks: int,
) -> tuple[Array, Array]:
    """Return the `padded_samples`, and each cell's class for `gather_scores`.

    A sample with a label that is a blank, or out of range, gets 0 frames too.
    """
    xp, positions = be.xp, labels.shape[1] + 1
    labels = cast_to(be, labels, be.index)
    frames = cast_to(be, frames_lengths, be.index)
    num_labels = cast_to(be, labels_lengths, be.index)
    labels = xp.concat([labels, be.full((labels.shape[0], 1), 0, be.index)], axis=1)
    u = be.arange(positions)
    last_u = num_labels[:, None]
    is_good = is_label(labels, vocabulary, blank, big_blanks) | (u >= last_u)
    frames = xp.where(xp.all(is_good, axis=1), frames, 0)
    samples = padded_samples(be, frames, num_labels, grid=(max_frames, positions))
    classes = xp.where(
        u < last_u, labels, xp.where(u == last_u, NO_CLASS, xp.full_like(labels, SKIP_ROW))
    )
    is_frame = (be.arange(max_frames) < samples[:, 2:3])[..., None]
    classes = xp.where(is_frame, xp.astype(classes, xp.int32)[:, None, :], SKIP_ROW)
    return samples, xp.reshape(classes, (-1,))
