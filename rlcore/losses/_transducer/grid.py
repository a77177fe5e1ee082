"""Losses whose arc scores are formed outside the lattice, as arrays of shape `(N, T, U)`."""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType

from ... import _checks
from ..._array_ops import ArrayLike, never_negative
from ..._compile import fused
from ..._reduce import read_reduction
from . import checks, layout, rules
from .losses import read_regularizers


class Ending(NamedTuple):
    """The constants of one call."""

    skew: int
    average_frames: bool
    zero_infinity: bool
    reduction: str


def read_options(
    be: Backend,
    dtype: DType,
    topology: str,
    average_frames: bool,
    reduction: str | None,
    fastemit_lambda: ArrayLike,
    delay_penalty: ArrayLike,
    zero_infinity: bool,
) -> tuple[tuple[Array, Array], Ending]:
    """Return the last two arguments of `grid_loss`."""
    skew, reduction = checks.read_skew(topology), read_reduction(reduction)
    regularizers = read_regularizers(be, fastemit_lambda, delay_penalty, dtype)
    average_frames = _checks.switch("average_frames", average_frames)
    zero_infinity = _checks.switch("zero_infinity", zero_infinity)
    return regularizers, Ending(skew, average_frames, zero_infinity, reduction)


@fused
def grid_loss(
    be: Backend,
    blank: Array,
    label: Array,
    samples: Array,
    regularizers: tuple[Array, Array],
    *,
    ending: Ending,
    normalized: bool = True,
    with_flows: bool = False,
) -> Any:
    """Return the loss, and `with_flows` also the share of paths that take each of the two arcs.

    `normalized` scores are log-probabilities.
    """
    xp, shape, (emit, penalty) = be.xp, tuple(blank.shape), regularizers
    constants: dict[str, Any] = {"skew": ending.skew, "grid": shape[1:]}
    blank, label = xp.reshape(blank, (-1,)), xp.reshape(label, (-1,))
    if penalty is not None:
        label = label + layout.padded_bonus(be, penalty, samples, shape[1:])
    if with_flows:
        costs, *flows = rules.sweep(be, blank, label, samples, flows=True, **constants)
        costs = rules.swept_costs(be, blank, label, costs, emit, *flows)
    else:
        costs = rules.lattice_costs(be, blank, label, samples, emit, **constants)
    if normalized and penalty is None:
        costs = never_negative(be, costs)
    loss = rules.finish(be, costs, samples, *ending[1:])
    return (loss, *(xp.reshape(x, shape) for x in flows)) if with_flows else loss


def arcs_of(be: Backend, logits: Array, classes: Array, blank: int) -> tuple[Array, Array]:
    """Return the log-probabilities of the blank and of `classes`, which has one for each cell."""
    xp = be.xp
    rows = xp.reshape(logits, (-1, logits.shape[-1]))
    arcs = rules.joiner_arcs(be, rows, xp.reshape(classes, (-1,)), blank=blank)
    stay, move = be.unstack(xp.reshape(arcs, (2, *classes.shape)))
    return stay, move
