"""Running statistics that scale observations, rewards, returns and value targets.

Each is a named tuple of arrays. `update` returns a new one and leaves the old one as it was, so
they pass through `jit` and `scan`, and can be saved with the parameters. The statistics carry no
gradient.
"""

from ._moments import RunningMoments
from ._pop_art import PopArt
from ._scales import PercentileScale, ReturnScale

__all__ = ["PercentileScale", "PopArt", "ReturnScale", "RunningMoments"]
