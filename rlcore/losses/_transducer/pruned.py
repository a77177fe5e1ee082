"""The loss on a band of label positions for each frame (Kuang et al. 2022)."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, boundaries, cast_to, clamp, widened
from ..._compile import fused
from . import checks, layout
from .grid import LossOptions, arc_log_probs, check_options, grid_loss

# Several bands may hold all the paths. This small preference for the one that is centred on them
# breaks the tie, which rounding would otherwise decide.
_CENTRING = 1e-4


def _check_rnnt_width(
    be: Backend, name: str, width: int, frames_lengths: Array, labels_lengths: Array
) -> None:
    """Check that a band leaves each sample a path, which emits under `width` labels per frame."""
    frames, num_labels = be.known(frames_lengths), be.known(labels_lengths)
    if frames is None or num_labels is None:
        return
    needed = -(-num_labels.astype(np.int64) // frames.astype(np.int64)) + 1
    if (needed > width).any():
        n = needed.argmax()
        raise ValueError(
            f"{name} must be at least {needed[n]} for the {num_labels[n]} labels in {frames[n]} "
            f"frames of sample {n}, got {width}, which leaves it no path"
        )


def _reverse_accumulate(be: Backend, combine: Any, x: Array) -> Array:
    """Return the running minimum or maximum of each row, from its last entry backwards."""
    span = 1
    while span < x.shape[1]:
        x = be.xp.concat([combine(x[:, :-span], x[:, span:]), x[:, -span:]], axis=1)
        span *= 2
    return x


@fused
def _band(
    be: Backend,
    occupancy: Array,
    frames_lengths: Array,
    labels_lengths: Array,
    *,
    width: int,
    skew: int,
) -> Array:
    xp = be.xp
    _, max_frames, positions = occupancy.shape
    frames = cast_to(be, frames_lengths, be.index)[:, None]
    num_labels = cast_to(be, labels_lengths, be.index)[:, None]
    u, t = be.arange(positions), be.arange(max_frames)
    occupancy = xp.where(u <= num_labels[..., None], be.stop_gradient(occupancy), 0.0)

    # Choose each frame's best band. A path lies within it if it neither enters the frame below the
    # band nor leaves the frame above it. An RNN-T path leaves where it enters the next frame.
    enters_below = boundaries(be, occupancy)
    leaves_below = enters_below
    if skew:
        leaves_below = xp.concat([enters_below[:, 1:, :], enters_below[:, -1:, :]], axis=1)
    share_inside = leaves_below[..., width:] - enters_below[..., : positions + 1 - width]
    totals = xp.sum(enters_below[..., 1:] + leaves_below[..., 1:], axis=2, keepdims=True)
    mean_position = positions - totals / 2
    band_centres = be.arange(positions + 1 - width, share_inside.dtype) + (width - 1) / 2
    starts = xp.argmax(share_inside - _CENTRING * xp.abs(band_centres - mean_position), axis=2)

    # Shift the bands so that they begin at the first cell, reach the last, never move down, and
    # never move up by more than a path can follow.
    max_rise = width - 1 if skew else 1
    last_start = xp.minimum(num_labels + 1 - width, (frames - 1) * max_rise)
    last_start = clamp(be, last_start, 0, positions - width)
    lowest = clamp(be, last_start - clamp(be, frames - 1 - t, 0) * max_rise, 0)
    starts = xp.minimum(xp.maximum(starts, lowest), xp.minimum(last_start, t * max_rise))
    starts = _reverse_accumulate(be, xp.minimum, starts)
    starts = _reverse_accumulate(be, xp.maximum, starts - t * max_rise) + t * max_rise
    return starts[..., None] + be.arange(width)


def transducer_band(
    occupancy: ArrayT,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    width: int,
    *,
    topology: str = "rnnt",
) -> ArrayT:
    """Return the `width` consecutive label positions of each frame that hold the most paths.

    The bands are then shifted as far as it takes to leave a path from the first cell to the last.

    Parameters
    ----------
    occupancy
        Shape ``(N, T, U)``, from `simple_transducer_loss` with the same `topology`.
    frames_lengths, labels_lengths
        Shape ``(N,)``: each sample's `T` and `L`.
    width
        For RNN-T at least ``ceil(L / T) + 1`` of every sample.
    topology
        "rnnt" or "rna".

    Returns
    -------
    band
        Label positions, of shape ``(N, T, min(width, U))``.

    Examples
    --------
    >>> occupancy = np.eye(4)[None, [0, 0, 1, 2]]
    >>> rlcore.losses.transducer_band(occupancy, [4], [3], 2)[0].T
    array([[0, 0, 1, 2],
           [1, 1, 2, 3]])
    """
    be = resolve(occupancy, frames_lengths, labels_lengths)
    skew = checks.check_topology(topology)
    (occupancy,) = _checks.floats(be, occupancy=occupancy)
    batch, max_frames, positions = checks.check_axes("occupancy", occupancy, "N, T, U")
    frames_lengths, labels_lengths = checks.check_lengths(
        be,
        frames_lengths,
        labels_lengths,
        batch=batch,
        max_frames=max_frames,
        max_labels=positions - 1,
    )
    width = min(_checks.count("width", width), positions)
    if skew:
        _check_rnnt_width(be, "width", width, frames_lengths, labels_lengths)
    return _band(be, occupancy, frames_lengths, labels_lengths, width=width, skew=skew)


def _check_band(be: Backend, band: ArrayLike, batch: int, max_frames: int, positions: int) -> Array:
    band = _checks.indices(be, "band", band, positions)
    _, _, width = checks.check_axes("band", band, "N, T, width")
    shape = batch, max_frames, width
    return _checks.has_shape("band", band, shape, ", with a row for each frame")


@fused
def _gather(be: Backend, predicted: Array, band: Array) -> Array:
    xp = be.xp
    batch, positions, features = predicted.shape
    # An appended row of NaN serves positions that are out of range and could not be checked.
    rows = xp.reshape(predicted, (-1, features))
    rows = xp.concat([rows, be.full((1, features), math.nan, predicted.dtype)])
    row_index = be.arange(batch)[:, None, None] * positions + band
    return be.take(rows, xp.where((band >= 0) & (band < positions), row_index, batch * positions))


def gather_band(encoded: ArrayT, predicted: ArrayLike, band: ArrayLike) -> tuple[ArrayT, ArrayT]:
    """Return the joiner's inputs at the cells of a band.

    Parameters
    ----------
    encoded, predicted
        Shapes ``(N, T, H)`` and ``(N, U, H')``. Both carry gradient, and keep their dtypes.
    band
        Shape ``(N, T, width)``, from `transducer_band`.

    Returns
    -------
    encoded, predicted
        Shapes ``(N, T, 1, H)`` and ``(N, T, width, H')``, which broadcast against each other.

    Examples
    --------
    >>> predicted = np.array([[[10.0], [11], [12]]])
    >>> rlcore.losses.gather_band(np.zeros((1, 2, 1)), predicted, [[[0, 1], [1, 2]]])[1][0, ..., 0]
    array([[10., 11.],
           [11., 12.]])
    """
    be = resolve(encoded, predicted, band)
    encoder_dtype, predictor_dtype = checks.joiner_dtypes(be, encoded, predicted)
    encoded = _checks.array(be, "encoded", encoded, encoder_dtype)
    predicted = _checks.array(be, "predicted", predicted, predictor_dtype)
    checks.check_joiner_inputs("encoded", encoded, "predicted", predicted)
    batch, max_frames, _ = encoded.shape
    band = _check_band(be, band, batch, max_frames, predicted.shape[1])
    return encoded[:, :, None, :], _gather(be, predicted, band)


@fused
def _loss(
    be: Backend,
    logits: Array,
    band: Array,
    samples: Array,
    classes: Array,
    fastemit_scale: Array,
    delay_penalty: Array,
    *,
    blank: int,
    options: LossOptions,
) -> Array:
    xp = be.xp
    width, positions = band.shape[2], classes.shape[2]
    frames, num_labels = samples[:, layout.FRAMES], samples[:, layout.LABELS]
    starts = band[..., :1]

    # A sample with a bad band that could not be checked gets 0 frames, and so costs NaN.
    consecutive = (band == starts + be.arange(width)) & (starts >= 0) & (band < positions)
    is_good = xp.all(consecutive, axis=(1, 2))
    if options.skew:
        is_good = is_good & (num_labels <= frames * (width - 1))
    samples = xp.where(is_good[:, None], samples, 0)
    band_classes = be.take_along(classes, clamp(be, band, 0, positions - 1), axis=2)
    band_classes = xp.where(is_good[:, None, None], band_classes, SKIP_ROW)
    blank_scores, label_scores = arc_log_probs(be, logits, band_classes, blank)

    # Spread the scores over the whole lattice, with -inf outside the band.
    band_index = be.arange(positions) - starts
    inside = (band_index >= 0) & (band_index < width)
    band_index = xp.where(inside, band_index, 0)
    blank_scores = xp.where(inside, be.take_along(blank_scores, band_index, axis=2), -math.inf)
    label_scores = xp.where(inside, be.take_along(label_scores, band_index, axis=2), -math.inf)
    return grid_loss(
        be, blank_scores, label_scores, samples, fastemit_scale, delay_penalty, options=options
    )


def pruned_transducer_loss(
    logits: ArrayT,
    band: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: str = "rnnt",
    blank: int = 0,
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the loss over the paths that stay within a band, which is never below the exact loss.

    With a band as wide as `U`, the two are equal. Only `logits` carries gradient, and only a first
    derivative in reverse mode.

    Parameters
    ----------
    logits
        Shape ``(N, T, width, V)``: the joiner's output on `gather_band`'s.
    band
        Shape ``(N, T, width)``, from `transducer_band`.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    topology
        "rnnt" or "rna". The options not listed here are those of `rnnt_loss`.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
    >>> logits, band = np.zeros((1, 2, 2, 4), np.float32), [[[0, 1], [1, 2]]]  # of one path
    >>> rlcore.losses.pruned_transducer_loss(logits, band, [[1, 2]], [2], [2]).round(4)
    array([5.5452], dtype=float32)
    """
    be = resolve(
        logits, band, labels, frames_lengths, labels_lengths, fastemit_lambda, delay_penalty
    )
    logits = _checks.stored_floats(be, "logits", logits)
    labels = _checks.integers(be, "labels", labels)
    batch, max_frames, width, vocabulary = checks.check_axes("logits", logits, "N, T, width, V")
    options = check_options(
        topology=topology,
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, widened(be, logits.dtype)
    )
    blank = checks.check_blank(blank, vocabulary)
    positions = labels.shape[-1] + 1 if labels.ndim else 1
    shape = batch, max_frames, positions, vocabulary
    samples, classes = layout.check_cells(be, shape, labels, frames_lengths, labels_lengths, blank)
    band = _check_band(be, band, batch, max_frames, positions)
    _checks.has_shape("band", band, (batch, max_frames, width), " like logits")
    if (known := be.known(band)) is not None:
        _checks.require("band", known, known == known[..., :1] + np.arange(width), "consecutive")
    if options.skew:
        frames, num_labels = samples[:, layout.FRAMES], samples[:, layout.LABELS]
        _check_rnnt_width(be, "the band's width", width, frames, num_labels)
    return _loss(
        be,
        logits,
        band,
        samples,
        classes,
        fastemit_scale,
        delay_penalty,
        blank=blank,
        options=options,
    )
