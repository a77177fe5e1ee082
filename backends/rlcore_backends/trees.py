"""The one tree walker.

A tree is any nesting of mappings, tuples, lists, `tree_node` classes and classes registered with
JAX. Anything else is a leaf, except None, which is a tree without leaves. A mapping is read through
its keys, since iterating over a TensorDict gives its rows.
"""

import builtins
import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._nodes import constants_by_name, is_tree_node

Path = tuple[Any, ...]  # the keys that lead from the root to a node
Rebuild = Callable[[Sequence[Any]], Any]

_COMMON_LEAVES = (np.ndarray, np.generic, int, float, str)


class Node(NamedTuple):
    """A container, taken apart. `rebuild` makes one like it from new children."""

    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Rebuild
    #: The attributes of a `tree_node` that are not children, such as a distribution's sizes.
    constants: Any = None


class MismatchError(ValueError):
    """Two trees differ in structure at `path`."""

    def __init__(self, template: Any, expected: str, found: str) -> None:
        super().__init__(f"the trees must match, but one has {expected} and another {found}")
        self.template, self.expected, self.found = template, expected, found
        self.path: Path = ()


def _under_torch_compile() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def _rebuild_dict(node: Any, children: Sequence[Any]) -> Any:
    """Copy a subclass of dict with its attributes, such as the versions on a `state_dict`."""
    if type(node) is OrderedDict and _under_torch_compile():
        return OrderedDict(zip(node, children, strict=True))  # Torch 2.11 cannot compile a copy
    twin = copy.copy(node)
    twin.update(zip(node, children, strict=True))
    return twin


def _open_registered(node: Any) -> Node | None:
    if _under_torch_compile():
        return None
    jax, is_ours = sys.modules.get("jax"), is_tree_node(type(node))
    if jax is not None and jax.tree_util.is_tree_node(type(node)):
        pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda x: x is not node)
        keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
        # Other libraries' constants are not compared, since each module may hold its own lambda.
        constants = structure if is_ours else None
        return Node(keys, [child for _, child in pairs], structure.unflatten, constants)
    if not is_ours:
        return None
    children, constants = node._flatten()
    keys = [str(i) for i in range(len(children))]
    return Node(keys, children, lambda new: node._unflatten(constants, new), constants)


def open_node(node: Any) -> Node | None:
    """Take a container apart, or return None for a leaf."""
    if isinstance(node, _COMMON_LEAVES):
        return None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return Node(node._fields, node, lambda new: type(node)(*new))
    if isinstance(node, tuple | list):
        return Node(range(len(node)), node, type(node))
    if type(node) is dict:
        return Node(list(node), list(node.values()), lambda new: dict(zip(node, new, strict=True)))
    if isinstance(node, dict):
        return Node(list(node), list(node.values()), lambda new: _rebuild_dict(node, new))
    if node is None:
        return Node((), (), lambda _: None)
    if hasattr(type(node), "__dlpack__"):  # an array
        return None
    registered = _open_registered(node)
    if registered is None and isinstance(node, Mapping):
        keys, build = list(node.keys()), type(node)
        children = [node[key] for key in keys]
        return Node(keys, children, lambda new: build(dict(zip(keys, new, strict=True))))  # type: ignore[call-arg]
    return registered


def children_like(template: Any, node: Any) -> Sequence[Any]:
    """Return the children of `node` in the order of those of the container `template`.

    Mappings are matched by key, and named tuples by name.
    """
    if isinstance(template, tuple):
        if not isinstance(node, tuple) or len(node) != len(template):
            found = f"one of {len(node)}" if isinstance(node, tuple) else f"a {type(node).__name__}"
            raise MismatchError(template, f"a tuple of {len(template)}", found)
        if type(node) is type(template):
            return node
        names, given = getattr(template, "_fields", ()), getattr(node, "_fields", ())
        if all(given[i] == name or name not in given for i, name in enumerate(names) if given):
            return node  # no name says that a child belongs in another place
        if set(names) != set(given):
            raise MismatchError(template, f"a tuple of the fields {list(names)}", str(list(given)))
        return [getattr(node, name) for name in names]
    if isinstance(template, dict | Mapping):
        keys = list(node.keys()) if isinstance(node, dict | Mapping) else None
        if keys is None or set(keys) != set(template.keys()):
            found = f"a {type(node).__name__}" if keys is None else str(keys)
            raise MismatchError(template, f"a dict with the keys {list(template.keys())}", found)
        return [node[key] for key in template.keys()]  # noqa: SIM118
    expected, opened = open_node(template), open_node(node)
    if expected is None or opened is None or list(opened.keys) != list(expected.keys):
        raise MismatchError(
            template, f"a {type(template).__name__} of the same parts", f"{node!r:.60}"
        )
    if expected.constants is not None:
        if type(node) is not type(template):
            raise MismatchError(template, *(f"a {type(x).__name__}" for x in (template, node)))
        if opened.constants != expected.constants:
            ours, theirs = constants_by_name(template), constants_by_name(node)
            name = next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None)
            if name is None:  # they differ only in what a user's own registration keeps
                raise MismatchError(template, "some settings", "others")
            settings = (f"the {name.lstrip('_')} {x.get(name)!r:.60}" for x in (ours, theirs))
            raise MismatchError(template, *settings)
    return opened.children


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Return a tree of `function` of each leaf, and of whatever `others` hold in its place."""
    if tree is None:
        return None
    # Torch 2.11 cannot compile this `hasattr` for a named tuple or an `OrderedDict`.
    if isinstance(tree, np.ndarray) or (
        not isinstance(tree, (tuple, dict)) and hasattr(type(tree), "__dlpack__")
    ):
        return function(tree, *others)
    # Every small call maps over a few tuples and dicts, so those skip `open_node`.
    if type(tree) is dict and not others:
        return {key: map(function, tree[key]) for key in tree} if tree else {}
    if isinstance(tree, tuple) and not others:
        children = [function(x) if isinstance(x, np.ndarray) else map(function, x) for x in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    node = open_node(tree)
    if node is None:
        return function(tree, *others)
    columns = [node.children, *[children_like(tree, other) for other in others]]
    return node.rebuild([map(function, *nodes) for nodes in zip(*columns, strict=True)])


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves in order. `is_leaf` may say that a container counts as one."""
    found: list[Any] = []
    _collect_leaves((tree,), is_leaf, found)
    return found


