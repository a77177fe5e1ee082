"""The pure functions under compilers, and at sizes where float32 and int32 run short."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rlcore
from rlcore.replay import PrioritizedReplayBuffer, pure
from support import assert_close, assert_equal, assert_fits, host, run_python
from tiers import sampled

KEY = np.uint32([0, 1])
EXAMPLE = {"obs": np.zeros(2, np.float32), "action": np.int32(0)}


def cycle(replay, state, key, t):
    obs = t + rlcore.namespace(t).asarray([0.0, 1.0], dtype=t.dtype)
    state = replay.add(state, obs, 0, t, obs + 1, t % 5 == 4)
    batch = replay.sample(state, key, 6, beta=t / 20)
    return replay.update_priorities(state, batch.ids, batch.reward + 1), batch


def eager_run(replay, key):
    state = replay.init(EXAMPLE)
    for t, step_key in enumerate(rlcore.random.split(key, 12)):
        state, batch = cycle(replay, state, step_key, np.float32(t))
    return batch


OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"frame_stack": 2, "n_step": 2, "normalize": "buffer"}], ids=["plain", "frames"]
)


@OPTIONS
@pytest.mark.only("jax")
def test_scan_under_vmap_equals_eager_numpy(lib, options):
    replay, keys = pure.make(9, prioritized=True, **options), rlcore.random.split(KEY, 3)

    def run(key):
        inputs = rlcore.random.split(key, 12), jnp.arange(12.0)
        batches = jax.lax.scan(
            lambda state, x: cycle(replay, state, *x), replay.init(lib(EXAMPLE)), inputs
        )[1]
        return jax.tree.map(lambda x: x[-1], batches)

    batches = jax.jit(jax.vmap(run))(keys)
    for i, key in enumerate(keys):
        assert_close(jax.tree.map(lambda x, i=i: x[i], batches), eager_run(replay, key))


@OPTIONS
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_torch_compile_and_vmap_equal_eager_numpy(lib, options):
    replay = pure.make(9, prioritized=True, **options)
    step, state = (
        lib.compile(lambda *arguments: cycle(replay, *arguments)),
        replay.init(lib(EXAMPLE)),
    )
    for t, key in enumerate(rlcore.random.split(KEY, 12)):
        state, batch = step(state, lib(key), lib(float(t)))
    assert_close(batch, eager_run(replay, KEY))

    def run(key):
        state = replay.init(lib(EXAMPLE))
        for t, step_key in enumerate(rlcore.random.split(key, 12)):
            state, batch = cycle(replay, state, step_key, lib(float(t)))
        return batch

    assert_close(lib.transforms.vmap(run)(lib(KEY[None])).weights[0], batch.weights)


@pytest.mark.only("jax")
@pytest.mark.on_host
def test_bad_values_under_jit_are_dropped_and_counted(lib):
    replay = pure.make(
        16, frame_stack=2, n_step=2, gamma=1.0, prioritized=True, alpha=1.0, epsilon=0.0
    )
    state = replay.init(lib(EXAMPLE))
    sample = jax.jit(lambda state: replay.sample(state, KEY, 8))
    assert np.isnan(sample(state).weights).all()
    with pytest.raises(ValueError, match="add steps first"):
        replay.sample(state, KEY, 8)
    # A jump in the second step, and a stack that does not move on in the third.
    obs, next_obs = [[0.0, 1], [5, 6], [6, 7], [9, 9]], [[1.0, 2], [6, 7], [9, 9], [9, 3]]
    steps = lib((obs, [0, 1, 2, 3], np.ones(4), next_obs, np.zeros(4, bool), [np.nan, 1, 1, 2]))
    state = jax.jit(lambda state, *x: replay.extend(state, *x[:-1], td_error=x[-1]))(state, *steps)
    batch = host(sample(state))
    state = jax.jit(replay.update_priorities)(state, batch.ids, jnp.full(8, jnp.inf))
    assert int(state.rejected) == 2 + 8
    assert_equal(sample(state), batch)
    assert_equal(
        (batch.action, batch.next_obs),
        (np.repeat([0, 1, 3], [2, 2, 4]), np.array(next_obs)[batch.action]),
    )


@pytest.mark.only("jax")
def test_single_leaves_near_the_end_of_two_to_the_24(lib):
    size = 1 << 24
    replay = pure.make(size, prioritized=True, alpha=1.0, epsilon=0.0)
    nothing = np.zeros((size, 0), np.int8)
    with rlcore.use_kernels(True):  # filled by NumPy, which needs no compiler
        state = replay.init({"obs": nothing[0], "action": nothing[0]})
        state = lib(replay.extend(state, nothing, nothing, np.zeros(size, "f"), nothing, False))
    ids = host(replay.sample(state, KEY, 1 << 17).ids)
    assert_fits(ids[-(1 << 15) :] % 128, np.ones(128))  # one float32 mass would reach few of these
    assert_equal(ids >> 7, np.arange(1 << 17))


def test_ids_wrap_round_without_a_break(lib):
    replay, steps = (
        pure.make(7, n_step=3, gamma=1.0, prioritized=True),
        np.arange(4, dtype=np.int32),
    )
    state = replay.init(lib({"obs": steps[0], "action": steps[0]}))
    state = state._replace(cursor=state.cursor + (replay._options.id_period - 7))
    for start in range(0, 24, 4):
        state = replay.extend(
            state, steps + start, steps, np.ones(4, "f"), steps + start + 1, False
        )
        batch = host(replay.sample(state, KEY, 28))
        assert set(batch.obs) == set(range(max(0, start - 3), start + 4))
        assert_equal(batch.next_obs, np.minimum(batch.obs + 3, start + 4))
    assert int(state.cursor[0]) == 17


FRAMES = {"frame_stack": 2, "n_step": 2, "normalize": "buffer"}


def copies_in_a_loop(options):
    replay = pure.make(500_000, prioritized=True, **options)
    inputs = jax.random.split(jax.random.key(0), 3), jnp.arange(3.0)

    def run(state):
        return jax.lax.scan(lambda state, x: cycle(replay, state, *x), state, inputs)

    compiled = jax.jit(run, donate_argnums=0).lower(replay.init(jax.device_put(EXAMPLE))).compile()
    return re.findall(r".*\[5\d{5}[],].* copy\(.*", compiled.as_text())


def check_that_nothing_is_copied():
    for kernels in (True, False):
        with rlcore.use_kernels(kernels):
            for options in sampled([{}, {"n_step": 3, "normalize": "buffer"}, FRAMES]):
                assert not (copies := copies_in_a_loop(options)), (kernels, options, copies)
    buffer, places = PrioritizedReplayBuffer(500_000, backend="jax", **FRAMES), set()
    for t in range(5):
        buffer.add([t, t + 1], 0, 0.0, [t + 1, t + 2], False)
        buffer.update_priorities(buffer.sample(2).ids, [1.0, 2.0])
        arrays = jax.tree.leaves(buffer._store.state)
        places.add(tuple(x.unsafe_buffer_pointer() for x in arrays if x.size > 1))
    assert len(places) == 1


def test_xla_never_copies_the_storage():
    run_python("import test_pure; test_pure.check_that_nothing_is_copied()", XLA_FLAGS="")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda replay, state: pure.make(8, alpha=0.5), "prioritized must be True"),
        (lambda replay, state: replay.init({"obs": 0}), "example must be a dict with"),
        (lambda replay, state: pure.make(999, frame_stack=2).size(state), "the same options"),
        (lambda replay, state: pure.make(8, prioritized=True).size(state), "the same options"),
        (lambda replay, state: replay.size(None), "state must come from init"),
        (
            lambda replay, state: replay.update_priorities(state, [0], [0.0]),
            "pass prioritized=True",
        ),
        (
            lambda replay, state: replay.add(state, [0, 1], 0, 0, [2, 3], False),
            "oldest frame dropped",
        ),
        (lambda replay, state: replay.sample(state, KEY, 1, beta=2.0), "beta must be in"),
    ],
)
def test_bad_input(call, message):
    replay = pure.make(8, frame_stack=2)
    with pytest.raises((TypeError, ValueError), match=message):
        call(replay, replay.init(EXAMPLE))


def test_a_state_fetched_from_jax_works_on_numpy_and_an_extra_may_be_called_state():
    replay = pure.make(8, prioritized=True)
    state = jax.device_get(replay.init(jax.device_put({**EXAMPLE, "state": 0.0})))
    state = replay.add(state, [0, 1], 0, 0, [0, 1], False, state=3)
    assert replay.sample(state, KEY, 1).extras["state"] == 3


def test_a_prioritized_cycle_stays_on_its_device_and_reads_nothing_back():
    buffer = PrioritizedReplayBuffer(64, n_step=2, backend="torch", device="meta", rng=0)
    buffer.extend(*torch.zeros(4, 8, device="meta"), torch.zeros(8, dtype=bool, device="meta"))
    batch = buffer.sample(4)
    buffer.update_priorities(batch.ids, batch.reward)
    assert {x.device.type for x in jax.tree.leaves((batch, buffer.sample_sequences(4, 2)))} == {
        "meta"
    }


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("compiled", [False, True])
def test_jax_in_its_strictest_modes(num_envs, compiled):
    autoreset, x = ("next_step", jnp.ones(num_envs)) if num_envs else (None, jnp.ones(()))
    replay = pure.make(16, n_step=2, num_envs=num_envs, autoreset=autoreset, prioritized=True)

    def run(key, x):
        state = replay.init({"obs": x, "action": x})
        state = replay.add(state, x, x, x, x, False, td_error=x)
        state = replay.extend(state, *[jnp.stack([x, x])] * 4, False)
        state = replay.end_episode(replay.end_episode(state, [0]))
        batch = replay.sample(state, key, 3)
        state = replay.update_priorities(state, batch.ids, batch.reward)
        return batch, replay.sample_sequences(state, key, 3, 2, burn_in=1), replay.size(state)

    key = jnp.asarray(KEY)
    guard = jax.transfer_guard("disallow" if compiled else "allow")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), guard:
        results = (jax.jit(run) if compiled else run)(key, x)
    assert_close(results, run(KEY, x))


def test_pickles_of_the_first_release_open_and_draw_the_same():
    """That release pickled these functions, a state, and what it drew from it with this key."""
    saved = pickle.loads((Path(__file__).parents[1] / "data" / "pure-1.pickle").read_bytes())
    replay, state, key = saved["replay"], saved["state"], rlcore.random.key(7)
    options = {"n_step": 2, "dedup": True, "normalize": "buffer", "beta": 0.5}
    assert replay == pure.make(12, prioritized=True, **options)
    assert type(saved["batch"]) is rlcore.replay.Batch
    assert_close(replay.sample(state, key, 8), saved["batch"])
    assert_close(replay.sample_sequences(state, key, 8, 1), saved["sequences"])
    state = replay.add(state, 15.0, 0, 0.0, 16.0, False, tag=0.0)
    assert 16 in replay.sample(state, key, 64).next_obs
