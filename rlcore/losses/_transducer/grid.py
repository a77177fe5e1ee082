"""Losses whose arc scores are formed outside the lattice, as arrays of shape `(N, T, U)`."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend

from ... import _checks
from ..._array_ops import cast_to, clamp, never_negative
from ..._compile import fused
from ..._reduce import check_reduction, reduce
from . import checks, layout, rules


class LossOptions(NamedTuple):
    """The options that all transducer losses share, and that are constants to a compiler."""

    skew: int
    average_frames: bool
    zero_infinity: bool
    reduction: str


def check_options(
    *, topology: str, average_frames: bool, zero_infinity: bool, reduction: str | None
) -> LossOptions:
    return LossOptions(
        skew=checks.check_topology(topology),
        average_frames=_checks.switch("average_frames", average_frames),
        zero_infinity=_checks.switch("zero_infinity", zero_infinity),
        reduction=check_reduction(reduction),
    )


@fused
def grid_loss(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    fastemit_scale: Array,
    delay_penalty: Array,
    *,
    options: LossOptions,
    normalized: bool = True,
    with_flows: bool = False,
) -> Any:
    """Return the loss, and if `with_flows` also the flows of the blank and the label arcs.

    `normalized` says that the scores are log-probabilities, so that no cost can be negative.
    """
    xp = be.xp
    shape = tuple(blank_scores.shape)
    grid = shape[1:]
    blank_scores = xp.reshape(blank_scores, (-1,))
    label_scores = xp.reshape(label_scores, (-1,))
    if delay_penalty is not None:
        label_scores = label_scores + layout.padded_delay_bonus(be, delay_penalty, samples, grid)
    if with_flows:
        costs, blank_flows, label_flows = rules.sweep(
            be, blank_scores, label_scores, samples, skew=options.skew, grid=grid, flows=True
        )
        costs = rules.costs_with_gradient(
            be, blank_scores, label_scores, costs, fastemit_scale, blank_flows, label_flows
        )
    else:
        costs = rules.lattice_costs(
            be, blank_scores, label_scores, samples, fastemit_scale, skew=options.skew, grid=grid
        )
    if normalized and delay_penalty is None:
        costs = never_negative(be, costs)
    loss = reduce_costs(be, costs, samples, options)
    if with_flows:
        return loss, xp.reshape(blank_flows, shape), xp.reshape(label_flows, shape)
    return loss


def reduce_costs(be: Backend, costs: Array, samples: Array, options: LossOptions) -> Array:
    """Turn the samples' costs into the loss."""
    if options.zero_infinity:
        costs = be.xp.where(costs == math.inf, 0.0, costs)
    if options.average_frames:
        costs = costs / frame_counts(be, samples, costs)
    return reduce(be, costs, None, options.reduction)


def frame_counts(be: Backend, samples: Array, like: Array) -> Array:
    """Return each sample's frames as a divisor: in the dtype of `like`, and at least 1."""
    return cast_to(be, clamp(be, samples[:, layout.FRAMES], 1), like.dtype)


def arc_log_probs(be: Backend, logits: Array, classes: Array, blank: int) -> tuple[Array, Array]:
    """Return the log-probabilities of the blank and of `classes`, which has one for each cell."""
    xp = be.xp
    rows = xp.reshape(logits, (-1, logits.shape[-1]))
    stacked = rules.joiner_arcs(be, rows, xp.reshape(classes, (-1,)), blank=blank)
    blank_scores, label_scores = be.unstack(xp.reshape(stacked, (2, *classes.shape)))
    return blank_scores, label_scores
