"""The loss and the alignment on a band of label positions for each frame (Kuang et al. 2022)."""

import math

import numpy as np

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, clamp, widened
from ..._compile import fused
from ..._topologies import Topology, TopologyLike, check_topology
from . import checks, layout
from .band import check_band, gather_band, transducer_band, width_needed
from .grid import LossOptions, Planes, check_options, grid_align, grid_loss, joiner_planes

# Pickles name this module for the two functions that it imports from `band`.
__all__ = ["gather_band", "pruned_transducer_align", "pruned_transducer_loss", "transducer_band"]


def _check_width(be: Backend, width: int, samples: Array, topology: Topology) -> None:
    if (known := be.known(samples)) is None:
        return
    frames, num_labels = known[:, layout.FRAMES], known[:, layout.LABELS]
    needed = width_needed(np, frames, num_labels, topology)
    if (needed > width).any():
        n = needed.argmax()
        raise ValueError(
            f"the band's width must be at least {needed[n]} for the {num_labels[n]} labels in "
            f"{frames[n]} frames of sample {n}, got {width}"
        )


def _check_batch(
    be: Backend,
    logits: ArrayLike,
    band: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    topology: Topology,
    blank: int,
) -> tuple[tuple[Array, Array, Array, Array], int]:
    """Return the logits, the band, the `samples` and the classes of all cells; and the blank."""
    logits = _checks.stored_floats(be, "logits", logits)
    labels = _checks.integers(be, "labels", labels)
    batch, max_frames, width, outputs = checks.check_axes("logits", logits, "N, T, width, V")
    vocabulary = checks.check_vocabulary(blank, outputs, topology)
    positions = labels.shape[-1] + 1 if labels.ndim else 1
    samples, classes = layout.check_cells(
        be, (batch, max_frames, positions), labels, frames_lengths, labels_lengths, vocabulary
    )
    band = check_band(be, band, batch, max_frames, positions)
    _checks.has_shape("band", band, (batch, max_frames, width), " like logits")
    if (known := be.known(band)) is not None:
        _checks.require("band", known, known == known[..., :1] + np.arange(width), "consecutive")
    _check_width(be, width, samples, topology)
    return (logits, band, samples, classes), vocabulary.blank


def _planes(
    be: Backend,
    logits: Array,
    band: Array,
    samples: Array,
    classes: Array,
    topology: Topology,
    blank: int,
) -> tuple[Planes, Array]:
    """Return the planes of the whole lattice, with -inf outside the band, and its `samples`."""
    xp = be.xp
    width, positions = band.shape[2], classes.shape[2]
    frames, num_labels = samples[:, layout.FRAMES], samples[:, layout.LABELS]
    starts = band[..., :1]

    # A sample with a bad band that could not be checked gets 0 frames, and so costs NaN.
    consecutive = (band == starts + be.arange(width)) & (starts >= 0) & (band < positions)
    is_wide_enough = width_needed(xp, frames, num_labels, topology) <= width
    is_good = xp.all(consecutive, axis=(1, 2)) & is_wide_enough
    samples = xp.where(is_good[:, None], samples, 0)
    band_classes = be.take_along(classes, clamp(be, band, 0, positions - 1), axis=2)
    band_classes = xp.where(is_good[:, None, None], band_classes, SKIP_ROW)
    in_band = joiner_planes(be, logits, band_classes, topology, blank)

    band_index = be.arange(positions) - starts
    inside = (band_index >= 0) & (band_index < width)
    band_index = xp.where(inside, band_index, 0)
    planes = [xp.where(inside, be.take_along(x, band_index, axis=2), -math.inf) for x in in_band]
    return tuple(planes), samples


@fused
def _align(
    be: Backend,
    logits: Array,
    band: Array,
    samples: Array,
    classes: Array,
    *,
    topology: Topology,
    blank: int,
) -> Array:
    planes, samples = _planes(be, be.stop_gradient(logits), band, samples, classes, topology, blank)
    return grid_align(be, planes, samples, topology=topology)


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
    planes, samples = _planes(be, logits, band, samples, classes, options.topology, blank)
    return grid_loss(be, planes, samples, fastemit_scale, delay_penalty, options=options)


def pruned_transducer_loss(
    logits: ArrayT,
    band: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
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
        Any that `rnnt_loss` takes. The options not listed here are those of `rnnt_loss`.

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
    options = check_options(
        topology=check_topology(topology),
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    arrays, blank = _check_batch(
        be, logits, band, labels, frames_lengths, labels_lengths, options.topology, blank
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, widened(be, arrays[0].dtype)
    )
    return _loss(be, *arrays, fastemit_scale, delay_penalty, blank=blank, options=options)


def pruned_transducer_align(
    logits: ArrayT,
    band: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
) -> ArrayT:
    """Return the frame at which the likeliest path within a band emits each label.

    The arguments are those of `pruned_transducer_loss`. If the likeliest of all paths lies within
    the band, the result is that of `transducer_align`.

    Returns
    -------
    frames
        Shape ``(N, U - 1)``. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    >>> logits, band = np.zeros((1, 3, 2, 4)), [[[0, 1], [0, 1], [1, 2]]]
    >>> rlcore.losses.pruned_transducer_align(logits, band, [[1, 2]], [3], [2])
    array([[0, 2]])
    """
    batch = logits, band, labels, frames_lengths, labels_lengths
    be, arcs = resolve(*batch), check_topology(topology)
    arrays, blank = _check_batch(be, *batch, arcs, blank)
    return _align(be, *arrays, topology=arcs, blank=blank)
