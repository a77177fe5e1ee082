"""Reading, writing back, hindsight and files, as pure functions and under compilers."""

import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcore
from rlcore.replay import Hindsight, ReplayBuffer, load, pure
from support import assert_close, assert_equal, dtype_name, host, run_python
from tiers import sampled

KEY = np.uint32([0, 1])
STACK = np.zeros(2, np.float32)
EXAMPLE = {
    "obs": {"achieved_goal": STACK, "desired_goal": STACK},
    "action": np.int32(0),
    "memory": np.float32(0),
}
HINDSIGHT = Hindsight(lambda achieved, goal, extras: goal[:, 0] - achieved[:, 0] + extras["memory"])
OPTIONS = {
    "plain": {},
    "frames": {"frame_stack": {"achieved_goal": 2}, "n_step": 2, "prioritized": True},
}
each_kind = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def added(replay, state, t):
    frames = t + rlcore.namespace(t).asarray([0.0, 1.0], dtype=t.dtype)
    obs, next_obs = ({"achieved_goal": x, "desired_goal": 0 * x} for x in (frames, frames + 1))
    return replay.add(state, obs, 0, t, next_obs, t % 5 == 4, memory=t)


def cycle(replay, state, key, t):
    """Add a step, draw in each way, and write back."""
    state = added(replay, state, t)
    batch = replay.sample(state, key, 6, gamma=t / 20, hindsight=HINDSIGHT)
    windows = replay.sample_sequences(state, key, 3, 2, cross_episodes=True)
    state = replay.update_sequences(state, windows.ids, memory=windows.extras["memory"] + 1)
    state = replay.update(state, batch.ids, reward=batch.reward)
    return state, (batch, windows)


def started(replay, convert=lambda x: x):
    state = replay.init(convert(EXAMPLE))
    obs, next_obs = (dict.fromkeys(EXAMPLE["obs"], np.float32([[t, t + 1]])) for t in (7, 8))
    return replay.extend(state, obs, [0], [0.0], next_obs, True, memory=[0.0])


def eager_run(replay):
    state = started(replay)
    for t, key in enumerate(rlcore.random.split(KEY, 12)):
        state, (batch, windows) = cycle(replay, state, key, np.float32(t))
    return batch, windows, replay.get(state, batch.ids, n_step=3)


@each_kind
@pytest.mark.only("jax")
def test_a_scan_equals_eager_numpy_without_the_index(lib, options):
    replay = pure.make(11, hindsight=True, **options)

    @jax.jit
    def run(state):
        inputs = rlcore.random.split(KEY, 12), jnp.arange(12.0)
        state, drawn = jax.lax.scan(lambda state, x: cycle(replay, state, *x), state, inputs)
        batch, windows = jax.tree.map(lambda x: x[-1], drawn)
        return (batch, windows, replay.get(state, batch.ids, n_step=3)), replay.clear(state)

    state = started(replay, lib)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results, cleared = run(state)
    with rlcore.use_backend("numpy"):
        assert_close(results, eager_run(pure.make(11, **options)))
    assert replay.size(cleared) == 0
    assert np.isnan(jax.jit(replay.get)(cleared, results[0].ids).weights).all()


@each_kind
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_torch_compile_equals_eager_numpy(lib, options):
    replay = pure.make(11, hindsight=True, **options)
    step, state = lib.compile(lambda *arguments: cycle(replay, *arguments)), started(replay, lib)
    for t, key in enumerate(rlcore.random.split(KEY, 12)):
        state, drawn = step(state, lib(key), lib(float(t)))
    with rlcore.use_backend("numpy"):
        assert_close(drawn, eager_run(replay)[:2])


def relabelling(replay, state, key):
    return state, replay.sample(state, key, 64, hindsight=HINDSIGHT)


def writing_back(replay, state, key):
    windows = replay.sample_sequences(state, key, 8, 4, burn_in=2)
    memory = windows.extras["memory"][0] + windows.obs["achieved_goal"][..., 0].cumsum(0)
    state = replay.update_sequences(state, windows.ids, memory=memory[2:], valid=windows.valid[2:])
    return state, (memory * windows.reward).sum()


def copies_in_a_loop(options, learn):
    replay = pure.make(500_000, hindsight=True, **options)

    def step(state, inputs):
        key, t = inputs
        return learn(replay, added(replay, state, t), key)

    def run(state):
        return jax.lax.scan(step, state, (jax.random.split(jax.random.key(0), 3), jnp.arange(3.0)))

    compiled = jax.jit(run, donate_argnums=0).lower(replay.init(jax.device_put(EXAMPLE))).compile()
    return re.findall(r".*\[5\d{5}[],].* copy\(.*", compiled.as_text())


def check_that_nothing_is_copied():
    for learn in (relabelling, writing_back):
        for kernels, name in sampled(itertools.product((True, False), OPTIONS)):
            with rlcore.use_kernels(kernels):
                assert not (copies := copies_in_a_loop(OPTIONS[name], learn)), (name, copies)


def test_xla_never_copies_the_storage():
    run_python("import test_pure_reading as t; t.check_that_nothing_is_copied()", XLA_FLAGS="")


@pytest.mark.only(kernels=True)
def test_a_state_and_a_buffer_open_each_others_files(lib, tmp_path):
    replay, path = pure.make(11, hindsight=True, **OPTIONS["frames"]), tmp_path / "saved"
    state, _ = cycle(replay, started(replay, lib), lib(KEY), lib(0.0))
    expected = replay.sample(state, KEY, 8, hindsight=HINDSIGHT)
    replay.save(state, path)
    buffer = load(path)
    assert_equal(buffer.sample(8, rng=KEY, hindsight=HINDSIGHT), expected)
    buffer.save(path)
    twin = pickle.loads(pickle.dumps(replay)).load(path)
    assert type(twin) is type(state)
    assert lib.owns(twin.ids)
    assert_equal(replay.sample(twin, KEY, 8, hindsight=HINDSIGHT), expected)


@pytest.mark.only("torch", "jax", kernels=True)
def test_bfloat16_survives_a_file(lib, tmp_path):
    replay, x = pure.make(4), lib([1.5, 3e38], "bfloat16")
    state = replay.add(replay.init({"obs": x, "action": x}), x, x, 0.0, x, True)
    replay.save(state, tmp_path / "saved")
    obs = replay.get(replay.load(tmp_path / "saved"), 0).obs
    assert dtype_name(obs) == "bfloat16"
    assert_equal(obs, x)
    assert_equal(load(tmp_path / "saved", backend="numpy").get(0).obs, host(x))


def test_what_cannot_be_done_is_refused_with_the_reason(tmp_path):
    replay, path = pure.make(8), tmp_path / "saved"
    state = started(replay)
    ReplayBuffer(8).save(path)
    with pytest.raises(ValueError, match="before any step set the shapes"):
        replay.load(path)
    with pytest.raises(ValueError, match="other options: capacity=8, n_step=1"):
        pure.make(9, n_step=2).load(path)
    with pytest.raises(TypeError, match="pass prioritized=True"):
        replay.priorities(state)
    with pytest.raises(ValueError, match="the same options"):
        pure.make(8, reward_shape=2).size(state)
    for call in (replay.ids, lambda state: replay.save(state, path)):
        with pytest.raises(TypeError, match="cannot run under a compiler"):
            jax.jit(call)(state)
