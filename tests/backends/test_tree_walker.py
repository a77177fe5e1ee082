"""The tree walker, on every kind of container."""

import collections
import dataclasses
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
import torch

from rlcore_backends import trees
from support import run_python


class Pair(NamedTuple):
    first: Any
    second: Any


class Swapped(NamedTuple):
    second: Any
    first: Any


class Overlapping(NamedTuple):
    second: Any
    third: Any


class Point(NamedTuple):
    x: Any
    y: Any


class Frozen(Mapping):
    """A mapping that is no dict."""

    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any
    name: str = dataclasses.field(default="dense", metadata={"static": True})


#: How to make each kind of container of two children, and the keys of those.
CONTAINERS = {
    "tuple": (lambda a, b: (a, b), [0, 1]),
    "list": (lambda a, b: [a, b], [0, 1]),
    "named tuple": (Pair, ["first", "second"]),
    "dict": (lambda a, b: {"z": a, "a": b}, ["z", "a"]),
    "OrderedDict": (lambda a, b: collections.OrderedDict(z=a, a=b), ["z", "a"]),
    "defaultdict": (lambda a, b: collections.defaultdict(list, z=a, a=b), ["z", "a"]),
    "Mapping": (lambda a, b: Frozen({"z": a, "a": b}), ["z", "a"]),
    "mapping proxy": (lambda a, b: types.MappingProxyType({"z": a, "a": b}), ["z", "a"]),
    "registered": (lambda a, b: Layer(a, b, "head"), ["weight", "bias"]),
}
each_container = pytest.mark.parametrize(("make", "keys"), CONTAINERS.values(), ids=CONTAINERS)


def negate(x):
    return -x


def subtract(a, b):
    return a - b


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert actual == expected


@each_container
def test_map_keeps_the_container_and_leaves_the_original(make, keys):
    tree = make(1, make(2, None))
    assert_same(trees.map(negate, tree), make(-1, make(-2, None)))
    assert_same(trees.map(subtract, tree, make(10, make(30, None))), make(-9, make(-28, None)))
    assert tree == make(1, make(2, None))


@each_container
def test_leaves_and_paths_come_in_the_containers_own_order(make, keys):
    tree = make(1, make(None, 2))
    paths, leaves, rebuild = trees.flatten(tree)
    assert leaves == trees.leaves(tree) == [1, 2]
    assert paths == [(keys[0],), (keys[1], keys[1])]
    for new in ([3, 4], [5, 6]):
        assert_same(rebuild(new), make(new[0], make(None, new[1])))


@pytest.mark.parametrize("tree", [None, (), [], {}, {"a": (None, [])}], ids=repr)
def test_trees_without_leaves(tree):
    assert_same(trees.map(pytest.fail, tree), tree)
    paths, leaves, rebuild = trees.flatten(tree)
    assert paths == leaves == trees.leaves(tree) == []
    assert_same(rebuild([]), tree)


@pytest.mark.parametrize(
    "leaf",
    [1, 2.0, True, "text", b"bytes", {1}, object(), np.float32(1), np.ones(2), torch.ones(2)],
    ids=type,
)
def test_anything_else_is_a_leaf(leaf):
    assert trees.open_node(leaf) is None
    assert trees.map(id, leaf) == id(leaf)
    assert trees.map(id, ({"a": leaf}, [leaf], leaf)) == ({"a": id(leaf)}, [id(leaf)], id(leaf))
    assert trees.flatten(leaf)[0] == [()]


def test_arrays_of_every_library_are_leaves(lib):
    x = lib([1.0, 2.0])
    assert [id(leaf) for leaf in trees.leaves({"a": (x, None)})] == [id(x)]
    assert trees.map(id, {"a": (x, None)}) == {"a": (id(x), None)}


@pytest.mark.only("torch", "jax", kernels=True)
def test_map_can_be_compiled(lib):
    def function(x):
        tree = {"pair": Pair(x, None), "rest": [collections.OrderedDict(a=x + 1)]}
        return trees.leaves(trees.map(subtract, trees.map(negate, tree), tree))

    assert [float(x) for x in lib.compile(function)(lib(1.0))] == [-2, -4]


def test_torch_compiles_a_map_over_any_mapping_while_jax_is_imported():
    def function(x):
        return trees.map(negate, Frozen({"a": x}))["a"]

    torch.compiler.reset()
    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(())) == -1


def test_a_leaf_of_the_first_tree_gets_whatever_the_others_hold_there():
    assert trees.map(lambda *xs: xs, [1], [{"a": 2}], [None]) == [(1, {"a": 2}, None)]


def test_is_leaf_stops_at_a_container():
    tree, is_list = {"a": [1, 2], "b": (3,)}, lambda x: isinstance(x, list)
    assert trees.leaves(tree, is_list) == [[1, 2], 3]
    assert trees.flatten(tree, is_list)[:2] == ([("a",), ("b", 0)], [[1, 2], 3])


def test_plain_makes_a_dict_of_every_kind_of_mapping():
    tree = Frozen({"a": collections.OrderedDict(b=1)})
    rebuilt = trees.flatten(tree, plain=True)[2]([2])
    assert_same(rebuilt, {"a": {"b": 2}})
    assert type(rebuilt["a"]) is dict


def test_plain_makes_a_tuple_of_every_unnamed_tuple():
    class Tagged(tuple):
        pass

    tree = Pair(Tagged([1]), [2])
    assert type(trees.flatten(tree)[2]([3, 4]).first) is Tagged
    rebuilt = trees.flatten(tree, plain=True)[2]([3, 4])
    assert_same(rebuilt, Pair((3,), [4]))
    assert type(rebuilt.first) is tuple


