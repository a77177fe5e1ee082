"""The loss of an additive joiner, whose normaliser is a matrix product."""

from typing import Any

from rlcore_backends import Array, Backend, resolve
from rlcore_kernels.shared import SKIP_ROW

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, cast_to, clamp, weighted
from ..._compile import fused
from ..._primitives.softmax import normalized
from . import checks, layout
from .grid import Ending, grid_loss, read_options

# Under sums of probabilities, whose reciprocals the gradient multiplies.
_FLOORS = {"float32": 1e-30, "float64": 1e-300}


def _read_scales(be: Backend, dtype: Any, **scales: ArrayLike) -> tuple[Array, ...] | None:
    """Return the weights of the sum and of each side alone, or None if there is no smoothing."""
    lm, am = (_checks.setting(be, name, x, dtype, 0, 1) for name, x in scales.items())
    if all(isinstance(x, int | float) and x == 0 for x in scales.values()):
        return None
    name = " + ".join(scales)
    with be.scope():
        both = sum(scales.values()) if all(type(x) is float for x in scales.values()) else lm + am
        rest = 1 - _checks.setting(be, name, both, dtype, 0, 1)
    return tuple(map(be.stop_gradient, (rest, lm, am)))


def _arcs(be: Backend, classes: Array, blank: int, am: Array, lm: Array) -> tuple[Array, ...]:
    """Return each side's log-probabilities of the blank and of the labels, to broadcast."""
    xp, labels = be.xp, cast_to(be, clamp(be, classes[:, :1, :], 0), be.index)
    return (
        am[:, :, blank, None],
        be.take_along(am, xp.broadcast_to(labels, classes.shape), axis=2),
        lm[:, None, :, blank],
        be.take_along(lm, labels.mT, axis=2).mT,
    )


@fused
def _loss(
    be: Backend,
    am: Array,
    lm: Array,
    samples: Array,
    classes: Array,
    scales: Any,
    regularizers: Any,
    *,
    blank: int,
    ending: Ending,
) -> tuple[Array, Array]:
    xp, positions = be.xp, classes[:, 0, :, None] != SKIP_ROW
    floor = _FLOORS[be.dtype_name(am.dtype)]
    am = normalized(be, xp.where(classes[:, :, :1] != SKIP_ROW, am, 0.0))
    lm = normalized(be, xp.where(positions, lm, 0.0))
    log_mass = xp.log(clamp(be, be.matmul(xp.exp(am), xp.exp(lm).mT), floor))
    am_stay, am_move, *lm_arcs = _arcs(be, classes, blank, am, lm)
    arcs = [am_stay + lm_arcs[0] - log_mass, am_move + lm_arcs[1] - log_mass]
    if scales is not None:
        unigram = xp.log(clamp(be, xp.sum(xp.where(positions, xp.exp(lm), 0.0), axis=1), floor))
        am_arcs = _arcs(be, classes, blank, normalized(be, am + unigram[:, None, :]), lm)[:2]
        arcs = [
            sum(weighted(be, scale, x) for scale, x in zip(scales, kinds, strict=True))
            for kinds in zip(arcs, lm_arcs, am_arcs, strict=True)
        ]
    stay, move = arcs
    loss, stays, moves = grid_loss(
        be, stay, move, samples, regularizers, ending=ending, with_flows=True
    )
    if not ending.skew:
        return loss, stays + moves
    # An RNN-T path starts at position 0, and enters each later frame by a blank.
    start = xp.where(
        be.arange(classes.shape[2]) == 0, xp.sum(stays[:, :1, :], axis=2)[..., None], 0.0
    )
    occupancy = xp.concat([start, stays[:, :-1, :]], axis=1)
    return loss, xp.where(classes[:, :, :1] != SKIP_ROW, occupancy, 0.0)


def simple_transducer_loss(
    encoder_logits: ArrayT,
    predictor_logits: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: str = "rnnt",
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
    topology
        "rnnt" or "rna". The options not listed here are those of `rnnt_loss`.
    lm_only_scale, am_only_scale
        The shares of each arc's log-probability that come from the predictor alone, and from the
        encoder with the sample's mean predicted distribution. They add up to at most 1.

    Returns
    -------
    loss
        As `reduction` asks.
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
    lengths = frames_lengths, labels_lengths
    settings = lm_only_scale, am_only_scale, fastemit_lambda, delay_penalty
    be = resolve(encoder_logits, predictor_logits, labels, *lengths, *settings)
    am, lm = checks.read_pair(be, encoder_logits=encoder_logits, predictor_logits=predictor_logits)
    _checks.ends_with("predictor_logits", lm, am.shape[2:], "the classes of encoder_logits")
    options = topology, average_frames, reduction, fastemit_lambda, delay_penalty, zero_infinity
    regularizers, ending = read_options(be, am.dtype, *options)
    scales = _read_scales(be, am.dtype, lm_only_scale=lm_only_scale, am_only_scale=am_only_scale)
    blank = checks.read_blank(blank, am.shape[2])
    cells = layout.read_cells(be, (*am.shape[:2], *lm.shape[1:]), labels, lengths, blank)
    return _loss(be, am, lm, *cells, scales, regularizers, blank=blank, ending=ending)
