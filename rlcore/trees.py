"""Stacking, indexing and shuffling trees of arrays, such as rollouts and batches.

A tree is any nesting of mappings (a TensorDict too), tuples, lists and classes registered with JAX.
Anything else is a leaf, except None, which is a tree without leaves. Mappings are matched by key,
and named tuples by name. The leaves of a result belong to one library: numbers and NumPy arrays
move to the framework beside them.
"""

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rlcore_backends import HOST, Array, Backend, resolve
from rlcore_backends import trees as walker

from . import _checks
from ._array_ops import ArrayLike, moved_axes, shaped
from ._compile import fused
from ._keys import permutations, single_key

__all__ = ["concatenate", "map", "minibatches", "stack", "take"]

TreeT = TypeVar("TreeT")

_MAX_AXES = 64


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to each leaf of a tree, and return a tree of the results.

    Gradients: whatever `function` gives. The leaves are passed to it as they are.

    Parameters
    ----------
    function : callable
        Called as ``function(leaf, *other_leaves)``.
    tree : tree
        Any nesting of mappings, tuples, lists and classes registered with JAX. None has no leaves,
        and stays None.
    *others : tree
        Trees that give the further arguments: what each holds in the place of the leaf. Mappings
        are matched by key, and named tuples by name. A mismatch raises a `ValueError`.

    Returns
    -------
    results : tree
        With the structure of `tree`.

    Examples
    --------
    >>> rlcore.trees.map(lambda x, y: x + y, {"a": 1, "b": (2, 3)}, {"b": (20, 30), "a": 10})
    {'a': 11, 'b': (22, 33)}
    """
    return walker.map(_checks.function("function", function), tree, *others)


def _leaf_name(argument: str, path: walker.Path) -> str:
    return f"the leaf {'.'.join([str(key) for key in path])!r} of {argument}" if path else argument


def _as_array(be: Backend, name: str, x: Any, peers: Sequence[Any]) -> Array:
    """Return a leaf as an array of `be`.

    A float64 leaf that has to be converted becomes float32, unless an array in `peers` is float64.
    """
    holder, array = _checks.array_without_moving(be, name, x)
    if be.owns(x) or (hasattr(x, "dtype") and be.owns(array) and not be.traces_numpy()):
        return array
    is_double = holder.dtype_name(array.dtype) == "float64"
    return be.asarray(array, _checks.working_dtype(be, *peers) if is_double else None)


def _is_flat(tree: Any) -> bool:
    """Say whether `tree` is a dict of leaves of one type: the common case, with a fast path."""
    types = set(builtins.map(type, tree.values())) if type(tree) is dict else ()
    return len(types) == 1 and walker.open_node(next(iter(tree.values()))) is None


def _arrays(tree: Any, *operands: Any) -> tuple[Backend, list[Array]]:
    """Return the backend of a call, and the leaves of `tree` on it."""
    leaves = list(tree.values()) if _is_flat(tree) else walker.leaves(tree)
    if not leaves:
        raise ValueError(f"tree must hold an array, got {tree!r:.60}")
    be = resolve(*leaves, *operands)
    if be.all_float32(leaves):
        return be, leaves
    if all(be.owns(x) and _checks.kind(be, x) for x in leaves):
        return be, [be.asarray(x) for x in leaves]
    pairs = zip(walker.flatten(tree)[0], leaves, strict=True)
    return be, [_as_array(be, _leaf_name("tree", path), x, leaves) for path, x in pairs]


def _rebuilt(tree: Any, leaves: Iterable[Array]) -> Any:
    if _is_flat(tree):
        return dict(zip(tree, leaves, strict=True))
    new = iter(leaves)
    return walker.map(lambda _: next(new), tree)


def _common_length(tree: Any, leaves: list[Array], axis: int) -> int:
    """Return the length of an axis, after checking that all leaves agree on it."""
    lengths = [x.shape[axis] if -x.ndim <= axis < x.ndim else None for x in leaves]
    for i, length in enumerate(lengths):
        if length is None or length != lengths[0]:
            name, shape = _leaf_name("tree", walker.flatten(tree)[0][i]), tuple(leaves[i].shape)
            like = f" of length {lengths[0]}, as the first leaf has" if i else ""
            raise ValueError(f"{name} must have an axis {axis}{like}, got shape {shape}")
    return leaves[0].shape[axis]


def take(tree: TreeT, index: ArrayLike | slice, *, axis: int = 0) -> TreeT:
    """Index every leaf of a tree along one axis, such as to take one minibatch.

    Gradients: the leaves of `tree` carry gradient.

    Parameters
    ----------
    tree : tree of arrays
        Any nesting of mappings, tuples and lists. All leaves have one length `N` along `axis`.
    index : int, slice or int array
        A Python int or a slice works as for a list, may count from the end, and gives views where
        the array library has them. Anything else must hold integers in ``[0, N)``, in any shape,
        and may be traced. One that is out of range raises. Where values cannot be checked, it gives
        NaN in float leaves and entry 0 in the others.
    axis : int, default 0
        The axis to index.

    Returns
    -------
    taken : tree of arrays
        With the structure of `tree`. An int removes `axis`, and an array puts its own axes there. A
        TensorDict comes back with an empty `batch_size`, which `auto_batch_size_()` sets again.

    Examples
    --------
    >>> rlcore.trees.take({"obs": np.arange(6).reshape(3, 2), "done": np.ones(3, bool)}, [2, 0])
    {'obs': array([[4, 5],
           [0, 1]]), 'done': array([ True,  True])}
    """
    is_basic, axis = type(index) in (int, slice), _checks.count("axis", axis, -_MAX_AXES)
    be, leaves = _arrays(tree, None if is_basic else index)
    length = _common_length(tree, leaves, axis)
    if not is_basic:
        index = _checks.indices(be, "index", index, length)
        is_checked = be.known(index) is not None
        if is_checked and axis == 0 and not be.compiles:
            with be.scope():
                return _rebuilt(tree, [be.take(x, index) for x in leaves])
        return _rebuilt(tree, _gathered(be, leaves, index, axis=axis, is_checked=is_checked))
    if type(index) is int and not -length <= index < length:
        raise ValueError(f"index must be in [{-length}, {length}), got {index}")
    if axis == 0:
        return _rebuilt(tree, [x[index, ...] for x in leaves])
    return _rebuilt(tree, [x[(*[slice(None)] * (axis % x.ndim), index, ...)] for x in leaves])


@fused
def _gathered(
    be: Backend, leaves: list[Array], index: Array, *, axis: int, is_checked: bool
) -> list[Array]:
    """Index each leaf by an array. Unless `is_checked`, guard against indices out of range."""
    xp, inside, results = be.xp, None, []
    if not is_checked:
        inside = (index >= 0) & (index < leaves[0].shape[axis])
        index = xp.where(inside, index, 0)
    for x in leaves:
        place = axis % x.ndim
        rows = be.take(moved_axes(be, x, place, 1, 0), index)
        if inside is not None and _checks.kind(be, x) == "float":
            rows = xp.where(be.reshape(inside, (*index.shape, *[1] * (x.ndim - 1))), rows, math.nan)
        results.append(moved_axes(be, rows, 0, index.ndim, place))
    return results


def _join_column(be: Backend, name: str, leaves: Sequence[Array], axis: int, stacks: bool) -> Array:
    """Stack or concatenate the leaves that all trees hold at one path."""
    try:
        with be.scope():
            joined = be.stack(leaves, axis) if stacks else be.xp.concat(leaves, axis=axis)
    except (ValueError, TypeError, IndexError, RuntimeError):
        # Shapes are checked only after a failure, so that a long rollout pays nothing for it.
        resolve(*leaves)  # raises if the leaves are on different libraries or devices
        shapes = list(dict.fromkeys(tuple(x.shape) for x in leaves))
        rank = len(shapes[0]) + stacks
        if not -rank <= axis < rank:
            raise ValueError(f"axis must be within {rank} axes for {name}, got {axis}") from None
        place = rank if stacks else axis % rank
        if len({(len(x), x[:place], x[place + 1 :]) for x in shapes}) > 1:
            apart = "" if stacks else f" apart from axis {axis}"
            raise ValueError(f"{name} must have one shape{apart}, got {shapes[:4]}") from None
        raise
    return _checks.array(be, name, joined)


def _joined(trees: Iterable[TreeT], axis: int, stacks: bool) -> TreeT:
    if hasattr(trees, "keys") or hasattr(trees, "_fields") or not isinstance(trees, Iterable):
        raise TypeError(f"trees must be a list of trees, got a {type(trees).__name__}")
    if not (trees := list(trees)):
        raise ValueError("trees must hold at least one tree, got none")
    axis, columns = _checks.count("axis", axis, -_MAX_AXES), walker.columns(trees)
    # A column holds all trees' leaves at one path. One leaf of each type in it is enough to choose
    # the backend, which saves looking at every step of a rollout.
    examples_by_column = [_one_of_each_type(leaves) for _, leaves in columns]
    all_examples = [x for examples in examples_by_column for x in examples]
    be, results = resolve(*all_examples), []
    for (path, leaves), examples in zip(columns, examples_by_column, strict=True):
        name, owned = _leaf_name("trees", path), [x for x in examples if be.owns(x)]
        if len(owned) == len(examples):  # all are arrays of the result's library already
            results.append(_join_column(be, name, leaves, axis, stacks))
        elif owned or be.traces_numpy():  # convert each leaf, and then join them
            leaves = [_as_array(be, name, x, owned or all_examples) for x in leaves]
            results.append(_join_column(be, name, leaves, axis, stacks))
        elif stacks and axis in (0, -1) and not any(getattr(x, "ndim", 0) for x in examples):
            # All are scalars, so the column converts to an array in one call.
            has_doubles = any(HOST.is_double_scalar(x) for x in examples)
            numbers = _checks.array(HOST, name, leaves) if has_doubles else leaves
            results.append(_as_array(be, name, numbers, all_examples))
        else:  # host data is joined where it is, and then moved once
            if any(not HOST.owns(x) for x in examples):
                leaves = [_checks.array(HOST, name, x) for x in leaves]
            results.append(
                _as_array(be, name, _join_column(HOST, name, leaves, axis, stacks), all_examples)
            )
    return _rebuilt(trees[0], results)


def _one_of_each_type(leaves: Sequence[Any]) -> list[Any]:
    types = list(builtins.map(type, leaves))
    if types.count(types[0]) == len(types):
        return [leaves[0]]
    return list(dict(zip(types, leaves, strict=True)).values())


def stack(trees: Iterable[TreeT], *, axis: int = 0) -> TreeT:
    """Stack trees of one structure along a new axis, such as the steps of a rollout along time.

    If any leaf is a Torch, JAX or CuPy array, numbers and NumPy arrays move to that library. Their
    float64 then becomes float32, unless that library's arrays have float64 too. Python floats count
    as float32. A leaf whose shapes disagree is named in the error.

    Gradients: the arrays in `trees` carry gradient.

    Parameters
    ----------
    trees : iterable of trees
        At least one nesting of mappings, tuples and lists, whose leaves are arrays or numbers.
        Mappings are matched by key, and named tuples by name. A list inside a tree is a container,
        so each of its numbers is a separate leaf.
    axis : int, default 0
        Where the new axis goes in each leaf.

    Returns
    -------
    stacked : tree of arrays
        With the structure of the first tree, and a new axis of length ``len(trees)``.

    Examples
    --------
    >>> rlcore.trees.stack([{"reward": 1.0, "done": False}, {"reward": 0.5, "done": True}])
    {'reward': array([1. , 0.5], dtype=float32), 'done': array([False,  True])}
    """
    return _joined(trees, axis, stacks=True)


def concatenate(trees: Iterable[TreeT], *, axis: int = 0) -> TreeT:
    """Join trees of one structure along an existing axis, such as two batches into one.

    If any leaf is a Torch, JAX or CuPy array, NumPy arrays move to that library. Their float64 then
    becomes float32, unless that library's arrays have float64 too.

    Gradients: the arrays in `trees` carry gradient.

    Parameters
    ----------
    trees : iterable of trees
        At least one nesting of mappings, tuples and lists of arrays. Mappings are matched by key,
        and named tuples by name. Matching leaves must have one shape, apart from `axis`.
    axis : int, default 0
        The axis to join along.

    Returns
    -------
    joined : tree of arrays
        With the structure of the first tree.

    Examples
    --------
    >>> rlcore.trees.concatenate([{"action": np.array([0, 1])}, {"action": np.array([2])}])
    {'action': array([0, 1, 2])}
    """
    return _joined(trees, axis, stacks=False)


def minibatches(tree: TreeT, size: int, rng: Any, *, axes: int = 1) -> TreeT:
    """Shuffle the samples of a tree into minibatches, for one epoch.

    All leaves are shuffled in the same order, and no sample is used twice. If `size` does not
    divide the number of samples, a random remainder is dropped. The result is a copy, so it takes
    as much memory again as `tree`.

    Gradients: the leaves of `tree` carry gradient.

    Parameters
    ----------
    tree : tree of arrays
        Any nesting of mappings, tuples and lists. All leaves agree in their first `axes` axes.
    size : int
        The number of samples in a minibatch, at most the number in `tree`.
    rng : key, generator or None
        A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy or
        Torch generator, which advances; or None for the array library's global generator (JAX has
        none). Under a compiler or `vmap` it must be a key.
    axes : int, default 1
        How many leading axes count samples: 2 for a rollout of shape ``(T, N, ...)``, with `T`
        steps of `N` environments.

    Returns
    -------
    minibatches : tree of arrays (count, size, ...)
        `count` is the number of samples ``// size``. Get one minibatch with `take`, or run
        `jax.lax.scan` over them all.

    Examples
    --------
    >>> rollout = {"obs": np.zeros((5, 2, 3)), "action": np.arange(10).reshape(5, 2)}
    >>> batches = rlcore.trees.minibatches(rollout, 4, rlcore.random.key(0), axes=2)
    >>> batches["obs"].shape, batches["action"].shape
    ((2, 4, 3), (2, 4))
    """
    size, axes = _checks.count("size", size), _checks.count("axes", axes)
    be, leaves = _arrays(tree, rng)
    samples = math.prod([_common_length(tree, leaves, axis) for axis in range(axes)])
    if size > samples:
        raise ValueError(f"size must be at most the number of samples, {samples}, got {size}")
    return _rebuilt(tree, _shuffled(be, leaves, single_key(be, rng), size=size, axes=axes))


@fused
def _shuffled(be: Backend, leaves: list[Array], key: Array, *, size: int, axes: int) -> list[Array]:
    samples = math.prod(leaves[0].shape[:axes])
    rows = permutations(be, key, shape=(samples,))[: samples // size * size]
    rows = be.reshape(rows, (samples // size, size))
    return [be.take(shaped(be, x, (samples, *x.shape[axes:])), rows) for x in leaves]
