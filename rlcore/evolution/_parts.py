"""Checking a strategy's state, taking it apart, and putting results back into trees."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape, adapter_of, trees
from rlcore_kernels.shared import WORDS

from .. import _checks
from .._array_ops import broadcast_all, widened
from .._keys import draw
from .._parameters import Parameters, dotted
from ._states import DiagonalState
from ._steps import Leaf


class Generation(NamedTuple):
    """The arrays of a state from which all strategies make their members.

    Attributes
    ----------
    leaves
        The leaves that evolve, sorted by path, because frameworks disagree on the order of a dict.
    key, number
        The state's `key` and `generation`.
    """

    leaves: list[Leaf]
    key: Array
    number: Array

    def keys(self, be: Backend, count: int) -> list[Array]:
        """Return `count` keys for this generation: ``fold_in(key, number * count + i)``."""
        key = be.xp.astype(self.key, be.xp.uint32)
        keys = draw(be, key, self.number * count, shape=(count,), form=WORDS)
        return [keys[i, :] for i in range(count)]

    def keyed_leaves(self, be: Backend) -> list[tuple[Leaf, Array]]:
        """Return each leaf with the key of its noise."""
        return list(zip(self.leaves, self.keys(be, len(self.leaves)), strict=True))


def as_leaf(be: Backend, name: str, x: Any) -> Array:
    """Return an array on `be`, without gradient. It keeps its dtype, even NumPy's bfloat16."""
    holder = adapter_of(x)
    if holder is None or _checks.kind(holder, x) != "float":
        raise TypeError(f"{name} must be a float array, got {x!r:.40}")
    return be.stop_gradient(_checks.array(be, name, x, be.dtype(holder.dtype_name(x.dtype))))


def _as_int32(be: Backend, name: str, x: Any, shape: Shape) -> Array:
    return be.asarray(_checks.has_shape(name, _checks.integers(be, name, x), shape), be.xp.int32)


class StateParts:
    """A state, checked and taken apart. The keys of its `residual` say which leaves evolve.

    Attributes
    ----------
    state
        The state as it was given.
    be
        The backend of the state and of the call's other arguments.
    generation
        The state's arrays, on that backend.
    """

    def __init__(self, state: Any, *others: Any) -> None:
        self.state, self._paths = state, sorted(state.residual)
        self._mean = Parameters("state.mean", state.mean)
        self.be = be = self._mean.backend(state.key, *others)
        key = _as_int32(be, "state.key", state.key, (2,))
        number = _as_int32(be, "state.generation", state.generation, ())
        paths = self._mean.paths
        self._indices = self._of_evolving("state.mean", paths, range(len(paths)))
        means = [as_leaf(be, self._mean.describe(i), self._mean.leaves[i]) for i in self._indices]
        residuals = [
            self.shaped_like(mean, f"state.residual[{path!r}]", state.residual[path])
            if mean.dtype != widened(be, mean.dtype)
            else None
            for mean, path in zip(means, self._paths, strict=True)
        ]
        stds = [None] * len(means)
        if isinstance(state, DiagonalState):
            pairs = zip(means, self.by_leaf("state.std", state.std), strict=True)
            stds = [self.shaped_like(mean, "state.std", std) for mean, std in pairs]
        leaves = [Leaf(*arrays) for arrays in zip(means, residuals, stds, strict=True)]
        self.generation = Generation(leaves, key, number)

    def _of_evolving(self, name: str, paths: Sequence[str], values: Iterable[Any]) -> list[Any]:
        """Return the `values` of the leaves that evolve, given all of a tree's paths and values."""
        value_of = dict(zip(paths, values, strict=True))
        if missing := [path for path in self._paths if path not in value_of]:
            raise ValueError(f"{name} must be a tree like params, but lacks {missing[:4]}")
        return [value_of[path] for path in self._paths]

    def by_leaf(self, name: str, tree: Any) -> list[Any]:
        """Return a value for each leaf that evolves, given a tree like params or one for all."""
        paths, values, _ = trees.flatten(tree, _checks.is_list_of_numbers)
        if paths == [()]:
            return values * len(self._paths)
        return self._of_evolving(name, [dotted(path) for path in paths], values)

    def shaped_like(self, mean: Array, name: str, x: Any) -> Array:
        """Return a scalar or an array in the shape and the working dtype of `mean`."""
        x = _checks.array(self.be, name, x, widened(self.be, mean.dtype))
        x = _checks.scalar_or_shape(name, self.be.stop_gradient(x), mean.shape)
        with self.be.scope():
            return broadcast_all(self.be, mean.shape, x)[0]

    @property
    def num_weights(self) -> int:
        return sum([math.prod(leaf.mean.shape) for leaf in self.generation.leaves])

    @property
    def dtype(self) -> Any:
        """The dtype of arrays that serve all leaves: float64 if any leaf is, else float32."""
        return _checks.working_dtype(self.be, *[leaf.mean for leaf in self.generation.leaves])

    def like_params(self, values: Sequence[Any], other: Callable[[Any], Any]) -> Any:
        """Return a tree with `values` for the leaves that evolve, and ``other(x)`` for the rest."""
        given = dict(zip(self._indices, values, strict=True))
        with self.be.scope():
            rest = {i: other(x) for i, x in enumerate(self._mean.leaves) if i not in given}
        return self._mean.replace(given | rest)

    def population(self, members: Sequence[Array], batch: Shape) -> Any:
        """Return a tree of `members`. The other arrays get the same leading axes, but no copy."""

        def repeated(x: Any) -> Any:
            if not batch or adapter_of(x) is None:
                return x
            return self.be.xp.broadcast_to(self.be.asarray(x), (*batch, *x.shape))

        return self.like_params(members, repeated)

    def std_tree(self, stds: Sequence[Array]) -> Any:
        """Return `DiagonalState.std`, given the standard deviations of the leaves that evolve."""

        def zero(x: Any) -> Any:
            return x if adapter_of(x) is None else self.be.full((), 0, self.be.xp.float32)

        return self.like_params([self.be.asarray(std) for std in stds], zero)

    def next_state(self, leaves: Sequence[Leaf], **fields: Array) -> Any:
        """Return the state of the next generation, with these leaves and other fields."""
        be, (means, residuals, stds) = self.be, zip(*leaves, strict=True)
        if isinstance(self.state, DiagonalState):
            fields["std"] = self.std_tree(stds)
        changed = {path: x for path, x in zip(self._paths, residuals, strict=True) if x is not None}
        with be.scope():
            generation = be.asarray(self.generation.number + 1)
        return type(self.state)(
            mean=self._mean.replace(dict(zip(self._indices, means, strict=True))),
            residual={**self.state.residual, **changed},
            key=self.generation.key,
            generation=generation,
            **fields,
        )
