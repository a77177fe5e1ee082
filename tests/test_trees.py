"""Trees of several leaves. The table's rows hold each function to the rules for one."""

import collections

import jax
import numpy as np
import pytest

import rlcore
from rlcore import trees
from support import assert_equal, assert_fits, dtype_name, host, run_python

Step = collections.namedtuple("Step", "obs done extras")
KEY = np.uint32([0, 1])


def rollout(*lead):
    number = np.arange(np.prod(lead, dtype=int)).reshape(lead)
    obs = {"pixels": np.stack([number, -number], -1).astype("f"), "id": number.astype(np.int32)}
    return Step(obs, number % 3 == 0, None)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("index", [1, -1, slice(1, 3), [2, 0, 2], [[0], [1]], np.int64(2), []])
def test_take_indexes_every_leaf_as_numpy_does(lib, axis, index):
    tree = rollout(3, 4)
    expected = trees.map(lambda x: x[(slice(None),) * axis + (index,)], tree)
    taken = trees.take(lib(tree), index, axis=axis)
    assert (type(taken), taken.extras) == (Step, None)
    assert_equal(taken, expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack_and_concatenate_join_every_leaf(lib, axis):
    parts = rollout(2, 3), trees.map(np.flip, rollout(2, 3))
    for ours, numpys in ((trees.stack, np.stack), (trees.concatenate, np.concatenate)):
        expected = trees.map(lambda *x, join=numpys: join(x, axis), *parts)
        assert_equal(ours((lib(part) for part in parts), axis=axis), expected)


def test_dicts_are_matched_by_key_and_named_tuples_by_name():
    Backwards = collections.namedtuple("Backwards", "extras done obs")
    stacked = trees.stack([Step({"a": 1, "b": 2}, 5, None), Backwards(None, 6, {"b": 4, "a": 3})])
    assert_equal(
        stacked, Step({"a": np.array([1, 3]), "b": np.array([2, 4])}, np.array([5, 6]), None)
    )


def test_steps_from_an_environment_move_to_the_policys_library(lib):
    steps = [
        {"action": lib(0.5), "obs": np.full(2, i, "f"), "reward": reward, "done": np.bool_(i)}
        for i, reward in enumerate((0, 1.5))
    ]
    stacked = trees.stack(steps)
    assert all(map(lib.owns, stacked.values()))
    assert [dtype_name(x) for x in stacked.values()] == ["float32"] * 3 + ["bool"]
    assert_equal(stacked["reward"], np.array([0, 1.5]))


def test_numpy_alone_keeps_its_dtypes():
    stacked = trees.stack([(np.float64(1), np.ones(2, np.float16), np.uint8(3))] * 2)
    assert [x.dtype.name for x in stacked] == ["float64", "float16", "uint8"]


def test_minibatches_keep_samples_whole_and_use_each_once(lib):
    batches = host(trees.minibatches(lib(rollout(5, 3)), 4, KEY, axes=2))
    ids = batches.obs["id"]
    assert ids.shape == (3, 4)
    assert len(set(ids.flat)) == 12
    assert_equal(batches, trees.take(rollout(15), ids))
    assert_equal(ids.ravel(), rlcore.random.permutation(KEY, 15)[:12])


def test_any_sample_may_be_the_one_that_is_dropped():
    rng = rlcore.random.Generator(0)
    dropped = [10 - trees.minibatches(np.arange(5), 2, rng).sum() for _ in range(500)]
    assert_fits(np.array(dropped), np.ones(5))


def test_an_epoch_runs_under_scan():
    @jax.jit
    def epoch(tree, key):
        batches = trees.minibatches(tree, 4, key, axes=2)
        return jax.lax.scan(lambda total, x: (total + x.obs["id"].sum(), None), 0, batches)[0]

    assert epoch(rollout(4, 3), KEY) == 66


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: trees.take({"a": np.ones(3), "b": np.ones(4)}, 0),
            ValueError,
            "leaf 'b'.*length 3",
        ),
        (lambda: trees.take({"a": np.ones(3), "b": 1.0}, 0), ValueError, "leaf 'b'.*shape \\(\\)"),
        (lambda: trees.take({"a": np.ones(3), "b": "text"}, 0), TypeError, "leaf 'b'"),
        (lambda: trees.take(np.ones(3), 3), ValueError, "index must be in"),
        (lambda: trees.take(np.ones(3), np.ones(3, bool)), TypeError, "index must hold integers"),
        (lambda: trees.take({}, 0), ValueError, "tree must hold an array"),
        (lambda: trees.stack([]), ValueError, "at least one tree"),
        (lambda: trees.stack({"a": np.ones(2)}), TypeError, "list of trees"),
        (lambda: trees.stack([{"a": {"x": 1}}, {"a": {"y": 1}}]), ValueError, "match.*\\['a'\\]"),
        (lambda: trees.stack([{"a": 1}, {"a": None}]), TypeError, "leaf 'a'"),
        (lambda: trees.stack([{"a": None}, {"a": 1}]), ValueError, "must match"),
        (lambda: trees.stack([{"a": np.array(["x"])}] * 2), TypeError, "leaf 'a'"),
        (lambda: trees.concatenate([{"a": 1.0}] * 2), ValueError, "axis must be.*leaf 'a'"),
        (lambda: trees.minibatches(np.ones(3), 4, KEY), ValueError, "size must be at most"),
        (lambda: trees.minibatches(np.ones(3), 1, KEY, axes=2), ValueError, "an axis 1"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_leaves_of_different_shapes_are_named(lib):
    parts = [{"a": lib(np.ones(shape))} for shape in ((2, 3), (2, 4))]
    assert trees.concatenate(parts, axis=1)["a"].shape == (2, 7)
    for join in (trees.stack, trees.concatenate):
        with pytest.raises(ValueError, match=r"leaf 'a'.*\(2, 3\), \(2, 4\)"):
            join(parts)


@pytest.mark.only("torch", "jax", kernels=True)
def test_a_rollout_is_stacked_and_shuffled_under_a_compiler(lib):
    def prepare(steps, key):
        return trees.take(trees.minibatches(trees.stack(steps), 2, key, axes=2), 1)

    steps = [lib({"obs": (np.full((3, 2), i + 0.5),), "action": np.arange(3)}) for i in range(2)]
    assert_equal(lib.compile(prepare)(steps, lib(KEY)), prepare(steps, lib(KEY)))


def test_a_tensordict_is_a_tree():
    run_python("""
        import rlcore, torch
        from tensordict import TensorDict
        steps = [TensorDict({"x": torch.full((3,), i)}, batch_size=[3]) for i in range(2)]
        last = rlcore.trees.take(rlcore.trees.stack(steps), [1])
        assert isinstance(last, TensorDict) and last["x"].tolist() == [[1, 1, 1]]
        assert last.auto_batch_size_().batch_size == (1, 3)
    """)


def test_distributions_are_stacked_whether_or_not_jax_is_imported():
    code = """
        import sys, numpy as np, pytest
        from rlcore import distributions, trees

        def check():
            steps = [distributions.MultiCategorical(x, (2, 3)) for x in np.eye(5)]
            last = trees.take(trees.stack(steps), 4)
            np.testing.assert_array_equal(last.log_prob([0, 2]), steps[4].log_prob([0, 2]))
            with pytest.raises(ValueError, match=r"sizes .2, 3. and another the sizes .3, 2."):
                trees.stack([steps[0], distributions.MultiCategorical(np.zeros(5), (3, 2))])

        check()
        assert "jax" not in sys.modules
        import jax
        check()
    """
    run_python(code)


def test_distributions_of_two_classes_are_not_stacked():
    class Greedy(rlcore.distributions.Categorical):
        pass

    with pytest.raises(ValueError, match="one has a Categorical and another a Greedy"):
        trees.stack([rlcore.distributions.Categorical(np.ones(2)), Greedy(np.ones(2))])
