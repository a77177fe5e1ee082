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
from .planes import loss_from_planes
from .reduction import LossOptions, check_options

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
    # A path enters each later frame, or jumps over it, by one arc that left an earlier frame.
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
    if count := topology.duration_logits:  # so few that an (N, T, U, count) array is affordable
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
    loss, blank_flows, label_flows = loss_from_planes(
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
    """Return the loss of a joiner that only adds two sets of logits, and where its paths lie.

    This is the first step of pruned training (Kuang et al. 2022): `transducer_band` takes the
    occupancy. Without smoothing, the loss is that of::

        logits = encoder_logits[:, :, None] + predictor_logits[:, None]
        rnnt_loss(logits, labels, frames_lengths, labels_lengths, from_logits=True)

    But that array is never formed, since its softmax normaliser is a matrix product.

    Gradients: `encoder_logits` and `predictor_logits` carry gradient into the loss. The occupancy
    and the two scales carry none. Only a first derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    encoder_logits : array (N, T, V)
        The encoder's logits of `V` classes, for `N` samples of at most `T` frames. For a `TDT`, `V`
        includes the durations. Padding may hold anything.
    predictor_logits : array (N, U, V)
        The predictor's logits after 0 to ``U - 1`` labels. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    lm_only_scale : float, default 0.0
        Smoothing: the share of each token's log-probability that comes from the predictor (the
        language model) alone. A `TDT`'s durations are not smoothed.
    am_only_scale : float, default 0.0
        The share that comes from the encoder (the acoustic model) and a prior over the classes. The
        prior is the sample's own mean prediction, so no sample's loss depends on the rest of the
        batch. The two shares add up to at most 1.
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
    occupancy : array (N, T, U)
        The posterior probability that exactly `u` labels come before frame `t`.

    Raises
    ------
    ValueError
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Notes
    -----
    The normaliser, ``softmax(encoder_logits) @ softmax(predictor_logits).mT``, is floored at 1e-30,
    or 1e-300 in float64. Where the two sides disagree by more, as random logits of deviation 30 do,
    the loss comes out too high.

    Autocast and TF32 do not lower the precision of that product. To ensure this, Torch and CuPy
    compute it in float64. On Torch devices other than the CPU and CUDA, run the backward pass
    outside autocast.

    Examples
    --------
    With equal logits, the 6 alignments of 2 labels to 3 frames are equally likely:

    >>> logits = np.zeros((1, 3, 4), np.float32)
    >>> loss, occupancy = rlcore.losses.simple_transducer_loss(logits, logits, [[1, 2]], [3], [2])
    >>> loss.round(4)
    array([5.1397], dtype=float32)
    >>> (6 * occupancy[0]).round()
    array([[6., 0., 0.],
           [3., 2., 1.],
           [1., 2., 3.]], dtype=float32)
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
