"""What all evolution strategies share."""

import abc
import math
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from rlcore_backends import Array, Backend, DType, adapter_of, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, widened
from .._keys import single_key
from .._parameters import Parameters, Skip, check_skip
from ._parts import StateParts, as_leaf
from ._selection import check_population_fitness
from ._states import OpenESState

StateT = TypeVar("StateT")

_MAX_COUNT = (1 << 31) - 1  # members and the entries of a leaf are numbered in int32
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_population_size(size: Any) -> int:
    if (size := _checks.count("population_size", size, 2)) > _MAX_COUNT:
        raise ValueError(f"population_size must be below 2**31, got {size}")
    return size


def check_scalar(be: Backend, name: str, value: Any, dtype: DType, positive: bool = True) -> Array:
    """Return a finite hyperparameter, which may be traced, as a scalar array."""
    return be.stop_gradient(
        _checks.setting(be, name, value, dtype, 0, _FLOAT32_MAX, positive=positive)
    )


def check_plain_number(name: str, value: Any, positive: bool = True) -> None:
    """Check a hyperparameter as soon as it is given. Arrays are checked when they are used."""
    if value is None or (adapter_of(value) is None and trees.open_node(value) is None):
        _checks.number(name, value, 0, _FLOAT32_MAX, positive=positive)


def initial_stds(parts: StateParts, std: Any) -> list[Array]:
    """Return the standard deviations of each leaf's weights, in its shape."""
    be, stds = parts.be, []
    for (mean, *_), x in zip(parts.generation.leaves, parts.by_leaf("std", std), strict=True):
        dtype = widened(be, mean.dtype)
        x = _checks.setting(be, "std", x, dtype, 0, _FLOAT32_MAX, positive=True, shape=None)
        x = parts.shaped_like(mean, "std", x)
        with be.scope():
            stds.append(x + be.full(tuple(mean.shape), 0, dtype))  # a contiguous copy
    return stds


