"""The states of evolution strategies: their trees, transforms, checkpoints and refusals."""

import dataclasses
import io
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from nnx_mark import needs_nnx
from strategies import FITNESS, KEY, SIZE, STRATEGIES, every_strategy, flat, network

from rlcore import evolution, mutation, random
from support import Library, assert_close, assert_equal, host, tree_leaves, tree_map
from tolerances import TOLERANCES

TORCH, JAX = Library("torch"), Library("jax")


def generation(es, state):
    """Rank the members by their first bias."""
    return es.tell(state, es.ask(state)["layer"]["bias"][:, 0])


def run(es, state, generations=2):
    for _ in range(generations):
        state = generation(es, state)
    return state


@every_strategy
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_other_leaves_pass_through(lib, es):
    others = lib({"steps": np.array(3), "frozen": np.ones(2), "empty": np.ones((0, 2))})
    alone = run(es, es.init(lib(network()), lib(KEY)))
    es = dataclasses.replace(es, skip="frozen")
    state = run(es, es.init({**lib(network()), **others, "name": "a", "none": None}, lib(KEY)))
    population, member = es.ask(state), es.member(state, 1)
    for tree in (state.mean, population, member):
        assert (tree["name"], tree["none"]) == ("a", None)
    for name, x in host(others).items():
        assert_equal((state.mean[name], member[name]), (x, x))
        assert_equal(population[name], np.stack([x] * SIZE))
    assert_equal(state.mean["layer"], alone.mean["layer"])


def test_the_gradient_of_what_does_not_evolve_is_zero():
    es = evolution.OpenES(SIZE)
    state = es.init({"w": np.ones(2), "LayerNorm": np.ones(2), "name": "a"}, KEY)
    gradient = es.gradient(state, FITNESS)
    assert (gradient["LayerNorm"].tolist(), gradient["name"]) == ([0, 0], None)


@every_strategy
@pytest.mark.only("numpy", "torch", kernels=True)
def test_a_state_never_changes(lib, es):
    params, key = tree_map(lambda x: x + 0, lib(network())), random.split(lib(KEY))[0]
    params["scale"] = params["scale"][None]
    state = es.init(params, key)
    before = tree_map(np.copy, host(state))
    for x in (*tree_leaves(params), key):
        x[...] = 0
    run(es, state)
    with pytest.raises(ValueError, match=r"fitness must have shape \(8,\), one for each member"):
        es.tell(state, FITNESS[:-1])
    assert_equal(state, before)


@every_strategy
@pytest.mark.only("jax")
def test_runs_in_scan_and_vmap(lib, es):
    def search(key):
        first = es.init(lib(network()), key)
        return jax.lax.scan(lambda state, _: (generation(es, state), None), first, length=2)[0]

    states = jax.jit(jax.vmap(search))(keys := random.split(lib(KEY)))
    assert_close(tree_map(lambda x: x[1], states), run(es, es.init(lib(network()), keys[1])))


@every_strategy
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_one_compiled_graph_serves_every_generation(lib, es):
    state = es.init(lib(network()), lib(KEY))
    step = lib.compile(lambda state: generation(es, state))
    first = step(state)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(step(first), run(es, state))


@pytest.mark.only("torch", "jax", kernels=True)
def test_std_and_learning_rate_may_be_traced(lib):
    def step(state, std, learning_rate):
        return generation(evolution.OpenES(SIZE, std=std, learning_rate=learning_rate), state)

    state, compiled = evolution.OpenES(SIZE).init(lib(network()), lib(KEY)), lib.compile(step)
    assert_close(compiled(state, lib(0.5), lib(0.25)), step(state, 0.5, 0.25))
    assert np.isnan(flat(compiled(state, lib(0.5), lib(-1.0)).mean)).all()


@every_strategy
def test_a_python_float_does_not_start_to_evolve_under_jit(es):
    state = es.init({**JAX(network()), "dropout": 0.5}, JAX(KEY))
    compiled = jax.jit(lambda state: generation(es, state))(state)
    assert compiled.mean["dropout"] == 0.5
    assert_close(compiled.mean["layer"], generation(es, state).mean["layer"])


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    with torch.serialization.safe_globals([type(state)]):
        return torch.load(io.BytesIO(file.getvalue()))


def through_the_host(state):
    """Like most of JAX's checkpoints, this gives NumPy arrays, in bfloat16 too."""
    return jax.device_get(state)


