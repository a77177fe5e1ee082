"""A sum-tree by itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, trees

from .. import _checks
from .._array_ops import ArrayLike, cast_to
from .._compile import consuming, fused
from .._primitives.tree import first_leaf, new_tree, tree_find, tree_write
from .._replay import Placement, detach, ring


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


@fused
def _get(be: Backend, tree: Array, indices: Array, *, capacity: int) -> Array:
    inside = (indices >= 0) & (indices < capacity)
    leaves = be.take(tree, first_leaf(capacity) + be.xp.where(inside, indices, 0))
    return be.xp.where(inside, leaves, math.nan)


class SumTree:
    """A sum-tree, for drawing indices in proportion to weights that keep changing.

    It has `capacity` non-negative float32 leaves, all 0 at first. Setting or finding one takes
    time logarithmic in `capacity`. Nodes are recomputed from their children, so the total never
    drifts. Threads may share a tree. Bad input raises a `ValueError`. Where values cannot be
    checked, as on a GPU, a bad write is dropped, a bad index reads NaN and a bad search gives -1.

    Gradients: none. All input is detached.

    Parameters
    ----------
    capacity : int
        The number of leaves, at most ``2**29``.
    backend : str or Array API module, default None
        The library whose arrays the tree returns. By default, the current one.
    device : str or device, default None
        Where the tree is kept. By default, on the current device.

    Examples
    --------
    >>> tree = rlcore.replay.SumTree(4)
    >>> tree.set([1, 3], [2.0, 1.0])
    >>> tree.find([0.0, 1.9, 2.0]), float(tree.total)
    (array([1, 1, 3]), 3.0)
    """

    def __init__(self, capacity: int, *, backend: Any = None, device: Any = None) -> None:
        self._capacity = ring.Options.check_capacity(capacity)
        self._placement = Placement(backend, device)
        self._log = self._placement.new_log()
        self._tree = new_tree(self._placement.storage, self._capacity)

    def _read(self, function: Callable[[Backend], Any]) -> Any:
        be = self._placement.storage
        with self._log.lock, be.scope():
            return self._log.read(lambda: function(be))

    @property
    def total(self) -> Any:
        """The sum of the leaves, as a scalar array."""
        return self._placement.to_results(self._read(lambda be: be.asarray(self._tree[0] + 0)))

    def set(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Set some leaves.

        Parameters
        ----------
        indices : int array (...)
            From 0 to ``capacity - 1``. Of duplicates, the last wins.
        values : float or array (...)
            Non-negative, and small enough that the sum of ``2 * capacity`` of them fits in float32.
        """
        checker, be = self._placement.checker(indices, values), self._placement.storage
        indices = _checks.indices(checker, "indices", detach(checker, indices), self._capacity)
        most = float(np.finfo(np.float32).max) / (2 * self._capacity)
        values = _checks.setting(
            checker,
            "values",
            detach(checker, values),
            checker.xp.float32,
            0,
            most,
            shape=indices.shape,
        )
        if 0 in indices.shape:
            return
        leaves = indices, checker.xp.broadcast_to(values, indices.shape)
        if self._log.flushes:  # in a signal handler, whose write is replayed after it has returned
            leaves = trees.map(lambda x: checker.xp.asarray(x, copy=True), leaves)
        leaves = self._placement.to_storage(be, checker, leaves)

        def apply() -> None:
            self._tree = _set(be, self._tree, *leaves, capacity=self._capacity)

        with self._log.lock:
            self._log.commit(lambda: apply)

    def get(self, indices: ArrayLike) -> Any:
        """Read some leaves.

        Parameters
        ----------
        indices : int array (...)
            From 0 to ``capacity - 1``.

        Returns
        -------
        values : float32 array (...)
            The leaves at `indices`.
        """
        placement = self._placement
        checker = placement.checker(indices)
        indices = _checks.indices(checker, "indices", detach(checker, indices), self._capacity)

        def read(be: Backend) -> Array:
            operand = placement.to_storage(be, checker, indices)
            return be.asarray(_get(be, self._tree, operand, capacity=self._capacity))

        return placement.to_results(self._read(read))

    def find(self, masses: ArrayLike) -> Any:
        """Search the leaves by cumulative sum. Uniform masses give draws in proportion to them.

        For each mass, this finds the index `i` with::

            sum(leaves[:i]) <= mass < sum(leaves[:i + 1])

        A tree whose total is 0 raises a `ValueError`.

        Parameters
        ----------
        masses : array (...)
            Non-negative. A mass from the total on finds the last positive leaf.

        Returns
        -------
        indices : int array (...)
            The leaves found. A leaf whose value is 0 is never found.
        """
        placement = self._placement
        checker = placement.checker(masses)
        masses = _checks.setting(
            checker, "masses", detach(checker, masses), checker.xp.float32, shape=None
        )

        def search(be: Backend) -> Array:
            if not placement.on_accelerator and not self._tree[0] > 0:
                raise ValueError("the tree must have a positive leaf to find, but its total is 0")
            operand = placement.to_storage(be, checker, masses)
            return be.asarray(_find(be, self._tree, operand, capacity=self._capacity))

        return placement.to_results(self._read(search))

    def __getstate__(self) -> dict[str, Any]:
        leaves = slice(first_leaf(self._capacity), first_leaf(self._capacity) + self._capacity)
        values = self._read(lambda be: be.to_host(self._tree[leaves]).copy())
        return {"values": values, **self._placement.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values, where = state["values"], Placement.keywords(state)
        SumTree.__init__(self, len(values), backend=where["backend"], device=where["device"])
        self.set(np.arange(len(values)), values)
