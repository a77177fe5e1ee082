"""Action distributions.

A `mask` is True for legal actions, and a logit of ``-inf`` masks too. A masked action has
probability exactly 0, is never drawn, and gets gradient 0, whatever its logit holds. A row with no
legal action is padding: its probabilities, entropy, KL and gradient are 0.

Distributions are trees of arrays, so they pass through `jax.jit`, `scan` and `vmap`. So do your
subclasses: attributes that hold arrays are traced, and all others are constants. To register a
subclass as a pytree yourself, do so before making its first instance.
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