@every_strategy
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_a_resumed_run_continues_bit_for_bit(lib, es):
    params = lib(network()) | {"half": lib(np.ones((2, 2)), lib.halves[-1])}
    state = run(es, es.init(params, lib(KEY)))
    own_way = {"torch": through_torch_save, "jax": through_the_host}.get(lib.name, lambda x: x)
    es_again, pickled = pickle.loads(pickle.dumps((es, state)))
    expected = run(es, es.tell(state, lib(FITNESS)))
    for loaded in (pickled, own_way(state)):
        assert_equal(run(es_again, es_again.tell(loaded, lib(FITNESS))), expected)


def test_saved_strategies_and_states_continue_as_they_did():
    saved = pickle.loads((Path(__file__).parents[1] / "data" / "evolution-1.pickle").read_bytes())
    assert {name: es for name, (es, _, _) in saved.items()} == STRATEGIES
    for es, state, later_population in saved.values():
        assert_close(es.ask(run(es, state)), later_population)


@pytest.mark.parametrize("name", ["rank-1", "SNES"])
def test_a_torch_module_with_buffers_and_tied_weights(name):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    model, layers[2].weight = torch.nn.Sequential(*layers).eval(), layers[0].weight
    es = dataclasses.replace(STRATEGIES[name], std=0.1, skip=mutation.skip_normalization(model))
    inputs = torch.linspace(-1, 1, 12).reshape(4, 3)
    with pytest.warns(UserWarning, match="shares its storage") as caught:
        es.init(model.state_dict(), KEY)
    assert caught[0].filename == __file__

    def score(params):
        return -torch.func.functional_call(model, params, inputs).square().mean()

    state = first = es.init(dict(model.named_parameters()), random.Generator(0))
    for _ in range(20):
        state = es.tell(state, torch.vmap(score)(es.ask(state)))
    assert not any(x.requires_grad for x in tree_leaves(state))
    model.load_state_dict(state.mean, strict=False)
    assert score({}) == score(state.mean) > score(first.mean)
    assert model[1].weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["rank-1", "SNES"])
@pytest.mark.parametrize("library", ["equinox", pytest.param("nnx", marks=needs_nnx)])
def test_equinox_and_nnx_trees(name, library):
    import equinox as eqx

    if library == "nnx":
        from flax import nnx

        params = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Param)
    else:
        params = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    es = STRATEGIES[name]
    state = eqx.filter_jit(es.tell)(es.init(params, KEY), FITNESS)
    assert type(state.mean) is type(es.ask(state)) is type(es.member(state, 0)) is type(params)
    if name == "rank-1":
        assert len(jax.tree.leaves(es.factors(state))) == 3 * len(state.residual) // 2


@pytest.mark.parametrize("name", ["rank-1", "SNES"])
def test_tensordict_trees(name):
    import tensordict

    es, params = STRATEGIES[name], tensordict.TensorDict(TORCH(network()))
    state = es.tell(es.init(params, KEY), FITNESS)
    assert type(state.mean) is type(es.ask(state)) is type(es.member(state, 0)) is type(params)
    if name == "rank-1":
        assert es.factors(state)["layer"]["weight"][1].shape == (SIZE, 7, 1)


def test_an_outside_optimiser_takes_the_gradient():
    import optax

    es, params, adam = evolution.OpenES(32), JAX(np.zeros(4)), optax.adam(0.05)
    moments = adam.init(params)
    for key in random.split(JAX(KEY), 60):
        state = es.init(params, key)
        gradient = es.gradient(state, -abs(es.ask(state) - 1).sum(1))
        step, moments = adam.update(-gradient, moments)
        params += step
    assert abs(params - 1).max() < 0.2


@pytest.mark.parametrize("name", ["SNES", "CEM", "CMAES", "diagonal-CMAES"])
def test_each_weight_may_have_a_first_std_of_its_own(lib, name):
    params, stds = lib({"a": np.zeros(2), "b": np.zeros(3)}), {"b": [1.0, 2.0, 3.0], "a": 0.5}
    plain, es = STRATEGIES[name], dataclasses.replace(STRATEGIES[name], std=stds)
    members, noise = (flat(x.ask(x.init(params, lib(KEY))), 1) for x in (es, plain))
    assert_close(members, noise * [0.5, 0.5, 1, 2, 3], TOLERANCES["float32"])


@pytest.mark.parametrize(
    ("std", "message"),
    [
        ({"a": 1.0}, "std must be a tree like params, but lacks"),
        ([1.0, 2.0], r"std must have shape \(3,\)"),
        ({"a": 1.0, "b": [1, 0, 1]}, "std must be in"),
    ],
)
def test_a_first_std_that_does_not_fit_is_refused(std, message):
    with pytest.raises(ValueError, match=message):
        evolution.SNES(SIZE, std=std).init({"a": np.zeros(2), "b": np.zeros(3)}, KEY)


