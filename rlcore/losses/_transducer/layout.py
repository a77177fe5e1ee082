"""Where each sample's cells lie among the rows of a padded or compact batch."""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape, is_tracing, runs_as_kernel
from rlcore_kernels.shared import NO_CLASS, SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, boundaries, cast_to, clamp, widened
from ..._compile import fused
from ..._primitives.cells import is_label, padded_cells
from ..._primitives.lattice import lattice
from ..._topologies import Topology
from . import checks
from .arcs import Grid, lattice_options
from .checks import Vocabulary

#: The columns of `Layout.samples`. Cell `(t, u)` of a sample is row ``offset + t * stride + u``.
OFFSET, STRIDE, FRAMES, LABELS = range(4)


class Layout(NamedTuple):
    """A batch as the primitives take it, with one row for each cell.

    A sample with bad lengths or labels that could not be checked gets 0 frames, and so costs NaN.
    """

    samples: Array  # (N, 4)
    classes: Array  # (rows,): each cell's label; NO_CLASS after the last one, SKIP_ROW in padding
    row_samples: Array  # (rows,): each row's sample; empty if all samples have equally many rows
    delay_bonus: Array  # (rows,), added to the label arcs' scores; a scalar 0 without a penalty


def _delay_bonus(be: Backend, delay_penalty: Array, frames: Array, t: Array) -> Array:
    """Return ``delay_penalty * ((frames - 1) / 2 - t)``."""
    return delay_penalty * (cast_to(be, frames - 1 - 2 * t, delay_penalty.dtype) / 2)


def padded_delay_bonus(be: Backend, delay_penalty: Array, samples: Array, grid: Shape) -> Array:
    """Return the `Layout.delay_bonus` of a padded batch."""
    if delay_penalty is None:
        return be.full((), 0, be.xp.float32)
    frames = samples[:, FRAMES : FRAMES + 1]
    bonus = _delay_bonus(be, delay_penalty, frames, be.arange(grid[0]))[..., None]
    return be.xp.reshape(be.xp.broadcast_to(bonus, (samples.shape[0], *grid)), (-1,))


@fused
def _padded_layout(
    be: Backend,
    labels: Array,
    frames_lengths: Array,
    labels_lengths: Array,
    delay_penalty: Array,
    *,
    grid: Grid,
    vocabulary: Vocabulary,
) -> Layout:
    samples, classes = padded_cells(
        be,
        labels,
        frames_lengths,
        labels_lengths,
        max_frames=grid[0],
        vocabulary=vocabulary.size,
        blank=vocabulary.blank,
        big_blanks=vocabulary.big_blanks,
    )
    return Layout(
        samples, classes, be.arange(0), padded_delay_bonus(be, delay_penalty, samples, grid)
    )


