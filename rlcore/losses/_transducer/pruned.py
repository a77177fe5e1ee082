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
from .grid import Ending, arcs_of, grid_loss, read_options

# Where several bands hold all the paths, the one centred on them wins, rather than rounding.
_CENTRING = 1e-4


def _require_width(be: Backend, name: str, width: int, frames: Array, lengths: Array) -> None:
    """An RNN-T path emits at most ``width - 1`` labels in a frame. An RNA path needs no room."""
    frames, lengths = be.known(frames), be.known(lengths)
    if frames is None or lengths is None:
        return
    needed = -(-lengths.astype(np.int64) // frames.astype(np.int64)) + 1
    if (needed > width).any():
        n = needed.argmax()
        raise ValueError(
            f"{name} must be at least {needed[n]} for the {lengths[n]} labels in {frames[n]} "
            f"frames of sample {n}, got {width}, which leaves it no path"
        )


def _from_the_end(be: Backend, combine: Any, x: Array) -> Array:
    """Return the running minimum or maximum of each row, from its last entry backwards."""
    span = 1
    while span < x.shape[1]:
        x = be.xp.concat([combine(x[:, :-span], x[:, span:]), x[:, -span:]], axis=1)
        span *= 2
    return x


@fused
def _band(
    be: Backend, occupancy: Array, frames: Array, lengths: Array, *, width: int, skew: int
) -> Array:
    xp, (_, steps, positions) = be.xp, occupancy.shape
    frames, lengths = (cast_to(be, x, be.index)[:, None] for x in (frames, lengths))
    u, t = be.arange(positions), be.arange(steps)
    occupancy = xp.where(u <= lengths[..., None], be.stop_gradient(occupancy), 0.0)
    # A path lies within a frame's band if it neither enters below it nor leaves above it.
    enters = boundaries(be, occupancy)
    leaves = xp.concat([enters[:, 1:, :], enters[:, -1:, :]], axis=1) if skew else enters
    held = leaves[..., width:] - enters[..., : positions + 1 - width]
    centre = positions - xp.sum(enters[..., 1:] + leaves[..., 1:], axis=2, keepdims=True) / 2
    offsets = be.arange(positions + 1 - width, held.dtype) + (width - 1) / 2 - centre
    starts = xp.argmax(held - _CENTRING * xp.abs(offsets), axis=2)

    # Bands must begin at the first cell, reach the last, and overlap as they move up.
    pace = width - 1 if skew else 1
    last = clamp(be, xp.minimum(lengths + 1 - width, (frames - 1) * pace), 0, positions - width)
    lowest = clamp(be, last - clamp(be, frames - 1 - t, 0) * pace, 0)
    starts = xp.minimum(xp.maximum(starts, lowest), xp.minimum(last, t * pace))
    starts = _from_the_end(be, xp.minimum, starts)
    starts = _from_the_end(be, xp.maximum, starts - t * pace) + t * pace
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
    The result has shape ``(N, T, min(width, U))``.

    Parameters
    ----------
    occupancy
        Shape ``(N, T, U)``, from `simple_transducer_loss` with the same `topology`.
    width
        For RNN-T at least ``ceil(L / T) + 1`` of every sample.

    Examples
    --------
    >>> occupancy = np.eye(4)[None, [0, 0, 1, 2]]
    >>> rlcore.losses.transducer_band(occupancy, [4], [3], 2)[0].T
    array([[0, 0, 1, 2],
           [1, 1, 2, 3]])
    """
    be, skew = resolve(occupancy, frames_lengths, labels_lengths), checks.read_skew(topology)
    (occupancy,) = _checks.floats(be, occupancy=occupancy)
    batch, steps, positions = checks.has_axes("occupancy", occupancy, "N, T, U")
    lengths = checks.read_lengths(be, frames_lengths, labels_lengths, batch, (steps, positions - 1))
    width = min(_checks.count("width", width), positions)
    if skew:
        _require_width(be, "width", width, *lengths)
    return _band(be, occupancy, *lengths, width=width, skew=skew)


def _read_band(be: Backend, band: ArrayLike, lead: tuple[int, ...], positions: int) -> Array:
    band = _checks.indices(be, "band", band, positions)
    width = checks.has_axes("band", band, "N, T, width")[2]
    return _checks.has_shape("band", band, (*lead, width), ", with a row for each frame")


@fused
def _gather(be: Backend, predicted: Array, band: Array) -> Array:
    xp, (batch, positions, size) = be.xp, predicted.shape
    # One more row, of NaN, serves positions that are out of range and could not be checked.
    rows = xp.concat(
        [xp.reshape(predicted, (-1, size)), be.full((1, size), math.nan, predicted.dtype)]
    )
    places = be.arange(batch)[:, None, None] * positions + band
    return be.take(rows, xp.where((band >= 0) & (band < positions), places, batch * positions))


def gather_band(encoded: ArrayT, predicted: ArrayLike, band: ArrayLike) -> tuple[ArrayT, ArrayT]:
    """Return the joiner's inputs on a band, of shapes ``(N, T, 1, H)`` and ``(N, T, width, H')``.

    Parameters
    ----------
    encoded, predicted
        Shapes ``(N, T, H)`` and ``(N, U, H')``. Both carry gradient, and keep their dtypes.
    band
        From `transducer_band`.

    Examples
    --------
    >>> predicted = np.array([[[10.0], [11], [12]]])
    >>> rlcore.losses.gather_band(np.zeros((1, 2, 1)), predicted, [[[0, 1], [1, 2]]])[1][0, ..., 0]
    array([[10., 11.],
           [11., 12.]])
    """
    be = resolve(encoded, predicted, band)
    encoded, predicted = checks.read_pair(be, widen=False, encoded=encoded, predicted=predicted)
    band = _read_band(be, band, tuple(encoded.shape[:2]), predicted.shape[1])
    return encoded[:, :, None, :], _gather(be, predicted, band)


@fused
def _loss(
    be: Backend,
    logits: Array,
    band: Array,
    samples: Array,
    classes: Array,
    regularizers: Any,
    *,
    blank: int,
    ending: Ending,
) -> Array:
    xp, width, positions = be.xp, band.shape[2], classes.shape[2]
    frames, lengths, starts = samples[:, 2], samples[:, 3], band[..., :1]
    in_order = (band == starts + be.arange(width)) & (starts >= 0) & (band < positions)
    sound = xp.all(in_order, axis=(1, 2))
    if ending.skew:
        sound = sound & (lengths <= frames * (width - 1))
    samples = xp.where(sound[:, None], samples, 0)
    on_band = be.take_along(classes, clamp(be, band, 0, positions - 1), axis=2)
    arcs = arcs_of(be, logits, xp.where(sound[:, None, None], on_band, SKIP_ROW), blank)
    places = be.arange(positions) - starts
    inside = (places >= 0) & (places < width)
    places = xp.where(inside, places, 0)
    stay, move = (xp.where(inside, be.take_along(x, places, axis=2), -math.inf) for x in arcs)
    return grid_loss(be, stay, move, samples, regularizers, ending=ending)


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
        From `transducer_band`.
    topology
        "rnnt" or "rna". The options not listed here are those of `rnnt_loss`.

    Examples
    --------
    >>> logits, band = np.zeros((1, 2, 2, 4), np.float32), [[[0, 1], [1, 2]]]  # of one path
    >>> rlcore.losses.pruned_transducer_loss(logits, band, [[1, 2]], [2], [2]).round(4)
    array([5.5452], dtype=float32)
    """
    lengths = frames_lengths, labels_lengths
    be = resolve(logits, band, labels, *lengths, fastemit_lambda, delay_penalty)
    logits, labels = (
        _checks.stored_floats(be, "logits", logits),
        _checks.integers(be, "labels", labels),
    )
    batch, steps, width, vocabulary = checks.has_axes("logits", logits, "N, T, width, V")
    options = topology, average_frames, reduction, fastemit_lambda, delay_penalty, zero_infinity
    regularizers, ending = read_options(be, widened(be, logits.dtype), *options)
    positions, blank = (
        labels.shape[-1] + 1 if labels.ndim else 1,
        checks.read_blank(blank, vocabulary),
    )
    shape = batch, steps, positions, vocabulary
    samples, classes = layout.read_cells(be, shape, labels, lengths, blank)
    band = _read_band(be, band, (batch, steps), positions)
    _checks.has_shape("band", band, (batch, steps, width), " like logits")
    if (known := be.known(band)) is not None:
        _checks.require("band", known, known == known[..., :1] + np.arange(width), "consecutive")
    if ending.skew:
        _require_width(be, "the band's width", width, samples[:, 2], samples[:, 3])
    return _loss(be, logits, band, samples, classes, regularizers, blank=blank, ending=ending)