@pytest.mark.parametrize("name", ["SNES", "CMAES"])
def test_a_number_resets_the_std(name):
    es = dataclasses.replace(STRATEGIES[name], population_size=500)
    state = run(es, es.init(network(), KEY), 10)._replace(std=7.0)
    assert np.mean((flat(es.ask(state), 1) - flat(state.mean)) ** 2) == pytest.approx(49, rel=0.05)
    assert np.isfinite(flat(generation(es, state).mean)).all()


@pytest.mark.only("numpy", "jax", kernels=True)
@pytest.mark.on_host
def test_cma_es_refuses_a_negative_step_size(lib):
    es = STRATEGIES["diagonal-CMAES"]
    state = es.init(lib(np.zeros(2)), lib(KEY))._replace(std=lib(-1.0))
    with pytest.raises(ValueError, match=r"state\.std must be at least 0"):
        es.tell(state, FITNESS)
    if lib.name == "jax":
        assert np.isnan(jax.jit(es.tell)(state, FITNESS).mean).all()


def test_lists_serve_as_first_mean_and_as_fitness():
    es, scores = STRATEGIES["CMAES"], TORCH(FITNESS, "bfloat16").requires_grad_()
    state = es.init([0.0, 1, 2], TORCH(KEY))
    assert_equal(es.tell(state, list(scores)), es.tell(es.init(torch.arange(3.0), KEY), FITNESS))


def test_the_default_population_of_cma_es_grows_with_the_weights():
    es = evolution.CMAES()
    states = [es.init(np.zeros(n), KEY) for n in (1, 10, 40)]
    assert [es.num_members(x) for x in states] == [len(es.ask(x)) for x in states] == [4, 10, 15]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: evolution.OpenES(7), "population_size must be even"),
        (lambda: evolution.SNES(1), "population_size must be at least 2"),
        (lambda: evolution.CMAES(2**31), "population_size must be below"),
        (lambda: evolution.CEM(8.0), "population_size must be an int"),
        (lambda: evolution.OpenES(8, std=0), "std must be in"),
        (lambda: evolution.CMAES(std=np.inf), "std must be in"),
        (lambda: evolution.SNES(8, std=np.nan), "std must be in"),
        (lambda: evolution.OpenES(8, learning_rate=-1), "learning_rate must be in"),
        (lambda: evolution.OpenES(8, rank=0), "rank must be at least 1"),
        (lambda: evolution.OpenES(8, rank=True), "rank must be an int"),
        (lambda: evolution.OpenES(8, skip=3), "skip must be"),
        (lambda: evolution.CEM(8, elite_frac=0.1), "at least 2 elites"),
        (lambda: evolution.CEM(8, elite_frac=20), "elite_frac must be in"),
        (lambda: evolution.CMAES(diagonal="no"), "diagonal must be True or False"),
    ],
)
def test_bad_options_are_refused_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


HUGE = np.broadcast_to(np.float32(0), (2**16, 2**15))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda es, _: es.init(torch.nn.Linear(1, 1), KEY), "named_parameters"),
        (lambda es, _: es.init(np.arange(3), KEY), "params must have a float array"),
        (lambda es, _: es.init(np.zeros(3), 0), r"rlcore.random.key\(0\)"),
        (lambda es, _: es.init({"a.b": FITNESS, "a": {"b": FITNESS}}, KEY), "two for 'a.b'"),
        (lambda es, _: es.init(HUGE, KEY), r"under 2\*\*31 entries"),
        (lambda es, _: es.init(HUGE[0], KEY), "pass diagonal=True"),
        (lambda es, state: es.ask(state.mean), "state must be the CMAESState"),
        (lambda es, state: es.tell(FITNESS, state), "state must be the CMAESState"),
        (lambda _, state: STRATEGIES["OpenES"].ask(state), "state must be the OpenESState"),
        (lambda _, state: STRATEGIES["diagonal-CMAES"].ask(state), "diagonal=True"),
        (lambda es, state: es.ask(state._replace(mean=FITNESS)), "lacks .'layer.bias'"),
        (lambda es, state: es.tell(state, FITNESS[:, None]), r"got \(8, 1\)"),
        (lambda es, state: es.tell(state, [None] * SIZE), "fitness must be"),
        (lambda es, state: es.member(state, -1), r"index must be in \[0, 8\)"),
        (lambda es, state: es.member(state, None), "index must be"),
    ],
)
def test_bad_calls_are_refused(call, message):
    es = STRATEGIES["CMAES"]
    with pytest.raises((ValueError, TypeError), match=message):
        call(es, es.init(network(), KEY))


def test_factors_need_a_rank():
    es = STRATEGIES["OpenES"]
    with pytest.raises(ValueError, match="pass rank=1"):
        es.factors(es.init(network(), KEY))
