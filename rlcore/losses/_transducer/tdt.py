"""The loss of the token-and-duration transducer."""

from collections.abc import Sequence

from ..._array_ops import ArrayLike, ArrayT
from ..._topologies import tdt_topology
from .losses import transducer_loss


def tdt_loss(
    logits: ArrayT,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    durations: Sequence[int],
    blank: int = 0,
    sigma: float = 0.0,
    rnnt_weight: ArrayLike = 0.0,
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    compact: bool = False,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the token-and-duration transducer's loss (Xu et al. 2023).

    At each cell ``(t, u)``, frame `t` after `u` labels, the joiner predicts a token and how many
    frames to move on by. So a decoder can skip frames::

        p = log_softmax(token_logits) - sigma
        q = log_softmax(duration_logits)
        a blank of duration d > 0 moves to (t + d, u), and scores p[blank] + q[d]
        a label of duration d moves to (t + d, u + 1), and scores p[label] + q[d]
        cost = -log(sum over paths of exp(sum of the path's scores))

    A path starts at ``(0, 0)``, emits all labels, and ends with a blank that lands exactly on the
    end of the sample's frames. A sample with no such path costs infinity. That can happen without
    a duration of 1: ``[0, 2]`` cannot cover an odd number of frames.

    Gradients: only `logits` carries gradient, and its padding gets exactly 0. Only a first
    derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    logits : array (N, T, U, V + D)
        The joiner's logits of `V` tokens and then of `D` durations, for `N` samples, `T` frames and
        `U` label positions, one more than the most labels. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    durations : sequence of int
        `D` different numbers of frames from 0 to 64, in the order of their logits. At least one is
        above 0.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens, not of the durations.
    sigma : float, default 0.0
        At least 0. It favours paths of few, long arcs, and so faster decoding. It is a constant to
        a compiler.
    rnnt_weight : float, default 0.0
        From 0 to 1. The cost is ``(1 - rnnt_weight)`` times TDT's, plus `rnnt_weight` times that of
        `rnnt_loss` on the tokens' logits, without `sigma`.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    compact : bool, default False
        Take a batch without padding. Scores, and so their gradient, then have two axes, with a row
        for each of ``sum(frames_lengths * (labels_lengths + 1))`` cells, ordered by sample, frame
        and label position. All samples' labels are one vector.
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
    Four tokens, of which the last is the blank, and two durations:

    >>> logits = np.zeros((1, 4, 2, 4 + 2), np.float32)
    >>> rlcore.losses.tdt_loss(logits, [[0]], [4], [1], durations=[1, 2], blank=-1).round(4)
    array([3.5728], dtype=float32)
    """
    return transducer_loss(
        logits,
        labels,
        frames_lengths,
        labels_lengths,
        name="logits",
        topology=tdt_topology(durations, sigma),
        from_logits=True,
        rnnt_weight=rnnt_weight,
        blank=blank,
        average_frames=average_frames,
        reduction=reduction,
        fastemit_lambda=fastemit_lambda,
        compact=compact,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
    )
