"""The costs of a batch of lattices, and their gradients."""

import math
from typing import Any

from rlcore_backends import Array, Backend, FirstOrder

from ..._array_ops import along, cast_to, clamp, widened
from ..._primitives.lattice import lattice
from ..._primitives.scores import gather_scores, scatter_scores
from ..._reduce import reduce


def sweep(
    be: Backend,
    blank: Array,
    label: Array,
    samples: Array,
    *,
    skew: int,
    grid: Any,
    flows: bool,
    best: bool = False,
) -> tuple[Array, ...]:
    bounds = {"max_frames": grid[0], "max_width": grid[1]}
    return lattice(be, blank, label, samples, skew=skew, best=int(best), flows=int(flows), **bounds)


def _per_row(be: Backend, values: Array, owners: Array, rows: Array) -> Array:
    """Multiply each of `rows` by its sample's entry of `values`."""
    xp, batch = be.xp, values.shape[0]
    if owners.shape[0] == rows.shape[0]:
        return rows * along(be, be.take(values, owners), rows)
    return xp.reshape(xp.reshape(rows, (batch, -1)) * values[:, None], rows.shape)


def _arc_cotangents(
    be: Backend, cotangent: Array, owners: Array, emit: Array, *flows: Array
) -> tuple[Array, Array]:
    """A cost falls by an arc's flow as its score rises. FastEmit scales labels' by `emit`."""
    return _per_row(be, -cotangent, owners, flows[0]), _per_row(
        be, -cotangent * emit, owners, flows[1]
    )


def _lattice_forward(
    be: Backend,
    blank: Array,
    label: Array,
    samples: Array,
    emit: Array,
    *,
    save: bool,
    skew: int,
    grid: Any,
) -> Any:
    return sweep(be, blank, label, samples, skew=skew, grid=grid, flows=save)


def _lattice_backward(be: Backend, cotangent: Array, *arrays: Array, **options: Any) -> Any:
    _, _, _, emit, *flows = arrays
    return _arc_cotangents(be, cotangent, be.arange(0), emit, *flows)


lattice_costs = FirstOrder("transducer_lattice", _lattice_forward, _lattice_backward, variables=2)
#: The same gradient, for costs and flows that a sweep has given already.
swept_costs = FirstOrder(
    "simple_transducer_loss",
    lambda be, blank, label, costs, *others, save: (costs + 0,),
    _lattice_backward,
    variables=2,
)


def arc_scores(
    be: Backend, x: Array, classes: Array, blank: int, from_logits: bool
) -> tuple[Array, ...]:
    """Return the label and blank arcs' scores, and what their gradient needs."""
    one = be.full((1,), 1, widened(be, x.dtype))
    return gather_scores(be, x, classes, one, column=blank, normalize=int(from_logits))


def _arcs_forward(be: Backend, x: Array, classes: Array, *, save: bool, blank: int) -> Any:
    label, stay, *statistics = arc_scores(be, x, classes, blank, from_logits=True)
    return be.xp.stack([stay, label]), *(statistics if save else ())


def _arcs_backward(
    be: Backend, cotangent: Array, x: Array, classes: Array, *statistics: Array, blank: int
) -> Any:
    one, (d_blank, d_label) = be.full((1,), 1, cotangent.dtype), be.unstack(cotangent)
    arrays = x, classes, one, d_label, d_blank, *statistics
    return scatter_scores(be, *arrays, column=blank, normalize=1)


#: The blank's and the labels' log-probabilities, stacked, given rows of logits.
joiner_arcs = FirstOrder("the transducer loss of a joiner", _arcs_forward, _arcs_backward)


def _loss_forward(
    be: Backend,
    x: Array,
    *arrays: Array,
    save: bool,
    skew: int,
    grid: Any,
    blank: int,
    from_logits: bool,
    limit: float,
) -> Any:
    samples, classes, _, bonus, _ = arrays
    label, stay, *statistics = arc_scores(be, x, classes, blank, from_logits)
    label = label + bonus if bonus.ndim else label
    costs, *flows = sweep(be, stay, label, samples, skew=skew, grid=grid, flows=save)
    if from_logits and not bonus.ndim:  # rounding can lift a probability just above 1
        costs = clamp(be, costs, 0.0)
    return (costs, *flows, *statistics) if save else (costs,)


def _loss_backward(
    be: Backend,
    cotangent: Array,
    x: Array,
    *arrays: Array,
    skew: int,
    grid: Any,
    blank: int,
    from_logits: bool,
    limit: float,
) -> Any:
    _, classes, owners, _, emit, *flows, shifts, masses = arrays
    clipped = limit < math.inf  # the clip comes before the weights, which then cannot be folded in
    weights = be.xp.ones_like(cotangent) if clipped else cotangent
    d_blank, d_label = _arc_cotangents(be, weights, owners, emit, *flows)
    one = be.full((1,), 1, shifts.dtype)
    (gradient,) = scatter_scores(
        be,
        x,
        classes,
        one,
        d_label,
        d_blank,
        shifts,
        masses,
        column=blank,
        normalize=int(from_logits),
    )
    if clipped:
        gradient = cast_to(
            be, _per_row(be, cotangent, owners, clamp(be, gradient, -limit, limit)), x.dtype
        )
    return (gradient,)


loss_costs = FirstOrder("a transducer loss", _loss_forward, _loss_backward)


def finish(
    be: Backend,
    costs: Array,
    samples: Array,
    average_frames: bool,
    zero_infinity: bool,
    reduction: str,
) -> Array:
    if zero_infinity:
        costs = be.xp.where(costs == math.inf, 0.0, costs)
    if average_frames:
        costs = costs / frame_counts(be, samples, costs)
    return reduce(be, costs, None, reduction)


def frame_counts(be: Backend, samples: Array, like: Array) -> Array:
    return cast_to(be, clamp(be, samples[:, 2], 1), like.dtype)
