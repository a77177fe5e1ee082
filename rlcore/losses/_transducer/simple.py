"""The loss of an additive joiner, whose normaliser is a matrix product.

As in k2, `am` (acoustic model) is the encoder's side and `lm` (language model) the predictor's.
"""

from typing import NamedTuple

from rlcore_backends import Array, Backend, DType, resolve
from rlcore_kernels.shared import SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, cast_to, clamp, weighted
from ..._compile import fused
from ..._primitives.softmax import normalized
from ..._topologies import Topology, TopologyLike, check_topology
from . import checks, layout
from .grid import LossOptions, check_options, grid_loss

# Sums of probabilities are kept above this, since the gradient divides by them.
_SMALLEST_SUM = {"float32": 1e-30, "float64": 1e-300}


class _Smoothing(NamedTuple):
    """The shares of an arc's score that come from the joiner, and from each side alone."""

    joint: Array
    lm_only: Array
    am_only: Array


def _check_smoothing(
    be: Backend, lm_only_scale: ArrayLike, am_only_scale: ArrayLike, dtype: DType
) -> _Smoothing | None:
    """Return the three shares, or None if there is no smoothing."""
    lm_only = _checks.setting(be, "lm_only_scale", lm_only_scale, dtype, 0, 1)
    am_only = _checks.setting(be, "am_only_scale", am_only_scale, dtype, 0, 1)
    if all(isinstance(x, int | float) and x == 0 for x in (lm_only_scale, am_only_scale)):
        return None
    are_floats = type(lm_only_scale) is float and type(am_only_scale) is float
    with be.scope():
        # A sum of Python floats can be checked even under a compiler.
        total = lm_only_scale + am_only_scale if are_floats else lm_only + am_only
        joint = 1 - _checks.setting(be, "lm_only_scale + am_only_scale", total, dtype, 0, 1)
    return _Smoothing(be.stop_gradient(joint), be.stop_gradient(lm_only), be.stop_gradient(am_only))


def _am_planes(be: Backend, am: Array, labels: Array, blanks: list[int]) -> list[Array]:
    """Return the encoder's scores of the labels, `(N, T, U)`, and of each blank, `(N, T, 1)`."""
    labels = be.xp.broadcast_to(labels, (*am.shape[:2], labels.shape[2]))
    return [be.take_along(am, labels, axis=2), *[am[:, :, blank, None] for blank in blanks]]


def _lm_planes(be: Backend, lm: Array, labels: Array, blanks: list[int]) -> list[Array]:
    """Return the predictor's scores of the labels and of each blank, all `(N, 1, U)`."""
    return [be.take_along(lm, labels.mT, axis=2).mT, *[lm[:, None, :, blank] for blank in blanks]]


def _smoothed(be: Backend, shares: _Smoothing, joint: Array, lm: Array, am: Array) -> Array:
    return (
        weighted(be, shares.joint, joint)
        + weighted(be, shares.lm_only, lm)
        + weighted(be, shares.am_only, am)
    )


def _occupancy(be: Backend, blank_flows: Array, label_flows: Array, topology: Topology) -> Array:
    """Return the share of paths that have emitted exactly `u` labels before frame `t`."""
    xp = be.xp
    _, batch, max_frames, positions = blank_flows.shape
    # Label arcs lead to the next position.
    arrivals = xp.concat([xp.zeros_like(label_flows[..., :1]), label_flows[..., :-1]], axis=3)
    flows = *be.unstack(blank_flows), *be.unstack(arrivals)
    durations = topology.blank_durations + topology.label_durations

    # Every path starts at position 0, and takes one arc from the first frame to a later one.
    moving = [flow for flow, duration in zip(flows, durations, strict=True) if duration > 0]
    has_path = sum(xp.sum(flow[:, :1, :], axis=2, keepdims=True) for flow in moving)
    is_start = (be.arange(max_frames)[:, None] == 0) & (be.arange(positions) == 0)
    occupancy = xp.where(is_start, has_path, 0.0)
    # It enters each later frame, or passes over it, by one arc that left an earlier frame.
    for flow, duration in zip(flows, durations, strict=True):
        for _ in range(duration):
            flow = xp.concat(
                [be.full((batch, 1, positions), 0, flow.dtype), flow[:, :-1, :]], axis=1
            )
            occupancy = occupancy + flow
    return occupancy


