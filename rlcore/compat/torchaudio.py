"""`torchaudio.functional.rnnt_loss`, on any backend."""

import math

from rlcore_backends import resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from ..losses._transducer.losses import Options, read_scores, transducer_loss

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

    A positive `clamp` clips each sample's gradient to ``[-clamp, clamp]`` before the reduction.
    Unlike torchaudio, this takes any integer dtype and any padding, and gives float32 for half.

    Examples
    --------
    >>> float(rlcore.compat.torchaudio.rnnt_loss(np.zeros((1, 3, 3, 4)), [[1, 2]], [3], [2]))
    5.1397...
    """
    lengths = (logit_lengths, target_lengths)
    x = read_scores(resolve(logits, targets, *lengths), logits, compact=False)
    if (blank := _checks.count("blank", blank, -x.shape[-1])) < 0:
        blank += x.shape[-1]
    limit = clamp if _checks.number("clamp", clamp, -math.inf) > 0 else math.inf
    from_logits = _checks.switch("fused_log_softmax", fused_log_softmax)
    options = Options(1, from_logits, False, False, reduction, limit=float(limit))
    return transducer_loss(x, targets, lengths, blank, False, (0.0, 0.0), options)
