"""Choosing a band of label positions for each frame, and the joiner's inputs there."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, is_tracing, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, boundaries, cast_to, clamp
from ..._compile import fused
from ..._topologies import Topology, TopologyLike, check_topology
from . import checks

# Several bands may hold all the paths. This small preference for the one that is centred on them
# breaks the tie, which rounding would otherwise decide.
_CENTRING = 1e-4


def width_needed(xp: Any, frames: Array, num_labels: Array, topology: Topology) -> Array:
    """Return the width at which `transducer_band` leaves each sample a path, if it has any."""
    if 0 in topology.label_durations:  # a frame then emits up to `width - 1` labels
        return 1 - -num_labels // xp.where(frames > 0, frames, 1)  # 1 + ceil(labels / frames)
    if topology.label_pays_blank:  # that blank is at the next position of the same frame
        return 1 + xp.astype(num_labels > 0, num_labels.dtype)
    return xp.ones_like(num_labels)


def _least_width(
    be: Backend, frames_lengths: ArrayLike, labels_lengths: ArrayLike, topology: Topology
) -> int:
    """Return the batch's largest `width_needed`, or 1 if that depends on traced lengths."""
    if 0 not in topology.label_durations:
        return 2 if topology.label_pays_blank else 1
    lengths = checks.host_lengths(be, frames_lengths, labels_lengths)
    if lengths is None and be.platform == "cuda" and not (is_tracing() or be.is_capturing()):
        on_gpu = be.asarray(frames_lengths), be.asarray(labels_lengths)
        lengths = be.to_host(on_gpu[0]), be.to_host(on_gpu[1])
    if lengths is None:
        return 1
    frames, num_labels = (x.astype(np.int64) for x in lengths)
    return int(width_needed(np, frames, num_labels, topology).max(initial=1, where=frames > 0))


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
    topology: Topology,
) -> Array:
    xp = be.xp
    _, max_frames, positions = occupancy.shape
    frames = cast_to(be, frames_lengths, be.index)[:, None]
    num_labels = cast_to(be, labels_lengths, be.index)[:, None]
    u, t = be.arange(positions), be.arange(max_frames)
    occupancy = xp.where(u <= num_labels[..., None], be.stop_gradient(occupancy), 0.0)

    # Choose the band that holds the most paths on each frame. A path lies within a band if it
    # neither enters the frame below the band nor leaves the frame above it. A path leaves a frame
    # at the position where it enters the next, except in RNA, where it uses one cell of each frame.
    # `enters_below[..., u]` is the share of paths that enter the frame at a position below `u`.
    labels_stay_on_frame = 0 in topology.label_durations
    enters_below = boundaries(be, occupancy)
    leaves_below = enters_below
    if labels_stay_on_frame or topology.label_pays_blank:
        leaves_below = xp.concat([enters_below[:, 1:, :], enters_below[:, -1:, :]], axis=1)
    share_inside = leaves_below[..., width:] - enters_below[..., : positions + 1 - width]
    totals = xp.sum(enters_below[..., 1:] + leaves_below[..., 1:], axis=2, keepdims=True)
    mean_position = positions - totals / 2
    band_centres = be.arange(positions + 1 - width, share_inside.dtype) + (width - 1) / 2
    starts = xp.argmax(share_inside - _CENTRING * xp.abs(band_centres - mean_position), axis=2)

    # Shift the bands so that they begin at the first cell, reach the last, never move down, and
    # never move up by more than a path can follow.
    max_rise = width - 1 if labels_stay_on_frame else 1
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
    topology: TopologyLike = "rnnt",
) -> ArrayT:
    """Return the `width` consecutive label positions of each frame that hold the most paths.

    This is the second step of pruned training (Kuang et al. 2022). The bands are then shifted as
    far as it takes to leave a path from the first cell to the last. Pass the result to
    `gather_band` and `pruned_transducer_loss`.

    Gradients: the result is integers, so none reaches `occupancy`.

    Parameters
    ----------
    occupancy : array (N, T, U)
        From `simple_transducer_loss`, for `N` samples, `T` frames and `U` label positions.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    width : int
        Label positions for each frame. It is widened if a sample would have no path: to 2 for
        "constrained", and to the largest ``ceil(labels_lengths / frames_lengths) + 1`` where a
        label may take no time, as in RNN-T. That waits for lengths that are on a GPU. Lengths that
        are traced, or in a CUDA graph, cannot change a shape, so choose enough width there.
    topology : str or TDT or MultiBlank, default "rnnt"
        The one that `simple_transducer_loss` had. The durations of a `TDT` must include 1.

    Returns
    -------
    band : int array (N, T, width)
        Label positions. Take the width from its shape: it may have grown, and is at most `U`.

    Examples
    --------
    >>> occupancy = np.eye(4)[None, [0, 0, 1, 2]]  # frames 0 to 3 come after 0, 0, 1 and 2 labels
    >>> rlcore.losses.transducer_band(occupancy, [4], [3], width=2)[0].tolist()
    [[0, 1], [0, 1], [1, 2], [2, 3]]
    """
    be = resolve(occupancy, frames_lengths, labels_lengths)
    checked_topology = check_topology(topology)
    if 1 not in checked_topology.blank_durations:
        raise ValueError(
            f"topology must have a duration of 1 for a band to be sure of a path, got {topology}"
        )
    (occupancy,) = _checks.floats(be, occupancy=occupancy)
    batch, max_frames, positions = checks.check_axes("occupancy", occupancy, "N, T, U")
    lengths = checks.check_lengths(
        be,
        frames_lengths,
        labels_lengths,
        batch=batch,
        max_frames=max_frames,
        max_labels=positions - 1,
    )
    width = _checks.count("width", width)
    if width < positions:
        width = max(width, _least_width(be, frames_lengths, labels_lengths, checked_topology))
    return _band(be, occupancy, *lengths, width=min(width, positions), topology=checked_topology)


