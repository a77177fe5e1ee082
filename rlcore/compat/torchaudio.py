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
    """Return the RNN transducer's loss (Graves 2012), with torchaudio's signature and defaults.

    A sample's cost is minus the log-probability of its targets, summed over all their alignments.
    Unlike torchaudio, this takes any integer dtype and any padding, and half precision gives a
    float32 loss. Errors and warnings use the argument names of `rlcore.losses.rnnt_loss`.

    Gradients: only `logits` carries gradient, and its padding gets exactly 0. Only a first
    derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    logits : array (N, T, U, V)
        The joiner's logits of `V` classes, for `N` samples, `T` frames and `U` label positions, one
        more than the most targets.
    targets : int array (N, U - 1)
        Each sample's classes, none of which is the blank.
    logit_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    target_lengths : int array (N,)
        Each sample's number of targets, from 0 to ``U - 1``.
    blank : int, default -1
        The blank's class. A negative one counts from the end.
    clamp : float, default -1
        If positive, each sample's gradient is clipped to ``[-clamp, clamp]`` before the reduction.
        That makes extra copies of the gradient.
    reduction : str, default "mean"
        "mean" over the batch, "sum", or "none".
    fused_log_softmax : bool, default True
        False if `logits` are log-probabilities already.

    Returns
    -------
    loss : array () or (N,)
        A scalar, or each sample's cost with ``reduction="none"``.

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
