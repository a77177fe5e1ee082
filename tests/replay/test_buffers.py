"""What the buffer classes store and draw, and with which probabilities."""

import collections
import concurrent.futures
import copy
import itertools
import threading
import time

import gymnasium
import jax
import numpy as np
import pytest
import torch

import rlcore
from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import assert_close, assert_equal, assert_fits, dtype_name, host

EXACT = {"alpha": 1.0, "epsilon": 0.0, "rng": 0}
classes = pytest.mark.only(kernels=True)


def fill(buffer, count, start=0, **keywords):
    steps = np.arange(start, start + count, dtype=np.int32)
    buffer.extend(steps, steps, steps.astype("f"), steps + 1, False, **keywords)
    return buffer


def test_uniform_draws_are_uniform_and_independent(lib):
    for options in ({}, {"dedup": True}):
        buffer = fill(ReplayBuffer(8 + len(options), rng=0, **options), 13)
        draws = host(buffer.sample(20_000).obs) - 5
        assert_fits(draws[::2] * 8 + draws[1::2], np.ones(64))


def test_prioritized_draws_follow_priorities(lib):
    errors = np.random.default_rng(0).uniform(-4, 4, 300)
    for priority, expected in (
        ("proportional", np.abs(errors) + 0.5),
        ("lap", np.maximum(np.abs(errors), 1)),
    ):
        buffer = fill(
            PrioritizedReplayBuffer(1000, alpha=0.7, epsilon=0.5, priority=priority, rng=0),
            300,
            td_error=errors,
        )
        batches = 50 if lib.name == "strict" else 300
        assert_fits(
            np.concatenate([host(buffer.sample(64).obs) for _ in range(batches)]), expected**0.7
        )


@classes
def test_a_new_step_gets_the_largest_priority_with_alpha_applied_once(lib):
    buffer = fill(PrioritizedReplayBuffer(4, alpha=0.5, epsilon=0, rng=0), 1)
    buffer.update_priorities(buffer.sample(1).ids, [16.0])
    assert_equal(fill(buffer, 1, 1).sample(100).obs, np.repeat([0, 1], 50))


@classes
def test_both_normalisations(lib):
    for normalize, top in (("batch", 1), ("buffer", 0.5)):
        buffer = fill(
            PrioritizedReplayBuffer(4, beta=1, normalize=normalize, **EXACT), 3, td_error=[1, 2, 4]
        )
        batch = next(
            b for b in (host(buffer.sample(2)) for _ in range(50)) if b.obs.tolist() == [1, 2]
        )
        assert_close(batch.weights, np.array([top, top / 2]))


def test_beta_schedule_and_assignment():
    buffer = fill(PrioritizedReplayBuffer(4, beta=0.5, beta_steps=2, **EXACT), 2, td_error=[1, 3])
    assert_close(
        np.array([buffer.sample(4).weights[-1] for _ in range(4)]),
        3.0 ** -np.array([0.5, 0.75, 1, 1]),
    )
    buffer.beta = 0.25
    assert_close(buffer.sample(4).weights[-1], 3**-0.25)
    assert buffer.beta == 0.25


@classes
def test_a_truncation_ends_the_sum_and_bootstraps_from_the_true_observation(lib):
    buffer = ReplayBuffer(9, n_step=3, gamma=0.5, dedup=True, rng=0)
    for step in ((9, 0, 1, 10, False), (10, 0, 2, 11, False, True), (50, 0, 100, 51, False)):
        buffer.add(*step)
    batch = host(buffer.sample(64))
    assert set(zip(batch.obs, batch.reward, batch.discount, batch.next_obs, strict=True)) == {
        (9, 2, 0.25, 11),
        (10, 2, 0.5, 11),
        (50, 100, 0.5, 51),
    }


