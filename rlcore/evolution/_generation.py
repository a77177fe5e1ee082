"""One generation."""

from collections.abc import Callable
from typing import Any

from rlcore_kernels.shared import WORDS

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import draw, single_key
from .._parameters import Parameters, TreeT
from ..mutation import erl_mutate
from ._population import overwrite, stacked, take_members
from ._selection import elite_select, read_fitness, tournament_select


def next_generation(
    population: TreeT,
    fitness: ArrayLike,
    rng: Any,
    *,
    num_elites: int = 1,
    tournament_size: int = 3,
    crossover: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None,
    mutation: Callable[[Any, Any], Any] | None = erl_mutate,
    actor: TreeT | None = None,
) -> TreeT:
    """Return the next population.

    The `num_elites` fittest members stay where they are, untouched. Every other place gets the
    winner of a tournament, crossed with another winner and then mutated.

    Parameters
    ----------
    fitness
        One per member.
    crossover
        Called as ``(first, second, keys)`` with two populations and a key per member, such as
        ``functools.partial(erl_crossover, unit_axis=0)``. Its first result is kept.
    mutation
        Called as ``(population, keys)``, such as an `ERLMutation`. None skips it, as for crossover.
    actor
        A member, such as one trained by gradients, that takes the weakest one's place unchanged.

    Examples
    --------
    >>> population = {"w": np.arange(4.0).reshape(4, 1, 1)}
    >>> children = rlcore.evolution.next_generation(
    ...     population, [5, 9, 1, 7], rlcore.random.key(0), actor={"w": np.full((1, 1), 8.0)}
    ... )
    >>> children["w"][1:3, 0, 0]
    array([1., 8.])
    """
    tree = Parameters("population", population)
    newcomer = None if actor is None else Parameters("actor", actor)
    be, size = tree.backend(fitness, rng, *(newcomer.leaves if newcomer else ())), tree.members()
    fitness = _checks.has_shape("fitness", read_fitness(be, fitness), (size,), ", one per member")
    places = size if newcomer is None else size - 1
    if (num_elites := _checks.count("num_elites", num_elites, 0)) > places:
        raise ValueError(
            f"num_elites must be at most {places} in this population, got {num_elites}"
        )
    for name, operator in (("crossover", crossover), ("mutation", mutation)):
        if operator is not None:
            _checks.function(name, operator)
    leaves = stacked(tree)
    tree.warn_of_ties(leaves)
    trained = None if newcomer is None else tree.counterparts(newcomer, leaves, lead=1)

    with be.scope():
        keys = draw(be, single_key(be, rng), shape=(3,), form=WORDS)
        parents = tournament_select(fitness, keys[0, :], 2 * size, tournament_size=tournament_size)
        keys = draw(be, keys[1:, :], shape=(size,), form=WORDS)
        crossover_keys, mutation_keys = keys[0, ...], keys[1, ...]
        children = tree.replace(take_members(be, tree, parents[:size]))
        if crossover is not None:
            partners = tree.replace(take_members(be, tree, parents[size:]))
    if crossover is not None:  # the user's operators run under the user's own settings
        children, _ = crossover(children, partners, crossover_keys)
    if mutation is not None:
        children = mutation(children, mutation_keys)

    with be.scope():
        result = tree.counterparts(Parameters("the offspring", children), leaves)
        ranks = be.xp.argsort(elite_select(fitness, size))
        result = overwrite(be, ranks >= num_elites, result, {i: tree.leaves[i] for i in leaves})
        if trained is not None:
            result = overwrite(be, ranks == size - 1, trained, result)
    return tree.replace({i: be.stop_gradient(leaf) for i, leaf in result.items()})
