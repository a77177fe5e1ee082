"""Evolution strategies, and the crossover and selection of evolutionary RL.

Parameters are trees of arrays, such as dicts. A population is a tree whose arrays have a leading
member axis. Higher fitness is better, and NaN ranks last. Everything works under `jax.jit`.
"""

from ._cma_es import CMAES
from ._crossover import erl_crossover, uniform_crossover
from ._diagonal import CEM, SNES
from ._generation import next_generation
from ._open_es import OpenES
from ._population import get_member, replace_member, stack
from ._ranks import centered_ranks
from ._selection import elite_select, tournament_select
from ._states import CMAESState, DiagonalState, OpenESState
from ._strategy import Strategy

__all__ = [
    "CEM",
    "CMAES",
    "SNES",
    "CMAESState",
    "DiagonalState",
    "OpenES",
    "OpenESState",
    "Strategy",
    "centered_ranks",
    "elite_select",
    "erl_crossover",
    "get_member",
    "next_generation",
    "replace_member",
    "stack",
    "tournament_select",
    "uniform_crossover",
]
