import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlcore.replay import SumTree
from support import assert_equal


def tree_of(capacity, values):
    tree = SumTree(capacity)
    tree.set(np.arange(len(values)), values)
    return tree


def test_the_total_never_drifts(lib):
    tree = SumTree(4)
    for index, value in ((0, 1e8), (1, 1), (0, 0)):
        tree.set(index, value)
    assert lib.owns(tree.total)
    assert float(tree.total) == 1
    assert_equal(tree.find([0, 0.5, 1, 1e8]), np.ones(4))


def test_edges_of_the_search(lib):
    assert_equal(tree_of(4, [0, 0.1, 0.1, 0.1]).find(0), np.array(1))
    tree = tree_of(8, [0.1, 0.2, 0.3])
    assert_equal(tree.find(tree.total), np.array(2))
    assert_equal(tree_of(3, [1, 1, 1]).find([[0.5, 1.5, 2.5]]), np.array([[0, 1, 2]]))


@pytest.mark.only("numpy", "torch")
def test_indices_that_cannot_be_checked_are_dropped_and_never_wrap_round(lib, monkeypatch):
    tree = tree_of(4, [1.0, 2.0])
    monkeypatch.setattr("rlcore._checks.require", lambda *_: None)  # as for indices on a GPU
    tree.set(lib([-(2**32), 2**32 + 1, -1, 4, 2]), 8.0)
    assert float(tree.total) == 11


@pytest.mark.parametrize("capacity", [1, 17, 5000])
@given(data=st.data())
def test_agrees_with_a_cumulative_sum(lib, capacity, data):
    """Small integers keep every sum exact, so that masses can sit right on the boundaries."""
    tree, leaves = SumTree(capacity), np.zeros(capacity)
    writes = st.lists(
        st.tuples(st.integers(0, capacity - 1), st.integers(0, 3)), min_size=8, max_size=8
    )
    for batch in (data.draw(writes), [*data.draw(writes)[1:], (capacity // 2, 1)]):
        tree.set(*lib(tuple(np.array(batch).T)))
        for index, value in batch:
            leaves[index] = value
    masses = np.arange(100) / 2
    expected = np.searchsorted(leaves.cumsum(), masses, side="right").clip(
        max=np.flatnonzero(leaves)[-1]
    )
    assert float(tree.total) == leaves.sum()
    assert_equal(tree.find(lib(masses)), expected)


@pytest.mark.only(kernels=True)
@pytest.mark.on_host
def test_bad_input_changes_nothing_and_a_tree_can_be_pickled(lib):
    tree = tree_of(4, [1.0, 2.0])
    for indices, values in (
        ([0, 4], 5),
        ([0, -1], 5),
        ([0, 1], [5, -1]),
        ([0], [np.nan]),
        ([0], [np.inf]),
        ([0, 1], [5, 5, 5]),
        ([0.5], 5),
    ):
        with pytest.raises((TypeError, ValueError), match=r"(indices|values) must"):
            tree.set(indices, values)
    with pytest.raises(ValueError, match="masses must be at least 0"):
        tree.find([np.nan])
    with pytest.raises(ValueError, match="its total is 0"):
        SumTree(4).find(0)
    twin = pickle.loads(pickle.dumps(tree))
    assert lib.owns(twin.total)
    assert_equal((twin.total, twin.find([0.5, 1.5])), (3, np.array([0, 1])))


@pytest.mark.only(kernels=True)
def test_get_reads_leaves_in_the_shape_of_its_indices(lib):
    tree = tree_of(4, [1.0, 2.0])
    assert lib.owns(tree.get(1))
    assert_equal(tree.get(lib([[1, 3], [0, 1]])), np.array([[2, 0], [1, 2]]))
    with pytest.raises(ValueError, match=r"indices must be in \[0, 4\)"):
        tree.get([4])
