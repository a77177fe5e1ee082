"""How a topology makes the arcs of a lattice from the scores of its cells.

An arc's score is a sum of cell scores, so a cell score's flow is the sum of those arcs' flows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlcore_backends import Array, Backend

from ..._array_ops import advanced, stacked
from ..._primitives.lattice import duration_options, lattice
from ..._topologies import Topology

Grid = tuple[int, int]  # upper bounds on any sample's frames and label positions


class CellScores(NamedTuple):
    """The scores of each cell. The same type holds their flows, or their gradients."""

    label: Array  # (rows,)
    blanks: Array  # (1 + big_blanks, rows)
    durations: Array  # (duration_logits, rows), which is empty except in TDT


def from_planes(be: Backend, planes: Sequence[Array], topology: Topology) -> CellScores:
    """Group `(N, T, U)` arrays: the label's scores, then each blank's, then each duration's."""
    label, *others = [be.xp.reshape(plane, (math.prod(plane.shape),)) for plane in planes]
    blanks = stacked(be, others[: 1 + topology.big_blanks])
    if topology.duration_logits:
        return CellScores(label, blanks, stacked(be, others[1:]))
    return CellScores(label, blanks, be.stop_gradient(blanks)[:0, :])


def _arc_scores(be: Backend, scores: CellScores, topology: Topology) -> tuple[Array, Array]:
    """Return the scores of the blank arcs and of the label arcs, both `(arcs, rows)`."""
    label, blanks, durations = scores
    if topology.label_pays_blank:
        label = label + advanced(be, blanks[0, :], 0)  # cell (t, u + 1) is the next row
    if topology.sigma:
        label, blanks = label - topology.sigma, blanks - topology.sigma
    if not topology.duration_logits:
        return blanks, label[None, :]
    # A blank cannot have duration 0. If that duration is first or absent, a slice leaves it out.
    if 0 not in topology.label_durations[1:]:
        above_zero = durations[-len(topology.blank_durations) :, :]
    else:
        rows = [durations[i, :] for i, d in enumerate(topology.label_durations) if d > 0]
        above_zero = stacked(be, rows)
    return blanks + above_zero, label[None, :] + durations


def lattice_options(topology: Topology, grid: Grid, *, flows: bool, best: bool) -> dict[str, int]:
    """Return the keyword arguments of the `lattice` primitive."""
    return {
        "ends_with_blank": 1 if topology.ends_with_blank else 0,
        "best": int(best),
        "flows": int(flows),
        "max_frames": grid[0],
        "max_width": grid[1],
        **duration_options(topology.blank_durations, topology.label_durations),
    }


def sweep(
    be: Backend,
    scores: CellScores,
    samples: Array,
    *,
    topology: Topology,
    grid: Grid,
    flows: bool,
    best: bool = False,
) -> tuple[Array, ...]:
    """Return the costs, and with `flows` also the flows of the blank arcs and of the label arcs.

    With `best`, only each sample's likeliest path counts, as in the Viterbi algorithm.
    """
    options = lattice_options(topology, grid, flows=flows, best=best)
    return lattice(be, *_arc_scores(be, scores, topology), samples, **options)


def total_flow(be: Backend, arc_flows: Array) -> Array:
    """Add up the flows of each cell's blank arcs, or those of its label arcs."""
    return arc_flows[0, :] if arc_flows.shape[0] == 1 else be.xp.sum(arc_flows, axis=0)


def cell_flows(
    be: Backend, blank_flows: Array, label_flows: Array, fastemit_scale: Array, topology: Topology
) -> CellScores:
    """Return the flows of the cell scores, given those of the arcs.

    FastEmit scales up the gradient of label arcs. Where those arcs include a blank's or a
    duration's score, that part is scaled here. The label's own flow is scaled in the backward pass,
    which multiplies it by a factor anyway.
    """
    xp = be.xp
    label = total_flow(be, label_flows)
    if topology.label_pays_blank:
        from_row_before = xp.concat([xp.zeros_like(label[:1]), label[: label.shape[0] - 1]])
        blank_flows = blank_flows + fastemit_scale * from_row_before[None, :]
    if not topology.duration_logits:
        return CellScores(label, blank_flows, blank_flows[:0, :])
    by_blanks = list(be.unstack(blank_flows))
    for i, duration in enumerate(topology.label_durations):
        if duration == 0:  # which no blank arc has
            by_blanks.insert(i, xp.zeros_like(label))
    durations = xp.stack(by_blanks) + fastemit_scale * label_flows
    return CellScores(label, total_flow(be, blank_flows)[None, :], durations)
