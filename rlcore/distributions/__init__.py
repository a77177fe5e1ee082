"""Action distributions: draw actions, score them, and take entropies and KL divergences.

Each object is a batch of distributions, with `sample`, `log_prob`, `sample_and_log_prob`,
`entropy`, `kl` and `mode`. It passes through `jax.jit`, `scan` and `vmap` as an argument or a
result, and so does an instance of your own subclass.

A `mask` is True for legal actions, and a logit of ``-inf`` masks too. A masked action has
probability exactly 0, is never drawn, and gets gradient 0, whatever its logit holds. A row with no
legal action is padding: its probabilities, entropy, KL and gradient are 0.
"""

from ._base import Distribution
from ._beta import Beta
from ._categorical import (
    Categorical,
    EpsilonGreedy,
    EpsilonSoftmax,
    Greedy,
    categorical_kl_divergence,
)
from ._discrete import Discrete
from ._factored import Bernoulli, MultiCategorical
from ._gaussian import DiagonalGaussian, SquashedGaussian
from ._joint import Joint
from ._one_hot import OneHotCategorical
from ._truncated import TruncatedGaussian

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "DiagonalGaussian",
    "Discrete",
    "Distribution",
    "EpsilonGreedy",
    "EpsilonSoftmax",
    "Greedy",
    "Joint",
    "MultiCategorical",
    "OneHotCategorical",
    "SquashedGaussian",
    "TruncatedGaussian",
    "categorical_kl_divergence",
]
