"""The bundles of distribution functions that rlax has deprecated or removed, on any backend.

Examples
--------
>>> rlcore.compat.rlax.epsilon_greedy(0.5).probs([0.0, 1.0])
array([0.25, 0.75], dtype=float32)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._array_ops import ArrayLike
from ..distributions import Categorical, EpsilonGreedy, EpsilonSoftmax, Greedy

__all__ = [
    "DiscreteDistribution",
    "clipped_entropy_softmax",
    "epsilon_greedy",
    "epsilon_softmax",
    "greedy",
    "softmax",
]


class DiscreteDistribution(NamedTuple):
    """A distribution as functions of its logits, which have shape ``(..., A)``.

    Attributes
    ----------
    sample
        ``sample(key, logits)`` gives actions of shape ``(...)``.
    probs
        ``probs(logits)``, of shape ``(..., A)``.
    logprob, entropy, kl
        ``logprob(sample, logits)``, ``entropy(logits)`` and ``kl(p_logits, q_logits)``, each of
        shape ``(...)``.
    """

    sample: Callable[..., Any]
    probs: Callable[..., Any]
    logprob: Callable[..., Any]
    entropy: Callable[..., Any]
    kl: Callable[..., Any]


def _bundle(make: Callable[[Any], Any], clip: ArrayLike = None) -> DiscreteDistribution:
    return DiscreteDistribution(
        sample=lambda key, logits: make(logits).sample(key),
        probs=lambda logits: make(logits).probs,
        logprob=lambda sample, logits: make(logits).log_prob(sample),
        entropy=lambda logits: make(logits).entropy(clip),
        kl=lambda p_logits, q_logits: make(p_logits).kl(make(q_logits)),
    )


def softmax(temperature: ArrayLike = 1.0) -> DiscreteDistribution:
    """Return the functions of `Categorical`."""
    return _bundle(lambda logits: Categorical(logits, temperature=temperature))


def clipped_entropy_softmax(
    temperature: ArrayLike = 1.0, entropy_clip: ArrayLike = 1.0
) -> DiscreteDistribution:
    """Like `softmax`, with a clipped entropy. Each function ignores a trailing `action_spec`."""
    bundle = _bundle(lambda logits: Categorical(logits, temperature=temperature), entropy_clip)
    return DiscreteDistribution(
        sample=lambda key, logits, action_spec=None: bundle.sample(key, logits),
        probs=lambda logits, action_spec=None: bundle.probs(logits),
        logprob=lambda sample, logits, action_spec=None: bundle.logprob(sample, logits),
        entropy=lambda logits, action_spec=None: bundle.entropy(logits),
        kl=lambda p_logits, q_logits, action_spec=None: bundle.kl(p_logits, q_logits),
    )


def epsilon_softmax(epsilon: ArrayLike, temperature: ArrayLike) -> DiscreteDistribution:
    """Return the functions of `EpsilonSoftmax`."""
    return _bundle(lambda logits: EpsilonSoftmax(logits, epsilon, temperature=temperature))


def greedy() -> DiscreteDistribution:
    """Return the functions of `Greedy`."""
    return _bundle(Greedy)


def epsilon_greedy(epsilon: ArrayLike = None) -> DiscreteDistribution:
    """Return the functions of `EpsilonGreedy`. As in rlax, each also takes a trailing `epsilon`."""

    def at(value: ArrayLike) -> DiscreteDistribution:
        return _bundle(lambda logits: EpsilonGreedy(logits, value))

    return DiscreteDistribution(
        sample=lambda key, logits, epsilon=epsilon: at(epsilon).sample(key, logits),
        probs=lambda logits, epsilon=epsilon: at(epsilon).probs(logits),
        logprob=lambda sample, logits, epsilon=epsilon: at(epsilon).logprob(sample, logits),
        entropy=lambda logits, epsilon=epsilon: at(epsilon).entropy(logits),
        kl=lambda p_logits, q_logits, epsilon=epsilon: at(epsilon).kl(p_logits, q_logits),
    )
