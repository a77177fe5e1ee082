"""The loss on a joiner's whole output, and its RNN-T and RNA forms."""

import math
from typing import Any

from rlcore_backends import Array, Backend, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows, widened
from ..._compile import fused
from ..._topologies import RNA, Topology, TopologyLike, check_topology
from . import checks, layout, rules
from .arcs import Grid
from .grid import LossOptions, check_options, cost_gradients, reduce_costs


def transducer_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: Topology,
    reduction: str | None,
    blank: int,
    from_logits: bool,
    average_frames: bool = False,
    gather: Any = False,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
    rnnt_weight: ArrayLike = 0.0,
    with_gradient: bool = False,
    gradient_clip: float = math.inf,
    name: str = "log_probs",
) -> Any:
    """Return the loss of any topology, and if `with_gradient` also the gradient of its sum.

    `gradient_clip` limits each entry of a sample's gradient, before the reduction. `name` is what
    errors call `log_probs`.
    """
    be = resolve(
        log_probs,
        labels,
        frames_lengths,
        labels_lengths,
        fastemit_lambda,
        delay_penalty,
        rnnt_weight,
    )
    from_logits = _checks.switch("from_logits", from_logits)
    options = check_options(
        topology=topology,
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    if not (be.owns(gather) and gather.ndim == 0):  # `gather` changes nothing, so it may be traced
        _checks.switch("gather", gather)
    compact = _checks.switch("compact", compact)
    log_probs = checks.check_log_probs(be, log_probs, compact, name)
    vocabulary = checks.check_vocabulary(blank, log_probs.shape[-1], topology)
    dtype = widened(be, log_probs.dtype)
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, dtype
    )
    if isinstance(rnnt_weight, int | float) and rnnt_weight == 0:
        rnnt_weight = None
    else:
        rnnt_weight = _checks.setting(be, "rnnt_weight", rnnt_weight, dtype, 0, 1)
    labels = _checks.integers(be, "labels", labels)
    batch = log_probs, labels, frames_lengths, labels_lengths
    if compact:
        cells = layout.check_compact(
            be,
            *batch,
            delay_penalty=delay_penalty,
            vocabulary=vocabulary,
            from_logits=from_logits,
            name=name,
        )
        grid = layout.compact_grid(be, log_probs, cells.samples, labels.shape[0], topology)
    else:
        cells = layout.check_padded(
            be, *batch, delay_penalty=delay_penalty, vocabulary=vocabulary, from_logits=from_logits
        )
        grid = log_probs.shape[1], log_probs.shape[2]
    return _loss(
        be,
        log_probs,
        cells,
        fastemit_scale,
        rnnt_weight,
        options=options,
        grid=grid,
        blank=vocabulary.blank,
        from_logits=from_logits,
        with_gradient=with_gradient,
        gradient_clip=gradient_clip,
    )


@fused
def _loss(
    be: Backend,
    log_probs: Array,
    cells: layout.Layout,
    fastemit_scale: Array,
    rnnt_weight: Array,
    *,
    options: LossOptions,
    grid: Grid,
    blank: int,
    from_logits: bool,
    with_gradient: bool,
    gradient_clip: float,
) -> Any:
    rows = as_rows(be, log_probs)
    samples = cells.samples
    if rnnt_weight is None:
        rnnt_weight = be.full((0,), 0, fastemit_scale.dtype)
    inputs: tuple[Array, ...] = rows, *cells, fastemit_scale, rnnt_weight
    constants = {
        "topology": options.topology,
        "grid": grid,
        "blank": blank,
        "from_logits": from_logits,
        "gradient_clip": gradient_clip,
    }
    if not with_gradient:
        return reduce_costs(be, rules.loss_costs(be, *inputs, **constants), samples, options)

    # Run both halves of the rule by hand, as an autodiff library would.
    inputs = tuple(be.stop_gradient(x) for x in inputs)
    costs, *saved = rules.loss_costs.forward(be, *inputs, save=True, **constants)
    d_costs = cost_gradients(be, costs, samples, options)
    (d_rows,) = rules.loss_costs.backward(be, d_costs, *inputs, *saved, **constants)
    return reduce_costs(be, costs, samples, options), be.xp.reshape(d_rows, log_probs.shape)