@fused
def _loss(
    be: Backend,
    am: Array,
    lm: Array,
    samples: Array,
    classes: Array,
    smoothing: _Smoothing | None,
    fastemit_scale: Array,
    delay_penalty: Array,
    *,
    blank: int,
    options: LossOptions,
) -> tuple[Array, Array]:
    xp = be.xp
    smallest_sum = _SMALLEST_SUM[be.dtype_name(am.dtype)]
    is_frame = classes[:, :, :1] != SKIP_ROW
    is_position = classes[:, 0, :, None] != SKIP_ROW
    labels = cast_to(be, clamp(be, classes[:, :1, :], 0), be.index)  # (N, 1, U)
    topology = options.topology
    blanks = [blank - i for i in range(1 + topology.big_blanks)]
    am, lm = xp.where(is_frame, am, 0.0), xp.where(is_position, lm, 0.0)
    duration_planes = []
    if count := topology.duration_logits:  # they are so few that their sum can be formed
        durations = normalized(be, am[:, :, None, -count:] + lm[:, None, :, -count:])
        duration_planes = [durations[..., i] for i in range(count)]
        am, lm = am[..., :-count], lm[..., :-count]
    am, lm = normalized(be, am), normalized(be, lm)
    log_normalizer = xp.log(clamp(be, be.matmul(xp.exp(am), xp.exp(lm).mT), smallest_sum))
    am_planes, lm_planes = _am_planes(be, am, labels, blanks), _lm_planes(be, lm, labels, blanks)
    planes = [a + b - log_normalizer for a, b in zip(am_planes, lm_planes, strict=True)]
    if smoothing is not None:
        unigram = xp.sum(xp.where(is_position, xp.exp(lm), 0.0), axis=1)
        log_unigram = xp.log(clamp(be, unigram, smallest_sum))
        am_only = normalized(be, am + log_unigram[:, None, :])
        sources = zip(planes, lm_planes, _am_planes(be, am_only, labels, blanks), strict=True)
        planes = [_smoothed(be, smoothing, *scores) for scores in sources]
    loss, blank_flows, label_flows = grid_loss(
        be,
        (*planes, *duration_planes),
        samples,
        fastemit_scale,
        delay_penalty,
        options=options,
        with_flows=True,
    )
    return loss, xp.where(is_frame, _occupancy(be, blank_flows, label_flows, topology), 0.0)


def simple_transducer_loss(
    encoder_logits: ArrayT,
    predictor_logits: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
    lm_only_scale: ArrayLike = 0.0,
    am_only_scale: ArrayLike = 0.0,
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> tuple[ArrayT, ArrayT]:
    """Return the loss of a joiner that adds two sets of logits (Kuang et al. 2022), and occupancy.

    Without smoothing it is the loss of ``encoder_logits[:, :, None] + predictor_logits[:, None]``,
    an array that is never formed. Both inputs carry a first derivative in reverse mode.
    A cell's scores are too low where the two sides agree on less than 1e-30 of their probability,
    or 1e-300 in float64.

    Parameters
    ----------
    encoder_logits, predictor_logits
        Shapes ``(N, T, V)`` and ``(N, U, V)``.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    topology
        Any that `rnnt_loss` takes. The options not listed here are those of `rnnt_loss`.
    lm_only_scale, am_only_scale
        The shares of each arc's log-probability that come from the predictor alone, and from the
        encoder with the sample's mean predicted distribution. They add up to at most 1. A `TDT`'s
        durations are not smoothed.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.
    occupancy
        Shape ``(N, T, U)``: the probability that exactly `u` labels come before frame `t`, for
        `transducer_band`. It carries no gradient.

    Examples
    --------
    >>> logits = np.zeros((1, 3, 4), np.float32)
    >>> loss, occupancy = rlcore.losses.simple_transducer_loss(logits, logits, [[1, 2]], [3], [2])
    >>> loss.round(4), (occupancy * 6).round()
    (array([5.1397], dtype=float32), array([[[6., 0., 0.],
            [3., 2., 1.],
            [1., 2., 3.]]], dtype=float32))
    """
    be = resolve(
        encoder_logits,
        predictor_logits,
        labels,
        frames_lengths,
        labels_lengths,
        lm_only_scale,
        am_only_scale,
        fastemit_lambda,
        delay_penalty,
    )
    am, lm = _checks.floats(be, encoder_logits=encoder_logits, predictor_logits=predictor_logits)
    checks.check_joiner_inputs("encoder_logits", am, "predictor_logits", lm)
    batch, max_frames, outputs = am.shape
    _checks.ends_with("predictor_logits", lm, (outputs,), "the classes of encoder_logits")
    options = check_options(
        topology=check_topology(topology),
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, am.dtype
    )
    smoothing = _check_smoothing(be, lm_only_scale, am_only_scale, am.dtype)
    vocabulary = checks.check_vocabulary(blank, outputs, options.topology)
    shape = batch, max_frames, lm.shape[1]
    samples, classes = layout.check_cells(
        be, shape, labels, frames_lengths, labels_lengths, vocabulary
    )
    return _loss(
        be,
        am,
        lm,
        samples,
        classes,
        smoothing,
        fastemit_scale,
        delay_penalty,
        blank=vocabulary.blank,
        options=options,
    )