def test_a_subclass_of_dict_keeps_its_attributes():
    state = torch.nn.BatchNorm1d(1).state_dict()
    assert trees.map(negate, state)._metadata == state._metadata
    assert trees.map(negate, collections.defaultdict(list, a=1)).default_factory is list


@pytest.mark.parametrize("other", [{"b": 20, "a": 10}, Frozen({"b": 20, "a": 10})], ids=type)
def test_mappings_are_matched_by_key(other):
    assert list(trees.map(subtract, {"a": 1, "b": 2}, other).items()) == [("a", -9), ("b", -18)]


@pytest.mark.parametrize("other", [Swapped(second=20, first=10), Point(10, 20), (10, 20)], ids=type)
def test_named_tuples_are_matched_by_name_or_else_by_position(other):
    assert_same(trees.map(subtract, Pair(1, 2), other), Pair(-9, -18))


@pytest.mark.parametrize(
    ("tree", "other", "expected", "found"),
    [
        ((1, 2), (1,), "a tuple of 2", "one of 1"),
        ((1, 2), [1, 2], "a tuple of 2", "a list"),
        ((1, 2), None, "a tuple of 2", "a NoneType"),
        (
            Pair(1, 2),
            Overlapping(1, 2),
            "a tuple of the fields ['first', 'second']",
            "['second', 'third']",
        ),
        ({"a": 1}, {"b": 1}, "a dict with the keys ['a']", "['b']"),
        ({"a": 1}, {"a": 1, "b": 1}, "a dict with the keys ['a']", "['a', 'b']"),
        ({"a": 1}, collections.defaultdict(int, b=1), "a dict with the keys ['a']", "['b']"),
        ({"a": 1}, (1,), "a dict with the keys ['a']", "a tuple"),
        ([1, 2], [1], "a list of the same parts", "[1]"),
        ([1, 2], 3, "a list of the same parts", "3"),
        (Layer(1, 2), (1, 2), "a Layer of the same parts", "(1, 2)"),
    ],
)
def test_a_mismatch_says_what_was_expected_and_found(tree, other, expected, found):
    with pytest.raises(trees.MismatchError) as caught:
        trees.map(subtract, {"outer": tree}, {"outer": other})
    assert caught.value.template is tree
    assert (caught.value.expected, caught.value.found) == (expected, found)
    assert str(caught.value) == f"the trees must match, but one has {expected} and another {found}"


TEMPLATE = {"a": 0, "b": Pair(1, (2, 3))}


def test_leaves_like_follows_the_order_of_the_template():
    tree = Frozen({"b": Swapped(second=(30, 40), first=20), "a": 10})
    assert trees.leaves_like(TEMPLATE, tree) == [10, 20, 30, 40]


@pytest.mark.parametrize("value", [[1, 2], (1, 2), {"a": 1}, None], ids=repr)
def test_leaves_like_does_not_open_what_stands_in_the_place_of_a_leaf(value):
    assert trees.leaves_like(0, value) == trees.leaves_like({"a": 0}, {"a": value}) == [value]


def test_leaves_like_turns_a_list_of_containers_into_a_list_for_each_leaf():
    tree = {"a": [1, 2], "b": [(3, (5, 7)), (4, (6, 8))]}
    assert trees.leaves_like(TEMPLATE, tree) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert trees.leaves_like((0, 1), [[(1, 2)], [(3, 4)]]) == [[[1], [3]], [[2], [4]]]
    assert trees.leaves_like(TEMPLATE, []) == [[], [], [], []]


@pytest.mark.parametrize(
    ("template", "tree", "path"),
    [
        (TEMPLATE, {"a": 1}, ()),
        (TEMPLATE, {"a": 1, "b": 2}, ("b",)),
        (TEMPLATE, {"a": 1, "b": (2, (3,))}, ("b", "second")),
        (TEMPLATE, [{"a": 1, "b": [(2, 3)]}], ("b", "second")),
        ((0, {"a": 1}), (1, {"b": 2}), (1,)),
    ],
)
def test_leaves_like_says_where_the_trees_differ(template, tree, path):
    with pytest.raises(trees.MismatchError) as caught:
        trees.leaves_like(template, tree)
    assert caught.value.path == path


def test_a_tensordict_is_read_by_its_keys_and_not_its_rows():
    """Importing TensorDict patches `torch.vmap`, so it gets a process of its own."""
    run_python("""
        from operator import neg as negate, sub as subtract
        import torch
        from rlcore_backends import trees
        from tensordict import TensorDict

        x = torch.arange(3.0)
        tree = TensorDict({"a": x, "inner": {"b": x + 1}}, batch_size=[3])
        paths, leaves, _ = trees.flatten(tree)
        assert paths == [("a",), ("inner", "b")]
        assert [leaf.tolist() for leaf in leaves] == [[0, 1, 2], [1, 2, 3]]
        negated = trees.map(negate, tree)
        assert type(negated) is type(negated["inner"]) is TensorDict
        assert negated["inner", "b"].tolist() == [-1, -2, -3]
        plain = {"inner": {"b": x}, "a": x}
        assert trees.map(subtract, plain, tree)["inner"]["b"].tolist() == [-1, -1, -1]
        assert trees.map(subtract, tree, plain)["inner", "b"].tolist() == [1, 1, 1]
        assert trees.flatten(tree, plain=True)[2]([1, 2]) == {"a": 1, "inner": {"b": 2}}
    """)
