"""Choosing members by fitness."""

from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayT, cast_to, select
from .._compile import fused
from .._keys import below, single_key
from .._primitives.ranks import best_first, split_nan


def check_fitness(be: Backend, fitness: Any) -> Array:
    """Return floats or signed integers on `be` that have the order and the ties of `fitness`."""
    holder, values = _checks.array_without_moving(be, "fitness", fitness)
    name = holder.dtype_name(_checks.classes("fitness", values).dtype)
    if holder is not be:  # send ranks instead of values: the device may lack float64 and int64
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        return be.asarray(np.where(np.isnan(values), -1, ranks), be.index)
    if name in ("int32", "int64"):
        return values  # large integers would tie as floats
    if name in ("uint32", "uint64"):  # flipping the top bit keeps their order as signed integers
        signed = be.dtype(name.removeprefix("u"))
        with be.scope():
            return be.xp.astype(values, signed) ^ be.xp.iinfo(signed).min
    return be.stop_gradient(*_checks.floats(be, fitness=values))


def check_population_fitness(be: Backend, fitness: Any, size: int) -> Array:
    """Like `check_fitness`, for the `size` members of one population."""
    if type(fitness) is list and fitness and all(be.owns(x) and x.ndim == 0 for x in fitness):
        with be.scope():  # members scored one by one give scalars, on a GPU or with gradient
            fitness = be.xp.stack(be.stop_gradients(*fitness))
    _, values = _checks.array_without_moving(be, "fitness", fitness)
    _checks.has_shape("fitness", values, (size,), ", one for each member")
    return check_fitness(be, values)


_best_first = fused(best_first)


def elite_select(fitness: ArrayT, n: int) -> ArrayT:
    """Return the indices of the `n` fittest members, best first. Ties keep their order.

    Parameters
    ----------
    fitness : array (..., P)
        A score for each of `P` members. Higher is better, and NaN ranks last, below -inf.
    n : int
        How many to select: from 0 to `P`.

    Returns
    -------
    indices : int array (..., n)
        They can be passed to `get_member`.

    Examples
    --------
    >>> rlcore.evolution.elite_select([1.0, np.nan, 3.0, -np.inf], 3)
    array([2, 0, 3])
    """
    be = resolve(fitness)
    values = check_fitness(be, fitness)
    if (n := _checks.count("n", n, 0)) > values.shape[-1]:
        raise ValueError(f"n must be at most the {values.shape[-1]} members, got {n}")
    return _best_first(be, values)[..., :n]


@fused
def _tournaments(be: Backend, key: Array, fitness: Array, *, n: int, size: int) -> Array:
    xp = be.xp
    *batch, members = fitness.shape
    entrants = below(be, key, be.full((), members, xp.int32), (*batch, n * size))
    entrants = cast_to(be, entrants, be.index)
    scores = xp.reshape(be.take_along(fitness, entrants, axis=-1), (*batch, n, size))
    scores, is_number = split_nan(be, scores)
    best = xp.where(scores == xp.max(scores, axis=-1, keepdims=True), is_number, -1)
    return select(be, xp.reshape(entrants, scores.shape), xp.argmax(best, axis=-1))


def tournament_select(fitness: ArrayT, rng: Any, n: int, *, tournament_size: int = 3) -> ArrayT:
    """Return the winners of `n` tournaments, each among members drawn with replacement.

    The fittest entrant wins, and equals win equally often. Without ties, the member of rank `k` out
    of `P`, where the worst has rank 1, wins with probability::

        (k / P) ** tournament_size - ((k - 1) / P) ** tournament_size

    Parameters
    ----------
    fitness : array (..., P)
        A score for each of `P` members. Higher is better, and NaN ranks last, below -inf.
    rng : key or generator
        A single one, even if `fitness` has leading axes.
    n : int
        The number of tournaments. It may exceed `P`.
    tournament_size : int, default 3
        The number of entrants in each. A larger one favours the best more, and 1 ignores fitness.

    Returns
    -------
    indices : int array (..., n)
        A member may win many times. They can be passed to `get_member`.

    Examples
    --------
    The better of two members wins three in four tournaments of two:

    >>> key = rlcore.random.key(0)
    >>> winners = rlcore.evolution.tournament_select([0.0, 9.0], key, 10_000, tournament_size=2)
    >>> round(float(winners.mean()), 2)
    0.75
    """
    be = resolve(fitness, rng)
    n = _checks.count("n", n, 0)
    values = check_fitness(be, fitness)
    size = _checks.count("tournament_size", tournament_size)
    return _tournaments(be, single_key(be, rng), values, n=n, size=size)
