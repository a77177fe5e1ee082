"""The costs of a batch of lattices, and their hand-written gradients.

Each `FirstOrder` rule pairs a forward function with a backward one. The latter gets the gradient
of the result, every input of the forward function, and what that function saved if `save` was set.
A name such as `d_label` is the gradient with respect to the label's scores.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, FirstOrder

from ..._array_ops import along, cast_to, clamp, weighted
from ..._topologies import RNNT, Topology
from . import logits
from .arcs import CellScores, Grid, cell_flows, sweep


def _scale_by_sample(be: Backend, factors: Array, row_samples: Array, x: Array, axis: int) -> Array:
    """Multiply each row by its sample's entry of `factors`. Rows lie along `axis` of `x`."""
    xp = be.xp
    if axis and not x.shape[0]:
        return x
    if row_samples.shape[0] == x.shape[axis]:  # a compact batch
        row_factors = be.take(factors, row_samples)
        return x * (row_factors[None, :] if axis else along(be, row_factors, x))
    by_sample = xp.reshape(x, (*x.shape[:axis], factors.shape[0], -1))
    return xp.reshape(by_sample * factors[:, None], x.shape)


def _score_gradients(
    be: Backend, d_costs: Array, row_samples: Array, fastemit_scale: Array, flows: CellScores
) -> CellScores:
    """Return minus the `flows` times `d_costs`, with the label's scaled up by FastEmit."""
    factors = -d_costs
    return CellScores(
        _scale_by_sample(be, factors * fastemit_scale, row_samples, flows.label, 0),
        _scale_by_sample(be, factors, row_samples, flows.blanks, 1),
        _scale_by_sample(be, factors, row_samples, flows.durations, 1),
    )


def _lattice_forward(
    be: Backend,
    label: Array,
    blanks: Array,
    durations: Array,
    samples: Array,
    fastemit_scale: Array,
    *,
    save: bool,
    topology: Topology,
    grid: Grid,
) -> Any:
    """Return the costs, and if `save` the three flows of the cell scores."""
    scores = CellScores(label, blanks, durations)
    costs, *flows = sweep(be, scores, samples, topology=topology, grid=grid, flows=save)
    if not save:
        return (costs,)
    return costs, *cell_flows(be, flows[0], flows[1], fastemit_scale, topology)


def _lattice_backward(
    be: Backend,
    d_costs: Array,
    label: Array,
    blanks: Array,
    durations: Array,
    samples: Array,
    fastemit_scale: Array,
    *flows: Array,
    topology: Topology,
    grid: Grid,
) -> Any:
    return tuple(_score_gradients(be, d_costs, be.arange(0), fastemit_scale, CellScores(*flows)))


#: The costs of a padded batch, given its cell scores.
lattice_costs = FirstOrder("transducer_lattice", _lattice_forward, _lattice_backward, variables=3)


def _known_costs_forward(
    be: Backend, label: Array, blanks: Array, durations: Array, costs: Array, *_: Array, save: bool
) -> Any:
    return (costs + 0,)  # a copy


def _known_costs_backward(
    be: Backend,
    d_costs: Array,
    label: Array,
    blanks: Array,
    durations: Array,
    costs: Array,
    fastemit_scale: Array,
    *flows: Array,
) -> Any:
    return tuple(_score_gradients(be, d_costs, be.arange(0), fastemit_scale, CellScores(*flows)))


#: Attaches the gradient of `lattice_costs` to costs that a sweep has already given with its flows.
costs_with_gradient = FirstOrder(
    "simple_transducer_loss", _known_costs_forward, _known_costs_backward, variables=3
)


def _joiner_forward(
    be: Backend, rows: Array, classes: Array, *, save: bool, topology: Topology, blank: int
) -> Any:
    (label, blanks, durations), peaks, masses = logits.gather(
        be, rows, classes, topology=topology, blank=blank, from_logits=True
    )
    planes = be.xp.concat([label[None, :], blanks, durations])
    return (planes, durations, peaks, masses) if save else (planes,)


