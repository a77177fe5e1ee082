"""Choosing members by fitness."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayT, cast_to, select
from .._compile import fused
from .._keys import below, single_key


def read_fitness(be: Backend, fitness: Any) -> Array:
    """Return floats or signed integers on `be` that have the order and the ties of `fitness`."""
    holder, values = _checks.array_without_moving(be, "fitness", fitness)
    name = holder.dtype_name(_checks.classes("fitness", values).dtype)
    if holder is not be:  # ranks lose nothing on a device without float64 or int64
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        return be.asarray(np.where(np.isnan(values), -1, ranks), be.index)
    if name in ("int32", "int64"):
        return values  # large integers would tie as floats
    if name in ("uint32", "uint64"):  # flipping the top bit keeps their order as signed integers
        signed = be.dtype(name.removeprefix("u"))
        with be.scope():
            return be.xp.astype(values, signed) ^ be.xp.iinfo(signed).min
    return be.stop_gradient(*_checks.floats(be, fitness=values))


def _scores(be: Backend, fitness: Array) -> tuple[Array, Array]:
    """Return the fitness with -inf for NaN, and 1 where it was a number and else 0."""
    numbers = fitness == fitness
    scores = (
        be.xp.where(numbers, fitness, -math.inf)
        if _checks.kind(be, fitness) == "float"
        else fitness
    )
    return scores, be.xp.astype(numbers, be.xp.int32)


@fused
def _ranking(be: Backend, fitness: Array) -> Array:
    xp, (scores, numbers) = be.xp, _scores(be, fitness)
    # The lowest integer has no negative, but every integer has a complement.
    reversed_scores = -scores if _checks.kind(be, scores) == "float" else ~scores
    order = xp.argsort(reversed_scores, axis=-1, stable=True)
    last = xp.argsort(-be.take_along(numbers, order, axis=-1), axis=-1, stable=True)
    return be.take_along(order, last, axis=-1)


def elite_select(fitness: ArrayT, n: int) -> ArrayT:
    """Return the indices of the `n` fittest along the last axis, best first. Ties keep their order.

    Examples
    --------
    >>> rlcore.evolution.elite_select([1.0, np.nan, 3.0, -np.inf], 3)
    array([2, 0, 3])
    """
    be = resolve(fitness)
    values = read_fitness(be, fitness)
    if (n := _checks.count("n", n, 0)) > values.shape[-1]:
        raise ValueError(f"n must be at most the {values.shape[-1]} members, got {n}")
    return _ranking(be, values)[..., :n]


@fused
def _tournaments(be: Backend, key: Array, fitness: Array, *, n: int, size: int) -> Array:
    xp, (*batch, members) = be.xp, fitness.shape
    entrants = cast_to(
        be, below(be, key, be.full((), members, xp.int32), (*batch, n * size)), be.index
    )
    drawn = xp.reshape(be.take_along(fitness, entrants, axis=-1), (*batch, n, size))
    scores, numbers = _scores(be, drawn)
    best = xp.where(scores == xp.max(scores, axis=-1, keepdims=True), numbers, -1)
    return select(be, xp.reshape(entrants, drawn.shape), xp.argmax(best, axis=-1))


def tournament_select(fitness: ArrayT, rng: Any, n: int, *, tournament_size: int = 3) -> ArrayT:
    """Return the winners of `n` tournaments, each among members drawn with replacement.

    `fitness` has members on its last axis. Members of equal fitness win equally often.

    Examples
    --------
    >>> rlcore.evolution.tournament_select([0.0, 9.0], rlcore.random.key(0), 3, tournament_size=20)
    array([1, 1, 1])
    """
    be, n = resolve(fitness, rng), _checks.count("n", n, 0)
    values, size = read_fitness(be, fitness), _checks.count("tournament_size", tournament_size)
    return _tournaments(be, single_key(be, rng), values, n=n, size=size)
