"""Every row of the table under each framework's autodiff, vmap and compiler."""

import collections

import jax
import numpy as np
import pytest
import torch

import rlcore
from support import assert_close, dtype_name, host, run_python
from table import ROWS
from tolerances import DERIVATIVE_TOLERANCE

pytestmark = pytest.mark.only("torch", "jax")
KEY = np.uint32([0, 1])


def rows(condition=lambda row: True):
    return pytest.mark.parametrize(
        "row", [row for row in ROWS if condition(row)], ids=lambda row: row.name
    )


class Line:
    """A random weighted sum of a row's results, along a random direction of its variables."""

    def __init__(self, lib, row):
        self.row, self.arguments = row, row.arguments()
        rng = np.random.default_rng(1)
        self.direction = {
            name: rng.uniform(-1, 1, self.arguments[name].shape) for name in row.variables
        }
        self.weights = tuple(rng.uniform(-1, 1, x.shape) for x in row.expected(self.arguments))
        self.native, self.native_weights = lib(self.arguments), lib(self.weights)
        self.point = {name: self.native[name] for name in (*row.variables, *row.constants)}
        self.tangent = {
            name: lib(self.direction.get(name, np.ones(x.shape))) for name, x in self.point.items()
        }

    def __call__(self, point):
        results = zip(self.row({**self.native, **point}), self.native_weights, strict=True)
        return sum((x * weights).sum() for x, weights in results if "float" in dtype_name(x))

    def _oracle(self, step):
        moved = {name: self.arguments[name] + step * d for name, d in self.direction.items()}
        results = zip(self.row.expected({**self.arguments, **moved}), self.weights, strict=True)
        return sum((x * weights).sum() for x, weights in results if x.dtype.kind == "f")

    def slope(self):
        return (self._oracle(1e-6) - self._oracle(-1e-6)) / 2e-6

    def curvature(self):
        return (self._oracle(1e-4) - 2 * self._oracle(0) + self._oracle(-1e-4)) / 1e-8

    def along(self, gradient):
        return sum((gradient[name] * self.tangent[name]).sum() for name in self.row.variables)

    def check(self, gradient):
        assert_close(self.along(gradient), self.slope(), DERIVATIVE_TOLERANCE)
        assert not any(host(gradient[name]).any() for name in self.row.constants)


def backpropagate(lib, function, point, **options):
    if lib.name == "jax":
        return jax.jit(jax.grad(function))(point)
    point = {
        name: x if x.requires_grad else x.clone().requires_grad_() for name, x in point.items()
    }
    value = function(point) + sum(0 * x.sum() for x in point.values())
    return dict(
        zip(point, torch.autograd.grad(value, list(point.values()), **options), strict=True)
    )


@rows(lambda row: row.variables or row.constants)
@pytest.mark.every_case
def test_gradient_matches_finite_differences(lib, row):
    line = Line(lib, row)
    line.check(backpropagate(lib, line, line.point))
    if lib.name == "torch":
        line.check(torch.func.grad(line)(line.point))


@rows(lambda row: row.variables and not row.first_order)
def test_forward_mode_and_second_derivatives(lib, row):
    line, transforms = Line(lib, row), lib.transforms

    def derivatives(point):
        slope = transforms.jvp(line, (point,), (line.tangent,))[1]
        return slope, line.along(
            transforms.jvp(transforms.grad(line), (point,), (line.tangent,))[1]
        )

    results = (jax.jit(derivatives) if lib.name == "jax" else derivatives)(line.point)
    assert_close(results, (line.slope(), line.curvature()), DERIVATIVE_TOLERANCE)
    if lib.name == "torch":
        twice = backpropagate(
            lib, lambda p: line.along(backpropagate(lib, line, p, create_graph=True)), line.point
        )
        assert_close(line.along(twice), line.curvature(), DERIVATIVE_TOLERANCE)


@rows(lambda row: row.variables and row.first_order)
def test_first_order_functions_refuse_other_derivatives(lib, row):
    line, transforms = Line(lib, row), lib.transforms
    with pytest.raises(TypeError, match=r"forward.mode"):
        transforms.jvp(line, (line.point,), (line.tangent,))
    with pytest.raises(TypeError, match="second derivative"):
        transforms.grad(lambda p: line.along(transforms.grad(line)(p)))(line.point)
    if lib.name == "torch":
        with pytest.raises(TypeError, match="second derivative"):
            backpropagate(
                lib,
                lambda p: line.along(backpropagate(lib, line, p, create_graph=True)),
                line.point,
            )


