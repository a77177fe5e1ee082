"""Random changes to trees of parameters."""

import collections

import jax
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcore
from rlcore.mutation import ERLMutation, erl_mutate, gaussian_mutate, skip_normalization
from support import assert_close, assert_equal, assert_fits, assert_follows, host
from tolerances import SIGNIFICANCE

KEY = np.uint32([0, 1])
ALWAYS = {"matrix_prob": 1.0, "vec_relative_prob": 1.0}


def keys(count):
    return rlcore.random.split(KEY, count)


@pytest.mark.parametrize("shape", [(), (2, 2), (3, 5, 7), (8, 4, 3, 3), (257, 1), (0, 3)])
@pytest.mark.only("numpy", "torch", "strict")
@given(fraction=st.floats(0, 1))
@pytest.mark.costly
def test_exactly_the_asked_number_of_entries_change(lib, shape, fraction):
    size = int(np.prod(shape))
    count = min(size, max(round(fraction * size), fraction > 0))
    ones = lib(np.ones(shape))
    for child in (
        erl_mutate(ones, KEY, num_mutation_frac=fraction, **ALWAYS),
        gaussian_mutate(ones, KEY, num_mutation_frac=fraction),
    ):
        assert (host(child) != 1).sum() == count


@pytest.mark.at_scale
def test_positions_are_uniform_singly_and_in_pairs(lib):
    children = ERLMutation(num_mutation_frac=2 / 12, matrix_prob=1.0)(
        lib(np.ones((20_000, 3, 4))), KEY
    )
    positions = np.nonzero(host(children).reshape(-1, 12) != 1)[1].reshape(-1, 2)
    assert_fits(positions, np.ones(12))
    assert_fits(positions @ [12, 1], np.triu(np.ones((12, 12)), 1).ravel())


def test_positions_in_a_large_leaf_do_not_cluster(lib):
    changed = host(ERLMutation(matrix_prob=1.0)(lib(np.ones((4, 256, 256))), KEY)) != 1
    for axis in (1, 2):  # without replacement, a line's count is hypergeometric
        statistic = ((changed.sum(axis) - 25.6) ** 2 / (25.6 * 0.9)).sum()
        assert SIGNIFICANCE < scipy.stats.chi2(4 * 255).cdf(statistic) < 1 - SIGNIFICANCE


def test_three_branches_have_their_shares_and_scales(lib):
    """With weights of 1e5, the size of a change tells its branch."""
    options = {
        "mut_strength": 1e-4,
        "super_mut_strength": 0.1,
        "super_mut_prob": 0.2,
        "reset_prob": 0.05,
    }
    with lib.with_float64():
        child = host(
            erl_mutate(
                lib(np.full(20_000, -1e5), "float64"),
                KEY,
                num_mutation_frac=1.0,
                **ALWAYS,
                **options,
            )
        )
    reset, change = np.abs(child) < 10, child + 1e5
    large = ~reset & (np.abs(change) > 60)
    hidden = scipy.stats.norm(0, 1e4).cdf(60) * 2 - 1
    assert change.all()
    assert_fits(reset + 2 * large, [0.75 + 0.2 * hidden, 0.05, 0.2 * (1 - hidden)])
    assert_follows(child[reset], scipy.stats.norm)
    assert_follows(change[large], scipy.stats.norm(0, 1e4))
    assert_follows(change[~reset & ~large], scipy.stats.norm(0, 10))


@pytest.mark.at_scale
def test_gates_and_noise_are_independent_between_leaves_and_members(lib):
    tree = {"a": np.ones((8000, 2, 2)), "b": np.ones((8000, 2, 2)), "v": np.ones((8000, 4))}
    mutation = ERLMutation(
        vec_relative_prob=0.3, num_mutation_frac=1.0, super_mut_prob=0, reset_prob=0
    )
    a, b, v = (x.reshape(8000, 4) - 1 for x in host(mutation(lib(tree), KEY)).values())
    assert_fits(
        4 * a.any(1) + 2 * b.any(1) + v.any(1), np.einsum("i,j,k", [1, 3], [1, 3], [7, 3]).ravel()
    )
    for x, y in ((a, b), (a[1:], a[:-1]), (a[:, 0], a[:, 1])):
        assert scipy.stats.pearsonr(x.ravel(), y.ravel())[1] > SIGNIFICANCE


def test_gaussian_noise(lib):
    for fraction in (1.0, 0.5):
        change = (
            host(
                gaussian_mutate(lib(np.full(20_000, 3.0)), KEY, std=0.5, num_mutation_frac=fraction)
            )
            - 3
        )
        assert_follows(change[change != 0], scipy.stats.norm(0, 0.5))


