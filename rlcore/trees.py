"""Stacking, indexing and shuffling trees of arrays, such as rollouts and batches.

A tree is any nesting of mappings (a TensorDict too), tuples, lists and classes registered with JAX.
None is a tree without leaves. Mappings are matched by key, and named tuples by name. The leaves of
a result belong to one library: numbers and NumPy arrays move to the framework beside them.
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

_MOST_AXES = 64


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Return a tree of `function` of each leaf, and of what `others` hold in its place.

    Examples
    --------
    >>> rlcore.trees.map(lambda x, y: x + y, {"a": 1, "b": (2, 3)}, {"b": (20, 30), "a": 10})
    {'a': 11, 'b': (22, 33)}
    """
    return walker.map(_checks.function("function", function), tree, *others)


def _leaf_name(argument: str, path: walker.Path) -> str:
    return f"the leaf {'.'.join([str(key) for key in path])!r} of {argument}" if path else argument


def _as_array(be: Backend, name: str, x: Any, beside: Sequence[Any]) -> Array:
    """Return a leaf on `be`. Floats from elsewhere take the precision of the arrays `beside`."""
    holder, array = _checks.array_without_moving(be, name, x)
    if be.owns(x) or (hasattr(x, "dtype") and be.owns(array) and not be.traces_numpy()):
        return array
    is_double = holder.dtype_name(array.dtype) == "float64"
    return be.asarray(array, _checks.working_dtype(be, *beside) if is_double else None)


def _is_flat(tree: Any) -> bool:
    """Say whether `tree` is a dict of leaves of one type, which is too common to walk."""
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
    """Index every leaf along one axis.

    Parameters
    ----------
    tree
        Its leaves have one length `N` along `axis`. They carry gradient.
    index
        An int or a slice, as for a list, which gives views where the library has them. Or integers
        of any shape in ``[0, N)``, which may be traced. If one of those is out of range and cannot
        be checked, float leaves are NaN there.

    Examples
    --------
    >>> rlcore.trees.take({"obs": np.arange(6).reshape(3, 2), "done": np.ones(3, bool)}, [2, 0])
    {'obs': array([[4, 5],
           [0, 1]]), 'done': array([ True,  True])}
    """
    is_basic, axis = type(index) in (int, slice), _checks.count("axis", axis, -_MOST_AXES)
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
    try:
        with be.scope():
            joined = be.stack(leaves, axis) if stacks else be.xp.concat(leaves, axis=axis)
    except (ValueError, TypeError, IndexError, RuntimeError):
        # Looking for the cause only now keeps a long rollout as fast as the library's own call.
        resolve(*leaves)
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
    axis, columns = _checks.count("axis", axis, -_MOST_AXES), walker.columns(trees)
    # One leaf of each type stands for the others, which spares a look at every step of a rollout.
    examples = [_one_of_each_type(leaves) for _, leaves in columns]
    all_examples = [x for some in examples for x in some]
    be, results = resolve(*all_examples), []
    for (path, leaves), some in zip(columns, examples, strict=True):
        name, owned = _leaf_name("trees", path), [x for x in some if be.owns(x)]
        if len(owned) == len(some):
            results.append(_join_column(be, name, leaves, axis, stacks))
        elif owned or be.traces_numpy():
            leaves = [_as_array(be, name, x, owned or all_examples) for x in leaves]
            results.append(_join_column(be, name, leaves, axis, stacks))
        elif stacks and axis in (0, -1) and not any(getattr(x, "ndim", 0) for x in some):
            has_doubles = any(HOST.is_double_scalar(x) for x in some)
            numbers = _checks.array(HOST, name, leaves) if has_doubles else leaves
            results.append(_as_array(be, name, numbers, all_examples))
        else:  # host data is joined where it is, and then moved once
            if any(not HOST.owns(x) for x in some):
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

    Leaves may be Python numbers, whose floats count as float32. Arrays carry gradient.

    Examples
    --------
    >>> rlcore.trees.stack([{"reward": 1.0, "done": False}, {"reward": 0.5, "done": True}])
    {'reward': array([1. , 0.5], dtype=float32), 'done': array([False,  True])}
    """
    return _joined(trees, axis, stacks=True)


def concatenate(trees: Iterable[TreeT], *, axis: int = 0) -> TreeT:
    """Join trees of one structure along an axis that they have. Arrays carry gradient.

    Examples
    --------
    >>> rlcore.trees.concatenate([{"action": np.array([0, 1])}, {"action": np.array([2])}])
    {'action': array([0, 1, 2])}
    """
    return _joined(trees, axis, stacks=False)


def minibatches(tree: TreeT, size: int, rng: Any, *, axes: int = 1) -> TreeT:
    """Shuffle the samples of a tree into minibatches, and drop those that do not fill one.

    Parameters
    ----------
    tree
        Its leaves agree in their first `axes` axes. They carry gradient.
    rng
        A key, a generator, or None for the array library's global generator.
    axes
        How many axes count samples: 2 for a rollout of shape ``(T, N, ...)``.

    Returns
    -------
    minibatches
        A tree of shape ``(count, size, ...)``, to `take` from or to scan over.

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
