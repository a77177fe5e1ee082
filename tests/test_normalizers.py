"""Running statistics against plain float64 loops, and as trees under transforms."""

import io
import pickle

import jax
import numpy as np
import pytest
import torch

import rlcore
from rlcore.normalizers import PercentileScale, PopArt, ReturnScale, RunningMoments
from support import assert_close, assert_equal, dtype_name, host, run_python, tree_leaves

NAN = np.nan
transforming = pytest.mark.only("torch", "jax")


def normal(*shape):
    return np.random.default_rng(0).normal(3, 2, shape).astype("f")


def assert_moments(state, samples):
    samples = samples.astype(float)
    assert_close((state.mean, state.var), (samples.mean(0), samples.var(0)))
    assert float(state.count) == len(samples)


@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2, 3], [0, 4]])
def test_a_small_spread_around_a_large_mean_in_any_batches(lib, cuts):
    state = merged = empty = RunningMoments.init(lib(0.0))
    for batch in np.split(np.array([30000.0, 30002, 30004, 30006]), cuts):
        state, merged = state.update(lib(batch)), empty.update(lib(batch)).merge(merged)
    for result in (state, merged):
        assert_close((result.mean - 30000, result.var, result.count), (3.0, 5.0, 4.0))


def test_all_leading_axes_are_samples_and_the_old_state_stays(lib):
    x, empty = normal(4, 5, 2, 3), RunningMoments.init(lib(np.zeros((2, 3))))
    state = empty.update(lib(x[0, 0])).update(lib(x[0, 1:])).update(lib(x[1:]))
    assert_moments(state, x.reshape(-1, 2, 3))
    assert_equal(empty.normalize(lib(x)), x)


def test_samples_that_are_not_valid_may_hold_anything(lib):
    x, valid = normal(4, 5, 2), normal(4, 5) > 2
    dirty, empty = np.where(valid[..., None], x, NAN), RunningMoments.init(lib(x[0, 0]))
    state = empty.update(lib(dirty), valid=lib(valid))
    assert_moments(state, x[valid])
    for before in (empty, state):
        assert_equal(before.update(lib(dirty), valid=lib(valid & False)), before)


def test_a_tiny_variance_is_not_lost_beside_the_first_one(lib):
    state = RunningMoments.init(lib(0.0)).update(lib([1e-12, 3e-12]))
    assert_close((state.mean * 1e12, state.var * 1e24), (2.0, 1.0))


def test_a_few_outliers_merge_with_many_samples_in_either_order(lib):
    empty = RunningMoments.init(lib(0.0))
    few, many = empty.update(lib([-1e4, 1e4])), empty.update(lib([-1.0, 1]))
    many = many._replace(count=lib(2e8))
    assert_close((few.merge(many).var, many.merge(few).var), (2.0, 2.0))


@pytest.mark.only("numpy", "torch", "jax")
def test_single_samples_still_count_after_a_hundred_million(lib):
    state = RunningMoments.init(lib(0.0)).update(lib([99.0, 101]))
    for _ in range(26):
        state = state.merge(state)
    x, steps, before = lib(110.0), 1000, 2**27
    if lib.name == "jax":
        state = jax.lax.scan(lambda s, _: (s.update(x), None), state, length=steps)[0]
    else:
        for _ in range(steps):
            state = state.update(x)
    share = steps / (before + steps)
    assert float(state.count) + float(state.count_residual) == before + steps
    assert float(state.mean) - 100 == pytest.approx(10 * share, abs=4e-6)  # half a float32 step
    assert float(state.var) - 1 == pytest.approx(99 * share, rel=1e-3)


@pytest.mark.only("numpy", "torch", "jax")
def test_a_batch_of_a_million_adds_up(lib):
    x = normal(10**6, 2) + 1000
    assert_moments(RunningMoments.init(lib(x[0])).update(lib(x)), x)


def test_trees_and_integer_observations(lib):
    x = {"image": (normal(6, 2, 2) ** 2).astype("uint8"), "rest": (normal(6), normal(6, 3))}
    state = RunningMoments.init(lib(rlcore.trees.take(x, 0))).update(lib(x))
    expected = rlcore.trees.map(lambda y: (y - y.mean(0)) / y.std(0), x)
    normalized = state.normalize(lib({"rest": x["rest"], "image": x["image"]}))
    assert_close(normalized, expected)
    assert_close(state.unnormalize(normalized), x)
    assert_close(state.merge(state).var, state.var)
    assert_close(
        state.normalize(lib(x), clip=0.5), rlcore.trees.map(lambda y: y.clip(-0.5, 0.5), expected)
    )


