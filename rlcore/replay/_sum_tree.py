"""A sum-tree by itself."""

import math
import threading
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend

from .. import _checks
from .._array_ops import ArrayLike, cast_to
from .._compile import consuming, fused
from .._primitives.tree import first_leaf, new_tree, tree_find, tree_write
from ._fields import local
from ._place import Place, revive
from ._spec import read_capacity


@consuming
def _set(be: Backend, tree: Array, indices: Array, values: Array, *, capacity: int) -> Array:
    xp = be.xp
    inside = (indices >= 0) & (indices < capacity)  # before the cast, which could wrap them
    indices = xp.where((values >= 0) & (values < math.inf) & inside, indices, -1)
    indices, values = xp.reshape(cast_to(be, indices, xp.int32), (-1,)), xp.reshape(values, (-1,))
    return tree_write(be, tree, indices, values, capacity=capacity, least=0)[0]


@fused
def _find(be: Backend, tree: Array, masses: Array, *, capacity: int) -> Array:
    (found,) = tree_find(be, tree, be.xp.reshape(masses, (-1,)), capacity=capacity)
    return be.xp.where((masses >= 0) & (tree[0] > 0), be.xp.reshape(found, masses.shape), -1)


class SumTree:
    """Non-negative float32 leaves, all 0 at first, that can be searched by cumulative mass.

    Nodes are recomputed from their children, so the total never drifts. Threads may share a tree.
    Where values cannot be checked, a bad write is dropped and a bad search gives -1.

    Examples
    --------
    >>> tree = rlcore.replay.SumTree(4)
    >>> tree.set([1, 3], [2.0, 1.0])
    >>> tree.find([0.0, 1.9, 2.0]), float(tree.total)
    (array([1, 1, 3]), 3.0)
    """

    def __init__(self, capacity: int, *, backend: Any = None, device: Any = None) -> None:
        self._capacity = read_capacity(capacity)
        self._place, self._lock = Place(backend, device), threading.Lock()
        self._tree = new_tree(self._place.storage, self._capacity)

    @property
    def total(self) -> Any:
        """The sum of the leaves, as a scalar array."""
        be = self._place.storage
        with self._lock, be.scope():
            return self._place.hand_out(be.asarray(self._tree[0] + 0))

    def set(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Set leaves to `values`, a scalar or shaped like `indices`. The last duplicate wins."""
        reader, be = self._place.reader(indices, values), self._place.storage
        indices = _checks.indices(reader, "indices", local(reader, indices), self._capacity)
        most = float(np.finfo(np.float32).max) / (2 * self._capacity)
        values = _checks.setting(
            reader, "values", local(reader, values), reader.xp.float32, 0, most, shape=indices.shape
        )
        if 0 not in indices.shape:
            update = self._place.store(
                be, reader, (indices, reader.xp.broadcast_to(values, indices.shape))
            )
            with self._lock:
                self._tree = _set(be, self._tree, *update, capacity=self._capacity)

    def find(self, masses: ArrayLike) -> Any:
        """Return the leaves whose half-open intervals, in index order, hold `masses`.

        A leaf of 0 is never found, and a mass from the total on finds the last positive leaf.
        """
        reader, be = self._place.reader(masses), self._place.storage
        masses = _checks.setting(
            reader, "masses", local(reader, masses), reader.xp.float32, shape=None
        )
        with self._lock:
            if not self._place.remote and not self._tree[0] > 0:
                raise ValueError("the tree must have a positive leaf to find, but its total is 0")
            found = _find(
                be, self._tree, self._place.store(be, reader, masses), capacity=self._capacity
            )
        return self._place.hand_out(be.asarray(found))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            start = first_leaf(self._capacity)
            values = self._place.storage.to_host(self._tree[start : start + self._capacity]).copy()
        return {"values": values, **self._place.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values, state = state["values"], revive(state)
        SumTree.__init__(self, len(values), backend=state["backend"], device=state["device"])
        self.set(np.arange(len(values)), values)
