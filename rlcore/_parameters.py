"""Trees of parameters: their leaves, dotted paths, and which leaves evolution may change."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from rlcore_backends import Array, Backend, adapter_of, resolve, trees
from rlcore_kernels.shared import WORDS

from . import _checks
from ._keys import as_keys, draw

TreeT = TypeVar("TreeT")
Skip = Callable[[str], bool] | str | Iterable[str] | None

_SKIPPED_BY_DEFAULT = ("LayerNorm", "running_mean", "running_var", "batch_stats")


def dotted(path: trees.Path) -> str:
    return ".".join([str(key) for key in path])


class Parameters:
    """A flattened tree, whose leaves are referred to by their index.

    `member_axes`, wherever it appears, is 1 for a population and 0 for a single member.

    Attributes
    ----------
    name
        The argument that the tree came in, for error messages.
    leaves, paths
        Every leaf, and its dotted path.
    array_indices
        The indices of the leaves that are arrays.
    """

    def __init__(self, name: str, tree: Any) -> None:
        self.name = name
        paths, self.leaves, self._rebuild = trees.flatten(tree, is_leaf=lambda x: x is None)
        self.paths = [dotted(path) for path in paths]
        self.array_indices = [i for i, x in enumerate(self.leaves) if adapter_of(x) is not None]
        if not self.array_indices:
            raise TypeError(
                f"{name} must be a tree with arrays in it, got a {type(tree).__name__} with none; "
                "for a Torch module, pass dict(module.named_parameters()) or its state_dict()"
            )

    def replace(self, changed: Mapping[int, Any]) -> Any:
        """Return the tree with some of its leaves replaced."""
        return self._rebuild([changed.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def describe(self, i: int) -> str:
        return f"{self.name}'s leaf {self.paths[i]!r}" if self.paths[i] else self.name

    def stacked_indices(self) -> list[int]:
        """Return the indices of the arrays with a member axis. All members share the scalars."""
        return [i for i in self.array_indices if self.leaves[i].ndim]

    def population_size(self) -> int:
        """Return the number of members, after checking that all leaves agree on it."""
        stacked = self.stacked_indices()
        if not stacked:
            raise ValueError(f"{self.name} must have a leading member axis; use evolution.stack")
        first, size = stacked[0], self.leaves[stacked[0]].shape[0]
        for i in stacked:
            if self.leaves[i].shape[0] != size:
                raise ValueError(
                    f"{self.describe(i)} must have {size} members like {self.paths[first]!r}, "
                    f"got shape {tuple(self.leaves[i].shape)}"
                )
        return size

    def matching_leaves(
        self, other: "Parameters", indices: Iterable[int], member_axes: int = 0
    ) -> dict[int, Any]:
        """Return the leaves of `other` at the paths of our `indices`.

        They must have the shapes of our leaves, without the first `member_axes` axes.
        """
        if sorted(self.paths) != sorted(other.paths):
            odd = sorted(set(self.paths) ^ set(other.paths))
            raise ValueError(
                f"{other.name} must have the paths of {self.name}, but differs in {odd}"
            )
        index_in_other = dict(zip(self._sorted_by_path(), other._sorted_by_path(), strict=True))
        matches = {}
        for i in indices:
            shape = tuple(self.leaves[i].shape[member_axes:])
            leaf = matches[i] = other.leaves[index_in_other[i]]
            if adapter_of(leaf) is None or tuple(leaf.shape) != shape:
                found = tuple(leaf.shape) if adapter_of(leaf) else type(leaf).__name__
                raise ValueError(
                    f"{other.describe(index_in_other[i])} must have shape {shape}, got {found}"
                )
        return matches

    def _sorted_by_path(self) -> list[int]:
        return [i for _, i in sorted((path, i) for i, path in enumerate(self.paths))]

    def random_streams(self, skip: Skip, member_axes: int) -> dict[int, int]:
        """Map the index of each leaf that may evolve to the number of its random stream.

        Those are the float leaves that are neither skipped nor empty. All float leaves are
        numbered, so skipping one does not change the others' draws. They are numbered in the order
        of their paths, because frameworks disagree on the order of a dict.
        """
        is_skipped = self._skip_predicate(skip)
        floats = [
            i
            for i in self._sorted_by_path()
            if _is_float_array(self.leaves[i]) and self.leaves[i].ndim >= member_axes
        ]
        return {
            i: stream
            for stream, i in enumerate(floats)
            if 0 not in self.leaves[i].shape and not is_skipped(self.paths[i])
        }

    def _skip_predicate(self, skip: Skip) -> Callable[[str], bool]:
        if skip is None:
            return lambda path: any(word in path for word in _SKIPPED_BY_DEFAULT)
        if callable(skip):
            return skip
        prefixes = _check_prefixes(skip)
        for prefix in prefixes:
            if not any(is_under(path, prefix) for path in self.paths):
                raise ValueError(
                    f"skip must name parts of {self.name}, got {prefix!r}, which starts no path; "
                    f"the first paths are {self.paths[:4]}"
                )
        return lambda path: any(is_under(path, prefix) for prefix in prefixes)

    def warn_of_tied_weights(self, indices: Iterable[int], stacklevel: int = 3) -> None:
        """Warn if two of these float leaves share memory, since the result will untie them."""
        first_by_storage: dict[int, int] = {}
        for i in indices:
            be = adapter_of(self.leaves[i])
            if be is None or (storage := be.tied_storage(self.leaves[i])) is None:
                continue
            if _checks.kind(be, self.leaves[i]) != "float":
                continue
            if (first := first_by_storage.setdefault(storage, i)) != i:
                warnings.warn(
                    f"{self.describe(i)} shares its storage with {self.paths[first]!r}, but the "
                    "two will change separately. To keep them tied, take the tree from "
                    "named_parameters(), which names each tensor once, not from state_dict().",
                    stacklevel=stacklevel,
                )
                return

    def backend(self, *others: Any) -> Backend:
        return resolve(*self.leaves, *others)

    def member_keys(self, be: Backend, rng: Any, population: bool = False) -> tuple[Array, int]:
        """Return one key per member, and `member_axes`. A batch of keys implies a population."""
        keys = as_keys(be, rng)
        if keys.ndim == 1 and not population:
            return keys[None, :], 0
        size = self.population_size()
        if keys.ndim == 1:
            return draw(be, keys, shape=(size,), form=WORDS), 1
        if tuple(keys.shape) != (size, 2):
            raise ValueError(
                f"rng must be one key, or one for each of the {size} members of {self.name}, "
                f"got a batch of {tuple(keys.shape[:-1])}"
            )
        return keys, 1


def _is_float_array(leaf: Any) -> bool:
    be = adapter_of(leaf)
    return be is not None and _checks.kind(be, leaf) == "float"


def _check_prefixes(skip: Any) -> tuple[str, ...]:
    """Return a `skip` that is not a predicate as a tuple of path prefixes."""
    prefixes = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    # Iterating over a dict gives its keys, so {"bias": False} would wrongly skip the bias.
    values = skip.values() if isinstance(skip, Mapping) else ()
    switched_off = any(isinstance(x, int | np.bool_) and not x for x in values)
    if switched_off or not all(isinstance(prefix, str) for prefix in prefixes):
        raise TypeError(f"skip must be a predicate on paths, or path prefixes, got {skip!r:.60}")
    return prefixes


def check_skip(skip: Skip) -> Skip:
    """Return a `skip` that is safe to store: an iterator of prefixes becomes a tuple."""
    return skip if skip is None or callable(skip) else _check_prefixes(skip)


def is_under(path: str, prefix: str) -> bool:
    """Say whether `path` starts with `prefix` in whole names: layer 1 does not match layer 10."""
    return f"{path}.".startswith(prefix.removesuffix(".") + ".")
