"""Distributions over one of several actions."""

from rlcore_backends import resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from . import _tables
from ._discrete import Discrete, read_logits, read_mask


@tree_node
class Categorical(Discrete[ArrayT]):
    """``softmax(logits / temperature)`` over the legal actions.

    Parameters
    ----------
    logits
        Shape ``(..., A)``. A logit of ``-inf`` masks its action; a logit of 0 masks nothing.
    probs
        Instead of `logits`. They are normalised, and a probability of 0 masks its action.
    mask
        True for legal actions, of shape ``(..., A)`` or ``(A,)``.
    temperature
        A scalar, or one per row. 0 is greedy.

    Examples
    --------
    >>> policy = rlcore.distributions.Categorical([0.0, 5.0, 0.0], mask=[True, False, True])
    >>> policy.probs
    array([0.5, 0. , 0.5], dtype=float32)
    """

    def __init__(
        self,
        logits: ArrayT | None = None,
        *,
        probs: ArrayT | None = None,
        mask: ArrayLike = None,
        temperature: ArrayLike = 1.0,
    ) -> None:
        be = resolve(logits, probs, mask, temperature)
        name, values = read_logits(be, logits, probs)
        mask = read_mask(be, mask, _checks.classes(name, values))
        if probs is not None:
            known, legal = be.known(values), True if mask is None else be.known(mask)
            if known is not None and legal is not None:
                _checks.require("probs", known, (known >= 0) | (legal ^ True), "at least 0")
            values, mask = _tables.logits_of(be, values, mask), None
        self._note_dtype(be, logits, probs)
        self._fill(be, name, values, mask, temperature)


@tree_node
class EpsilonSoftmax(Discrete[ArrayT]):
    """``(1 - epsilon) * softmax(logits / temperature) + epsilon * uniform``, over legal actions.

    `epsilon` is in ``[0, 1]``, and a scalar or one per row. The rest is as for `Categorical`.

    Examples
    --------
    >>> rlcore.distributions.EpsilonSoftmax([0.0, 0.0, -np.inf], 0.3).probs
    array([0.5, 0.5, 0. ], dtype=float32)
    """

    def __init__(
        self,
        logits: ArrayT,
        epsilon: ArrayLike,
        *,
        mask: ArrayLike = None,
        temperature: ArrayLike = 1.0,
    ) -> None:
        _explore(self, "logits", logits, mask, temperature, epsilon)


@tree_node
class EpsilonGreedy(Discrete[ArrayT]):
    """The best legal action with probability ``1 - epsilon``, and otherwise any legal one.

    Ties share evenly. No gradient reaches `preferences`.

    Examples
    --------
    >>> rlcore.distributions.EpsilonGreedy([1.0, 3.0, 3.0, 2.0], 0.2).probs.round(3)
    array([0.05, 0.45, 0.45, 0.05], dtype=float32)
    """

    def __init__(self, preferences: ArrayT, epsilon: ArrayLike, *, mask: ArrayLike = None) -> None:
        _explore(self, "preferences", preferences, mask, 0, epsilon)


@tree_node
class Greedy(Discrete[ArrayT]):
    """The best legal action. Ties share evenly, and no gradient reaches `preferences`."""

    def __init__(self, preferences: ArrayT, *, mask: ArrayLike = None) -> None:
        _explore(self, "preferences", preferences, mask, 0, 0.0)


def _explore(
    self: Discrete[ArrayT],
    name: str,
    scores: ArrayLike,
    mask: ArrayLike,
    temperature: ArrayLike,
    epsilon: ArrayLike,
) -> None:
    if epsilon is None:
        raise TypeError("epsilon must be a number in [0, 1], got None")
    be = resolve(scores, mask, temperature, epsilon)
    values = _checks.classes(name, *_checks.floats(be, **{name: scores}))
    self._note_dtype(be, scores)
    self._fill(be, name, values, read_mask(be, mask, values), temperature, epsilon)


def categorical_kl_divergence(
    p_logits: ArrayT, q_logits: ArrayLike, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return the KL divergence from the softmax of `p_logits` to that of `q_logits`.

    Both have shape ``(..., A)``, are divided by `temperature`, and carry gradient.

    Examples
    --------
    >>> float(rlcore.distributions.categorical_kl_divergence([0, 0], [0, -200]).round(1))
    99.3...
    """
    be = resolve(p_logits, q_logits, temperature)
    p, q = _checks.floats(be, p_logits=p_logits, q_logits=q_logits)
    _checks.same_shape(p_logits=_checks.classes("p_logits", p), q_logits=q)
    return Categorical(p, temperature=temperature).kl(Categorical(q, temperature=temperature))