class Strategy(abc.ABC, Generic[StateT]):
    """The interface of `OpenES`, `SNES`, `CEM` and `CMAES`, which maximise a fitness.

    `init` makes a state. In each generation, `ask` gives `P` members, you score them, and `tell`
    gives the next state. ``state.mean`` is the result of the search.

    A strategy holds only options. All that changes is in the state, an immutable tree of arrays.
    A member's noise is a function of the state's key, the generation, the member and the leaf, so
    processes with equal states have the same population. They agree bit for bit on the same library
    and kind of device, whatever their number of threads, and otherwise to rounding. With a `rank`
    or a full covariance, their matrix products must also round alike.

    Gradients: nothing carries gradient.

    Examples
    --------
    One loop serves every strategy:

    >>> def search(es: rlcore.evolution.Strategy):
    ...     state = es.init(np.zeros(2), rlcore.random.key(0))
    ...     for _ in range(100):
    ...         state = es.tell(state, -np.abs(es.ask(state) - [1, 2]).sum(axis=1))
    ...     return state.mean.round(2)
    >>> search(rlcore.evolution.SNES(16)), search(rlcore.evolution.CMAES())
    (array([1., 2.]), array([1., 2.]))

    In JAX, the whole search can be one `scan`:

    >>> import jax
    >>> es = rlcore.evolution.SNES(16)
    >>> def generation(state, _):
    ...     return es.tell(state, -abs(es.ask(state) - 1).sum(axis=1)), None
    >>> first = es.init(jax.numpy.zeros(2), jax.random.key(0))
    >>> jax.lax.scan(generation, first, length=100)[0].mean.round(2).tolist()
    [1.0, 1.0]
    """

    _state_type: ClassVar[type]

    population_size: Any
    std: ArrayLike
    skip: Skip

    def __post_init__(self) -> None:
        check_plain_number("std", self.std)
        object.__setattr__(self, "skip", check_skip(self.skip))

    def init(self, params: Any, rng: Any) -> StateT:
        """Return the state of the first generation.

        Parameters
        ----------
        params : tree of arrays
            The first mean: an array, or a tree such as ``dict(module.named_parameters())``. Float
            leaves evolve unless the strategy's `skip` names them, whatever their `requires_grad`.
            They are copied, and each must have under ``2**31`` entries. The state shares the other
            leaves with `params`. Half precision is kept, but steps are summed in float32, so small
            ones add up. Members are rounded, though: in bfloat16, a `std` below about 1/256 of a
            weight seldom changes it.
        rng : key or generator
            All noise of the run comes from it.

        Returns
        -------
        state : OpenESState, DiagonalState or CMAESState
            Its `mean` is a tree like `params`, with the same dtypes.
        """
        if _checks.is_list_of_numbers(params):
            (params,) = _checks.floats(resolve(rng), params=params)
        tree = Parameters("params", params)
        be = tree.backend(rng, self.std)
        evolving = _evolving_indices(tree, self.skip)
        tree.warn_of_tied_weights(evolving)
        key = single_key(be, rng)
        means = {i: as_leaf(be, tree.describe(i), tree.leaves[i]) for i in evolving}
        with be.scope():
            # An optimiser may later change the arguments in place.
            means = {i: be.xp.astype(x, x.dtype, copy=True) for i, x in means.items()}
            key = be.xp.astype(key, be.xp.int32)
        shared = {i: be.stop_gradient(tree.leaves[i]) for i in tree.array_indices}
        residual = {tree.paths[i]: _zero_residual(be, x) for i, x in means.items()}
        generation = be.full((), 0, be.xp.int32)
        state = OpenESState(tree.replace(shared | means), residual, key, generation)
        return self._initial_state(StateParts(state, self.std))

    def num_members(self, state: StateT) -> int:
        """Return the number of members in each generation.

        Parameters
        ----------
        state : OpenESState, DiagonalState or CMAESState
            From this strategy's `init` or `tell`.

        Returns
        -------
        size : int
            The `population_size`, or if that is None the default for this number of weights.
        """
        return self._num_members(self._parts(state))

    def ask(self, state: StateT) -> Any:
        """Return this generation's population. Asking again gives the same one.

        This takes `P` times the memory of the weights. For a large network, use `member`.

        Parameters
        ----------
        state : OpenESState, DiagonalState or CMAESState
            From this strategy's `init` or `tell`.

        Returns
        -------
        population : tree of arrays (P, ...)
            A tree like ``state.mean``, with a leading axis of `P` members. Arrays that do not
            evolve are broadcast, not copied.
        """
        parts = self._parts(state)
        return parts.population(self._members(parts, None), (self._num_members(parts),))

    def member(self, state: StateT, index: ArrayLike) -> Any:
        """Return ``get_member(ask(state), index)`` without making the other members.

        Only a `CMAES` with a full covariance makes them all, so ask it for many members at once.

        Parameters
        ----------
        state : OpenESState, DiagonalState or CMAESState
            From this strategy's `init` or `tell`.
        index : int or int array (K,)
            In ``[0, P)``, for `P` members. One that is out of range raises a ValueError, or makes
            the evolving leaves NaN if it is traced or on a GPU.

        Returns
        -------
        member : tree of arrays (...) or (K, ...)
            A tree like ``state.mean``, or for a vector the population of those `K` members.
        """
        parts = self._parts(state, index)
        index = self._check_index(parts, index)
        return parts.population(self._members(parts, index), tuple(index.shape))

    def tell(self, state: StateT, fitness: ArrayLike) -> StateT:
        """Move the mean towards the fitter members, and return the state of the next generation.

        The members are not passed back: their noise is drawn again from the state. So the state and
        the strategy's options must be those that `ask` or `member` had, which cannot be checked.

        Whatever the population's size, a large network takes from one to about three float32 copies
        of its weights here, the new state included. `CMAES` takes about twelve with
        ``diagonal=True``, and otherwise a few copies of the covariance.

        Parameters
        ----------
        state : OpenESState, DiagonalState or CMAESState
            The one that the population came from. It is not changed.
        fitness : array (P,)
            A score for each of the `P` members, in their order, or a list of `P` scalars. Higher is
            better, and only the ranking counts. NaN ranks last, below -inf. Members that tie share
            the mean of their ranks' weights.

        Returns
        -------
        state : OpenESState, DiagonalState or CMAESState
            The next generation's.
        """
        parts = self._parts(state, fitness)
        return self._next_state(parts, self._check_fitness(parts, fitness))

    def _parts(self, state: StateT, *others: Any) -> StateParts:
        if not isinstance(state, self._state_type):
            raise TypeError(
                f"state must be the {self._state_type.__name__} that init or tell returned, "
                f"got a {type(state).__name__}"
            )
        return StateParts(state, *others)

    def _check_index(self, parts: StateParts, index: ArrayLike) -> Array:
        return _checks.indices(parts.be, "index", index, self._num_members(parts))

    def _check_fitness(self, parts: StateParts, fitness: ArrayLike) -> Array:
        return check_population_fitness(parts.be, fitness, self._num_members(parts))

    def _num_members(self, parts: StateParts) -> int:
        return int(self.population_size)

    @abc.abstractmethod
    def _initial_state(self, parts: StateParts) -> StateT:
        """Add the strategy's own fields to those that all states have."""

    @abc.abstractmethod
    def _members(self, parts: StateParts, index: Array) -> list[Array]:
        """Return the evolving leaves of the members at `index`, or of all if that is None."""

    @abc.abstractmethod
    def _next_state(self, parts: StateParts, fitness: Array) -> StateT: ...


def _evolving_indices(tree: Parameters, skip: Skip) -> list[int]:
    indices = list(tree.random_streams(skip, member_axes=0))
    if not indices:
        raise ValueError(
            "params must have a float array that is neither skipped nor empty; "
            f"its first paths are {tree.paths[:4]}"
        )
    for i in indices:
        if math.prod(tree.leaves[i].shape) > _MAX_COUNT:
            raise ValueError(f"{tree.describe(i)} must have under 2**31 entries; split it")
    if len(set(tree.paths)) < len(tree.paths):
        twice = next(path for path in tree.paths if tree.paths.count(path) > 1)
        raise ValueError(f"params must have one leaf for each dotted path, got two for {twice!r}")
    return indices


def _zero_residual(be: Backend, mean: Array) -> Array:
    """Return zeros in the shape of a `mean` in half precision, and a scalar 0 for any other."""
    dtype = widened(be, mean.dtype)
    return be.full(() if dtype == mean.dtype else tuple(mean.shape), 0, dtype)
