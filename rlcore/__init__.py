"""Reinforcement-learning and transducer building blocks for NumPy, CuPy, Torch and JAX."""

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
