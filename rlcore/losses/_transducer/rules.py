"""The costs of a batch of lattices, and their hand-written gradients.

A rule's backward function gets the cotangent, every input of the forward function, and what that
function saved. A name such as `d_label` is the gradient with respect to the label arcs' scores.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, FirstOrder

from ..._array_ops import along, cast_to, clamp, widened
from ..._primitives.lattice import lattice
from ..._primitives.scores import gather_scores, scatter_scores


def sweep(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    *,
    skew: int,
    grid: Any,
    flows: bool,
    best: bool = False,
) -> tuple[Array, ...]:
    """Return the costs, and with `flows` also those of the blank and the label arcs."""
    max_frames, max_width = grid
    return lattice(
        be,
        blank_scores,
        label_scores,
        samples,
        skew=skew,
        best=int(best),
        flows=int(flows),
        max_frames=max_frames,
        max_width=max_width,
    )


def _scale_by_sample(be: Backend, factors: Array, row_samples: Array, rows: Array) -> Array:
    """Multiply each of `rows` by its sample's entry of `factors`."""
    xp = be.xp
    if row_samples.shape[0] == rows.shape[0]:  # a compact batch
        return rows * along(be, be.take(factors, row_samples), rows)
    by_sample = xp.reshape(rows, (factors.shape[0], -1))
    return xp.reshape(by_sample * factors[:, None], rows.shape)


def _arc_gradients(
    be: Backend,
    d_costs: Array,
    row_samples: Array,
    fastemit_scale: Array,
    blank_flows: Array,
    label_flows: Array,
) -> tuple[Array, Array]:
    """Return `d_blank` and `d_label`: minus the flows, with the labels' scaled up by FastEmit."""
    d_blank = _scale_by_sample(be, -d_costs, row_samples, blank_flows)
    d_label = _scale_by_sample(be, -d_costs * fastemit_scale, row_samples, label_flows)
    return d_blank, d_label


def _lattice_forward(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    fastemit_scale: Array,
    *,
    save: bool,
    skew: int,
    grid: Any,
) -> Any:
    return sweep(be, blank_scores, label_scores, samples, skew=skew, grid=grid, flows=save)


def _lattice_backward(
    be: Backend,
    d_costs: Array,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    fastemit_scale: Array,
    blank_flows: Array,
    label_flows: Array,
    *,
    skew: int,
    grid: Any,
) -> Any:
    return _arc_gradients(be, d_costs, be.arange(0), fastemit_scale, blank_flows, label_flows)


#: The costs of a padded batch, given its flattened arc scores.
lattice_costs = FirstOrder("transducer_lattice", _lattice_forward, _lattice_backward, variables=2)


def _known_costs_forward(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    costs: Array,
    fastemit_scale: Array,
    blank_flows: Array,
    label_flows: Array,
    *,
    save: bool,
) -> Any:
    return (costs + 0,)  # a copy


def _known_costs_backward(
    be: Backend,
    d_costs: Array,
    blank_scores: Array,
    label_scores: Array,
    costs: Array,
    fastemit_scale: Array,
    blank_flows: Array,
    label_flows: Array,
) -> Any:
    return _arc_gradients(be, d_costs, be.arange(0), fastemit_scale, blank_flows, label_flows)


#: Attaches the gradient of `lattice_costs` to costs that a sweep has already given with its flows.
costs_with_gradient = FirstOrder(
    "simple_transducer_loss", _known_costs_forward, _known_costs_backward, variables=2
)


def arc_scores(
    be: Backend, rows: Array, classes: Array, blank: int, from_logits: bool
) -> tuple[Array, ...]:
    """Return the label arcs' scores, the blank arcs', and each row's softmax peak and mass."""
    scale = be.full((1,), 1, widened(be, rows.dtype))
    return gather_scores(be, rows, classes, scale, column=blank, normalize=int(from_logits))


def _joiner_forward(be: Backend, logits: Array, classes: Array, *, save: bool, blank: int) -> Any:
    label_scores, blank_scores, peaks, masses = arc_scores(
        be, logits, classes, blank, from_logits=True
    )
    stacked = be.xp.stack([blank_scores, label_scores])
    return (stacked, peaks, masses) if save else (stacked,)


def _joiner_backward(
    be: Backend,
    d_stacked: Array,
    logits: Array,
    classes: Array,
    peaks: Array,
    masses: Array,
    *,
    blank: int,
) -> Any:
    scale = be.full((1,), 1, d_stacked.dtype)
    d_blank, d_label = be.unstack(d_stacked)
    return scatter_scores(
        be, logits, classes, scale, d_label, d_blank, peaks, masses, column=blank, normalize=1
    )


#: The blank's and the labels' log-probabilities, stacked, given rows of logits.
joiner_arcs = FirstOrder("the transducer loss of a joiner", _joiner_forward, _joiner_backward)


def _loss_forward(
    be: Backend,
    rows: Array,
    samples: Array,
    classes: Array,
    row_samples: Array,
    delay_bonus: Array,
    fastemit_scale: Array,
    *,
    save: bool,
    skew: int,
    grid: Any,
    blank: int,
    from_logits: bool,
    gradient_clip: float,
) -> Any:
    label_scores, blank_scores, peaks, masses = arc_scores(be, rows, classes, blank, from_logits)
    has_bonus = delay_bonus.ndim > 0
    if has_bonus:
        label_scores = label_scores + delay_bonus
    costs, *flows = sweep(be, blank_scores, label_scores, samples, skew=skew, grid=grid, flows=save)
    if from_logits and not has_bonus:  # rounding can lift a probability just above 1
        costs = clamp(be, costs, 0.0)
    return (costs, *flows, peaks, masses) if save else (costs,)


def _loss_backward(
    be: Backend,
    d_costs: Array,
    rows: Array,
    samples: Array,
    classes: Array,
    row_samples: Array,
    delay_bonus: Array,
    fastemit_scale: Array,
    blank_flows: Array,
    label_flows: Array,
    peaks: Array,
    masses: Array,
    *,
    skew: int,
    grid: Any,
    blank: int,
    from_logits: bool,
    gradient_clip: float,
) -> Any:
    # The clip applies to each sample's own gradient, so `d_costs` is then multiplied in last.
    clips = gradient_clip < math.inf
    weights = be.xp.ones_like(d_costs) if clips else d_costs
    d_blank, d_label = _arc_gradients(
        be, weights, row_samples, fastemit_scale, blank_flows, label_flows
    )
    scale = be.full((1,), 1, peaks.dtype)
    (d_rows,) = scatter_scores(
        be,
        rows,
        classes,
        scale,
        d_label,
        d_blank,
        peaks,
        masses,
        column=blank,
        normalize=int(from_logits),
    )
    if clips:
        d_rows = clamp(be, d_rows, -gradient_clip, gradient_clip)
        d_rows = cast_to(be, _scale_by_sample(be, d_costs, row_samples, d_rows), rows.dtype)
    return (d_rows,)


#: The costs of a padded or compact batch, given one row of `V` scores for each cell.
loss_costs = FirstOrder("a transducer loss", _loss_forward, _loss_backward)