def test_normalising_keeps_the_containers_that_it_is_given():
    import tensordict  # which a GPU's environment, that also collects this file, may lack

    x = tensordict.TensorDict({"a": torch.ones(4, 2), "b": {"c": torch.arange(4.0)}}, [4])
    state = RunningMoments.init(x[0]).update(x)
    for result in (state.normalize(x), state.unnormalize(x)):
        assert type(result) is type(result["b"]) is tensordict.TensorDict
    assert_close(state.unnormalize(state.normalize(x))["b", "c"], np.arange(4))


def test_sums_that_would_overflow_where_the_moments_do_not(lib):
    state = RunningMoments.init(lib(0.0)).update(lib([1e19, -1e19] * 5))
    assert_close(state.var / 1e38, 1.0)


def test_the_state_keeps_its_dtype_and_results_follow_the_input(lib):
    x = np.round(normal(8, 2))
    with lib.with_float64():
        for own in ("float32", "float64"):
            for given in ("float32", "float64", *lib.halves):
                state = RunningMoments.init(lib(x[0], own)).update(lib(x, given))
                assert set(map(dtype_name, state)) == {own}
                result = state.normalize(lib(x, given))
                assert dtype_name(result) == given
                assert_close(
                    result, (x - x.mean(0)) / x.std(0), None if given in lib.halves else 2e-5
                )


def test_a_state_on_the_host_serves_any_library(lib):
    x = normal(8, 2).astype(float)
    state = RunningMoments.init(x[0]).update(x[:4])
    assert_close(state.normalize(lib(x)), state.normalize(x), 2e-5)
    assert_moments(state.update(lib(x[4:])), x)


def discounted_sums(rewards, done, valid, gamma):
    """Return the sums at the valid steps, and those that the next rollout starts from."""
    running, seen = np.zeros(rewards.shape[1]), []
    for t, env in zip(*np.nonzero(valid), strict=True):
        seen.append(gamma * running[env] + rewards[t, env])
        running[env] = 0 if done[t, env] else seen[-1]
    return np.array(seen), running


@pytest.mark.parametrize("with_valid", [False, True])
def test_return_scale_by_steps_and_by_rollouts(lib, with_valid):
    rng = np.random.default_rng(1)
    rewards, (terminated, truncated) = normal(12, 3), rng.random((2, 12, 3)) < 0.15
    valid = rng.random((12, 3)) < (0.7 if with_valid else 1)
    seen, running = discounted_sums(rewards, terminated | truncated, valid, 0.9)
    steps = np.where(valid, rewards, NAN), terminated, truncated
    for parts in (range(12), [slice(0, 5), slice(0, 0), 5, slice(6, 12)]):
        state = ReturnScale.init(3, gamma=0.9)
        for i in parts:
            state = state.update(
                *(lib(x[i]) for x in steps), valid=lib(valid[i]) if with_valid else None
            )
        assert_moments(state.moments, seen)
        assert_close(state.returns, running)
        assert_close(state.normalize(lib(rewards), clip=1.0), (rewards / seen.std()).clip(-1, 1))


def test_return_scale_of_one_plain_environment(lib):
    state = ReturnScale.init((), gamma=0.5).update(2.0, False, None).update(3.0, True, False)
    assert_close((state.moments.mean, state.returns), (3.0, 0.0))


@pytest.mark.parametrize("size", [1, 2, 45])
def test_percentile_scale(lib, size):
    state, expected = PercentileScale.init(low=10, high=100, rate=0.25, floor=0.5), np.zeros(2)
    assert float(state.scale) == 0.5
    for x in normal(3, size, 2):
        valid = x > x.min()
        state = state.update(lib(x)).update(lib(np.where(valid, x, NAN)), valid=lib(valid))
        for batch in (x, x[valid]):
            expected += 0.25 * (np.percentile(batch, [10, 100]) - expected)
    assert_close((state.percentiles, state.scale), (expected, max(0.5, expected[1] - expected[0])))
    assert_equal(state.update(lib(x), valid=lib(valid & False)), state)
    assert_equal(state.update(lib(x[:0])), state)


