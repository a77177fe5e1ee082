"""The RNN-T and RNA losses."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType, resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, as_rows, widened
from ..._compile import fused
from ..._reduce import read_reduction
from . import checks, layout, rules


class Options(NamedTuple):
    """The constants of one call."""

    skew: int
    from_logits: bool
    average_frames: bool
    zero_infinity: bool
    reduction: str | None
    with_gradient: bool = False
    limit: float = math.inf  # on each entry of a sample's gradient


def read_scores(be: Backend, log_probs: ArrayLike, compact: bool) -> Array:
    x = _checks.stored_floats(be, "log_probs", log_probs)
    if x.ndim != (2 if compact else 4) or 0 in x.shape[1:]:
        expected = "(rows, V) with compact=True" if compact else "(N, T, U, V)"
        raise ValueError(f"log_probs must have shape {expected}, got {tuple(x.shape)}")
    return x


def read_regularizers(
    be: Backend, fastemit_lambda: Any, delay_penalty: Any, dtype: DType
) -> tuple[Array, Array]:
    """Return the factor on the label arcs' gradient, and the penalty or None."""
    with be.scope():
        emit = 1 + _checks.setting(be, "fastemit_lambda", fastemit_lambda, dtype)
    if isinstance(delay_penalty, int | float) and delay_penalty == 0:
        return emit, None
    return emit, be.stop_gradient(
        _checks.setting(be, "delay_penalty", delay_penalty, dtype, -math.inf)
    )


def transducer_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    lengths: tuple[ArrayLike, ArrayLike],
    blank: int,
    compact: bool,
    regularizers: tuple[ArrayLike, ArrayLike],
    options: Options,
    gather: Any = False,
) -> Any:
    be = resolve(log_probs, labels, *lengths, *regularizers)
    options = options._replace(
        from_logits=_checks.switch("from_logits", options.from_logits),
        average_frames=_checks.switch("average_frames", options.average_frames),
        zero_infinity=_checks.switch("zero_infinity", options.zero_infinity),
        reduction=read_reduction(options.reduction),
    )
    if not (be.owns(gather) and gather.ndim == 0):  # it changes nothing, so it may be traced
        _checks.switch("gather", gather)
    compact = _checks.switch("compact", compact)
    x = read_scores(be, log_probs, compact)
    blank = checks.read_blank(blank, x.shape[-1])
    emit, penalty = read_regularizers(be, *regularizers, widened(be, x.dtype))
    read = layout.read_compact if compact else layout.read_padded
    cells, grid = read(be, x, labels, lengths, penalty, blank, not options.from_logits)
    return _loss(be, x, cells, emit, grid=grid, blank=blank, options=options)


@fused
def _loss(
    be: Backend,
    x: Array,
    cells: layout.Layout,
    emit: Array,
    *,
    grid: Any,
    blank: int,
    options: Options,
) -> Any:
    skew, from_logits, average_frames, zero_infinity, reduction, with_gradient, limit = options
    rule, inputs = rules.loss_costs, (as_rows(be, x), *cells, emit)
    constants = {
        "skew": skew,
        "grid": grid,
        "blank": blank,
        "from_logits": from_logits,
        "limit": limit,
    }
    ending = (cells.samples, average_frames, zero_infinity, str(reduction))
    if not with_gradient:
        return rules.finish(be, rule(be, *inputs, **constants), *ending)

    inputs = tuple(be.stop_gradient(value) for value in inputs)
    costs, *saved = rule.forward(be, *inputs, save=True, **constants)
    weights = be.xp.full_like(costs, 1 / max(costs.shape[0], 1) if reduction == "mean" else 1)
    if average_frames:
        weights = weights / rules.frame_counts(be, cells.samples, costs)
    (gradient,) = rule.backward(be, weights, *inputs, *saved, **constants)
    return rules.finish(be, costs, *ending), be.xp.reshape(gradient, x.shape)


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
        None or "none", "sum", or "mean" over the batch.
    blank
        The blank's class. A negative one counts from the end.
    gather
        Changes nothing: the arcs are always gathered.
    fastemit_lambda
        Scale the label arcs' gradient by ``1 + fastemit_lambda`` (Yu et al. 2021), not the cost.
    compact
        Take `log_probs` of shape ``(sum(T * (L + 1)), V)``, ordered by sample, frame and label
        position, and `labels` of shape ``(sum(L),)``.
    from_logits
        Apply the log-softmax here, which is faster and takes less memory.
    delay_penalty
        Add ``delay_penalty * ((T - 1) / 2 - t)`` to each label arc's score (Kang et al. 2022).
    zero_infinity
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Examples
    --------
    >>> logits = np.zeros((1, 3, 3, 4), np.float32)
    >>> rlcore.losses.rnnt_loss(logits, [[1, 2]], [3], [2], from_logits=True).round(4)
    array([5.1397], dtype=float32)
    """
    options = Options(1, from_logits, average_frames, zero_infinity, reduction)
    lengths, regularizers = (frames_lengths, labels_lengths), (fastemit_lambda, delay_penalty)
    return transducer_loss(
        log_probs, labels, lengths, blank, compact, regularizers, options, gather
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

    Examples
    --------
    >>> logits = np.zeros((1, 3, 3, 4), np.float32)
    >>> rlcore.losses.rna_loss(logits, [[1, 2]], [3], [2], from_logits=True).round(4)
    array([3.0603], dtype=float32)
    """
    options = Options(0, from_logits, average_frames, zero_infinity, reduction)
    lengths, regularizers = (frames_lengths, labels_lengths), (fastemit_lambda, delay_penalty)
    return transducer_loss(
        log_probs, labels, lengths, blank, compact, regularizers, options, gather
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
    from_logits: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> tuple[ArrayT, ArrayT]:
    """Return `rnnt_loss` and the gradient of its sum, for libraries without autodiff.

    The gradient has the shape and dtype of `log_probs`. Both results are constants to autodiff.
    """
    options = Options(1, from_logits, average_frames, zero_infinity, reduction, with_gradient=True)
    lengths, regularizers = (frames_lengths, labels_lengths), (fastemit_lambda, delay_penalty)
    return transducer_loss(
        log_probs, labels, lengths, blank, compact, regularizers, options, gather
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
    options = Options(0, from_logits, average_frames, zero_infinity, reduction, with_gradient=True)
    lengths, regularizers = (frames_lengths, labels_lengths), (fastemit_lambda, delay_penalty)
    return transducer_loss(
        log_probs, labels, lengths, blank, compact, regularizers, options, gather
    )
