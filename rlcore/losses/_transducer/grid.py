"""Losses and alignments whose cell scores are formed outside the lattice, as *planes*.

A plane has shape `(N, T, U)`. The first holds the label's scores, and the others those of each
blank and then of each duration.
"""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape

from ... import _checks
from ..._array_ops import cast_to, clamp, never_negative
from ..._compile import fused
from ..._reduce import reduce
from ..._topologies import Topology
from . import arcs, layout, rules

Planes = tuple[Array, ...]

_REDUCTIONS = "mean", "mean_volume", "sum", "none", None


class LossOptions(NamedTuple):
    """The options that all transducer losses share, and that are constants to a compiler."""

    topology: Topology
    average_frames: bool
    zero_infinity: bool
    reduction: str


def check_options(
    *, topology: Topology, average_frames: bool, zero_infinity: bool, reduction: str | None
) -> LossOptions:
    return LossOptions(
        topology=topology,
        average_frames=_checks.switch("average_frames", average_frames),
        zero_infinity=_checks.switch("zero_infinity", zero_infinity),
        reduction=_checks.choice("reduction", reduction, _REDUCTIONS) or "none",
    )


@fused
def grid_loss(
    be: Backend,
    planes: Planes,
    samples: Array,
    fastemit_scale: Array,
    delay_penalty: Array,
    *,
    options: LossOptions,
    normalized: bool = True,
    with_flows: bool = False,
) -> Any:
    """Return the loss, and if `with_flows` also the flows of the blank and the label arcs.

    These have shape `(arcs, N, T, U)`. `normalized` says that the scores are log-probabilities, so
    that no cost can be negative.
    """
    topology, shape = options.topology, tuple(planes[0].shape)
    grid = shape[1], shape[2]
    label, blanks, durations = arcs.from_planes(be, planes, topology)
    if delay_penalty is not None:
        label = label + layout.padded_delay_bonus(be, delay_penalty, samples, grid)
    scores = arcs.CellScores(label, blanks, durations)
    if with_flows:
        costs, *arc_flows = arcs.sweep(
            be, scores, samples, topology=topology, grid=grid, flows=True
        )
        flows = arcs.cell_flows(be, arc_flows[0], arc_flows[1], fastemit_scale, topology)
        costs = rules.costs_with_gradient(be, *scores, costs, fastemit_scale, *flows)
    else:
        costs = rules.lattice_costs(
            be, *scores, samples, fastemit_scale, topology=topology, grid=grid
        )
    if normalized and delay_penalty is None:
        costs = never_negative(be, costs)
    loss = reduce_costs(be, costs, samples, options)
    if with_flows:
        return loss, *[be.xp.reshape(x, (x.shape[0], *shape)) for x in arc_flows]
    return loss


def reduce_costs(be: Backend, costs: Array, samples: Array, options: LossOptions) -> Array:
    """Turn the samples' costs into the loss."""
    if options.zero_infinity:
        costs = be.xp.where(costs == math.inf, 0.0, costs)
    if options.average_frames:
        costs = costs / _frame_counts(be, samples, costs)
    if options.reduction == "mean_volume":
        return reduce(be, costs / _label_count(be, samples, costs), None, "sum")
    return reduce(be, costs, None, options.reduction)


def cost_gradients(be: Backend, costs: Array, samples: Array, options: LossOptions) -> Array:
    """Return the gradient of the sum of `reduce_costs` with respect to the costs."""
    weight = 1 / max(costs.shape[0], 1) if options.reduction == "mean" else 1
    d_costs = be.xp.full_like(costs, weight)
    if options.average_frames:
        d_costs = d_costs / _frame_counts(be, samples, costs)
    if options.reduction == "mean_volume":
        d_costs = d_costs / _label_count(be, samples, costs)
    return d_costs


def _frame_counts(be: Backend, samples: Array, like: Array) -> Array:
    """Return each sample's frames as a divisor: in the dtype of `like`, and at least 1."""
    return cast_to(be, clamp(be, samples[:, layout.FRAMES], 1), like.dtype)


def _label_count(be: Backend, samples: Array, like: Array) -> Array:
    """Return the same for the labels of the whole batch, without those of bad samples."""
    counts = be.xp.where(samples[:, layout.FRAMES] > 0, samples[:, layout.LABELS], 0)
    return clamp(be, be.xp.sum(cast_to(be, counts, like.dtype)), 1.0)


def best_frames(
    be: Backend, scores: arcs.CellScores, samples: Array, shape: Shape, topology: Topology
) -> Array:
    """Return the frame at which the best path emits each label, for a batch of `(N, T, U)`."""
    xp = be.xp
    # When only the best path counts, an arc's flow is 1 on that path and 0 elsewhere.
    costs, _, label_flows = arcs.sweep(
        be, scores, samples, topology=topology, grid=(shape[1], shape[2]), flows=True, best=True
    )
    label_flows = xp.reshape(arcs.summed(be, label_flows), shape)[..., :-1]
    is_emitted = (xp.max(label_flows, axis=1) > 0) & (costs < math.inf)[:, None]
    return xp.where(is_emitted, xp.argmax(label_flows, axis=1), -1)


@fused
def grid_align(be: Backend, planes: Planes, samples: Array, *, topology: Topology) -> Array:
    scores = arcs.from_planes(be, be.stop_gradients(*planes), topology)
    return best_frames(be, scores, samples, tuple(planes[0].shape), topology)


def joiner_planes(
    be: Backend, logits: Array, classes: Array, topology: Topology, blank: int
) -> Planes:
    """Return the planes of log-probabilities, given `classes` with one label for each cell."""
    xp = be.xp
    rows, flat_classes = xp.reshape(logits, (-1, logits.shape[-1])), xp.reshape(classes, (-1,))
    planes = rules.joiner_scores(be, rows, flat_classes, topology=topology, blank=blank)
    return tuple(be.unstack(xp.reshape(planes, (planes.shape[0], *classes.shape))))