@classes
def test_episodes(lib):
    buffer = ReplayBuffer(20, n_step=2, gamma=0.5, dedup=True, rng=0)
    buffer.add({"x": 7}, 0, 1, {"x": 8}, False, tag=0)
    buffer.add_episode(lib({"x": [0, 1, 2]}), lib([0, 0]), 4, terminated=True, tag=[1, 2])
    buffer.add_episode({"x": [4, 5]}, [0], [3.0], terminated=False, tag=[3])
    batch = host(buffer.sample(64))
    rows = zip(batch.extras["tag"], batch.reward, batch.discount, batch.next_obs["x"], strict=True)
    assert set(rows) == {(0, 1, 0.5, 8), (1, 2, 0, 2), (2, 4, 0, 2), (3, 3, 0.5, 5)}


@pytest.mark.parametrize("sharing", [{}, {"dedup": True}, {"frame_stack": 3}], ids=str)
@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
@pytest.mark.only("numpy", kernels=True)
@pytest.mark.on_host
def test_gymnasium_vector_environments(lib, mode, sharing):
    truth = {}

    class Recorder(gymnasium.Wrapper):
        def reset(self, **options):
            self.obs, info = super().reset(**options)
            return self.obs, info

        def step(self, action):
            obs, (self.obs, reward, terminated, *rest) = self.obs, super().step(action)
            truth[obs.tobytes()] = self.obs.tobytes(), action, terminated
            return self.obs, reward, terminated, *rest

    def make():
        return Recorder(
            gymnasium.wrappers.FrameStackObservation(
                gymnasium.make("CartPole-v1", max_episode_steps=15), 3
            )
        )

    envs = gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    buffer, rng = (
        ReplayBuffer(900, num_envs=3, autoreset=mode, rng=0, **sharing),
        np.random.default_rng(0),
    )
    obs, _ = envs.reset(seed=0)
    for t in range(100):
        action = rng.integers(2, size=3)
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(
            obs, action, reward, next_obs, terminated, truncated, final_obs=info.get("final_obs")
        )
        obs = next_obs
        if mode.name == "DISABLED" and (terminated | truncated).any():
            obs, _ = envs.reset(options={"reset_mask": terminated | truncated})
        if t == 44:
            obs, _ = envs.reset()
            buffer.end_episode()
    batch = buffer.sample(10_000)
    rows = zip(batch.obs, batch.next_obs, batch.action, batch.terminated, strict=True)
    assert {obs.tobytes(): (after.tobytes(), *rest) for obs, after, *rest in rows} == truth
    assert len(buffer) == len(truth)
    assert 0 < batch.terminated.mean() < 1


@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_what_users_really_pass(lib):
    Pair = collections.namedtuple("Pair", "lives flag")
    buffer, image = ReplayBuffer(4, rng=0), np.ones((2, 2), np.uint8)
    action = torch.ones(2, requires_grad=True) * 2
    obs = {"image": image, "speed": np.ones(2), "rest": Pair(3, True)}
    buffer.add(obs, action, 0, obs, 0, half=action.bfloat16(), small=np.float16(1))
    again = {"rest": (np.int8(3), np.True_), "speed": [1, 1], "image": jax.numpy.ones((2, 2), int)}
    buffer.add(again, [2, 2], 0.5, again, np.False_, small=1, half=jax.numpy.full(2, 2, "bfloat16"))
    buffer.add(obs, action, np.float64(0.5), obs, torch.tensor(False), half=action, small=1.0)
    image[:] = 9
    batch = buffer.sample(32)
    assert_equal(
        batch.obs,
        {
            "image": np.ones((32, 2, 2)),
            "speed": np.ones((32, 2)),
            "rest": (np.full(32, 3), np.ones(32)),
        },
    )
    assert_equal((batch.action, batch.extras["half"]), (np.full((32, 2), 2),) * 2)
    assert set(host(batch.reward)) == {0, 0.5}
    assert isinstance(batch.obs["rest"], Pair)
    dtypes = [
        dtype_name(x)
        for x in (batch.obs["image"], batch.obs["speed"], batch.reward, batch.extras["half"])
    ]
    assert dtypes == ["uint8", "float32", "float32", "float32"]
    assert not getattr(batch.action, "requires_grad", False)


