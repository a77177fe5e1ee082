"""One step of a genetic algorithm: elitism, selection, crossover and mutation."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlcore_kernels.shared import WORDS

from .. import _checks
from .._array_ops import ArrayLike
from .._keys import draw, single_key
from .._parameters import Parameters, TreeT
from ..mutation import erl_mutate
from ._population import overwrite_members, take_members
from ._selection import check_population_fitness, elite_select, tournament_select


def _first_children(result: Any) -> Any:
    """Return the first of the two populations that a crossover must give."""
    # A single population may be a dict of two layers, which would unpack into their names.
    pair = tuple(result) if isinstance(result, Iterable) and not isinstance(result, Mapping) else ()
    if len(pair) != 2:
        raise TypeError(f"crossover must return a pair of populations, got {result!r:.60}")
    return pair[0]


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
    """Return the next population of a genetic algorithm.

    The `num_elites` fittest members stay where they are, untouched. Every other place gets the
    winner of a tournament, crossed with another winner and then mutated.

    Gradients: the result carries none, to `population` or to `actor`.

    Parameters
    ----------
    population : tree of arrays (P, ...)
        The parameters of `P` members, as from `stack`.
    fitness : array (P,)
        Or a list of `P` scalars. Higher is better, and NaN ranks last, below -inf.
    rng : key or generator
        A single one, from which selection, crossover and mutation get their keys.
    num_elites : int, default 1
        How many members survive unchanged: at most `P`, or ``P - 1`` with an `actor`.
    tournament_size : int, default 3
        How many members compete to be each parent. A larger one favours the best more.
    crossover : callable, default None
        Such as `uniform_crossover`, or ``functools.partial(erl_crossover, unit_axis=0)``. It is
        called as ``(first, second, keys)``, with two populations and a key for each member. It must
        return two populations, of which the first is kept. None means no crossover.
    mutation : callable, default erl_mutate
        Such as `mutation.gaussian_mutate` or a `mutation.ERLMutation`. It is called as
        ``(population, keys)``, and must return a population. None means no mutation.
    actor : tree of arrays (...), default None
        A member, such as one trained by gradients, that takes the weakest one's place unchanged.

    Returns
    -------
    population : tree of arrays (P, ...)
        A tree like the one given, with its dtypes.

    Examples
    --------
    >>> population, rng = np.zeros((32, 2)), rlcore.random.Generator(0)
    >>> for _ in range(100):
    ...     fitness = -np.abs(population - [1, 2]).sum(axis=1)
    ...     population = rlcore.evolution.next_generation(
    ...         population, fitness, rng, mutation=rlcore.mutation.gaussian_mutate
    ...     )
    >>> population[fitness.argmax()].round(1)  # the elite has kept its place
    array([1., 2.])
    """
    tree = Parameters("population", population)
    actor_tree = None if actor is None else Parameters("actor", actor)
    be = tree.backend(fitness, rng, *(actor_tree.leaves if actor_tree else ()))
    size = tree.population_size()
    fitness = check_population_fitness(be, fitness, size)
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
        children = _first_children(crossover(children, partners, crossover_keys))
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
