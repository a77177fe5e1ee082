"""Crossover, selection and the generation step of evolutionary RL (Khadka and Tumer 2018).

Trees, populations and `skip` are as in `rlcore.mutation`. Higher fitness is better, and NaN ranks
last. Everything works under `jax.jit`.
"""

from ._crossover import erl_crossover, uniform_crossover
from ._generation import next_generation
from ._population import get_member, replace_member, stack
from ._selection import elite_select, tournament_select

__all__ = [
    "elite_select",
    "erl_crossover",
    "get_member",
    "next_generation",
    "replace_member",
    "stack",
    "tournament_select",
    "uniform_crossover",
]
