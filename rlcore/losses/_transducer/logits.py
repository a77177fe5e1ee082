"""The cell scores in rows of a joiner's output, and the gradient of those rows."""

import math

from rlcore_backends import Array, Backend

from ..._primitives.scores import gather_scores, scatter_scores
from ..._topologies import Topology
from .arcs import CellScores


def _log_softmax(be: Backend, durations: Array) -> Array:
    """Return the log-softmax over the first axis, which is too short for a kernel to be faster."""
    xp = be.xp
    peak = xp.max(durations, axis=0, keepdims=True)
    durations = durations - xp.where(peak == -math.inf, 0.0, peak)
    mass = xp.sum(xp.exp(durations), axis=0, keepdims=True)
    return durations - xp.log(xp.where(mass == 0, 1.0, mass))


def gather(
    be: Backend, rows: Array, classes: Array, *, topology: Topology, blank: int, from_logits: bool
) -> tuple[CellScores, Array, Array]:
    """Return the cell scores, and each row's peak and mass, which the gradient needs.

    The peak is the largest of the tokens' logits, and the mass is ``sum(exp(logits - peak))``.
    """
    label, blanks, durations, peaks, masses = gather_scores(
        be,
        rows,
        classes,
        column=blank,
        columns=1 + topology.big_blanks,
        tail=topology.duration_logits,
        normalize=int(from_logits),
    )
    if from_logits and topology.duration_logits:
        durations = _log_softmax(be, durations)
    return CellScores(label, blanks, durations), peaks, masses


def scatter(
    be: Backend,
    d_scores: CellScores,
    rows: Array,
    classes: Array,
    durations: Array,
    peaks: Array,
    masses: Array,
    *,
    blank: int,
    from_logits: bool,
) -> Array:
    """Return the gradient of the `rows`. `durations`, `peaks` and `masses` come from `gather`."""
    xp = be.xp
    d_label, d_blanks, d_durations = d_scores
    if from_logits and durations.shape[0]:
        d_durations = d_durations - xp.exp(durations) * xp.sum(d_durations, axis=0, keepdims=True)
    (d_rows,) = scatter_scores(
        be,
        rows,
        classes,
        d_label,
        d_blanks,
        d_durations,
        peaks,
        masses,
        column=blank,
        normalize=int(from_logits),
    )
    return d_rows
