"""Learning from pairs of completions, of which one was preferred."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, magnitude, weighted
from .._compile import fused


@fused
def _dpo_loss(
    be: Backend,
    chosen: Array,
    rejected: Array,
    ref_chosen: Array,
    ref_rejected: Array,
    beta: Array,
    label_smoothing: Array,
    *,
    kind: str,
) -> Array:
    xp = be.xp
    # Long completions have large log-probabilities, so each first cancels against its reference.
    margin = (chosen - be.stop_gradient(ref_chosen)) - (rejected - be.stop_gradient(ref_rejected))

    def loss_at(margin: Array) -> Array:
        if kind == "ipo":
            return (margin - 0.5 / beta) ** 2
        x = beta * margin
        if kind == "hinge":
            return xp.where(x >= 1, 0.0, 1 - x)
        return xp.where(x < 0, -x, 0.0) + xp.log1p(xp.exp(-magnitude(be, x)))

    if label_smoothing is None:
        return loss_at(margin)
    return (1 - label_smoothing) * loss_at(margin) + weighted(be, label_smoothing, loss_at(-margin))


def dpo_loss(
    chosen: ArrayT,
    rejected: ArrayLike,
    ref_chosen: ArrayLike,
    ref_rejected: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
    label_smoothing: ArrayLike = 0.0,
    kind: str = "sigmoid",
) -> ArrayT:
    """Return the direct preference optimisation loss of each pair (Rafailov et al. 2023).

    With the default `kind`::

        margin = (chosen - ref_chosen) - (rejected - ref_rejected)
        loss = -log(sigmoid(beta * margin))

    Gradients: `chosen` and `rejected` carry gradient. The reference's log-probabilities do not.
    `beta` and `label_smoothing` do, if they are arrays.

    Parameters
    ----------
    chosen, rejected : array (...)
        The policy's log-probabilities of the preferred and of the other completion. They are sums
        over tokens, or for "ipo" usually means.
    ref_chosen, ref_rejected : array (...)
        The same under the reference model.
    beta : float, default 0.1
        Positive. The higher it is, the closer the policy stays to the reference.
    label_smoothing : float, default 0.0
        The chance that a preference is the wrong way round, up to 0.5. That share of the loss is
        taken at ``-margin`` (conservative DPO, Mitchell 2023).
    kind : str, default "sigmoid"
        "sigmoid" is the loss above, "ipo" is ``(margin - 1 / (2 * beta))**2`` (Azar et al. 2023),
        and "hinge" is ``max(0, 1 - beta * margin)`` (Zhao et al. 2023).

    Returns
    -------
    losses : array (...)
        One for each pair. Nothing is reduced.

    Examples
    --------
    >>> rlcore.losses.dpo_loss([-3.0], [-9.0], [-4.0], [-5.0], kind="hinge")
    array([0.5], dtype=float32)
    """
    be = resolve(chosen, rejected, ref_chosen, ref_rejected, beta, label_smoothing)
    _checks.choice("kind", kind, ("sigmoid", "ipo", "hinge"))
    named = {
        "chosen": chosen,
        "rejected": rejected,
        "ref_chosen": ref_chosen,
        "ref_rejected": ref_rejected,
    }
    chosen, rejected, ref_chosen, ref_rejected = _checks.like_first(
        be, **dict(zip(named, _checks.floats(be, **named), strict=True))
    )
    dtype = rejected.dtype
    beta = _checks.setting(be, "beta", beta, dtype, positive=True, allow_bool=False)
    smoothing = None
    if not isinstance(label_smoothing, float) or label_smoothing != 0:
        smoothing = _checks.setting(be, "label_smoothing", label_smoothing, dtype, 0, 0.5)
    return _dpo_loss(be, chosen, rejected, ref_chosen, ref_rejected, beta, smoothing, kind=kind)
