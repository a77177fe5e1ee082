"""One generation."""

from collections.abc import Callable
from typing import Any

from rlcore_kernels.shared import WORDS

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import draw, single_key
from .._parameters import Parameters, TreeT
from ..mutation import erl_mutate
from ._population import overwrite_members, take_members
from ._selection import check_fitness, elite_select, tournament_select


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
    population
        A tree whose leaves have shape ``(P, ...)``.
    fitness
        Shape ``(P,)``. Higher is better, and NaN ranks last.
    rng
        A key or a generator.
    num_elites, tournament_size
        How many members survive unchanged, and how many compete in each tournament.
    crossover
        Called as ``(first, second, keys)`` with two populations and a key per member, such as
        ``functools.partial(erl_crossover, unit_axis=0)``. Its first result is kept.
    mutation
        Called as ``(population, keys)``, such as an `ERLMutation`. None skips it, as for crossover.
    actor
        A member, such as one trained by gradients, that takes the weakest one's place unchanged.

    Returns
    -------
    population
        A tree like the one given. It carries no gradient.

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
    actor_tree = None if actor is None else Parameters("actor", actor)
    be = tree.backend(fitness, rng, *(actor_tree.leaves if actor_tree else ()))
    size = tree.population_size()
    fitness = _checks.has_shape("fitness", check_fitness(be, fitness), (size,), ", one per member")
    max_elites = size if actor_tree is None else size - 1
    if (num_elites := _checks.count("num_elites", num_elites, 0)) > max_elites:
        raise ValueError(
            f"num_elites must be at most {max_elites} in this population, got {num_elites}"
        )
    for name, operator in (("crossover", crossover), ("mutation", mutation)):
        if operator is not None:
            _checks.function(name, operator)
    stacked = tree.stacked_indices()
    tree.warn_of_tied_weights(stacked)
    actor_leaves = None
    if actor_tree is not None:
        actor_leaves = tree.matching_leaves(actor_tree, stacked, member_axes=1)

    with be.scope():
        keys = draw(be, single_key(be, rng), shape=(3,), form=WORDS)
        parents = tournament_select(fitness, keys[0, :], 2 * size, tournament_size=tournament_size)
        member_keys = draw(be, keys[1:, :], shape=(size,), form=WORDS)
        crossover_keys, mutation_keys = member_keys[0, ...], member_keys[1, ...]
        children = tree.replace(take_members(be, tree, parents[:size]))
        if crossover is not None:
            partners = tree.replace(take_members(be, tree, parents[size:]))
    # These may be the user's code, so they run outside `be.scope()`, under the user's settings.
    if crossover is not None:
        children, _ = crossover(children, partners, crossover_keys)
    if mutation is not None:
        children = mutation(children, mutation_keys)

    with be.scope():
        leaves = tree.matching_leaves(Parameters("the offspring", children), stacked)
        ranks = be.xp.argsort(elite_select(fitness, size))  # 0 for the fittest
        old_leaves = {i: tree.leaves[i] for i in stacked}
        leaves = overwrite_members(be, ranks >= num_elites, leaves, old_leaves)
        if actor_leaves is not None:
            leaves = overwrite_members(be, ranks == size - 1, actor_leaves, leaves)
    return tree.replace({i: be.stop_gradient(leaf) for i, leaf in leaves.items()})
