"""The lattice by itself, and its best path."""

from rlcore_backends import Array, Backend, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows
from ..._compile import fused
from ..._primitives.cells import padded_samples
from ..._topologies import Topology, TopologyLike, check_topology
from . import checks, layout, logits
from .grid import Planes, best_frames, check_options, grid_loss


def _check_planes(
    be: Backend,
    blank_scores: ArrayLike,
    label_scores: ArrayLike,
    duration_scores: ArrayLike,
    topology: Topology,
) -> Planes:
    if (duration_scores is None) != (topology.duration_logits == 0):
        raise ValueError("duration_scores must be given if, and only if, the topology is a TDT")
    named = {"blank_scores": blank_scores, "label_scores": label_scores}
    if duration_scores is not None:
        named["duration_scores"] = duration_scores
    blanks, label, *durations = _checks.floats(be, **named)
    axes = "N, T, U, blanks" if topology.big_blanks else "N, T, U"
    shape = checks.check_axes("blank_scores", blanks, axes)[:3]
    _checks.has_shape("label_scores", label, shape, " like blank_scores")

    def split(name: str, x: Array, count: int) -> list[Array]:
        _checks.has_shape(name, x, (*shape, count), " for this topology")
        return [x[..., i] for i in range(count)]

    if topology.big_blanks:
        return label, *split("blank_scores", blanks, 1 + topology.big_blanks)
    if durations:
        return label, blanks, *split("duration_scores", durations[0], topology.duration_logits)
    return label, blanks


def transducer_lattice(
    blank_scores: ArrayT,
    label_scores: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
    duration_scores: ArrayLike = None,
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the cost of `rnnt_loss`, given the blank's and the label's log scores at each cell.

    Variants such as HAT differ only in how they form these scores, which need not be normalised.
    They carry a first derivative in reverse mode: minus the share of paths that pay each score.

    Parameters
    ----------
    blank_scores, label_scores
        Shape ``(N, T, U)``. ``label_scores[n, t, u]`` is that of emitting label `u`, and is not
        read from ``u = L`` on. For a `MultiBlank`, `blank_scores` has a last axis: the usual
        blank, and then the big ones.
    topology
        Any that `rnnt_loss` takes. The options not listed here are those of `rnnt_loss`.
    duration_scores
        For a `TDT`, shape ``(N, T, U, len(durations))``.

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
        blank_scores,
        label_scores,
        duration_scores,
        frames_lengths,
        labels_lengths,
        fastemit_lambda,
        delay_penalty,
    )
    options = check_options(
        topology=check_topology(topology),
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    planes = _check_planes(be, blank_scores, label_scores, duration_scores, options.topology)
    batch, max_frames, positions = planes[0].shape
    frames_lengths, labels_lengths = checks.check_lengths(
        be,
        frames_lengths,
        labels_lengths,
        batch=batch,
        max_frames=max_frames,
        max_labels=positions - 1,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, planes[0].dtype
    )
    samples = padded_samples(be, frames_lengths, labels_lengths, grid=(max_frames, positions))
    return grid_loss(
        be, planes, samples, fastemit_scale, delay_penalty, options=options, normalized=False
    )


@fused
def _align(
    be: Backend,
    log_probs: Array,
    cells: layout.Layout,
    *,
    topology: Topology,
    blank: int,
    from_logits: bool,
) -> Array:
    rows = as_rows(be, be.stop_gradient(log_probs))
    scores, _, _ = logits.gather(
        be, rows, cells.classes, topology=topology, blank=blank, from_logits=from_logits
    )
    return best_frames(be, scores, cells.samples, tuple(log_probs.shape[:-1]), topology)


def transducer_align(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
    from_logits: bool = False,
) -> ArrayT:
    """Return the frame at which the likeliest path emits each label.

    Of equally likely paths, the one that emits earliest wins. A `TDT` or `MultiBlank` path is
    traced back from its end, preferring a blank, and then the duration that is listed first.

    Parameters
    ----------
    log_probs
        Shape ``(N, T, U, V)``. For a `TDT`, `V` includes the durations.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    topology
        Any that `rnnt_loss` takes. The other options are those of `rnnt_loss`.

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
    arcs = check_topology(topology)
    scores = checks.check_log_probs(be, log_probs, compact=False)
    from_logits = _checks.switch("from_logits", from_logits)
    vocabulary = checks.check_vocabulary(blank, scores.shape[-1], arcs)
    cells = layout.check_padded(
        be,
        scores,
        labels,
        frames_lengths,
        labels_lengths,
        delay_penalty=None,
        vocabulary=vocabulary,
        from_logits=from_logits,
    )
    return _align(be, scores, cells, topology=arcs, blank=vocabulary.blank, from_logits=from_logits)
