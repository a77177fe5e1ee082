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


class Parameters:
    """A flattened tree."""

    def __init__(self, name: str, tree: Any) -> None:
        self.name = name
        paths, self.leaves, self._rebuild = trees.flatten(tree, is_leaf=lambda x: x is None)
        self.paths = [".".join([str(key) for key in path]) for path in paths]
        self.arrays = [i for i, leaf in enumerate(self.leaves) if adapter_of(leaf) is not None]
        if not self.arrays:
            raise TypeError(
                f"{name} must be a tree with arrays in it, got a {type(tree).__name__} with none; "
                "for a Torch module, pass dict(module.named_parameters()) or its state_dict()"
            )

    def replace(self, changed: Mapping[int, Any]) -> Any:
        """Return the tree with some of its leaves replaced."""
        return self._rebuild([changed.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def describe(self, i: int) -> str:
        return f"{self.name}'s leaf {self.paths[i]!r}" if self.paths[i] else self.name

    def members(self) -> int:
        """Return the size of a population. Leaves without any axis are shared by its members."""
        stacked = [i for i in self.arrays if self.leaves[i].ndim]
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

    def counterparts(
        self, other: "Parameters", among: Iterable[int], lead: int = 0
    ) -> dict[int, Any]:
        """Return `other`'s leaves at the same paths, which have our shapes after `lead` axes."""
        if sorted(self.paths) != sorted(other.paths):
            odd = sorted(set(self.paths) ^ set(other.paths))
            raise ValueError(
                f"{other.name} must have the paths of {self.name}, but differs in {odd}"
            )
        places = dict(zip(self._by_path(), other._by_path(), strict=True))
        for i in among:
            shape, leaf = tuple(self.leaves[i].shape[lead:]), other.leaves[places[i]]
            if adapter_of(leaf) is None or tuple(leaf.shape) != shape:
                found = tuple(leaf.shape) if adapter_of(leaf) else type(leaf).__name__
                raise ValueError(
                    f"{other.describe(places[i])} must have shape {shape}, got {found}"
                )
        return {i: other.leaves[places[i]] for i in among}

    def _by_path(self) -> list[int]:
        return [i for _, i in sorted((path, i) for i, path in enumerate(self.paths))]

    def changeable(self, skip: Skip, lead: int) -> dict[int, int]:
        """Map each float leaf that is neither skipped nor empty to the number of its random stream.

        Numbers follow sorted paths, because frameworks disagree on the order of a dict.
        """
        skipped = self._predicate(skip)
        adapters = {i: adapter_of(self.leaves[i]) for i in self._by_path()}
        floats = [
            i for i, be in adapters.items() if be and _checks.kind(be, self.leaves[i]) == "float"
        ]
        floats = [i for i in floats if self.leaves[i].ndim >= lead]
        return {
            i: stream
            for stream, i in enumerate(floats)
            if 0 not in self.leaves[i].shape and not skipped(self.paths[i])
        }

    def _predicate(self, skip: Skip) -> Callable[[str], bool]:
        if skip is None:
            return lambda path: any(word in path for word in _SKIPPED_BY_DEFAULT)
        if callable(skip):
            return skip
        prefixes = read_prefixes(skip)
        for prefix in prefixes:
            if not any(is_under(path, prefix) for path in self.paths):
                raise ValueError(
                    f"skip must name parts of {self.name}, got {prefix!r}, which starts no path; "
                    f"the first paths are {self.paths[:4]}"
                )
        return lambda path: any(is_under(path, prefix) for prefix in prefixes)

    def warn_of_ties(self, among: Iterable[int], stacklevel: int = 3) -> None:
        """Warn if two of these leaves are one float tensor, about to become two that differ."""
        first_with: dict[int, int] = {}
        for i in among:
            be = adapter_of(self.leaves[i])
            if be is None or (storage := be.tied_storage(self.leaves[i])) is None:
                continue
            if _checks.kind(be, self.leaves[i]) != "float":
                continue
            if (first := first_with.setdefault(storage, i)) != i:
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
        """Return one key per member, and the number of member axes that the leaves have: 0 or 1."""
        keys = as_keys(be, rng)
        if keys.ndim == 1 and not population:
            return keys[None, :], 0
        size = self.members()
        if keys.ndim == 1:
            return draw(be, keys, shape=(size,), form=WORDS), 1
        if tuple(keys.shape) != (size, 2):
            raise ValueError(
                f"rng must be one key, or one for each of the {size} members of {self.name}, "
                f"got a batch of {tuple(keys.shape[:-1])}"
            )
        return keys, 1


def read_prefixes(skip: Any) -> tuple[str, ...]:
    prefixes = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    # A dict gives its keys. One such as {"bias": False} would skip just what it means to keep.
    values = skip.values() if isinstance(skip, Mapping) else ()
    switched_off = any(isinstance(x, int | np.bool_) and not x for x in values)
    if switched_off or not all(isinstance(prefix, str) for prefix in prefixes):
        raise TypeError(f"skip must be a predicate on paths, or path prefixes, got {skip!r:.60}")
    return prefixes


def is_under(path: str, prefix: str) -> bool:
    """Match whole names only, so that layer 1 does not stand for layer 10."""
    return f"{path}.".startswith(prefix.removesuffix(".") + ".")