@rows()
def test_vmap_and_scan_equal_a_loop(lib, row):
    members = [row.arguments(seed) for seed in range(2)]
    stacked = lib({name: np.stack([member[name] for member in members]) for name in members[0]})
    expected = tuple(map(np.stack, zip(*(host(row(lib(m))) for m in members), strict=True)))
    if lib.name == "torch":
        assert_close(torch.vmap(row)(stacked), expected)
        return
    both = jax.jit(
        lambda x: (jax.vmap(row.__call__)(x), jax.lax.scan(lambda _, m: (None, row(m)), None, x)[1])
    )
    with jax.numpy_rank_promotion("raise"):
        assert_close(both(stacked), (expected, expected))


@rows(lambda row: row.variables and row.first_order)
def test_vmap_of_a_hand_written_gradient(lib, row):
    line = Line(lib, row)
    pair = {name: lib(np.stack([host(x), host(x)])) for name, x in line.point.items()}
    gradients = lib.transforms.vmap(lib.transforms.grad(line))(pair)
    line.check({name: x[1] for name, x in gradients.items()})


@rows()
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_compiles_to_one_graph(lib, row):
    arguments = lib(row.arguments())
    function, options = row.function, row.options
    assert_close(lib.compile(lambda x: (function(**x, **options),))(arguments), row(arguments))


@rows(lambda row: "tiled" not in row.name)  # its loop over tiles is unrolled
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_one_dynamic_graph_serves_every_batch_size(lib, row):
    function, options, graphs = row.function, row.options, []

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: function(**x, **options), fullgraph=True, dynamic=True, backend=count
    )
    for batch in (11, 13):
        arguments = lib(row.arguments(batch=batch))
        # Eagerly first, since Torch compiles again once rlcore has cached a new type of argument.
        expected = function(**arguments, **options)
        assert_close(compiled(arguments), expected)
    assert len(graphs) == 1


@rows()
@pytest.mark.only("jax", kernels=True)
def test_jax_in_its_strictest_modes(lib, row):
    arguments = lib(row.arguments())
    expected = row(arguments)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        eager = row(arguments)
        with jax.transfer_guard("disallow"):
            compiled = lib.compile(row)(arguments)
    assert_close((eager, compiled), (expected, expected))


@pytest.mark.only("jax", kernels=True)
def test_a_users_callback_keeps_the_users_strict_mode(lib):
    x, key = lib((np.ones((1, 2, 4)), np.uint32([0, 1])))

    def broadcasting(a, *_):
        return a + x[0, 0]

    with jax.numpy_rank_promotion("raise"):
        with pytest.raises(ValueError, match="rank_promotion"):
            rlcore.evolution.next_generation(x, [0.0], key, mutation=broadcasting)
        with pytest.raises(ValueError, match="rank_promotion"):
            rlcore.losses.tiled_transducer_loss(broadcasting, x, x, [[1]], [2], [1])


@pytest.mark.only("torch", kernels=True)
def test_python_numbers_that_change_need_no_new_graph(lib):
    key, population = lib((np.uint32([0, 1]), np.arange(20.0)))

    def draws(n, low):
        uniform = rlcore.random.uniform(key, 3, low, 99.0)
        return (
            rlcore.random.randint(key, 3, 0, n),
            uniform,
            rlcore.evolution.get_member(population, n),
        )

    compiled = lib.compile(draws)  # which raises at its ninth compilation
    for n in range(5, 16):
        assert_close(compiled(n, n / 2), draws(n, n / 2))


@pytest.mark.only("torch", kernels=True)
def test_a_masked_array_is_refused_under_the_compiler_and_in_a_deque(lib):
    hidden = np.ma.masked_array(np.float32([1, 2]), [0, 1])
    with pytest.raises(TypeError, match="mask would be ignored"):
        torch.compile(rlcore.losses.l2_loss, backend="eager")(lib([0.0, 0]), hidden)
    for nested in (collections.deque([hidden]), [[hidden], [hidden.data]]):
        with pytest.raises(TypeError, match="mask would be ignored"):
            rlcore.losses.l2_loss(nested)