def test_member_i_gets_key_i_whatever_the_order_of_the_dict(lib):
    tree = {name: np.random.default_rng(0).normal(size=(3, 20, 9)) for name in "ba"}
    children = host(ERLMutation()(lib(tree), KEY))
    assert_equal(ERLMutation()(lib(tree), keys(3)), children)
    with rlcore.use_kernels(not lib.kernels):
        alone = erl_mutate({name: tree[name][2].astype("f") for name in "ab"}, keys(3)[2])
    assert_close({name: x[2] for name, x in children.items()}, alone)


def test_a_batch_of_typed_jax_keys():
    ones, typed = jax.numpy.ones((3, 4, 4)), jax.random.split(jax.random.key(1), 3)
    assert_equal(ERLMutation()(ones, typed), jax.vmap(erl_mutate)(ones, typed))


def test_only_leaves_that_could_mutate_are_clipped(lib):
    tree = lib(
        {
            "w": np.full((2, 2), 9.0),
            "b": np.full(2, 9.0),
            "LayerNorm_0": np.full((2, 2), 9.0),
            "n": np.full((2, 2), 9),
        }
    )
    child = erl_mutate(tree, KEY, weight_max_magnitude=2.0, matrix_prob=1e-9)
    assert_equal(child["w"], np.full((2, 2), 2))
    assert all(child[name] is tree[name] for name in ("b", "LayerNorm_0", "n"))


def changed_paths(before, after):
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".")
        for (path, x), y in pairs
        if x is not y
    }


def test_containers_come_back_as_they_were_and_prefixes_match_whole_names():
    Pair, one = collections.namedtuple("Pair", "w name"), np.ones((2, 2))
    tree = collections.defaultdict(
        list, layers=[Pair(one, "text")] * 11, empty=None, rate=0.5, ends=(one,)
    )
    child = erl_mutate(tree, KEY, skip=["layers.1", "ends."], **ALWAYS)
    assert jax.tree.structure(child) == jax.tree.structure(tree)
    assert changed_paths(tree, child) == {f"layers.{i}.w" for i in range(11) if i != 1}
    assert changed_paths(tree, erl_mutate(tree, KEY, skip=lambda path: "layers" in path)) == {
        "ends.0"
    }


def test_torch_state_dict():
    module = torch.nn.Sequential(
        torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.LayerNorm((4, 2))
    )
    state = module.state_dict()
    assert changed_paths(state, erl_mutate(state, KEY, **ALWAYS)) == {
        f"{i}.{name}" for i in range(3) for name in ("weight", "bias")
    }
    child = erl_mutate(state, None, skip=skip_normalization(module), **ALWAYS)
    assert changed_paths(state, child) == {"0.weight", "0.bias"}
    assert child._metadata == state._metadata
    module.load_state_dict(child)
    assert not erl_mutate(dict(module.named_parameters()), KEY)["0.weight"].requires_grad


POPULATION = {"a": np.ones((3, 2, 2)), "b": {"c": np.ones((3, 2))}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ERLMutation(matrix_prob=1.1), r"matrix_prob must be in \[0, 1\]"),
        (lambda: ERLMutation(super_mut_prob=0.6, reset_prob=0.6), "must sum to at most 1"),
        (lambda: erl_mutate(POPULATION, KEY, reset_prob=np.array(0.99)), "must sum to at most 1"),
        (lambda: ERLMutation(num_mutation_frac=-0.1), "num_mutation_frac must be in"),
        (
            lambda: gaussian_mutate(POPULATION, KEY, num_mutation_frac=2),
            "num_mutation_frac must be in",
        ),
        (
            lambda: ERLMutation()({**POPULATION, "b": {"c": np.ones((4, 2))}}, KEY),
            "leaf 'b.c' must have 3 members",
        ),
        (lambda: ERLMutation()(POPULATION, keys(2)), "one for each of the 3 members"),
        (lambda: erl_mutate(POPULATION, KEY, skip="b.d"), "'b.d', which starts no path"),
        (lambda: erl_mutate(POPULATION, KEY, skip=3), "skip must be a predicate"),
        (lambda: erl_mutate(torch.nn.Linear(1, 1), KEY), "state_dict"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.only("numpy", "torch", "jax")
def test_the_clip_keeps_every_weight_finite(lib):
    tree = {
        "large": lib(np.full((30, 30), 6e4), "float16"),
        "mask": lib(np.full((30, 30), -np.inf)),
    }
    assert all(np.isfinite(x).all() for x in host(erl_mutate(tree, KEY, **ALWAYS)).values())


def test_skip_normalization_spares_a_modules_buffers():
    module = torch.nn.Sequential(torch.nn.Linear(6, 6))
    module[0].register_buffer("causal", torch.full((6, 6), -np.inf).triu(1))
    before, skip = module.state_dict(), skip_normalization(module)
    for after in (
        erl_mutate(before, KEY, skip=skip, **ALWAYS),
        gaussian_mutate(before, KEY, skip=skip),
    ):
        assert_equal(after["0.causal"], before["0.causal"])
        assert not torch.equal(after["0.weight"], before["0.weight"])
