"""The lattice by itself, and its best path."""

import math
from typing import Any

from rlcore_backends import Array, Backend, resolve

from .. import _args
from .._ops import ArrayLike, ArrayT, as_rows, fused
from .._reduce import read_reduction
from . import checks, layout, rules
from .losses import read_regularizers, read_scores


@fused
def _lattice_loss(be: Backend, *arrays: Array, skew: int, ending: tuple[bool, bool, str]) -> Array:
    blank, label, frames, lengths, emit, penalty = arrays
    grid = (blank.shape[1], blank.shape[2])
    samples = layout.padded_samples(be, frames, lengths, grid)
    blank, label = be.xp.reshape(blank, (-1,)), be.xp.reshape(label, (-1,))
    if penalty is not None:
        label = label + layout.padded_bonus(be, penalty, samples, grid)
    costs = rules.lattice_costs(be, blank, label, samples, emit, skew=skew, grid=grid)
    return rules.finish(be, costs, samples, *ending)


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
    skew, ending = (
        checks.read_skew(topology),
        (average_frames, zero_infinity, read_reduction(reduction)),
    )
    blank, label = _args.floats(be, blank_scores=blank_scores, label_scores=label_scores)
    if blank.ndim != 3 or 0 in blank.shape[1:]:
        raise ValueError(f"blank_scores must have shape (N, T, U), got {tuple(blank.shape)}")
    _args.same_shape(blank_scores=blank, label_scores=label)
    batch, steps, width = blank.shape
    lengths = checks.read_lengths(be, frames_lengths, labels_lengths, batch, (steps, width - 1))
    regularizers = read_regularizers(be, fastemit_lambda, delay_penalty, blank.dtype)
    return _lattice_loss(be, blank, label, *lengths, *regularizers, skew=skew, ending=ending)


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
    blank, lengths = checks.read_blank(blank, x.shape[-1]), (frames_lengths, labels_lengths)
    cells, grid = layout.read_padded(be, x, labels, lengths, None, blank, not from_logits)
    return _align(be, x, cells, skew=skew, grid=grid, blank=blank, from_logits=from_logits)