@pytest.mark.only("jax", kernels=True)
def test_second_derivative_of_n_step_returns_at_a_gamma_of_zero(lib):
    def total(gamma):
        data, options = ([1.0, 2, 3, 4, 5], [1.0] * 5, [0] * 5), {"stop_target_gradients": False}
        return rlcore.returns.n_step_returns(*data, n=5, gamma=gamma, **options).sum()

    assert_close(jax.grad(jax.grad(total))(0.0), 2 * (3 + 4 + 5 + 1))


@rows(lambda row: row.variables)
@pytest.mark.only("jax", kernels=True)
def test_eager_grad_takes_numpy_arrays_and_python_floats(lib, row):
    line = Line(lib, row)
    point = {name: x.tolist() if x.ndim == 0 else x for name, x in host(line.point).items()}
    line.check(jax.grad(line)(point))


@pytest.mark.only("jax")
def test_eager_grad_by_a_python_temperature(lib):
    def entropy(temperature):
        return rlcore.distributions.Categorical(lib([0.0, 1, 2]), temperature=temperature).entropy()

    assert float(jax.grad(entropy)(0.3)) == pytest.approx(1.4057, abs=1e-4)


@rows(lambda row: row.variables and row.first_order)
@pytest.mark.only("torch")
@pytest.mark.costly
def test_hand_written_gradients_survive_the_compiler(lib, row):
    line = Line(lib, row)
    function, options, native, weights = row.function, row.options, line.native, line.native_weights

    def total(point):
        results = function(**{**native, **point}, **options)
        results = results if isinstance(results, tuple) else (results,)
        return sum((x * w).sum() for x, w in zip(results, weights, strict=True))

    line.check(backpropagate(lib, lib.compile(total), line.point))
    line.check(lib.compile(torch.func.grad(total))(line.point))


@rows()
@pytest.mark.only("torch")
def test_autocast_changes_nothing(lib, row):
    arguments = lib(row.arguments())
    with torch.autocast(lib.device or "cpu", torch.bfloat16):
        results = row(arguments)
    assert list(map(dtype_name, results)) == list(map(dtype_name, row(arguments)))
    assert_close(results, row(arguments))


@pytest.mark.only("torch", kernels=True)
def test_annealed_python_floats_compile_once(lib):
    function = lib.compile(lambda x, epsilon: rlcore.distributions.EpsilonGreedy(x, epsilon).probs)
    for epsilon in (*np.linspace(0.9, 0.1, 12).tolist(), np.float64(0.5)):
        assert_close(function(lib([0.0, 1]), epsilon), np.array([epsilon / 2, 1 - epsilon / 2]))


@pytest.mark.only("torch", kernels=True)
@pytest.mark.on_host
def test_compiled_mutation_of_a_state_dict_with_a_numpy_key(lib):
    def mutate(state, key):
        return rlcore.mutation.erl_mutate(state, rlcore.random.split(key)[1], matrix_prob=1.0)

    state, key = torch.nn.Linear(5, 5).state_dict(), np.uint32([0, 1])
    assert_close(dict(lib.compile(mutate)(state, key)), dict(mutate(state, key)))


@pytest.mark.only("jax", kernels=True)
def test_python_scalars_through_jit_do_not_widen_under_x64(lib):
    with lib.with_float64():
        errors = jax.jit(rlcore.losses.td_learning)(lib([0.0]), 1.0, 0.9, lib([0.0]))
    assert dtype_name(errors) == "float32"


def check_gradients_under_shard_map(row):
    mesh, split = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)), jax.P("d")
    arguments = {k: x for k, x in row.arguments(batch=4).items() if k not in row.shared}
    name = row.variables[0]

    def gradient(function):
        total = jax.grad(lambda x: function({**arguments, name: x})[0].sum())
        return jax.jit(total)(arguments[name])

    for kernels in (True, False):
        with rlcore.use_kernels(kernels):
            sharded = jax.shard_map(lambda x: row(x), mesh=mesh, in_specs=split, out_specs=split)
            assert_close(gradient(sharded), gradient(row))


