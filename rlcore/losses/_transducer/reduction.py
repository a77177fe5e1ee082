"""The options that all transducer losses share, and turning the samples' costs into the loss."""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend

from ... import _checks
from ..._array_ops import cast_to, clamp
from ..._reduce import reduce
from ..._topologies import Topology
from . import layout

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
    """Return the batch's number of labels as such a divisor. Samples with 0 frames do not count."""
    counts = be.xp.where(samples[:, layout.FRAMES] > 0, samples[:, layout.LABELS], 0)
    return clamp(be, be.xp.sum(cast_to(be, counts, like.dtype)), 1.0)
