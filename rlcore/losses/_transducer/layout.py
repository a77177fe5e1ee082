"""Where each sample's cells lie among the rows of a padded or compact batch."""

from typing import NamedTuple

from rlcore_backends import Array, Backend, Shape, is_tracing, runs_as_kernel
from rlcore_kernels.shared import NO_CLASS, SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, boundaries, cast_to, clamp, widened
from ..._compile import fused
from ..._primitives.lattice import lattice
from . import checks

Lengths = tuple[ArrayLike, ArrayLike]  # frames and labels


class Layout(NamedTuple):
    """A batch as the primitives take it. A sample with bad values has 0 frames, and costs NaN."""

    samples: Array  # (N, 4): offset, stride, frames, labels
    classes: Array  # (rows,): the label that each cell emits
    owners: Array  # (rows,): each row's sample; empty if all samples have as many rows
    bonus: Array  # (rows,) or scalar: added to the label arcs


def _delay_bonus(be: Backend, penalty: Array, frames: Array, t: Array) -> Array:
    return penalty * (cast_to(be, frames - 1 - 2 * t, penalty.dtype) / 2)


def _is_label(labels: Array, vocabulary: int, blank: int) -> Array:
    return (labels >= 0) & (labels < vocabulary) & (labels != blank)


@fused
def padded_samples(be: Backend, frames: Array, lengths: Array, *, grid: tuple[int, int]) -> Array:
    xp, (steps, width) = be.xp, grid
    frames, lengths = cast_to(be, frames, be.index), cast_to(be, lengths, be.index)
    sound = (frames <= steps) & (lengths >= 0) & (lengths < width)
    offsets = be.arange(frames.shape[0]) * (steps * width)
    return xp.stack(
        [offsets, xp.full_like(frames, width), xp.where(sound, frames, 0), lengths], axis=1
    )


def padded_bonus(be: Backend, penalty: Array, samples: Array, grid: Shape) -> Array:
    if penalty is None:
        return be.full((), 0, be.xp.float32)
    bonus = _delay_bonus(be, penalty, samples[:, 2:3], be.arange(grid[0]))[..., None]
    return be.xp.reshape(be.xp.broadcast_to(bonus, (samples.shape[0], *grid)), (-1,))


@fused
def _padded(
    be: Backend,
    labels: Array,
    frames: Array,
    lengths: Array,
    penalty: Array,
    *,
    grid: tuple[int, int],
    vocabulary: int,
    blank: int,
) -> Layout:
    xp = be.xp
    labels, frames, lengths = (cast_to(be, x, be.index) for x in (labels, frames, lengths))
    labels = xp.concat([labels, be.full((labels.shape[0], 1), 0, be.index)], axis=1)
    u, ends = be.arange(grid[1]), lengths[:, None]
    sound = xp.all(_is_label(labels, vocabulary, blank) | (u >= ends), axis=1)
    samples = padded_samples(be, xp.where(sound, frames, 0), lengths, grid=grid)
    classes = xp.where(
        u < ends, labels, xp.where(u == ends, NO_CLASS, xp.full_like(labels, SKIP_ROW))
    )
    live = (be.arange(grid[0]) < samples[:, 2:3])[..., None]
    classes = xp.where(live, xp.astype(classes, xp.int32)[:, None, :], SKIP_ROW)
    bonus = padded_bonus(be, penalty, samples, grid)
    return Layout(samples, xp.reshape(classes, (-1,)), be.arange(0), bonus)