@pytest.mark.parametrize(("shape", "unit_axis"), [((), 0), ((3,), 0), ((3,), -1)])
def test_pop_art_moves_the_statistics_and_not_the_predictions(lib, shape, unit_axis):
    """The layer is square, so that the wrong axis would not be caught by its length."""
    weight, features = normal(*shape or (1,), 3), np.array([0.5, -1, 0.25])
    layer = lib((weight if unit_axis == 0 else weight.T, np.ones(len(weight))))
    state, first, second = PopArt.init(shape, rate=0.1), 0, 1
    for targets in normal(4, 2, 5, *shape):
        state, *layer = state.update(lib(targets), *layer, unit_axis=unit_axis)
        first += 0.1 * (targets.mean((0, 1)) - first)
        second += 0.1 * ((targets**2).mean((0, 1)) - second)
    assert_close((state.mean, state.var), (first, second - first**2))
    new_weight, bias = host(tuple(layer))
    outputs = (new_weight if unit_axis == 0 else new_weight.T) @ features + bias
    assert_close(state.unnormalize(lib(outputs)), weight @ features + 1)
    assert_close(state.normalize(lib(weight @ features + 1)), outputs)


def test_pop_art_leaves_a_task_without_targets_alone(lib):
    targets, valid = lib(([[2.0, NAN], [6.0, NAN]], [[1, 0], [1, 0]]))
    layer = lib((np.ones((2, 3)), np.ones(2)))
    state, weight, bias = PopArt.init(2, rate=1.0).update(targets, *layer, unit_axis=0, valid=valid)
    assert_close((state.mean, state.var, weight[:, 0], bias), ([4, 0], [4, 1], [0.5, 1], [-1.5, 1]))


@pytest.mark.only("numpy", "torch", "jax")
def test_pop_art_follows_a_change_too_small_for_one_float32_step(lib):
    state, layer = PopArt.init()._replace(mean=lib(10000.0)), lib((np.ones((1, 1)), np.ones(1)))
    for _ in range(500):
        state = state.update(lib([10001.0]), *layer, unit_axis=0)[0]
    assert float(state.mean) - 10000 == pytest.approx(1 - (1 - 3e-4) ** 500, abs=1e-3)


def all_states():
    return (
        RunningMoments.init([0.0, 0.0]),
        ReturnScale.init(2),
        PercentileScale.init(),
        PopArt.init(2),
    )


def step(states, x):
    """Update each state with `x`, of shape (2, 2), and use it."""
    moments, returns, percentiles, pop_art = states
    moments, returns = moments.update(x, valid=x[0] < 99), returns.update(x, x > 4, None)
    moments = moments.merge(moments)
    percentiles = percentiles.update(x, valid=x > 0)
    pop_art, weight, _ = pop_art.update(x, x, x[0], unit_axis=0)
    results = moments.normalize(x, clip=3.0), returns.normalize(x), x / percentiles.scale, weight
    return (moments, returns, percentiles, pop_art), results


@transforming
@pytest.mark.costly
def test_compiled_and_scanned_updates_equal_eager_ones(lib):
    batches, compiled = lib(normal(3, 2, 2)), lib.compile(step)
    eager = traced = all_states()
    for x in batches:
        (eager, expected), (traced, results) = step(eager, x), compiled(traced, x)
        assert_close((traced, results), (eager, expected))
    assert list(map(type, traced)) == list(map(type, eager))
    if lib.name == "jax":
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            assert_close(jax.lax.scan(step, all_states(), batches)[0], eager)


@transforming
def test_under_vmap_a_nan_spoils_only_its_own_states(lib):
    batches = normal(2, 2, 2)
    batches[0, 0, 0] = NAN
    states = host(lib.transforms.vmap(lambda x: step(all_states(), x)[0])(lib(batches)))
    assert np.isnan([states[1].moments.var[0], states[3].var[0, 0]]).all()
    assert_close(rlcore.trees.take(states, 1), step(all_states(), lib(batches[1]))[0])


@transforming
def test_gradient_reaches_what_is_normalised_and_not_the_statistics(lib):
    x = lib([1.0, 5.0])
    gradient = lib.grad(lambda x: RunningMoments.init(0.0).update(x).normalize(x) ** 2)(x)
    assert_close(gradient, np.array([-1, 1]))


@pytest.mark.only("torch")
def test_states_move_to_the_device_of_their_samples(lib):
    with rlcore.use_backend("numpy"):
        on_host = all_states()
    states, results = step(on_host, torch.ones(2, 2, device="meta"))
    assert {x.device.type for x in tree_leaves((states, results))} == {"meta"}


