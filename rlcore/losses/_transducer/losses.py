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
from .reduction import LossOptions, check_options, cost_gradients, reduce_costs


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

    A sample's cost is minus the log-probability of its labels, summed over all their alignments to
    its frames. An alignment is a path through cells ``(t, u)``: frame `t`, after `u` labels. A
    blank moves to ``(t + 1, u)``, and a label to ``(t, u + 1)``. With the probabilities `p` of the
    blank and of the next label at each cell, and for a sample of `frames` and `L` labels::

        alpha[0, 0] = 1
        alpha[t, u] = alpha[t - 1, u] * p_blank[t - 1, u] + alpha[t, u - 1] * p_label[t, u - 1]
        cost = -log(alpha[frames - 1, L] * p_blank[frames - 1, L])

    Gradients: only `log_probs` carries gradient, and its padding gets exactly 0. Only a first
    derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    log_probs : array (N, T, U, V)
        The joiner's log-probabilities of `V` classes, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. Any float precision. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    gather : bool, default False
        Changes nothing. It is accepted for warp-rnnt's sake.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    compact : bool, default False
        Take a batch without padding. Scores, and so their gradient, then have two axes, with a row
        for each of ``sum(frames_lengths * (labels_lengths + 1))`` cells, ordered by sample, frame
        and label position. All samples' labels are one vector.
    topology : str or TDT or MultiBlank, default "rnnt"
        Another lattice in place of RNN-T's. In "rna" or "modified", a label moves to
        ``(t + 1, u + 1)``, as in `rna_loss`. "constrained" is the same, but a label's probability
        is multiplied by the blank's at ``(t, u + 1)``. In a `TDT` or a `MultiBlank`, arcs may skip
        frames. For a `TDT`, `V` includes the durations.
    from_logits : bool, default False
        Take logits, and apply the log-softmax here, which is faster and takes less memory than
        doing it first. Without it, clearly unnormalised input on the host draws a warning.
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
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Notes
    -----
    Where kernels do not run, prefer a padded batch to a compact one. Under a compiler, a compact
    batch's longest sample is unknown, so memory grows with ``rows * N * len(labels)``. Outside one,
    two lengths are read back from a GPU.

    Examples
    --------
    Two samples, of 3 and 2 frames and of 2 and 1 labels, where all 4 classes are equally likely:

    >>> logits, labels = np.zeros((2, 3, 3, 4), np.float32), [[1, 2], [3, -1]]
    >>> rlcore.losses.rnnt_loss(logits, labels, [3, 2], [2, 1], from_logits=True).round(4)
    array([5.1397, 3.4657], dtype=float32)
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

    It is `rnnt_loss` with exactly one output on each frame: from cell ``(t, u)``, a blank moves to
    ``(t + 1, u)``, and a label to ``(t + 1, u + 1)``. For a sample of `frames` and `L` labels::

        alpha[0, 0] = 1
        alpha[t + 1, u] = alpha[t, u] * p_blank[t, u] + alpha[t, u - 1] * p_label[t, u - 1]
        cost = -log(alpha[frames, L])

    A sample with more labels than frames has no path, and costs infinity.

    Gradients: only `log_probs` carries gradient, and its padding gets exactly 0. Only a first
    derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    log_probs : array (N, T, U, V)
        The joiner's log-probabilities of `V` classes, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. Any float precision. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    gather : bool, default False
        Changes nothing. It is accepted for warp-rnnt's sake.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    compact : bool, default False
        Take a batch without padding. Scores, and so their gradient, then have two axes, with a row
        for each of ``sum(frames_lengths * (labels_lengths + 1))`` cells, ordered by sample, frame
        and label position. All samples' labels are one vector.
    from_logits : bool, default False
        Take logits, and apply the log-softmax here, which is faster and takes less memory than
        doing it first. Without it, clearly unnormalised input on the host draws a warning.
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
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Examples
    --------
    The second sample has two labels for its one frame:

    >>> logits, labels = np.zeros((2, 3, 3, 4), np.float32), [[1, 2], [3, 1]]
    >>> rlcore.losses.rna_loss(logits, labels, [3, 1], [2, 2], from_logits=True).round(4)
    array([3.0603,    inf], dtype=float32)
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
    """Return `rnnt_loss` and its gradient, for libraries without autodiff, such as NumPy and CuPy.

    Gradients: neither result carries gradient. Both are constants to autodiff.

    Parameters
    ----------
    log_probs : array (N, T, U, V)
        The joiner's log-probabilities of `V` classes, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. Any float precision. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    gather : bool, default False
        Changes nothing. It is accepted for warp-rnnt's sake.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    compact : bool, default False
        Take a batch without padding. Scores, and so their gradient, then have two axes, with a row
        for each of ``sum(frames_lengths * (labels_lengths + 1))`` cells, ordered by sample, frame
        and label position. All samples' labels are one vector.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    from_logits : bool, default False
        Take logits, and apply the log-softmax here, which is faster and takes less memory than
        doing it first. Without it, clearly unnormalised input on the host draws a warning.
    delay_penalty : float, default 0.0
        Adds ``delay_penalty * ((frames - 1) / 2 - t)`` to the log-probability of a label on frame
        `t`, which favours early labels (Kang et al. 2022).
    zero_infinity : bool, default False
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss : array (N,) or ()
        Each sample's cost, or a scalar after a reduction. Half precision gives float32.
    gradient : array (N, T, U, V)
        Of ``loss.sum()`` with respect to `log_probs`, in its shape and dtype. Padding gets 0.

    Raises
    ------
    ValueError
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Examples
    --------
    One step of gradient descent on the logits lowers the loss:

    >>> logits, targets = np.zeros((1, 3, 3, 4)), ([[1, 2]], [3], [2])
    >>> before, gradient = rlcore.losses.rnnt_loss_and_grad(logits, *targets, from_logits=True)
    >>> after = rlcore.losses.rnnt_loss(logits - gradient, *targets, from_logits=True)
    >>> before.round(2), after.round(2)
    (array([5.14]), array([3.64]))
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
    """Return `rna_loss` and its gradient, for libraries without autodiff, such as NumPy and CuPy.

    Gradients: neither result carries gradient. Both are constants to autodiff.

    Parameters
    ----------
    log_probs : array (N, T, U, V)
        The joiner's log-probabilities of `V` classes, for `N` samples, `T` frames and `U` label
        positions, one more than the most labels. Any float precision. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    gather : bool, default False
        Changes nothing. It is accepted for warp-rnnt's sake.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    compact : bool, default False
        Take a batch without padding. Scores, and so their gradient, then have two axes, with a row
        for each of ``sum(frames_lengths * (labels_lengths + 1))`` cells, ordered by sample, frame
        and label position. All samples' labels are one vector.
    from_logits : bool, default False
        Take logits, and apply the log-softmax here, which is faster and takes less memory than
        doing it first. Without it, clearly unnormalised input on the host draws a warning.
    delay_penalty : float, default 0.0
        Adds ``delay_penalty * ((frames - 1) / 2 - t)`` to the log-probability of a label on frame
        `t`, which favours early labels (Kang et al. 2022).
    zero_infinity : bool, default False
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss : array (N,) or ()
        Each sample's cost, or a scalar after a reduction. Half precision gives float32.
    gradient : array (N, T, U, V)
        Of ``loss.sum()`` with respect to `log_probs`, in its shape and dtype. Padding gets 0.

    Raises
    ------
    ValueError
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Examples
    --------
    One step of gradient descent on the logits lowers the loss:

    >>> logits, targets = np.zeros((1, 3, 3, 4)), ([[1, 2]], [3], [2])
    >>> before, gradient = rlcore.losses.rna_loss_and_grad(logits, *targets, from_logits=True)
    >>> after = rlcore.losses.rna_loss(logits - gradient, *targets, from_logits=True)
    >>> before.round(2), after.round(2)
    (array([3.06]), array([2.22]))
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
        with_gradient=True,
    )
