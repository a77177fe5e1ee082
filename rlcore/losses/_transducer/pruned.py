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
from .planes import Planes, align_from_planes, joiner_planes, loss_from_planes
from .reduction import LossOptions, check_options

# Older pickles look for `gather_band` and `transducer_band` in this module.
__all__ = ["gather_band", "pruned_transducer_align", "pruned_transducer_loss", "transducer_band"]


def _check_width(be: Backend, width: int, samples: Array, topology: Topology) -> None:
    """Raise if the lengths are known and some sample has no path in a band of this `width`."""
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
    return align_from_planes(be, planes, samples, topology=topology)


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
    return loss_from_planes(be, planes, samples, fastemit_scale, delay_penalty, options=options)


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
    """Return the transducer loss over the paths that stay within a band (Kuang et al. 2022).

    The joiner then runs on only `width` cells of each frame. With the paths of `rnnt_loss`::

        cost = -log(sum of the probabilities of the paths within the band)

    That is never below the exact cost, and equals it with a band as wide as `U`. To get the
    inputs, call `simple_transducer_loss`, `transducer_band`, `gather_band` and your joiner, in that
    order. Train on a weighted sum of the simple loss and this one.

    Gradients: only `logits` carries gradient. Only a first derivative in reverse mode exists; any
    other raises.

    Parameters
    ----------
    logits : array (N, T, width, V)
        The joiner's logits of `V` classes on the output of `gather_band`, for `N` samples of at
        most `T` frames.
    band : int array (N, T, width)
        Consecutive label positions for each frame, from `transducer_band`.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. `U` counts the label positions.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`. Use the one that the band was made for.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    delay_penalty : float, default 0.0
        Adds ``delay_penalty * ((frames - 1) / 2 - t)`` to the log-probability of a label on frame
        `t`, which favours early labels (Kang et al. 2022).
    zero_infinity : bool, default False
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss : array (N,) or ()
        Each sample's cost, or a scalar after a reduction. Half precision gives float32.

    Raises
    ------
    ValueError
        If a length or a label is out of range, or the band is too narrow for a sample's labels, in
        which case the message gives the width needed. Where values cannot be checked (under a
        compiler, or on a GPU), that sample costs NaN instead.

    Examples
    --------
    All steps, with a joiner that only adds. A band of 3 of the 5 positions loses some paths:

    >>> from rlcore import losses
    >>> encoded, predicted = np.zeros((1, 6, 8)), np.zeros((1, 5, 8))
    >>> labels, lengths = [[1, 2, 3, 4]], ([6], [4])
    >>> exact, occupancy = losses.simple_transducer_loss(encoded, predicted, labels, *lengths)
    >>> band = losses.transducer_band(occupancy, *lengths, width=3)
    >>> logits = np.add(*losses.gather_band(encoded, predicted, band))
    >>> exact.round(2), losses.pruned_transducer_loss(logits, band, labels, *lengths).round(2)
    (array([15.96]), array([17.21]))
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

    If the likeliest of all paths lies within the band, the result is that of `transducer_align`.

    Gradients: the result is integers, and carries none.

    Parameters
    ----------
    logits : array (N, T, width, V)
        The joiner's logits of `V` classes on the output of `gather_band`, for `N` samples of at
        most `T` frames.
    band : int array (N, T, width)
        Consecutive label positions for each frame, from `transducer_band`.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. `U` counts the label positions.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`. Use the one that the band was made for.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.

    Returns
    -------
    frames : int array (N, U - 1)
        Each label's frame. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    This band reaches position 2 only on frame 2, so the second label cannot come sooner:

    >>> logits, band = np.zeros((1, 3, 2, 4)), [[[0, 1], [0, 1], [1, 2]]]
    >>> rlcore.losses.pruned_transducer_align(logits, band, [[1, 2]], [3], [2])
    array([[0, 2]])
    """
    batch = logits, band, labels, frames_lengths, labels_lengths
    be, checked_topology = resolve(*batch), check_topology(topology)
    arrays, blank = _check_batch(be, *batch, checked_topology, blank)
    return _align(be, *arrays, topology=checked_topology, blank=blank)
