"""Gradient ascent on a fitness that noise has smoothed."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rlcore_backends import Array, Backend, adapter_of, trees

from .. import _checks
from .._array_ops import ArrayLike, cast_to, widened
from .._compile import fused
from .._parameters import Skip
from ._noise import Draws, draws_of, noise, noise_sums, perturbed
from ._parts import Generation, StateParts
from ._ranks import centered
from ._states import OpenESState
from ._steps import Leaf, add_noise_step, add_step
from ._strategy import Strategy, check_plain_number, check_population_size, check_scalar

_SMALLEST_FACTOR_TILE = 1 << 20  # entries of the factors that `tell` may hold at once


def _keyed_leaves(
    be: Backend, generation: Generation, rank: Any
) -> list[tuple[Leaf, Array, Array]]:
    """Return each leaf with its key, and a second key if its noise has two factors, or None."""
    count = len(generation.leaves)
    keys = generation.keys(be, 2 * count if rank else count)
    return [
        (leaf, keys[i], keys[count + i] if rank and leaf.mean.ndim == 2 else None)
        for i, leaf in enumerate(generation.leaves)
    ]


def _transposed_factors(
    be: Backend, matrix: Array, key_a: Array, key_b: Array, draws: Draws, rank: Any
) -> tuple[Array, Array]:
    """Return each member's ``A.T`` and ``B.T``. A mirrored pair differs in the sign of `A`."""
    (rows, columns), dtype = matrix.shape, widened(be, matrix.dtype)
    unsigned = Draws(draws.numbers, be.xp.abs(draws.signs), draws.batch)
    a = noise(be, key_a, draws, (rank, rows), dtype)
    return a, noise(be, key_b, unsigned, (rank, columns), dtype)


@fused
def _members(
    be: Backend, generation: Generation, index: Array, std: Array, *, size: int, rank: Any
) -> list[Array]:
    draws, members = draws_of(be, index, size, mirrored=True), []
    for (mean, *_), key_a, key_b in _keyed_leaves(be, generation, rank):
        if key_b is None:
            members.append(perturbed(be, key_a, draws, mean, std))
        else:
            a, b = _transposed_factors(be, mean, key_a, key_b, draws, rank)
            a = a.mT * cast_to(be, std / math.sqrt(rank), a.dtype)
            offsets = a * b if rank == 1 else be.matmul(a, b)
            members.append(cast_to(be, cast_to(be, mean, a.dtype) + offsets, mean.dtype))
    return members


@fused
def _factors(
    be: Backend, generation: Generation, index: Array, *, size: int, rank: Any
) -> list[Any]:
    draws = draws_of(be, index, size, mirrored=True)
    factors: list[Any] = []
    for (mean, *_), key_a, key_b in _keyed_leaves(be, generation, rank):
        if key_b is None:
            factors.append(noise(be, key_a, draws, mean.shape, mean.dtype))
        else:
            pair = _transposed_factors(be, mean, key_a, key_b, draws, rank)
            factors.append(tuple([cast_to(be, x.mT, mean.dtype) for x in pair]))
    return factors


def _pair_weights(be: Backend, fitness: Array, std: Array) -> Array:
    """Return the weight of each pair's noise in the gradient."""
    ranks = centered(be, fitness, dtype_name=be.dtype_name(std.dtype))
    return (ranks[0::2] - ranks[1::2]) / (fitness.shape[0] * std)