@fused
def _compact(
    be: Backend,
    labels: Array,
    frames: Array,
    lengths: Array,
    penalty: Array,
    *,
    rows: int,
    vocabulary: int,
    blank: int,
) -> Layout:
    xp, count = be.xp, labels.shape[0]
    labels, frames, lengths = (cast_to(be, x, be.index) for x in (labels, frames, lengths))
    strides = clamp(be, lengths, 0, count) + 1
    sound = (frames > 0) & (frames <= rows // strides) & (lengths == strides - 1)
    bounds = boundaries(be, xp.where(sound, frames * strides, 0))
    starts = boundaries(be, strides - 1)
    sound = sound & (bounds[1:] <= rows) & (starts[1:] <= count)
    starts = clamp(be, starts, high=count)
    bad = xp.astype(~_is_label(labels, vocabulary, blank), be.index)
    bad = be.take(boundaries(be, bad), starts)
    frames = xp.where(sound & (bad[1:] == bad[:-1]), frames, 0)

    row = be.arange(rows)
    owners = xp.searchsorted(bounds, row, side="right") - 1
    owners = cast_to(be, clamp(be, owners, 0, frames.shape[0] - 1), be.index)
    place, stride = row - be.take(bounds, owners), be.take(strides, owners)
    t, u, steps = place // stride, place % stride, be.take(frames, owners)
    labels = xp.concat([labels, be.full((1,), NO_CLASS, be.index)])
    emitted = xp.where(u < stride - 1, clamp(be, be.take(starts, owners) + u, high=count), count)
    classes = xp.astype(xp.where(t < steps, be.take(labels, emitted), SKIP_ROW), xp.int32)
    bonus = be.full((), 0, xp.float32) if penalty is None else _delay_bonus(be, penalty, steps, t)
    return Layout(xp.stack([bounds[:-1], strides, frames, lengths], axis=1), classes, owners, bonus)


def _read_labels(
    be: Backend, shape: Shape, labels: ArrayLike, lengths: Lengths, penalty: Array, blank: int
) -> Layout:
    batch, steps, width, vocabulary = shape
    labels = _checks.integers(be, "labels", labels)
    _checks.has_shape("labels", labels, (batch, width - 1), ", which is (N, U - 1)")
    frames, counts = checks.read_lengths(be, *lengths, batch, (steps, width - 1))
    known_labels, known_counts = be.known(labels), be.known(counts)
    if known_labels is not None and known_counts is not None:
        checks.check_labels(known_labels, known_counts, vocabulary, blank)
    grid = steps, width
    return _padded(
        be, labels, frames, counts, penalty, grid=grid, vocabulary=vocabulary, blank=blank
    )


def read_cells(
    be: Backend, shape: Shape, labels: ArrayLike, lengths: Lengths, blank: int
) -> tuple[Array, Array]:
    """Return the samples and the `(N, T, U)` classes that scores of `shape` would have."""
    cells = _read_labels(be, shape, labels, lengths, None, blank)
    with be.scope():
        return cells.samples, be.xp.reshape(cells.classes, shape[:3])


def read_padded(
    be: Backend,
    x: Array,
    labels: ArrayLike,
    lengths: Lengths,
    penalty: Array,
    blank: int,
    check_norm: bool,
) -> tuple[Layout, tuple[int, int]]:
    """Return the layout of `(N, T, U, V)` scores, and bounds on its frames and label positions."""
    cells = _read_labels(be, tuple(x.shape), labels, lengths, penalty, blank)
    if check_norm and (first_cells := be.known(x[:, 0, 0, :])) is not None:
        checks.warn_if_unnormalized(first_cells)
    return cells, (x.shape[1], x.shape[2])


def read_compact(
    be: Backend,
    x: Array,
    labels: ArrayLike,
    lengths: Lengths,
    penalty: Array,
    blank: int,
    check_norm: bool,
) -> tuple[Layout, tuple[int, int]]:
    """Like `read_padded`, for `(rows, V)` scores and flat labels."""
    rows, vocabulary = x.shape
    labels = _checks.integers(be, "labels", labels)
    if labels.ndim != 1:
        raise ValueError(f"labels must be flat with compact=True, got shape {tuple(labels.shape)}")
    frames, counts = checks.read_lengths(be, *lengths, None, (rows, labels.shape[0]))
    known = [be.known(value) for value in (labels, frames, counts)]
    if all(value is not None for value in known):
        checks.check_labels(known[0], known[2], vocabulary, blank)
        offsets = checks.compact_offsets(known[1], known[2], rows)
        if check_norm:
            with be.scope():
                first_cells = be.known(be.take(x, be.asarray(offsets, be.index)))
            if first_cells is not None:
                checks.warn_if_unnormalized(first_cells)
    layout = _compact(
        be, labels, frames, counts, penalty, rows=rows, vocabulary=vocabulary, blank=blank
    )
    return layout, _compact_bounds(be, x, layout.samples, labels.shape[0])


def _compact_bounds(be: Backend, x: Array, samples: Array, label_count: int) -> tuple[int, int]:
    """Bound the frames and label positions of any sample.

    The portable sweep's memory grows with the bounds, so for it they are worth a wait for the GPU.
    A kernel's memory does not.
    """
    rows = x.shape[0]
    loose = max(rows, 1), label_count + 1
    if rows == 0 or is_tracing():
        return loose
    arcs, costs = (((size,), widened(be, x.dtype)) for size in (rows, samples.shape[0]))
    arrays = [arcs, arcs, (tuple(samples.shape), samples.dtype), costs]
    options = {"skew": 1, "best": 0, "flows": 0, "max_frames": loose[0], "max_width": loose[1]}
    if runs_as_kernel(be, lattice, arrays, **options):
        return loose
    with be.scope():
        longest, widest = (int(be.xp.max(samples[:, i])) for i in (2, 1))
    return max(longest, 1), widest
