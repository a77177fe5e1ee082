"""Strategies that keep a mean and a standard deviation for each weight."""

import dataclasses
import math

from rlcore_backends import Array, Backend

from .. import _checks
from .._array_ops import ArrayLike, clamp
from .._compile import fused
from .._parameters import Skip
from ._noise import draws_of, perturbed
from ._parts import Generation, StateParts
from ._ranks import weights_by_rank
from ._states import DiagonalState
from ._steps import Leaf, add_noise_step
from ._strategy import Strategy, check_population_size, initial_stds


@fused
def _members(be: Backend, generation: Generation, index: Array, *, size: int) -> list[Array]:
    draws = draws_of(be, index, size)
    return [perturbed(be, key, draws, x.mean, x.std) for x, key in generation.keyed_leaves(be)]


class _DiagonalStrategy(Strategy[DiagonalState]):
    _state_type = DiagonalState

    def __post_init__(self) -> None:
        super().__post_init__()
        check_population_size(self.population_size)

    def _initial_state(self, parts: StateParts) -> DiagonalState:
        std = parts.std_tree(initial_stds(parts, self.std))
        return DiagonalState(**parts.state._asdict(), std=std)

    def _members(self, parts: StateParts, index: Array) -> list[Array]:
        return _members(parts.be, parts.generation, index, size=self._num_members(parts))


@fused
def _natural_gradient_step(
    be: Backend, generation: Generation, fitness: Array, *, dtype_name: str, std_rate: float
) -> list[Leaf]:
    xp, size = be.xp, fitness.shape[0]
    ranks = 1 + be.arange(size, be.dtype(dtype_name))
    raw_weights = clamp(be, xp.log((size / 2 + 1) / ranks), 0.0)
    shares = weights_by_rank(be, fitness, raw_weights / xp.sum(raw_weights))
    # If all members tie, the utilities must be exactly 0, and not a rounding error.
    utilities = xp.where(xp.max(shares) > xp.min(shares), shares - 1 / size, 0.0)

    def std_factor(_: Array, square_sum: Array) -> Array:
        # The utilities sum to 0, so the sum over z**2 is also that over z**2 - 1.
        return xp.exp(std_rate / 2 * square_sum)

    keyed_leaves = generation.keyed_leaves(be)
    return [add_noise_step(be, leaf, key, utilities, std_factor) for leaf, key in keyed_leaves]


@dataclasses.dataclass(frozen=True)
class SNES(_DiagonalStrategy):
    """Separable natural evolution strategies (Schaul et al. 2011), which adapt each weight's `std`.

    With `z` standard normal, `n` weights in all, and rank 1 for the best of `P` members::

        member[i] = mean + std * z[i]
        merit = max(0, log(P / 2 + 1) - log(rank))
        utility = merit / sum(merit) - 1 / P
        mean += std * sum(utility[i] * z[i])
        std *= exp((3 + log(n)) / (10 * sqrt(n)) * sum(utility[i] * (z[i]**2 - 1)))

    If all members tie, the mean and the `std` stay as they are.

    Gradients: nothing carries gradient.

    Parameters
    ----------
    population_size : int
        The number of members, `P`. At least 2.
    std : float or tree, default 1.0
        The first standard deviations: one number, or a tree like the parameters that has a number
        or an array for each leaf. They are positive, and may be traced.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Examples
    --------
    >>> es = rlcore.evolution.SNES(16)
    >>> state = es.init(np.zeros(3), rlcore.random.key(0))
    >>> for _ in range(100):
    ...     state = es.tell(state, -np.abs(es.ask(state) - [1, 2, 3]).sum(axis=1))
    >>> state.mean.round(3)
    array([1., 2., 3.])
    """

    population_size: int
    _: dataclasses.KW_ONLY
    std: ArrayLike = 1.0
    skip: Skip = None

    def _next_state(self, parts: StateParts, fitness: Array) -> DiagonalState:
        be, n = parts.be, parts.num_weights
        dtype_name, std_rate = be.dtype_name(parts.dtype), (3 + math.log(n)) / (5 * math.sqrt(n))
        return parts.next_state(
            _natural_gradient_step(
                be, parts.generation, fitness, dtype_name=dtype_name, std_rate=std_rate
            )
        )


@fused
def _fit_to_elites(
    be: Backend, generation: Generation, fitness: Array, *, dtype_name: str, elites: int
) -> list[Leaf]:
    is_elite = be.xp.astype(be.arange(fitness.shape[0]) < elites, be.dtype(dtype_name))
    weights = weights_by_rank(be, fitness, is_elite) / elites

    def std_of_noise(mean: Array, mean_square: Array) -> Array:
        return be.xp.sqrt(clamp(be, mean_square - mean * mean, 0.0))

    keyed_leaves = generation.keyed_leaves(be)
    return [add_noise_step(be, leaf, key, weights, std_of_noise) for leaf, key in keyed_leaves]


@dataclasses.dataclass(frozen=True)
class CEM(_DiagonalStrategy):
    """The cross-entropy method (Rubinstein 1999), which fits a Gaussian to the best members.

    With `z` standard normal, and for each weight on its own::

        member[i] = mean + std * z[i]
        mean, std = mean(elites), std(elites)

    Members that tie at the edge of the elites share the places that are left. The `std` shrinks
    fast, even where all members tie, so a long search should give ``state.std`` a floor.

    Gradients: nothing carries gradient.

    Parameters
    ----------
    population_size : int
        The number of members, `P`. At least 2.
    std : float or tree, default 1.0
        The first standard deviations: one number, or a tree like the parameters that has a number
        or an array for each leaf. They are positive, and may be traced.
    elite_frac : float, default 0.5
        The best ``round(elite_frac * population_size)`` members are elites. That must be 2 or more.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Examples
    --------
    >>> es = rlcore.evolution.CEM(200, std=3.0, elite_frac=0.1)
    >>> state = es.init(np.zeros(3), rlcore.random.key(0))
    >>> for _ in range(15):
    ...     state = es.tell(state, -np.abs(es.ask(state) - [1, 2, 3]).sum(axis=1))
    >>> state.mean.round(3)
    array([1., 2., 3.])
    """

    population_size: int
    _: dataclasses.KW_ONLY
    std: ArrayLike = 1.0
    elite_frac: float = 0.5
    skip: Skip = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("elite_frac", self.elite_frac, 0, 1)
        if self._num_elites() < 2:
            raise ValueError(
                "elite_frac must leave at least 2 elites, or their std would be 0, "
                f"got {self.elite_frac} of {self.population_size} members"
            )

    def _num_elites(self) -> int:
        return round(float(self.elite_frac) * int(self.population_size))

    def _next_state(self, parts: StateParts, fitness: Array) -> DiagonalState:
        be, dtype_name = parts.be, parts.be.dtype_name(parts.dtype)
        return parts.next_state(
            _fit_to_elites(
                be, parts.generation, fitness, dtype_name=dtype_name, elites=self._num_elites()
            )
        )
