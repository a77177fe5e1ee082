"""The lattice by itself, and its best path."""

import math
from typing import Any

from rlcore_backends import Array, Backend, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows
from ..._compile import fused
from . import checks, layout, rules
from .grid import grid_loss, read_options
from .losses import read_scores


def transducer_lattice(
    blank_scores: ArrayT,
    label_scores: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: str = "rnnt",
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the cost of `rnnt_loss` or `rna_loss`, given the two arcs' log scores at each cell.

    Variants such as HAT differ only in how they form these scores, which need not be normalised.
    Both carry a first derivative in reverse mode: minus the share of paths that take each arc.

    Parameters
    ----------
    blank_scores, label_scores
        Shape ``(N, T, U)``. ``label_scores[n, t, u]`` is that of emitting label `u`, and is not
        read from ``u = L`` on.
    topology
        "rnnt" or "rna". The other options are those of `rnnt_loss`.

    Examples
    --------
    >>> scores = np.zeros((1, 3, 3))
    >>> np.exp(-rlcore.losses.transducer_lattice(scores, scores, [3], [2])).round()  # the paths
    array([6.])
    """
    be = resolve(
        blank_scores, label_scores, frames_lengths, labels_lengths, fastemit_lambda, delay_penalty
    )
    blank, label = _checks.floats(be, blank_scores=blank_scores, label_scores=label_scores)
    batch, steps, width = checks.has_axes("blank_scores", blank, "N, T, U")
    _checks.same_shape(blank_scores=blank, label_scores=label)
    lengths = checks.read_lengths(be, frames_lengths, labels_lengths, batch, (steps, width - 1))
    options = topology, average_frames, reduction, fastemit_lambda, delay_penalty, zero_infinity
    regularizers, ending = read_options(be, blank.dtype, *options)
    samples = layout.padded_samples(be, *lengths, grid=(steps, width))
    return grid_loss(be, blank, label, samples, regularizers, ending=ending, normalized=False)


@fused
def _align(
    be: Backend,
    x: Array,
    cells: layout.Layout,
    *,
    skew: int,
    grid: Any,
    blank: int,
    from_logits: bool,
) -> Array:
    xp = be.xp
    label, stay, _, _ = rules.arc_scores(
        be, as_rows(be, be.stop_gradient(x)), cells.classes, blank, from_logits
    )
    costs, _, taken = rules.sweep(
        be, stay, label, cells.samples, skew=skew, grid=grid, flows=True, best=True
    )
    taken = xp.reshape(taken, x.shape[:-1])[..., :-1]
    found = (xp.max(taken, axis=1) > 0) & (costs < math.inf)[:, None]
    return xp.where(found, xp.argmax(taken, axis=1), -1)


def transducer_align(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: str = "rnnt",
    blank: int = 0,
    from_logits: bool = False,
) -> ArrayT:
    """Return the frame at which the likeliest path emits each label, of shape ``(N, U - 1)``.

    Padding gets -1, as does every label of a sample with no path. Of equally likely paths, the one
    that emits earliest wins. The arguments are those of `rnnt_loss` and `transducer_lattice`.

    Examples
    --------
    >>> logits = np.zeros((1, 4, 2, 3))
    >>> logits[0, 2, 0, 1] = 9
    >>> rlcore.losses.transducer_align(logits, [[1]], [4], [1], topology="rna", from_logits=True)
    array([[2]])
    """
    be, skew = (
        resolve(log_probs, labels, frames_lengths, labels_lengths),
        checks.read_skew(topology),
    )
    x = read_scores(be, log_probs, compact=False)
    from_logits = _checks.switch("from_logits", from_logits)
    blank, lengths = checks.read_blank(blank, x.shape[-1]), (frames_lengths, labels_lengths)
    cells, grid = layout.read_padded(be, x, labels, lengths, None, blank, not from_logits)
    return _align(be, x, cells, skew=skew, grid=grid, blank=blank, from_logits=from_logits)