def _collect_leaves(children: Any, is_leaf: Callable[[Any], bool] | None, found: list[Any]) -> None:
    for child in children:
        if is_leaf is not None and is_leaf(child):
            found.append(child)
        elif isinstance(child, tuple):  # as in `map`, the usual containers skip `open_node`
            _collect_leaves(child, is_leaf, found)
        elif type(child) is dict:
            _collect_leaves(child.values(), is_leaf, found)
        elif (node := open_node(child)) is None:
            found.append(child)
        else:
            _collect_leaves(node.children, is_leaf, found)


def columns(trees: Sequence[Any], path: Path = ()) -> list[tuple[Path, Sequence[Any]]]:
    """Return the path of each leaf of the first tree, and what all `trees` hold in its place."""
    first = trees[0]
    if (node := open_node(first)) is None:
        return [(path, trees)]
    try:
        parts = _children_by_key(trees)
    except MismatchError as error:
        error.args = (f"{error} at {list(path)}",) if path else error.args
        raise
    pairs = zip(node.keys, parts, strict=True)
    return [found for key, children in pairs for found in columns(children, (*path, key))]


def _children_by_key(nodes: Sequence[Any]) -> list[Sequence[Any]]:
    """Return, for each key of the first container, the children of all."""
    first = nodes[0]
    # A rollout has many steps, so its usual containers are matched without a call for each.
    if len(set(builtins.map(type, nodes))) == 1 and isinstance(first, tuple | dict):
        with contextlib.suppress(KeyError, ValueError):
            if isinstance(first, tuple):
                return list(zip(*nodes, strict=True))
            if type(first) is dict and len(set(builtins.map(len, nodes))) == 1:
                return [[node[key] for node in nodes] for key in first]
    return list(zip(*[children_like(first, node) for node in nodes], strict=True))


def leaves_like(template: Any, tree: Any) -> list[Any]:
    """Return what `tree` holds in the place of each leaf of `template`, a tree of ints.

    Where `template` has a container, `tree` may have a list of them, which gives a list of values
    for each leaf.
    """
    if isinstance(template, int):
        return [tree]
    if type(tree) is list and all(isinstance(row, (list, tuple, Mapping)) for row in tree):
        rows = [leaves_like(template, row) for row in tree]
        return [[row[i] for row in rows] for i in range(len(leaves(template)))]
    found, children = [], children_like(template, tree)
    for i, part in enumerate(template.values() if isinstance(template, dict) else template):
        try:
            found += [children[i]] if type(part) is int else leaves_like(part, children[i])
        except MismatchError as error:
            keys = getattr(template, "_fields", template if isinstance(template, dict) else None)
            error.path = (i if keys is None else list(keys)[i], *error.path)
            raise
    return found


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None, *, plain: bool = False
) -> tuple[list[Path], list[Any], Rebuild]:
    """Return each leaf's path, the leaves, and a function that makes such a tree of new leaves.

    With `plain`, that function makes a dict of any mapping, and a tuple of any unnamed tuple.
    """
    paths: list[Path] = []
    found: list[Any] = []

    def walk(child: Any, path: Path) -> Callable[[Iterator[Any]], Any]:
        if plain and isinstance(child, Mapping):
            child = {key: child[key] for key in child.keys()}  # noqa: SIM118
        elif plain and isinstance(child, tuple) and not hasattr(child, "_fields"):
            child = tuple(child)
        node = None if is_leaf is not None and is_leaf(child) else open_node(child)
        if node is None:
            paths.append(path)
            found.append(child)
            return next
        keys, children, rebuild, _ = node
        builders = [walk(x, (*path, key)) for key, x in zip(keys, children, strict=True)]
        return lambda new: rebuild([build(new) for build in builders])

    build = walk(tree, ())
    return paths, found, lambda new: build(iter(new))