def check_other_shardings():
    mesh, score = (
        jax.make_mesh((2,), "d", (jax.sharding.AxisType.Auto,)),
        rlcore.losses.token_log_probs,
    )
    logits, tokens = jax.random.normal(jax.random.key(0), (4, 7)), jax.numpy.arange(4)
    split = jax.device_put((logits, tokens), jax.NamedSharding(mesh, jax.P("d")))
    assert "all-gather" not in jax.jit(score).lower(*split).compile().as_text()
    assert_close(jax.jit(score)(*split), score(logits, tokens))

    # The manual's two remedies for NumPy input, from which JAX cannot tell the mesh in time.
    rows, on_host = jax.NamedSharding(mesh, jax.P("d")), (np.asarray(logits), np.asarray(tokens))
    sharded = jax.jit(lambda *arrays: score(*arrays), in_shardings=rows)
    assert "all-gather" not in sharded.lower(*jax.device_put(on_host, rows)).compile().as_text()
    with jax.set_mesh(mesh):
        assert "all-gather" not in sharded.lower(*on_host).compile().as_text()

    def weight_gradient(score_hidden):
        return jax.grad(lambda weight: score_hidden(logits, weight, tokens, tokens > 0).sum())(
            logits
        )

    def linear(hidden, weight, tokens, valid):
        return rlcore.losses.linear_token_log_probs(
            hidden, weight, tokens, valid=valid, tile_size=1
        )

    specs = jax.P("d"), jax.P(), jax.P("d"), jax.P("d")
    by_device = jax.jit(jax.shard_map(linear, mesh=mesh, in_specs=specs, out_specs=jax.P("d")))
    assert_close(weight_gradient(by_device), weight_gradient(linear))

    shared = jax.shard_map(score, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    assert_close(
        jax.grad(lambda x: shared(x, tokens).sum())(logits[:2]),
        jax.grad(lambda x: score(jax.numpy.tile(x, (2, 1)), tokens).sum())(logits[:2]),
    )


@pytest.mark.only("jax", kernels=True)
@pytest.mark.on_host
def test_gradients_under_shard_map(lib):
    code = """
        from rules.test_transforms import check_gradients_under_shard_map, check_other_shardings
        from table import ROWS
        rows = {row.name: row for row in ROWS}
        for name in ("rnnt_loss", "token_log_probs", "token_entropy"):
            check_gradients_under_shard_map(rows[f"losses.{name}"])
        check_other_shardings()
    """
    run_python(code, JAX_NUM_CPU_DEVICES="2")


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    "call",
    [
        lambda x, t: rlcore.mutation.erl_mutate(x, KEY, num_mutation_frac=t, mut_strength=t),
        lambda x, t: rlcore.mutation.gaussian_mutate(x, KEY, num_mutation_frac=t, std=t),
        lambda x, t: rlcore.losses.normalize_advantages(x, eps=t),
        lambda x, t: rlcore.losses.group_advantages(x, eps=t),
        lambda x, t: rlcore.losses.transform_to_2hot(x, -t, t, 5),
        lambda x, t: rlcore.losses.transform_to_hl_gauss(x, -t, t, 5),
        lambda x, t: rlcore.losses.signed_hyperbolic(x, t),
        lambda x, t: rlcore.returns.gae(x, x, x, x > 1, gamma=t, lam=t),
    ],
)
def test_eager_jax_compiles_nothing_new_for_an_annealed_number(lib, call):
    x, events = lib(np.ones((4, 5))), []

    def note(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        jax.jit(lambda x: x + 1)(x)
        assert events
        call(x, 0.3)
        events.clear()
        call(x, 0.301)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not events


@pytest.mark.only("torch", kernels=True)
@pytest.mark.on_host
def test_numpy_sizes_pass_through_the_compiler(lib):
    """Gymnasium's spaces hold their sizes as NumPy integers."""

    def step(logits, sizes, count):
        policy = rlcore.distributions.MultiCategorical(logits, sizes)
        return policy.entropy(), rlcore.evolution.elite_select(logits, count)

    logits, first = lib(np.arange(10.0).reshape(2, 5)), (np.array([2, 3]), np.int64(2))
    expected, whole = step(logits, (2, 3), 2), lib.compile(step)
    assert_close(whole(logits, *first), expected)
    with pytest.raises(RuntimeError, match="pass Python ints"):
        whole(logits, np.array([3, 2]), np.int64(2))

    torch.compiler.reset()
    in_pieces = torch.compile(step, backend="aot_eager")
    assert_close(in_pieces(logits, *first), expected)
    assert_close(in_pieces(logits, np.array([3, 2]), np.int64(3)), step(logits, (3, 2), 3))