def _joiner_backward(
    be: Backend,
    d_planes: Array,
    rows: Array,
    classes: Array,
    durations: Array,
    peaks: Array,
    masses: Array,
    *,
    topology: Topology,
    blank: int,
) -> Any:
    d_others, blanks = d_planes[1:, :], 1 + topology.big_blanks
    d_durations = d_others[blanks:, :] if topology.duration_logits else d_others[:0, :]
    d_scores = CellScores(d_planes[0, :], d_others[:blanks, :], d_durations)
    d_rows = logits.scatter(
        be, d_scores, rows, classes, durations, peaks, masses, blank=blank, from_logits=True
    )
    return (d_rows,)


#: The cell scores in rows of logits, stacked in the order of `arcs.from_planes`.
joiner_scores = FirstOrder("the transducer loss of a joiner", _joiner_forward, _joiner_backward)


def _mix(be: Backend, rnnt_weight: Array, row_samples: Array, tdt: Any, rnnt: Any) -> Any:
    """Mix two results of `_lattice_forward`: that of TDT, and that of RNN-T on its tokens."""
    costs = weighted(be, 1 - rnnt_weight, tdt[0]) + weighted(be, rnnt_weight, rnnt[0])
    if len(tdt) == 1:
        return (costs,)
    # A sample that has a path in only one of the two lattices costs infinity, with gradient 0.
    has_path = be.xp.astype(costs != math.inf, costs.dtype)

    def scaled(weight: Array, flows: Any) -> CellScores:
        return _score_gradients(be, -weight * has_path, row_samples, 1, CellScores(*flows))

    of_tdt, of_rnnt = scaled(1 - rnnt_weight, tdt[1:]), scaled(rnnt_weight, rnnt[1:])
    return costs, of_tdt.label + of_rnnt.label, of_tdt.blanks + of_rnnt.blanks, of_tdt.durations


def _loss_forward(
    be: Backend,
    rows: Array,
    samples: Array,
    classes: Array,
    row_samples: Array,
    delay_bonus: Array,
    fastemit_scale: Array,
    rnnt_weight: Array,
    *,
    save: bool,
    topology: Topology,
    grid: Grid,
    blank: int,
    from_logits: bool,
    gradient_clip: float,
) -> Any:
    (label, blanks, durations), peaks, masses = logits.gather(
        be, rows, classes, topology=topology, blank=blank, from_logits=from_logits
    )
    has_bonus = delay_bonus.ndim > 0
    if has_bonus:
        label = label + delay_bonus
    inputs = label, blanks, durations, samples, fastemit_scale
    results = _lattice_forward(be, *inputs, save=save, topology=topology, grid=grid)
    if rnnt_weight.ndim == 0:
        of_rnnt = _lattice_forward(be, *inputs, save=save, topology=RNNT, grid=grid)
        results = _mix(be, rnnt_weight, row_samples, results, of_rnnt)
    costs, *flows = results
    if from_logits and not has_bonus:  # rounding can lift a probability just above 1
        costs = clamp(be, costs, 0.0)
    return (costs, *flows, durations, peaks, masses) if save else (costs,)


def _loss_backward(
    be: Backend,
    d_costs: Array,
    rows: Array,
    samples: Array,
    classes: Array,
    row_samples: Array,
    delay_bonus: Array,
    fastemit_scale: Array,
    rnnt_weight: Array,
    label_flows: Array,
    blank_flows: Array,
    duration_flows: Array,
    durations: Array,
    peaks: Array,
    masses: Array,
    *,
    topology: Topology,
    grid: Grid,
    blank: int,
    from_logits: bool,
    gradient_clip: float,
) -> Any:
    # The clip applies to each sample's own gradient, so `d_costs` is then multiplied in last.
    clips = gradient_clip < math.inf
    weights = be.xp.ones_like(d_costs) if clips else d_costs
    flows = CellScores(label_flows, blank_flows, duration_flows)
    d_scores = _score_gradients(be, weights, row_samples, fastemit_scale, flows)
    d_rows = logits.scatter(
        be, d_scores, rows, classes, durations, peaks, masses, blank=blank, from_logits=from_logits
    )
    if clips:
        d_rows = clamp(be, d_rows, -gradient_clip, gradient_clip)
        d_rows = cast_to(be, _scale_by_sample(be, d_costs, row_samples, d_rows, 0), rows.dtype)
    return (d_rows,)


#: The costs of a padded or compact batch, given one row of the joiner's output for each cell.
#: `rnnt_weight` is a scalar, or an empty vector for none.
loss_costs = FirstOrder("a transducer loss", _loss_forward, _loss_backward)