def test_flax_gives_the_states_back():
    import flax.serialization

    states, _ = step(all_states(), jax.numpy.asarray(normal(2, 2)))
    loaded = flax.serialization.from_bytes(all_states(), flax.serialization.to_bytes(states))
    assert list(map(type, loaded)) == list(map(type, states))
    assert_equal(loaded, states)


@transforming
def test_a_checkpoint_gives_the_states_back(lib):
    x = lib(normal(2, 2))
    states, _ = step(all_states(), x)
    if lib.name == "jax":
        loaded = jax.device_get(states)  # checkpoints come back as NumPy arrays
    else:
        torch.save(states, file := io.BytesIO())
        with torch.serialization.safe_globals(list(map(type, states))):
            loaded = torch.load(io.BytesIO(file.getvalue()))
    for copy in (loaded, pickle.loads(pickle.dumps(states))):
        assert_equal(step(copy, x), step(states, x))


@pytest.mark.only("jax", kernels=True)
@pytest.mark.on_host
def test_moments_merge_across_devices(lib):
    code = """
        import functools, jax, numpy as np, rlcore
        empty = rlcore.normalizers.RunningMoments.init(np.zeros(3, "f"))

        def update(x):
            each = jax.lax.all_gather(empty.update(x), "d")
            return functools.reduce(type(empty).merge, [rlcore.trees.take(each, i) for i in (0, 1)])

        x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f")
        state = jax.pmap(update, "d")(x)
        np.testing.assert_allclose(state.var, [x.var((0, 1))] * 2, 1e-5)
    """
    run_python(code, JAX_NUM_CPU_DEVICES="2")


MOMENTS, PAIR = RunningMoments.init(np.zeros(2)), np.ones(2)
TREE = RunningMoments.init({"a": 0.0, "b": 0.0})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RunningMoments.init({}), "example must hold an array"),
        (lambda: RunningMoments.init("text"), "example must be an array"),
        (lambda: MOMENTS.update(np.ones((2, 3))), r"x must have a shape that ends in \(2,\)"),
        (lambda: MOMENTS.normalize(np.ones((2, 1))), r"x must have a shape that ends in \(2,\)"),
        (
            lambda: MOMENTS.update([PAIR, [1, NAN]]),
            r"x must be finite, or left out with valid=.*\[1, 1\]",
        ),
        (lambda: MOMENTS.update([[1e300, 0], [-1e300, 0]]), "overflow"),
        (lambda: MOMENTS.update([PAIR], valid=[1, 1]), "valid must have shape"),
        (lambda: MOMENTS.normalize(PAIR, clip=False), "clip must be a number"),
        (lambda: MOMENTS.merge(RunningMoments.init(0.0)), "other's mean must have shape"),
        (lambda: MOMENTS.merge(PopArt.init()), "other must be a RunningMoments"),
        (lambda: MOMENTS.merge(TREE), "other's mean must be an array"),
        (lambda: TREE.update({"a": PAIR}), "x must be a tree like the example"),
        (lambda: TREE.update({"a": PAIR, "b": np.ones(3)}), "like its first leaf"),
        (lambda: ReturnScale.init(2).update([1, 1, 1], [0, 0, 0], None), "rewards must have shape"),
        (
            lambda: ReturnScale.init(2).update([[1], [1]], [[0], [0]], None),
            "rewards must have shape",
        ),
        (lambda: ReturnScale.init(2).update([1, NAN], [0, 0], None), "rewards must be finite"),
        (lambda: ReturnScale.init(2).update(PAIR, [[0], [0]], None), "terminated must have shape"),
        (lambda: PercentileScale.init(low=95, high=5), "high must be above low"),
        (lambda: PercentileScale.init().update([0] * 99 + [NAN]), "x must be finite"),
        (lambda: PopArt.init(2).update(PAIR, np.ones((3, 2)), PAIR, unit_axis=0), "2 output units"),
        (lambda: PopArt.init(2).update(PAIR, np.ones((2, 3)), 0.0, unit_axis=0), "bias must have"),
        (
            lambda: PopArt.init().update([1], np.ones((1, 1), "float16"), [1], unit_axis=0),
            "weight must be float32",
        ),
        (lambda: PopArt.init().update([np.inf], [[1]], [1], unit_axis=0), "targets must be finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
