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

    Let ``p = log_softmax(tokens) - sigma`` and ``q = log_softmax(durations)``. From ``(t, u)``, a
    blank of each duration ``d > 0`` moves to ``(t + d, u)`` and scores ``p[blank] + q[d]``. A label
    of each duration moves to ``(t + d, u + 1)`` and scores ``p[label] + q[d]``. A path ends with a
    blank that lands exactly on ``(T, L)``, and a sample that has none costs infinity.

    Only `logits` carries gradient, and only a first derivative in reverse mode. Padding may hold
    anything, and gets gradient 0.

    Parameters
    ----------
    logits
        Shape ``(N, T, U, V + len(durations))``: those of the tokens, then those of the durations.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    durations
        Different numbers of frames from 0 to 64, in the order of their logits.
    blank
        The blank's class. A negative one counts from the end of the tokens.
    sigma
        Favours paths of few, long arcs. It is a constant to a compiler.
    rnnt_weight
        From 0 to 1. The cost is ``(1 - rnnt_weight)`` times TDT's, plus `rnnt_weight` times that of
        `rnnt_loss` on the tokens' logits, without `sigma`. The other options are those of
        `rnnt_loss`.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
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