def check_band(be: Backend, band: ArrayLike, batch: int, max_frames: int, positions: int) -> Array:
    """Return `band` as an index array `(N, T, width)`, with entries below `positions`."""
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
    """Return the joiner's inputs at the cells of a band, for `pruned_transducer_loss`.

    For sample `n` and frame `t`, they are ``encoded[n, t]`` and ``predicted[n, band[n, t]]``.

    Gradients: `encoded` and `predicted` carry gradient.

    Parameters
    ----------
    encoded : array (N, T, H)
        The encoder's output, for `N` samples of at most `T` frames.
    predicted : array (N, U, H')
        The predictor's output after 0 to ``U - 1`` labels.
    band : int array (N, T, width)
        Label positions below `U`, from `transducer_band`.

    Returns
    -------
    encoded : array (N, T, 1, H)
        The input with one more axis, so that it broadcasts against the other result.
    predicted : array (N, T, width, H')
        The predictor's output at each position of the band. Both results keep their input's dtype.

    Examples
    --------
    >>> encoded, predicted = np.zeros((1, 2, 1)), np.array([[[10.0], [11], [12]]])
    >>> encoded, predicted = rlcore.losses.gather_band(encoded, predicted, [[[0, 1], [1, 2]]])
    >>> (encoded + predicted)[0, ..., 0]
    array([[10., 11.],
           [11., 12.]])
    """
    be = resolve(encoded, predicted, band)
    encoder_dtype, predictor_dtype = checks.joiner_dtypes(be, encoded, predicted)
    encoded = _checks.array(be, "encoded", encoded, encoder_dtype)
    predicted = _checks.array(be, "predicted", predicted, predictor_dtype)
    checks.check_joiner_inputs("encoded", encoded, "predicted", predicted)
    batch, max_frames, _ = encoded.shape
    band = check_band(be, band, batch, max_frames, predicted.shape[1])
    return encoded[:, :, None, :], _gather(be, predicted, band)
