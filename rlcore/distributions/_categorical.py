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
    """A choice of one action, with probabilities ``softmax(logits / temperature)``.

    The softmax is over the legal actions. A row with none is padding: its probabilities, entropy,
    KL and gradient are 0, and drawing from it raises.

    Gradients: `logits`, `probs` and `temperature` carry gradient into probabilities,
    log-probabilities, entropy and KL, unless the temperature is 0. `top_p` does not, and actions
    carry none.

    Parameters
    ----------
    logits : array (..., A), default None
        Unnormalised log-probabilities of `A` actions, after any batch axes. A logit of ``-inf``
        masks its action; a logit of 0 masks nothing. NaN or ``+inf`` for a legal action raises.
    probs : array (..., A), default None
        Instead of `logits`: give exactly one of the two. They must be at least 0 and need not sum
        to 1. A probability of 0 masks its action.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.
    top_k : int, default None
        If given, exactly this many of the likeliest legal actions are kept, if there are as many.
        Ties go to the lower index, and the other actions are masked.
    top_p : float or array (...), default None
        In ``(0, 1]``. If given, only the fewest actions whose probabilities add up to it are kept,
        after `temperature` and `top_k`. Ties again go to the lower index.

    Examples
    --------
    >>> policy = rlcore.distributions.Categorical([0.0, 5.0, 0.0], mask=[True, False, True])
    >>> policy.probs
    array([0.5, 0. , 0.5], dtype=float32)
    >>> policy.sample(rlcore.random.key(0), 4)
    array([2, 2, 0, 0])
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
            values, mask = _mask_unlikely(be, values, mask, temperature, top_k, top_p)
        self._set_up(be, logits, probs)
        self._set_table(be, name, values, mask, temperature)


def _mask_unlikely(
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
        if be.known(top_p) is None:  # an invalid top_p is now NaN: make its row NaN too
            with be.scope():
                logits = logits + 0 * top_p[..., None]
    return logits, _tables.most_likely(
        be, be.stop_gradient(logits), mask, divisor, top_p, top_k=top_k
    )


@tree_node
class EpsilonSoftmax(Discrete[ArrayT]):
    """A softmax policy that takes a uniformly random legal action with probability `epsilon`.

    Over the legal actions::

        probs = (1 - epsilon) * softmax(logits / temperature) + epsilon / number of legal actions

    Gradients: `logits`, `epsilon` and `temperature` carry gradient into probabilities,
    log-probabilities, entropy and KL. Actions carry none.

    Parameters
    ----------
    logits : array (..., A)
        Unnormalised log-probabilities of `A` actions, after any batch axes. A logit of ``-inf``
        masks its action; a logit of 0 masks nothing. NaN or ``+inf`` for a legal action raises.
    epsilon : float or array (...)
        The probability of a random action, in ``[0, 1]``.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.

    Examples
    --------
    >>> rlcore.distributions.EpsilonSoftmax([0.0, 50.0, -np.inf], 0.2).probs.round(3)
    array([0.1, 0.9, 0. ], dtype=float32)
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

    Over the legal actions, where several may tie for the best::

        probs = (1 - epsilon) * is_best / number of best + epsilon / number of legal actions

    Gradients: `epsilon` carries gradient into probabilities, log-probabilities, entropy and KL.
    `preferences` do not.

    Parameters
    ----------
    preferences : array (..., A)
        A score for each of `A` actions, such as its Q value, after any batch axes. A score of
        ``-inf`` masks its action. ``+inf`` is allowed, but NaN for a legal action raises.
    epsilon : float or array (...)
        The probability of a random action, in ``[0, 1]``. An array gives each row its own.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.

    Examples
    --------
    >>> rlcore.distributions.EpsilonGreedy([1.0, 3.0, 3.0, 2.0], 0.2).probs.round(3)
    array([0.05, 0.45, 0.45, 0.05], dtype=float32)
    """

    def __init__(self, preferences: ArrayT, epsilon: ArrayLike, *, mask: ArrayLike = None) -> None:
        _init_with_epsilon(self, "preferences", preferences, mask, temperature=0, epsilon=epsilon)


@tree_node
class Greedy(Discrete[ArrayT]):
    """The best legal action. Actions that tie for the best are equally likely.

    So `sample` breaks ties at random, and `mode` takes the first of them.

    Gradients: nothing carries gradient, not even `preferences`.

    Parameters
    ----------
    preferences : array (..., A)
        A score for each of `A` actions, such as its Q value, after any batch axes. A score of
        ``-inf`` masks its action. ``+inf`` is allowed, but NaN for a legal action raises.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.

    Examples
    --------
    >>> rlcore.distributions.Greedy([3.0, 9.0, 3.0, 1.0], mask=[1, 0, 1, 1]).probs
    array([0.5, 0. , 0.5, 0. ], dtype=float32)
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
    """Return the KL divergence between two softmax distributions, given their logits.

    With ``p = softmax(p_logits / temperature)``, and `q` likewise::

        KL(p || q) = sum(p * (log(p) - log(q)))

    Gradients: `p_logits`, `q_logits` and `temperature` all carry gradient.

    Parameters
    ----------
    p_logits, q_logits : array (..., A)
        Logits of `A` actions, of the same rank. A batch axis of length 1 on either side broadcasts.
        A logit of ``-inf`` masks its action.
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.

    Returns
    -------
    kl : array (...)
        In nats. It is infinite where `q` masks an action that `p` can take.

    Examples
    --------
    >>> float(rlcore.distributions.categorical_kl_divergence([0, 0], [0, -200]).round(1))
    99.3...
    """
    be = resolve(p_logits, q_logits, temperature)
    p, q = _checks.floats(be, p_logits=p_logits, q_logits=q_logits)
    p, q = _checks.both_ways(be, _checks.classes("p_logits", p), "q_logits", q)
    return Categorical(p, temperature=temperature).kl(Categorical(q, temperature=temperature))