def test_batches_are_copies_and_float64_can_be_kept():
    buffer = ReplayBuffer(1, float_dtype=np.float64)
    buffer.add([0.1], 0, 0.1, [0.1], False)
    buffer.sample(1).obs[:] = 5
    assert buffer.sample(1).obs[0, 0] == buffer.sample(1).reward[0] == 0.1


def test_sample_device_places_batches():
    buffer = fill(ReplayBuffer(4, backend="torch", sample_device="meta"), 3)
    assert {x.device.type for x in jax.tree.leaves(copy.deepcopy(buffer).sample(2))} == {"meta"}


def test_seeds():
    def draws(rng):
        return fill(ReplayBuffer(1000, rng=rng), 1000).sample(8).obs.tolist()

    assert draws(1) == draws(rlcore.random.key(1)) != draws(2)
    assert draws(np.random.default_rng(0)) == draws(np.random.default_rng(0))
    np.random.seed(0)  # noqa: NPY002
    first, second = draws(None), draws(None)
    np.random.seed(0)  # noqa: NPY002
    assert draws(None) == first != second


@pytest.mark.only("numpy", "torch", "jax", kernels=True)
@pytest.mark.on_host
def test_a_reader_never_sees_a_torn_step(lib):
    buffer, finished = PrioritizedReplayBuffer(16, n_step=2, gamma=1.0, rng=0), threading.Event()

    def add(i):
        buffer.add(np.full(3000, i, np.int32), i, 1.0, np.full(3000, i + 1, np.int32), False)

    def write():
        for i in itertools.takewhile(lambda _: not finished.is_set(), itertools.count(1)):
            add(i)
            time.sleep(0)

    add(0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for _ in range(150):
                batch = host(buffer.sample(32))
                assert (batch.obs == batch.action[:, None]).all()
                assert (batch.next_obs == (batch.action + batch.reward)[:, None]).all()
                buffer.update_priorities(batch.ids, batch.reward)
        finally:
            finished.set()
        writer.result()
    assert batch.action.min() > 16


@classes
def test_episodes_come_as_the_lists_that_loops_collect(lib):
    buffer, values = ReplayBuffer(8, rng=0), list(torch.arange(2.0, requires_grad=True))
    observations = [{"x": np.float32([t, t]), "y": {"z": t}} for t in range(3)]
    buffer.add_episode(observations, [0, 1], (0.0, 1.0), terminated=True, value=values)
    buffer.extend(observations[:2], [0, 1], (0.0, 1.0), observations[1:], False, value=values)
    batch = host(buffer.sample(16))
    assert_equal(
        (batch.obs["y"]["z"], batch.next_obs["x"][:, 0] - 1, batch.reward, batch.extras["value"]),
        (batch.action,) * 4,
    )


def test_final_observations_of_several_steps_come_as_a_list():
    buffer, zeros = ReplayBuffer(8, num_envs=2, autoreset="SameStep", rng=0), np.zeros((2, 2), int)
    buffer.extend(
        zeros, zeros, zeros, zeros, False, [[0, 0], [0, 1]], final_obs=[None, np.array([None, 7])]
    )
    assert set(buffer.sample(64).next_obs) == {0, 7}


@classes
def test_a_window_that_runs_out_of_steps_bootstraps(lib):
    buffer = ReplayBuffer(8, rng=0)
    buffer.extend(np.arange(4), np.arange(4), np.ones(4), np.arange(1, 5), False)
    windows = buffer.sample_sequences(32, 6)
    returns = rlcore.returns.n_step_returns(
        windows.reward,
        windows.reward * 0 + 100,
        windows.terminated,
        windows.truncated,
        n=3,
        gamma=1,
    )
    from_step_0 = host(windows.obs)[0].tolist().index(0)
    assert host(returns)[:4, from_step_0].tolist() == [103, 103, 102, 101]