def rnnt_loss(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    average_frames: bool = False,
    reduction: str | None = None,
    blank: int = 0,
    gather: bool = False,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    *,
    topology: TopologyLike = "rnnt",
    from_logits: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the RNN transducer's loss (Graves 2012), with warp-rnnt's signature.

    A sample of `T` frames and `L` labels costs minus the log of the summed probability of all
    paths from ``(0, 0)``. A blank moves from ``(t, u)`` to ``(t + 1, u)``, a label moves to
    ``(t, u + 1)``, and a path ends with the blank at ``(T - 1, L)``.

    Only `log_probs` carries gradient, and only a first derivative in reverse mode. Padding may
    hold anything, and gets gradient 0. Where values cannot be checked, a bad sample costs NaN.

    Parameters
    ----------
    log_probs
        Shape ``(N, T, U, V)``, in any float precision.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    average_frames
        Divide each cost by its own number of frames, before the reduction.
    reduction
        None or "none", "sum", "mean" over the batch, or "mean_volume": the sum, divided by the
        batch's number of labels.
    blank
        The blank's class. A negative one counts from the end.
    gather
        Changes nothing: the arcs are always gathered.
    fastemit_lambda
        Scale the label arcs' gradient by ``1 + fastemit_lambda`` (Yu et al. 2021), not the cost.
    compact
        Take `log_probs` of shape ``(sum(T * (L + 1)), V)``, ordered by sample, frame and label
        position, and `labels` of shape ``(sum(L),)``.
    topology
        Another lattice in place of RNN-T's: "rna" or "modified", which is that of `rna_loss`;
        "constrained", in which its label also pays for the blank at ``(t, u + 1)``; a `TDT`; or a
        `MultiBlank`.
    from_logits
        Apply the log-softmax here, which is faster and takes less memory.
    delay_penalty
        Add ``delay_penalty * ((T - 1) / 2 - t)`` to each label arc's score (Kang et al. 2022).
    zero_infinity
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
    >>> logits = np.zeros((1, 3, 3, 4), np.float32)
    >>> rlcore.losses.rnnt_loss(logits, [[1, 2]], [3], [2], from_logits=True).round(4)
    array([5.1397], dtype=float32)
    """
    return transducer_loss(
        log_probs,
        labels,
        frames_lengths,
        labels_lengths,
        topology=check_topology(topology),
        average_frames=average_frames,
        reduction=reduction,
        blank=blank,
        gather=gather,
        fastemit_lambda=fastemit_lambda,
        compact=compact,
        from_logits=from_logits,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
    )


def rna_loss(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    average_frames: bool = False,
    reduction: str | None = None,
    blank: int = 0,
    *,
    gather: bool = False,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    from_logits: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the recurrent neural aligner's loss (Sak et al. 2017), with warp-rna's signature.

    It is `rnnt_loss` with one output per frame: a label moves to ``(t + 1, u + 1)``, and a path
    ends at ``(T, L)``. A sample with more labels than frames has no path.

    Parameters
    ----------
    log_probs
        Shape ``(N, T, U, V)``. Only it carries gradient: a first derivative in reverse mode.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``. The options are those of `rnnt_loss`.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
    >>> logits = np.zeros((1, 3, 3, 4), np.float32)
    >>> rlcore.losses.rna_loss(logits, [[1, 2]], [3], [2], from_logits=True).round(4)
    array([3.0603], dtype=float32)
    """
    return transducer_loss(
        log_probs,
        labels,
        frames_lengths,
        labels_lengths,
        topology=RNA,
        average_frames=average_frames,
        reduction=reduction,
        blank=blank,
        gather=gather,
        fastemit_lambda=fastemit_lambda,
        compact=compact,
        from_logits=from_logits,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
    )


def rnnt_loss_and_grad(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    average_frames: bool = False,
    reduction: str | None = None,
    blank: int = 0,
    gather: bool = False,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    *,
    topology: TopologyLike = "rnnt",
    from_logits: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> tuple[ArrayT, ArrayT]:
    """Return `rnnt_loss` and the gradient of its sum, for libraries without autodiff.

    The gradient has the shape and dtype of `log_probs`. Both results are constants to autodiff.
    """
    return transducer_loss(
        log_probs,
        labels,
        frames_lengths,
        labels_lengths,
        topology=check_topology(topology),
        average_frames=average_frames,
        reduction=reduction,
        blank=blank,
        gather=gather,
        fastemit_lambda=fastemit_lambda,
        compact=compact,
        from_logits=from_logits,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        with_gradient=True,
    )


def rna_loss_and_grad(
    log_probs: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    average_frames: bool = False,
    reduction: str | None = None,
    blank: int = 0,
    *,
    gather: bool = False,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    from_logits: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> tuple[ArrayT, ArrayT]:
    """Return `rna_loss` and the gradient of its sum, as `rnnt_loss_and_grad` does."""
    return transducer_loss(
        log_probs,
        labels,
        frames_lengths,
        labels_lengths,
        topology=RNA,
        average_frames=average_frames,
        reduction=reduction,
        blank=blank,
        gather=gather,
        fastemit_lambda=fastemit_lambda,
        compact=compact,
        from_logits=from_logits,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        with_gradient=True,
    )
