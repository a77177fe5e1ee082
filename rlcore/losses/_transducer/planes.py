"""Losses and alignments from *planes*: cell scores that the caller has already formed.

A plane has shape `(N, T, U)`. The first holds the label's scores, and the others those of each
blank and then of each duration. The tiled, pruned and simple losses and `transducer_lattice` differ
only in how they form the planes.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, Shape

from ..._array_ops import never_negative
from ..._compile import fused
from ..._topologies import Topology
from . import arcs, layout, rules
from .reduction import LossOptions, reduce_costs

Planes = tuple[Array, ...]


@fused
def loss_from_planes(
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

    The flows have shape `(arcs, N, T, U)`. `normalized` says that the scores are log-probabilities,
    so that no cost can be negative.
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


def best_frames(
    be: Backend, scores: arcs.CellScores, samples: Array, shape: Shape, topology: Topology
) -> Array:
    """Return the frame at which the best path emits each label, for a batch of `(N, T, U)`."""
    xp = be.xp
    # When only the best path counts, an arc's flow is 1 on that path and 0 elsewhere.
    costs, _, label_flows = arcs.sweep(
        be, scores, samples, topology=topology, grid=(shape[1], shape[2]), flows=True, best=True
    )
    label_flows = xp.reshape(arcs.total_flow(be, label_flows), shape)[..., :-1]
    is_emitted = (xp.max(label_flows, axis=1) > 0) & (costs < math.inf)[:, None]
    return xp.where(is_emitted, xp.argmax(label_flows, axis=1), -1)


@fused
def align_from_planes(be: Backend, planes: Planes, samples: Array, *, topology: Topology) -> Array:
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
