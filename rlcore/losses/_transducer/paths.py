"""The loss from a caller's own blank and label scores, and the alignment of a joiner's output."""

from rlcore_backends import Array, Backend, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows
from ..._compile import fused
from ..._primitives.cells import padded_samples
from ..._topologies import Topology, TopologyLike, check_topology
from . import checks, layout, logits
from .planes import Planes, best_frames, loss_from_planes
from .reduction import check_options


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
    """Return a transducer's loss from your own log scores of the blank and the label at each cell.

    Variants of RNN-T, such as the hybrid autoregressive transducer (HAT), differ only in how they
    form these scores, which need not be normalised. The paths are those of `rnnt_loss`::

        cost = -log(sum over paths of exp(sum of the path's scores))

    Gradients: `blank_scores`, `label_scores` and `duration_scores` carry gradient. A score's
    gradient is minus the posterior probability that a path includes it. Only a first derivative in
    reverse mode exists; any other raises.

    Parameters
    ----------
    blank_scores : array (N, T, U)
        The blank's score on frame `t` after `u` labels, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. For a `MultiBlank` it has a last axis too: the
        usual blank, and then the big ones.
    label_scores : array (N, T, U)
        ``label_scores[n, t, u]`` is the score of emitting label number `u` on frame `t`. It is not
        read from ``u = labels_lengths[n]`` on.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    duration_scores : array (N, T, U, D), default None
        The scores of a `TDT`'s `D` durations. Required for a `TDT`, and refused otherwise.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    delay_penalty : float, default 0.0
        Adds ``delay_penalty * ((frames - 1) / 2 - t)`` to the log-probability of a label on frame
        `t`, which favours early labels (Kang et al. 2022).
    zero_infinity : bool, default False
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss : array (N,) or ()
        Each sample's cost, or a scalar after a reduction. Half precision gives float32.

    Raises
    ------
    ValueError
        If a length is out of range. Where values cannot be checked (under a compiler, or on a GPU),
        that sample costs NaN instead.

    Examples
    --------
    With all scores 0, each path has weight 1. This counts the alignments of 2 labels to 3 frames:

    >>> scores = np.zeros((1, 3, 3))
    >>> np.exp(-rlcore.losses.transducer_lattice(scores, scores, [3], [2])).round()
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
    return loss_from_planes(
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
    """Return the frame at which the likeliest path emits each label: a forced alignment.

    Of equally likely paths, the one that emits earliest wins. For a `TDT` or a `MultiBlank`, ties
    are broken from the path's end, preferring a blank, and then the duration that is listed first.

    Gradients: the result is integers, and carries none.

    Parameters
    ----------
    log_probs : array (N, T, U, V)
        The joiner's log-probabilities of `V` classes, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. Any float precision. Padding may hold anything.
        For a `TDT`, `V` includes the durations.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    from_logits : bool, default False
        Take logits, and apply the log-softmax here, which is faster and takes less memory than
        doing it first. Without it, clearly unnormalised input on the host draws a warning.

    Returns
    -------
    frames : int array (N, U - 1)
        Each label's frame. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    >>> logits = np.zeros((1, 4, 2, 3))
    >>> logits[0, 2, 0, 1] = 9  # on frame 2, before any label, class 1 is very likely
    >>> rlcore.losses.transducer_align(logits, [[1]], [4], [1], topology="rna", from_logits=True)
    array([[2]])
    """
    be = resolve(log_probs, labels, frames_lengths, labels_lengths)
    checked_topology = check_topology(topology)
    scores = checks.check_log_probs(be, log_probs, compact=False)
    from_logits = _checks.switch("from_logits", from_logits)
    vocabulary = checks.check_vocabulary(blank, scores.shape[-1], checked_topology)
    cells = layout.check_padded(
        be,
        scores,
        labels,
        frames_lengths,
        labels_lengths,
        delay_penalty=None,
        vocabulary=vocabulary,
        from_logits=from_logits,
        stacklevel=4,
    )
    return _align(
        be,
        scores,
        cells,
        topology=checked_topology,
        blank=vocabulary.blank,
        from_logits=from_logits,
    )
