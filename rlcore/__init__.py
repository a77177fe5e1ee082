"""Reinforcement-learning and transducer building blocks for NumPy, CuPy, Torch and JAX.

You bring the networks, the optimiser and the training loop. Functions take the arrays of any of
these libraries and return the same kind, with that library's gradients and compiler working.

===================  =======================================================================
To do this           Look in
===================  =======================================================================
Choose actions       `distributions`: epsilon-greedy, categorical, Gaussian and others
Store experience     `replay`: uniform and prioritized buffers; `distributed`, over Ray
Estimate returns     `returns`: discounted, n-step and lambda returns, GAE and V-trace
Compute a loss       `losses`: for values, policies, language models and transducers
Scale inputs         `normalizers`: running statistics of observations, rewards and targets
Decode a transducer  `decoding`: greedy and beam search
Evolve weights       `evolution` and `mutation`
Draw random numbers  `random`: keys that give the same draws on every library
Batch nested data    `trees`: stacking, indexing and shuffling
Port existing code   `compat`: other libraries' signatures
===================  =======================================================================

`asarray` and `to_numpy` convert between libraries, and `namespace` helps to write code for all of
them. `use_backend` chooses the library where no argument does, `use_kernels` turns the compiled
kernels off, and `describe` says what is current.

Classes and actions lie on the last axis, and time on the first, except that transducers and
language models are batch first. `mask` flags legal actions, and `valid` the steps or tokens that
count. The suffixes `_tm1` and `_t` mean before and after a transition.

Examples
--------
Act greedily, and then find the TD error of a reward of 1 with a discount of 0.5:

>>> q_tm1, q_t = np.array([[1.0, 2.0]]), np.array([[4.0, 0.0]])
>>> action = rlcore.distributions.Greedy(q_tm1).sample()
>>> rlcore.losses.q_learning(q_tm1, action, 1.0, 0.5, q_t)
array([1.])
"""

from rlcore_backends import use_backend, use_kernels

from . import (
    _moved,
    compat,
    decoding,
    distributed,
    distributions,
    evolution,
    losses,
    mutation,
    normalizers,
    random,
    replay,
    returns,
    trees,
)
from ._convert import asarray, describe, namespace, to_numpy

_moved.register()

__version__ = "0.1.0"

__all__ = [
    "asarray",
    "compat",
    "decoding",
    "describe",
    "distributed",
    "distributions",
    "evolution",
    "losses",
    "mutation",
    "namespace",
    "normalizers",
    "random",
    "replay",
    "returns",
    "to_numpy",
    "trees",
    "use_backend",
    "use_kernels",
]
