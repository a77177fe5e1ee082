"""The bundles of distribution functions that rlax has deprecated or removed, on any backend.

Each is a thin wrapper of a class in `rlcore.distributions`, which new code should use directly. A
logit of ``-inf`` masks its action. One key does not give the actions that it gives in rlax.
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
    """A distribution as functions of its logits, which have shape ``(..., A)`` for `A` actions.

    `softmax` and the other functions of this module return one. It holds closures, so it cannot be
    pickled: call that function again instead.

    Attributes
    ----------
    sample : callable
        ``sample(key, logits)`` gives integer actions of shape ``(...)``.
    probs : callable
        ``probs(logits)`` gives probabilities of shape ``(..., A)``.
    logprob : callable
        ``logprob(sample, logits)`` gives the actions' log-probabilities, of shape ``(...)``.
    entropy : callable
        ``entropy(logits)`` gives entropies of shape ``(...)``.
    kl : callable
        ``kl(p_logits, q_logits)`` gives ``KL(p || q)``, of shape ``(...)``.

    Examples
    --------
    >>> policy = rlcore.compat.rlax.softmax()
    >>> action = policy.sample(rlcore.random.key(0), [0.0, 0.0])
    >>> float(policy.logprob(action, [0.0, 0.0]))
    -0.693...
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
    """Return the functions of ``softmax(logits / temperature)``, which is a `Categorical`.

    Gradients: the logits and `temperature` carry gradient into everything but actions.

    Parameters
    ----------
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.

    Returns
    -------
    functions : DiscreteDistribution
        `sample`, `probs`, `logprob`, `entropy` and `kl`, as functions of logits ``(..., A)``.

    Examples
    --------
    >>> rlcore.compat.rlax.softmax(temperature=0.5).probs(np.log([1.0, 3.0]))
    array([0.1, 0.9])
    """
    return _bundle(lambda logits: Categorical(logits, temperature=temperature))


def clipped_entropy_softmax(
    temperature: ArrayLike = 1.0, entropy_clip: ArrayLike = 1.0
) -> DiscreteDistribution:
    """Return the functions of `softmax`, with a limit on the entropy.

    `entropy` gives ``min(entropy, entropy_clip * log(number of legal actions))``. As in rlax, each
    function accepts a trailing `action_spec`, and ignores it.

    Gradients: the logits and `temperature` carry gradient into everything but actions and a clipped
    entropy, whose gradient goes to `entropy_clip`.

    Parameters
    ----------
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.
    entropy_clip : float or array (...), default 1.0
        The limit, as a share of the largest possible entropy.

    Returns
    -------
    functions : DiscreteDistribution
        `sample`, `probs`, `logprob`, `entropy` and `kl`, as functions of logits ``(..., A)``.

    Examples
    --------
    >>> policy = rlcore.compat.rlax.clipped_entropy_softmax(entropy_clip=0.5)
    >>> float(policy.entropy([0.0, 0.0]))  # half of log(2)
    0.346...
    """
    bundle = _bundle(lambda logits: Categorical(logits, temperature=temperature), entropy_clip)
    return DiscreteDistribution(
        sample=lambda key, logits, action_spec=None: bundle.sample(key, logits),
        probs=lambda logits, action_spec=None: bundle.probs(logits),
        logprob=lambda sample, logits, action_spec=None: bundle.logprob(sample, logits),
        entropy=lambda logits, action_spec=None: bundle.entropy(logits),
        kl=lambda p_logits, q_logits, action_spec=None: bundle.kl(p_logits, q_logits),
    )


def epsilon_softmax(epsilon: ArrayLike, temperature: ArrayLike) -> DiscreteDistribution:
    """Return the functions of `EpsilonSoftmax`: a softmax mixed with a uniform distribution.

    Over the legal actions::

        probs = (1 - epsilon) * softmax(logits / temperature) + epsilon / number of legal actions

    Gradients: the logits, `epsilon` and `temperature` carry gradient into everything but actions.

    Parameters
    ----------
    epsilon : float or array (...)
        The probability of a uniformly random action, in ``[0, 1]``.
    temperature : float or array (...)
        At least 0. A temperature of 0 is greedy, and splits ties evenly.

    Returns
    -------
    functions : DiscreteDistribution
        `sample`, `probs`, `logprob`, `entropy` and `kl`, as functions of logits ``(..., A)``.

    Examples
    --------
    >>> rlcore.compat.rlax.epsilon_softmax(0.2, 1.0).probs([0.0, 50.0]).round(3)
    array([0.1, 0.9], dtype=float32)
    """
    return _bundle(lambda logits: EpsilonSoftmax(logits, epsilon, temperature=temperature))


def greedy() -> DiscreteDistribution:
    """Return the functions of `Greedy`: the action with the highest logit, with ties split evenly.

    Gradients: nothing carries gradient.

    Returns
    -------
    functions : DiscreteDistribution
        `sample`, `probs`, `logprob`, `entropy` and `kl`, as functions of logits ``(..., A)``.

    Examples
    --------
    >>> rlcore.compat.rlax.greedy().probs([2.0, 1.0, 2.0])
    array([0.5, 0. , 0.5], dtype=float32)
    """
    return _bundle(Greedy)


def epsilon_greedy(epsilon: ArrayLike = None) -> DiscreteDistribution:
    """Return the functions of `EpsilonGreedy`: greedy, but random with probability `epsilon`.

    With `n` legal actions, and `greedy` uniform over the best of them::

        probs = (1 - epsilon) * greedy + epsilon / n

    As in rlax, each function also takes a trailing `epsilon`, which overrides this one.

    Gradients: `epsilon` carries gradient into everything but actions. The logits do not.

    Parameters
    ----------
    epsilon : float or array (...), default None
        The probability of a uniformly random legal action, in ``[0, 1]``. If it is None, every call
        must give its own, as when epsilon is annealed.

    Returns
    -------
    functions : DiscreteDistribution
        `sample`, `probs`, `logprob`, `entropy` and `kl`, as functions of logits ``(..., A)``.

    Examples
    --------
    >>> rlcore.compat.rlax.epsilon_greedy(0.5).probs([0.0, 1.0])
    array([0.25, 0.75], dtype=float32)
    >>> rlcore.compat.rlax.epsilon_greedy().probs([0.0, 1.0], 1.0)
    array([0.5, 0.5], dtype=float32)
    """

    def at(value: ArrayLike) -> DiscreteDistribution:
        return _bundle(lambda logits: EpsilonGreedy(logits, value))

    return DiscreteDistribution(
        sample=lambda key, logits, epsilon=epsilon: at(epsilon).sample(key, logits),
        probs=lambda logits, epsilon=epsilon: at(epsilon).probs(logits),
        logprob=lambda sample, logits, epsilon=epsilon: at(epsilon).logprob(sample, logits),
        entropy=lambda logits, epsilon=epsilon: at(epsilon).entropy(logits),
        kl=lambda p_logits, q_logits, epsilon=epsilon: at(epsilon).kl(p_logits, q_logits),
    )
