"""The lattice by itself, and its best path."""

import math

from rlcore_backends import Array, Backend, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows
from ..._compile import fused
from ..._primitives.cells import padded_samples
from . import checks, layout, rules
from .grid import check_options, grid_loss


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

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
    >>> scores = np.zeros((1, 3, 3))
    >>> np.exp(-rlcore.losses.transducer_lattice(scores, scores, [3], [2])).round()  # the paths
    array([6.])
    """
    be = resolve(
        blank_scores, label_scores, frames_lengths, labels_lengths, fastemit_lambda, delay_penalty
    )
    blank_scores, label_scores = _checks.floats(
        be, blank_scores=blank_scores, label_scores=label_scores
    )
    batch, max_frames, positions = checks.check_axes("blank_scores", blank_scores, "N, T, U")
    _checks.has_shape("label_scores", label_scores, blank_scores.shape, " like blank_scores")
    frames_lengths, labels_lengths = checks.check_lengths(
        be,
        frames_lengths,
        labels_lengths,
        batch=batch,
        max_frames=max_frames,
        max_labels=positions - 1,
    )
    options = check_options(
        topology=topology,
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, label_scores.dtype
    )
    samples = padded_samples(be, frames_lengths, labels_lengths, grid=(max_frames, positions))
    return grid_loss(
        be,
        blank_scores,
        label_scores,
        samples,
        fastemit_scale,
        delay_penalty,
        options=options,
        normalized=False,
    )


@fused
def _align(
    be: Backend,
    log_probs: Array,
    cells: layout.Layout,
    *,
    skew: int,
    grid: layout.Grid,
    blank: int,
    from_logits: bool,
) -> Array:
    xp = be.xp
    rows = as_rows(be, be.stop_gradient(log_probs))
    label_scores, blank_scores, _, _ = rules.arc_scores(be, rows, cells.classes, blank, from_logits)
    # When only the best path counts, an arc's flow is 1 on that path and 0 elsewhere.
    costs, _, label_flows = rules.sweep(
        be, blank_scores, label_scores, cells.samples, skew=skew, grid=grid, flows=True, best=True
    )
    label_flows = xp.reshape(label_flows, log_probs.shape[:-1])[..., :-1]
    is_emitted = (xp.max(label_flows, axis=1) > 0) & (costs < math.inf)[:, None]
    return xp.where(is_emitted, xp.argmax(label_flows, axis=1), -1)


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
    """Return the frame at which the likeliest path emits each label.

    Of equally likely paths, the one that emits earliest wins.

    Parameters
    ----------
    log_probs
        Shape ``(N, T, U, V)``.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    topology
        "rnnt" or "rna". The other options are those of `rnnt_loss`.

    Returns
    -------
    frames
        Shape ``(N, U - 1)``. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    >>> logits = np.zeros((1, 4, 2, 3))
    >>> logits[0, 2, 0, 1] = 9
    >>> rlcore.losses.transducer_align(logits, [[1]], [4], [1], topology="rna", from_logits=True)
    array([[2]])
    """
    be = resolve(log_probs, labels, frames_lengths, labels_lengths)
    skew = checks.check_topology(topology)
    scores = checks.check_log_probs(be, log_probs, compact=False)
    from_logits = _checks.switch("from_logits", from_logits)
    blank = checks.check_blank(blank, scores.shape[-1])
    cells, grid = layout.check_padded(
        be,
        scores,
        labels,
        frames_lengths,
        labels_lengths,
        delay_penalty=None,
        blank=blank,
        from_logits=from_logits,
    )
    return _align(be, scores, cells, skew=skew, grid=grid, blank=blank, from_logits=from_logits)
