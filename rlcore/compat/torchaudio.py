"""`torchaudio.functional.rnnt_loss`, on any backend."""

import math

from rlcore_backends import resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from .._topologies import RNNT
from ..losses._transducer.checks import check_log_probs
from ..losses._transducer.losses import transducer_loss

__all__ = ["rnnt_loss"]


def rnnt_loss(
    logits: ArrayT,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> ArrayT:
    """Return `rlcore.losses.rnnt_loss`, with torchaudio's signature and defaults.

    Unlike torchaudio, this takes any integer dtype and any padding, and gives float32 for half.

    Parameters
    ----------
    logits
        Shape ``(N, T, U, V)``. Only they carry gradient: a first derivative in reverse mode.
    targets
        Shape ``(N, U - 1)``.
    logit_lengths, target_lengths
        Shape ``(N,)``.
    blank
        The blank's class. A negative one counts from the end.
    clamp
        If positive, each sample's gradient is clipped to ``[-clamp, clamp]`` before the reduction.
    reduction
        "mean" over the batch, "sum", or "none".
    fused_log_softmax
        False if `logits` are log-probabilities already.

    Returns
    -------
    loss
        A scalar, or of shape ``(N,)`` without a reduction.

    Examples
    --------
    >>> float(rlcore.compat.torchaudio.rnnt_loss(np.zeros((1, 3, 3, 4)), [[1, 2]], [3], [2]))
    5.1397...
    """
    be = resolve(logits, targets, logit_lengths, target_lengths)
    scores = check_log_probs(be, logits, compact=False)
    vocabulary = scores.shape[-1]
    if (blank := _checks.count("blank", blank, -vocabulary)) < 0:
        blank += vocabulary
    clamp = _checks.number("clamp", clamp, -math.inf)
    return transducer_loss(
        scores,
        targets,
        logit_lengths,
        target_lengths,
        topology=RNNT,
        reduction=reduction,
        blank=blank,
        from_logits=_checks.switch("fused_log_softmax", fused_log_softmax),
        gradient_clip=clamp if clamp > 0 else math.inf,
    )