def _low_rank_sum(
    be: Backend, matrix: Array, key_a: Array, key_b: Array, weights: Array, rank: Any
) -> Array:
    """Return the sum of ``weight * A @ B.T / sqrt(rank)``, as one product for many pairs."""
    (rows, columns), pairs = matrix.shape, weights.shape[0]

    def add_pairs(total: Array, numbers: Array, weights: Array) -> Any:
        draws = draws_of(be, numbers, pairs)
        a, b = _transposed_factors(be, matrix, key_a, key_b, draws, rank)
        a = a * cast_to(be, weights / math.sqrt(rank), a.dtype)[:, None, None]
        product = be.layer_matmul(be.reshape(a, (-1, rows)).T, be.reshape(b, (-1, columns)))
        product += total  # in place, to save a copy of the matrix
        return product, ()

    tile = max(1, max(_SMALLEST_FACTOR_TILE, rows * columns // 4) // (rank * (rows + columns)))
    zeros = be.full(matrix.shape, 0, widened(be, matrix.dtype))
    return be.scan_tiles(add_pairs, zeros, be.arange(pairs), weights, size=tile)[0]


@fused
def _gradients(
    be: Backend, generation: Generation, fitness: Array, std: Array, *, rank: Any
) -> list[Array]:
    weights, gradients = _pair_weights(be, fitness, std), []
    for (mean, *_), key_a, key_b in _keyed_leaves(be, generation, rank):
        if key_b is None:
            own_weights = cast_to(be, weights, widened(be, mean.dtype))
            (total,) = noise_sums(be, key_a, own_weights, mean.shape)
        else:
            total = _low_rank_sum(be, mean, key_a, key_b, weights, rank)
        gradients.append(cast_to(be, total, mean.dtype))
    return gradients


@fused
def _gradient_step(
    be: Backend,
    generation: Generation,
    fitness: Array,
    std: Array,
    learning_rate: Array,
    *,
    rank: Any,
) -> list[Leaf]:
    weights = learning_rate * _pair_weights(be, fitness, std)
    return [
        add_noise_step(be, leaf, key_a, weights)
        if key_b is None
        else add_step(be, leaf, _low_rank_sum(be, leaf.mean, key_a, key_b, weights, rank))
        for leaf, key_a, key_b in _keyed_leaves(be, generation, rank)
    ]


@dataclasses.dataclass(frozen=True)
class OpenES(Strategy[OpenESState]):
    """The evolution strategy of Salimans et al. (2017), for networks of any size.

    With `z` standard normal, and opposite for members `2i` and `2i + 1`::

        member[i] = mean + std * z[i]
        gradient = sum(centered_ranks(fitness)[i] * z[i]) / (population_size * std)
        mean += learning_rate * gradient

    If all members tie, the mean stays where it is. The state holds none of the options, so
    ``dataclasses.replace(es, std=...)`` can anneal them between generations.

    Gradients: nothing carries gradient. The method `gradient` returns the estimate above.

    Parameters
    ----------
    population_size : int
        The number of members, `P`. It is even, and at least 2.
    std : float, default 0.1
        The standard deviation of the noise. It is positive, and may be traced.
    learning_rate : float, default 0.01
        At least 0. It may be traced.
    rank : int, default None
        If given, the noise of each leaf with two axes is ``A @ B.T / sqrt(rank)``, for standard
        normal `A` and `B` with this many columns (Sarkar et al. 2025). See `factors`. Asking and
        telling must use the same rank. With two different ones, the step follows noise that no
        member had, and no error is raised.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Examples
    --------
    >>> es = rlcore.evolution.OpenES(64, std=0.1, learning_rate=0.02)
    >>> state = es.init(np.zeros(3), rlcore.random.key(0))
    >>> for _ in range(200):
    ...     state = es.tell(state, -np.abs(es.ask(state) - [1, 2, 3]).sum(axis=1))
    >>> state.mean.round()
    array([1., 2., 3.])
    """

    _state_type = OpenESState

    population_size: int
    _: dataclasses.KW_ONLY
    std: ArrayLike = 0.1
    learning_rate: ArrayLike = 0.01
    rank: int | None = None
    skip: Skip = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_population_size(self.population_size) % 2:
            raise ValueError(
                "population_size must be even, since members come in mirrored pairs, "
                f"got {self.population_size}"
            )
        check_plain_number("learning_rate", self.learning_rate, positive=False)
        if self.rank is not None:
            object.__setattr__(self, "rank", _checks.count("rank", self.rank))

    def gradient(self, state: OpenESState, fitness: ArrayLike) -> Any:
        """Return the direction in which `tell` would move the mean, for an optimiser of your own.

        It points to higher fitness, so negate it for an optimiser that minimises. For new noise
        around the new weights, call `init` with them and a new key.

        Parameters
        ----------
        state : OpenESState
            The one that the population came from.
        fitness : array (P,)
            A score for each of the `P` members, as for `tell`. Higher is better.

        Returns
        -------
        gradient : tree of arrays
            A tree like ``state.mean``, with its dtypes. Arrays that do not evolve get zeros, so
            keep them out of an optimiser with weight decay. Other leaves get None.
        """
        parts = self._parts(state, fitness)
        be, fitness = parts.be, self._check_fitness(parts, fitness)
        std = check_scalar(be, "std", self.std, parts.dtype)
        gradients = _gradients(be, parts.generation, fitness, std, rank=self.rank)
        return parts.like_params(
            gradients, lambda x: None if adapter_of(x) is None else be.xp.zeros_like(be.asarray(x))
        )

    def factors(self, state: OpenESState, index: ArrayLike = None) -> Any:
        """Return the noise of a strategy with a `rank`, without multiplying any matrix out.

        A member's layer ``x @ W.T`` is ``x @ mean.T + std / sqrt(rank) * (x @ B) @ A.T``. So the
        whole population shares the one large product. Without a `rank`, this raises a ValueError.

        Parameters
        ----------
        state : OpenESState
            From `init` or `tell`.
        index : int or int array (K,), default None
            Which members, as for `member`. None means all `P`. Otherwise the leading axis below has
            length `K`, or is absent for a single integer.

        Returns
        -------
        noise : tree of arrays and pairs of arrays
            A tree like ``state.mean``, with its dtypes. A matrix of shape ``(m, n)`` has the pair
            `A` of shape ``(P, m, rank)`` and `B` of shape ``(P, n, rank)``. Any other leaf that
            evolves has its noise `z` of shape ``(P, ...)``, and the rest have None.

        Examples
        --------
        A linear layer's outputs for five inputs and all 64 members, with no member's matrix:

        >>> es = rlcore.evolution.OpenES(64, std=0.05, rank=1)
        >>> state = es.init({"w": np.ones((8, 4)), "b": np.zeros(8)}, rlcore.random.key(0))
        >>> mean, noise, x = state.mean, es.factors(state), np.ones((5, 4))
        >>> a, b = noise["w"]  # (64, 8, 1) and (64, 4, 1)
        >>> y = x @ mean["w"].T + mean["b"] + es.std * (x @ b @ a.mT + noise["b"][:, None])
        >>> member = es.member(state, 7)
        >>> np.allclose(y[7], x @ member["w"].T + member["b"])
        True
        """
        if self.rank is None:
            raise ValueError("rank must be given for the noise to have factors; pass rank=1")
        parts = self._parts(state, index)
        if isinstance(state.mean, Mapping) and hasattr(state.mean, "shape"):
            # A TensorDict cannot hold a pair, so its factors come in plain dicts.
            _, leaves, as_dicts = trees.flatten(state.mean, plain=True)
            parts = self._parts(state._replace(mean=as_dicts(leaves)), index)
        index = None if index is None else self._check_index(parts, index)
        size = self._num_members(parts)
        factors = _factors(parts.be, parts.generation, index, size=size, rank=self.rank)
        return parts.like_params(factors, lambda _: None)

    def _parts(self, state: OpenESState, *others: Any) -> StateParts:
        return super()._parts(state, *others, self.std, self.learning_rate)

    def _initial_state(self, parts: StateParts) -> OpenESState:
        return parts.state

    def _members(self, parts: StateParts, index: Array) -> list[Array]:
        std, size = check_scalar(parts.be, "std", self.std, parts.dtype), self._num_members(parts)
        return _members(parts.be, parts.generation, index, std, size=size, rank=self.rank)

    def _next_state(self, parts: StateParts, fitness: Array) -> OpenESState:
        be, dtype = parts.be, parts.dtype
        std = check_scalar(be, "std", self.std, dtype)
        rate = check_scalar(be, "learning_rate", self.learning_rate, dtype, positive=False)
        return parts.next_state(
            _gradient_step(be, parts.generation, fitness, std, rate, rank=self.rank)
        )