@fused
def _compact_layout(
    be: Backend,
    labels: Array,
    frames_lengths: Array,
    labels_lengths: Array,
    delay_penalty: Array,
    *,
    rows: int,
    vocabulary: Vocabulary,
) -> Layout:
    xp = be.xp
    total_labels = labels.shape[0]
    labels = cast_to(be, labels, be.index)
    frames = cast_to(be, frames_lengths, be.index)
    num_labels = cast_to(be, labels_lengths, be.index)

    # Find each sample's rows and labels. Traced lengths may hold anything, so they are clamped.
    strides = clamp(be, num_labels, 0, total_labels) + 1
    fits = (frames > 0) & (frames <= rows // strides) & (num_labels == strides - 1)
    row_offsets = boundaries(be, xp.where(fits, frames * strides, 0))
    label_offsets = boundaries(be, strides - 1)
    fits = fits & (row_offsets[1:] <= rows) & (label_offsets[1:] <= total_labels)
    label_offsets = clamp(be, label_offsets, high=total_labels)
    is_bad_label = xp.astype(~is_label(labels, *vocabulary), be.index)
    bad_labels_before = be.take(boundaries(be, is_bad_label), label_offsets)
    frames = xp.where(fits & (bad_labels_before[1:] == bad_labels_before[:-1]), frames, 0)

    # Find each row's sample, and its cell (t, u) in that sample.
    row = be.arange(rows)
    row_samples = xp.searchsorted(row_offsets, row, side="right") - 1
    row_samples = cast_to(be, clamp(be, row_samples, 0, frames.shape[0] - 1), be.index)
    cell = row - be.take(row_offsets, row_samples)
    row_strides = be.take(strides, row_samples)
    t, u = cell // row_strides, cell % row_strides
    row_frames = be.take(frames, row_samples)

    # A sample's last label position emits nothing, so it reads an appended NO_CLASS.
    labels = xp.concat([labels, be.full((1,), NO_CLASS, be.index)])
    label_index = clamp(be, be.take(label_offsets, row_samples) + u, high=total_labels)
    label_index = xp.where(u < row_strides - 1, label_index, total_labels)
    classes = xp.astype(xp.where(t < row_frames, be.take(labels, label_index), SKIP_ROW), xp.int32)
    if delay_penalty is None:
        delay_bonus = be.full((), 0, xp.float32)
    else:
        delay_bonus = _delay_bonus(be, delay_penalty, row_frames, t)
    samples = xp.stack([row_offsets[:-1], strides, frames, num_labels], axis=1)
    return Layout(samples, classes, row_samples, delay_bonus)


def _check_targets(
    be: Backend,
    shape: Shape,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    delay_penalty: Array,
    vocabulary: Vocabulary,
) -> Layout:
    """Check padded labels and lengths against the `shape` of the cells, `(N, T, U)`."""
    batch, max_frames, positions = shape
    labels = _checks.integers(be, "labels", labels)
    _checks.has_shape("labels", labels, (batch, positions - 1), ", which is (N, U - 1)")
    frames_lengths, labels_lengths = checks.check_lengths(
        be,
        frames_lengths,
        labels_lengths,
        batch=batch,
        max_frames=max_frames,
        max_labels=positions - 1,
    )
    known_labels, known_lengths = be.known(labels), be.known(labels_lengths)
    if known_labels is not None and known_lengths is not None:
        checks.check_labels(known_labels, known_lengths, vocabulary)
    return _padded_layout(
        be,
        labels,
        frames_lengths,
        labels_lengths,
        delay_penalty,
        grid=(max_frames, positions),
        vocabulary=vocabulary,
    )


def check_cells(
    be: Backend,
    shape: Shape,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    vocabulary: Vocabulary,
) -> tuple[Array, Array]:
    """Check padded labels and lengths, and return `Layout.samples` and the classes in `shape`.

    `shape` is `(N, T, U)`.
    """
    cells = _check_targets(be, shape, labels, frames_lengths, labels_lengths, None, vocabulary)
    with be.scope():
        return cells.samples, be.xp.reshape(cells.classes, shape)


def check_padded(
    be: Backend,
    log_probs: Array,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    delay_penalty: Array,
    vocabulary: Vocabulary,
    from_logits: bool,
    stacklevel: int = 5,
) -> Layout:
    """Check a batch with `(N, T, U, V)` scores, and return its layout.

    `stacklevel` goes to `checks.warn_if_unnormalized`.
    """
    shape = tuple(log_probs.shape[:3])
    cells = _check_targets(
        be, shape, labels, frames_lengths, labels_lengths, delay_penalty, vocabulary
    )
    if not from_logits and (first_cells := be.known(log_probs[:, 0, 0, :])) is not None:
        checks.warn_if_unnormalized(first_cells, vocabulary, stacklevel)
    return cells


def check_compact(
    be: Backend,
    log_probs: Array,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    delay_penalty: Array,
    vocabulary: Vocabulary,
    from_logits: bool,
    name: str,
) -> Layout:
    """Like `check_padded`, for flat labels and `(rows, V)` scores, which errors call `name`."""
    rows = log_probs.shape[0]
    labels = _checks.integers(be, "labels", labels)
    if labels.ndim != 1:
        raise ValueError(f"labels must be flat with compact=True, got shape {tuple(labels.shape)}")
    frames_lengths, labels_lengths = checks.check_lengths(
        be, frames_lengths, labels_lengths, batch=None, max_frames=rows, max_labels=labels.shape[0]
    )
    known_labels = be.known(labels)
    known_frames, known_lengths = be.known(frames_lengths), be.known(labels_lengths)
    if known_labels is not None and known_frames is not None and known_lengths is not None:
        checks.check_labels(known_labels, known_lengths, vocabulary)
        offsets = checks.compact_offsets(name, known_frames, known_lengths, rows)
        if not from_logits:
            with be.scope():
                first_cells = be.known(be.take(log_probs, be.asarray(offsets, be.index)))
            if first_cells is not None:
                checks.warn_if_unnormalized(first_cells, vocabulary)
    return _compact_layout(
        be,
        labels,
        frames_lengths,
        labels_lengths,
        delay_penalty,
        rows=rows,
        vocabulary=vocabulary,
    )


def compact_grid(
    be: Backend, log_probs: Array, samples: Array, total_labels: int, topology: Topology
) -> Grid:
    """Bound the frames and label positions of any sample.

    The shapes alone give loose bounds. Tight ones mean reading the lengths, which waits for the
    GPU. That is worthwhile only for the portable sweep, whose memory grows with the bounds.
    """
    rows = log_probs.shape[0]
    max_frames = max(rows, 1)
    max_width = total_labels + 1
    if rows == 0 or is_tracing():
        return max_frames, max_width
    dtype = widened(be, log_probs.dtype)
    arc_counts = len(topology.blank_durations), len(topology.label_durations)
    specs: list[Any] = [((count, rows), dtype) for count in arc_counts]
    specs += [(tuple(samples.shape), samples.dtype), ((samples.shape[0],), dtype)]
    options = lattice_options(topology, (max_frames, max_width), flows=False, best=False)
    if runs_as_kernel(be, lattice, specs, **options):
        return max_frames, max_width
    with be.scope():
        longest = int(be.xp.max(samples[:, FRAMES]))
        widest = int(be.xp.max(samples[:, STRIDE]))
    return max(longest, 1), widest
