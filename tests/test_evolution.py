"""Mutation, crossover, selection and the generation step."""

import collections
import functools

import equinox
import flax.core
import flax.linen
import flax.nnx
import jax
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcore
from rlcore import evolution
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
def test_exactly_the_asked_number_of_entries_change(lib, shape, fraction):
    size = int(np.prod(shape))
    count = min(size, max(round(fraction * size), fraction > 0))
    ones = lib(np.ones(shape))
    for child in (
        erl_mutate(ones, KEY, num_mutation_frac=fraction, **ALWAYS),
        gaussian_mutate(ones, KEY, num_mutation_frac=fraction),
    ):
        assert (host(child) != 1).sum() == count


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


def test_flax_and_equinox_trees():
    class Network(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            return flax.linen.LayerNorm()(flax.linen.BatchNorm(True)(flax.linen.Dense(3)(x)))

    variables = flax.core.freeze(Network().init(jax.random.key(0), np.ones((1, 2))))
    child = erl_mutate(variables, KEY, **ALWAYS)
    assert isinstance(child, flax.core.FrozenDict)
    assert changed_paths(variables, child) == {
        f"params.{p}"
        for p in ("Dense_0.kernel", "Dense_0.bias", "BatchNorm_0.scale", "BatchNorm_0.bias")
    }

    members = [equinox.nn.MLP(2, 1, 4, 1, key=jax.random.key(i)) for i in range(3)]
    assert changed_paths(members[0], erl_mutate(members[0], KEY)) == {
        "layers.0.weight",
        "layers.1.weight",
    }
    population = equinox.filter_jit(evolution.next_generation)(
        evolution.stack(members), np.arange(3.0), KEY
    )
    assert_equal(evolution.get_member(population, 2)(np.ones(2)), members[2](np.ones(2)))


@pytest.mark.parametrize("unit_axis", [0, -1])
def test_erl_crossover_swaps_whole_units_with_their_biases(lib, unit_axis):
    shape = (6, 2, 3) if unit_axis == 0 else (3, 2, 6)

    def parent(value):
        shapes = {"0.weight": shape, "0.bias": (6,), "1.weight": shape, "1.running_mean": (6,)}
        return lib({name: np.full((2000, *size), value) for name, size in shapes.items()})

    first, second = host(
        evolution.erl_crossover(
            parent(1.0), parent(2.0), keys(2000), unit_axis=unit_axis, swap_prob=0.25
        )
    )
    assert all((first[name] + second[name] == 3).all() for name in first)
    assert (first["1.running_mean"] == 1).all()
    units = [np.moveaxis(first[f"{i}.weight"], 1 if unit_axis == 0 else -1, 1) for i in (0, 1)]
    assert (units[0] == first["0.bias"][..., None, None]).all()
    assert_fits((2 * units[0][..., 0, 0] + units[1][..., 0, 0] - 3).astype(int), [9, 3, 3, 1])


def test_uniform_crossover_swaps_entries_independently(lib):
    first, second = host(
        evolution.uniform_crossover(lib(np.zeros((5000, 2))), lib(np.ones((5000, 2))), KEY)
    )
    assert (first + second == 1).all()
    assert_fits(first.astype(int) @ [2, 1], np.ones(4))


@pytest.mark.parametrize("guest", [False, True])
def test_selection_ranks_nan_last_and_shares_ties(lib, guest):
    fitness = [np.nan, 2.0, -np.inf, 2.0, 5.0]
    fitness = fitness if guest else lib(fitness)
    assert_equal(evolution.elite_select(fitness, 5), np.array([4, 1, 3, 2, 0]))
    assert_fits(
        evolution.tournament_select(fitness, KEY, 20_000, tournament_size=2), [1, 6, 3, 6, 9]
    )


def test_a_generation_keeps_elites_selects_and_takes_in_the_actor(lib):
    population = {"w": lib(np.arange(1.0, 201)[:, None, None] * np.ones((4, 5))), "step": lib(7)}
    fitness = np.where(np.arange(200) == 150, np.nan, np.arange(200.0))
    actor = {"w": np.full((4, 5), -1.0), "step": np.array(0)}
    step = functools.partial(
        evolution.next_generation, population, lib(fitness), KEY, num_elites=3, actor=actor
    )
    children = host(step(mutation=ERLMutation(matrix_prob=1.0)))
    assert_equal(children["w"][-3:], host(population)["w"][-3:])
    assert (children["w"][150] == -1).all()
    assert children["step"] == 7
    others = np.delete(children["w"][:-3], 150, axis=0)
    parents = np.median(others, axis=(1, 2))
    assert ((others != parents[:, None, None]).sum(axis=(1, 2)) == 2).all()
    assert_follows(parents / 200, scipy.stats.beta(3, 1))
    crossed = host(step(mutation=None, crossover=evolution.uniform_crossover))["w"]
    assert collections.Counter(len(np.unique(w)) for w in crossed).most_common(1)[0][0] == 2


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
        (lambda: evolution.stack([]), "at least one tree"),
        (lambda: evolution.stack([POPULATION, {"a": np.ones(1)}]), r"differs in \['b.c'\]"),
        (
            lambda: evolution.replace_member(POPULATION, 0, POPULATION),
            r"leaf 'a' must have shape \(2, 2\)",
        ),
        (
            lambda: evolution.erl_crossover(POPULATION, POPULATION, KEY, unit_axis=2),
            "unit_axis must be an axis of 'b.c'",
        ),
        (lambda: evolution.elite_select([1, 2], 3), "n must be at most"),
        (
            lambda: evolution.next_generation(
                POPULATION, [1, 2, 3], KEY, num_elites=3, actor=POPULATION
            ),
            "num_elites must be at most 2",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_nnx_biases_follow_their_units():
    state = flax.nnx.state(flax.nnx.Linear(2, 30, rngs=flax.nnx.Rngs(0)))
    ones, twos = (jax.tree.map(lambda x, v=v: x * 0 + v, state) for v in (1, 2))
    bias, kernel = jax.tree.leaves(evolution.erl_crossover(ones, twos, KEY, unit_axis=-1)[0])
    assert_equal(kernel, np.stack([bias, bias]))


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


def actor_critic():
    encoder = torch.nn.Linear(4, 4)
    heads = {name: torch.nn.Sequential(encoder, torch.nn.Linear(4, 2)) for name in ("pi", "value")}
    return torch.nn.ModuleDict(heads)


def test_a_shared_encoder_evolves_once_and_stays_shared():
    model = actor_critic()
    population = evolution.stack(dict(actor_critic().named_parameters()) for _ in range(4))
    population = evolution.next_generation(population, [0, 1, 2, 3], KEY)
    member = evolution.get_member(population, 0)
    model.load_state_dict(member, strict=False)
    assert_equal(model["value"][0].weight, member["pi.0.weight"])


@pytest.mark.parametrize(
    "use",
    [
        lambda tree: evolution.stack([tree, tree]),
        lambda tree: erl_mutate(tree, KEY),
        lambda tree: gaussian_mutate(tree, KEY),
        lambda tree: evolution.uniform_crossover(tree, tree, KEY),
        lambda tree: evolution.erl_crossover(tree, tree, KEY, unit_axis=0),
    ],
)
def test_two_names_for_one_tensor_draw_a_warning_at_the_callers_line(use):
    with pytest.warns(UserWarning, match="'value.0.\\w+' shares .*named_parameters") as caught:
        use(actor_critic().state_dict())
    assert [warning.filename for warning in caught] == [__file__]


def test_a_shared_buffer_that_never_mutates_draws_no_warning():
    mask = torch.ones(2, dtype=torch.bool)
    tree = {"w": torch.zeros(2), "actor.mask": mask, "critic.mask": mask}
    assert evolution.stack([tree, tree])["critic.mask"].all()  # a warning would be an error


def test_slices_of_one_flat_tensor_are_not_taken_for_ties():
    flat = torch.zeros(8)
    tree = gaussian_mutate({"a": flat[:4], "b": flat[4:]}, KEY)
    assert not torch.equal(tree["a"], tree["b"])
