"""Distributions over one of several actions."""

from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from . import _tables
from ._discrete import Discrete, check_logits_or_probs, check_mask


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
    top_k
        If given, only this many of the likeliest legal actions are kept.
    top_p
        In ``(0, 1]``: a scalar, or one per row. If given, only the fewest actions whose
        probabilities reach it are kept, after `temperature` and `top_k`. In both, ties go to the
        lower index, and the other actions are masked.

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
        top_k: int | None = None,
        top_p: ArrayLike = None,
    ) -> None:
        be = resolve(logits, probs, mask, temperature, top_p)
        name, values = check_logits_or_probs(be, logits, probs)
        mask = check_mask(be, mask, _checks.classes(name, values).shape)
        if probs is not None:
            known_probs = be.known(values)
            known_mask = np.True_ if mask is None else be.known(mask)
            if known_probs is not None and known_mask is not None:
                _checks.require(
                    "probs", known_probs, (known_probs >= 0) | ~known_mask, "at least 0"
                )
            values = _tables.logits_of(be, values, mask)
            mask = None  # masked actions now have logits of -inf
        if top_k is not None or top_p is not None:
            values, mask = _truncated(be, values, mask, temperature, top_k, top_p)
        self._set_up(be, logits, probs)
        self._set_table(be, name, values, mask, temperature)


def _truncated(
    be: Backend, logits: Array, mask: Array, temperature: ArrayLike, top_k: Any, top_p: ArrayLike
) -> tuple[Array, Array]:
    """Return the logits, and a mask that also rules out what `top_k` and `top_p` drop."""
    top_k = None if top_k is None else _checks.count("top_k", top_k)
    batch, dtype, divisor = tuple(logits.shape[:-1]), logits.dtype, None
    if top_p is not None:
        top_p = _checks.setting(be, "top_p", top_p, dtype, 0, 1, positive=True, shape=batch)
        top_p = be.stop_gradient(top_p)
        if type(temperature) is not float or temperature != 1:
            divisor = _checks.setting(be, "temperature", temperature, dtype, shape=batch)
            divisor = be.stop_gradient(divisor)
        if be.known(top_p) is None:  # a bad value has become NaN, and must spoil its row
            with be.scope():
                logits = logits + 0 * top_p[..., None]
    return logits, _tables.most_likely(
        be, be.stop_gradient(logits), mask, divisor, top_p, top_k=top_k
    )


@tree_node
class EpsilonSoftmax(Discrete[ArrayT]):
    """``(1 - epsilon) * softmax(logits / temperature) + epsilon * uniform``, over legal actions.

    Parameters
    ----------
    logits, mask, temperature
        As for `Categorical`.
    epsilon
        In ``[0, 1]``: a scalar, or one per row. It carries gradient, as `logits` do.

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
        _init_with_epsilon(self, "logits", logits, mask, temperature, epsilon)


@tree_node
class EpsilonGreedy(Discrete[ArrayT]):
    """The best legal action with probability ``1 - epsilon``, and otherwise any legal one.

    Parameters
    ----------
    preferences
        Shape ``(..., A)``, such as Q values. Ties share evenly. No gradient reaches them.
    epsilon
        In ``[0, 1]``: a scalar, or one per row. It carries gradient.
    mask
        True for legal actions, of shape ``(..., A)`` or ``(A,)``.

    Examples
    --------
    >>> rlcore.distributions.EpsilonGreedy([1.0, 3.0, 3.0, 2.0], 0.2).probs.round(3)
    array([0.05, 0.45, 0.45, 0.05], dtype=float32)
    """

    def __init__(self, preferences: ArrayT, epsilon: ArrayLike, *, mask: ArrayLike = None) -> None:
        _init_with_epsilon(self, "preferences", preferences, mask, temperature=0, epsilon=epsilon)


@tree_node
class Greedy(Discrete[ArrayT]):
    """The best legal action.

    Parameters
    ----------
    preferences
        Shape ``(..., A)``, such as Q values. Ties share evenly. No gradient reaches them.
    mask
        True for legal actions, of shape ``(..., A)`` or ``(A,)``.
    """

    def __init__(self, preferences: ArrayT, *, mask: ArrayLike = None) -> None:
        _init_with_epsilon(self, "preferences", preferences, mask, temperature=0, epsilon=0.0)


def _init_with_epsilon(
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
    self._set_up(be, scores)
    self._set_table(be, name, values, check_mask(be, mask, values.shape), temperature, epsilon)


def categorical_kl_divergence(
    p_logits: ArrayT, q_logits: ArrayLike, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return the KL divergence from the softmax of `p_logits` to that of `q_logits`.

    Parameters
    ----------
    p_logits, q_logits
        Shape ``(..., A)``. Both carry gradient.
    temperature
        Divides both: a scalar, or one per row.

    Returns
    -------
    kl
        ``sum(p * (log(p) - log(q)))``, of shape ``(...)``.

    Examples
    --------
    >>> float(rlcore.distributions.categorical_kl_divergence([0, 0], [0, -200]).round(1))
    99.3...
    """
    be = resolve(p_logits, q_logits, temperature)
    p, q = _checks.floats(be, p_logits=p_logits, q_logits=q_logits)
    p, q = _checks.both_ways(be, _checks.classes("p_logits", p), "q_logits", q)
    return Categorical(p, temperature=temperature).kl(Categorical(q, temperature=temperature))
