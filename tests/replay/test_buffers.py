import collections
import concurrent.futures
import copy
import itertools
import sys
import threading
import time

import gymnasium
import jax
import numpy as np
import pytest
import torch

import rlcore
from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import assert_close, assert_equal, assert_fits, dtype_name, host, run_python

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


STEP = {
    "obs": np.uint8([1, 2]),
    "action": 0,
    "reward": 0.0,
    "next_obs": np.uint8([2, 3]),
    "terminated": False,
    "tag": 0.0,
}
NEXT = {**STEP, "obs": np.uint8([2, 3]), "next_obs": np.uint8([3, 4])}
TWO = {name: np.array([STEP[name], NEXT[name]]) for name in STEP}
REFUSED = [
    (lambda b: b.add(**{**NEXT, "obs": np.uint8([2])}), r"obs must have shape \(2,\), got \(1,\)"),
    (lambda b: b.add(**{**NEXT, "obs": {"x": 1}}), "obs must be an array as in the first step"),
    (lambda b: b.add(**{**NEXT, "reward": np.zeros(2)}), r"shape \(\), or else pass reward_shape"),
    (lambda b: b.add(**{**NEXT, "reward": None}), "reward must be an array of numbers"),
    (lambda b: b.add(**{**NEXT, "action": 0.5}), r"action must hold int\d+ as in the first step"),
    (lambda b: b.add(**{**NEXT, "action": 2**63}), "action must be within"),
    (
        lambda b: b.add(**{**NEXT, "next_obs": np.array([3, 256])}),
        "next_obs must be within uint8, got 256",
    ),
    (lambda b: b.add(**{**NEXT, "terminated": 0.99}), "terminated must be boolean"),
    (lambda b: b.add(**NEXT, new=1), r"extras must have the first step's keys, \['tag'\]"),
    (lambda b: b.add(*list(NEXT.values())[:5]), "extras must have the first step's keys"),
    (lambda b: b.add(**NEXT, td_error=np.nan), "td_error must be finite"),
    (lambda b: b.add(**NEXT, final_obs=NEXT["obs"]), "final_obs needs autoreset='same_step'"),
    (lambda b: b.extend(**TWO, td_error=[1, np.inf]), r"td_error must be finite.* at \[1\]"),
    (lambda b: b.extend(**{**TWO, "action": [0]}), r"action must have shape \(2,\)"),
    (lambda b: b.extend(**NEXT), "use add for one step"),
    (
        lambda b: b.add_episode(TWO["obs"], [0, 0], 1.0, terminated=True, tag=[0, 0]),
        "one entry more than actions",
    ),
    (lambda b: b.add_episode(TWO["obs"], [0.5], 1.0, terminated=True, tag=[0]), "action must hold"),
    (lambda b: b.update_priorities([0, 0], [5.0, np.nan]), "td_errors must be finite"),
    (lambda b: b.update_priorities([0], [1e38]), "moderate size"),
    (lambda b: b.update_priorities([0], [[5.0]]), r"td_errors must have shape \(1,\)"),
    (lambda b: b.update_priorities([0.0], [5.0]), "ids must hold integers"),
    (lambda b: b.end_episode([1]), r"envs must be in \[0, 1\)"),
    (lambda b: b.sample(10**12), r"under 2\*\*31 steps"),
    (lambda b: b.sample_sequences(10**6, 10**6), r"under 2\*\*31 steps"),
    (lambda b: b.sample(0), "batch_size must be at least 1"),
    (lambda b: b.sample_sequences(1, 2, burn_in=-1), "burn_in must be at least 0"),
    (lambda b: setattr(b, "beta", 2), r"beta must be in \[0, 1\]"),
    (lambda b: jax.jit(lambda: b.sample(1))(), "use replay.pure"),
]
REFUSED_WITH_FRAMES = [
    (lambda b: b.add(**STEP), "obs must equal the previous next_obs"),
    (lambda b: b.add(**{**NEXT, "next_obs": np.uint8([4, 5])}), "oldest frame dropped"),
    (
        lambda b: b.extend(**{name: np.array([x, x]) for name, x in NEXT.items()}),
        "differs at step 1",
    ),
]


@pytest.mark.parametrize("frame_stack", [None, 2])
@classes
def test_a_refused_call_changes_nothing(lib, frame_stack):
    buffer, twin = (
        PrioritizedReplayBuffer(8, n_step=2, frame_stack=frame_stack, beta_steps=9, rng=0)
        for _ in "ab"
    )
    for each in (buffer, twin):
        each.add(**STEP)
    for call, message in REFUSED + REFUSED_WITH_FRAMES * bool(frame_stack):
        with pytest.raises((TypeError, ValueError), match=message):
            call(buffer)
    for each in (buffer, twin):
        each.add(**NEXT)
    assert buffer.__getstate__() == twin.__getstate__()


def test_a_refused_first_step_sets_no_shapes():
    buffer = PrioritizedReplayBuffer(8, **EXACT)
    with pytest.raises(ValueError, match="next_obs must have shape"):
        buffer.add([0, 0], 0, 0, [0], False)
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)
    assert len(fill(buffer, 0)) == 0
    assert len(fill(buffer, 2, td_error=[0, 0])) == 2
    with pytest.raises(ValueError, match="positive priority"):
        buffer.sample(1)


def test_a_truncation_needs_its_final_observation():
    buffer, step = (
        ReplayBuffer(8, num_envs=2, autoreset="same_step"),
        ([0, 0], [0, 0], [0, 0], [1, 1], [1, 0]),
    )
    for final_obs in (None, np.array([5, None])):
        with pytest.raises(ValueError, match="final_obs must"):
            buffer.add(*step, [0, 1], final_obs=final_obs)
    buffer.add(*step)
    assert len(buffer) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(0), "capacity must be at least 1"),
        (lambda: ReplayBuffer(1e6), "capacity must be an int"),
        (lambda: ReplayBuffer(10**12), r"capacity must be at most 2\*\*29"),
        (
            lambda: ReplayBuffer(2**29).add(np.zeros(10**6), 0, 0, np.zeros(10**6), False),
            "GB of memory; lower it",
        ),
        (
            lambda: ReplayBuffer(9, frame_stack=4, num_envs=2, autoreset="disabled"),
            "capacity must be at least 10",
        ),
        (lambda: ReplayBuffer(8, num_envs=2), "autoreset must be one of"),
        (
            lambda: ReplayBuffer(8, autoreset="next_step").add_episode(
                [0, 1], [0], 0, terminated=1
            ),
            "without num_envs or autoreset",
        ),
        (lambda: ReplayBuffer(8, gamma=1.1), "gamma must be in"),
        (lambda: ReplayBuffer(8, float_dtype="int32"), "float_dtype must be one of"),
        (
            lambda: ReplayBuffer(8, directory="unused", backend="torch", device="meta"),
            "use sample_device",
        ),
        (lambda: ReplayBuffer(8, frame_stack=3).add(**STEP), "obs must stack 3 frames"),
        (
            lambda: ReplayBuffer(8, num_envs=3, autoreset="disabled").add(**STEP),
            r"leading axes \(3,\)",
        ),
        (
            lambda: ReplayBuffer(8, num_envs=1, autoreset="disabled").add_episode(
                [0, 1], [0], 0, terminated=True
            ),
            "without num_envs",
        ),
        (lambda: ReplayBuffer(8).add(**STEP, td_error=1.0), "this buffer is uniform"),
        (lambda: PrioritizedReplayBuffer(8, alpha=-1), "alpha must be"),
        (lambda: PrioritizedReplayBuffer(8, normalize="max"), "normalize must be one of"),
        (lambda: PrioritizedReplayBuffer(8, priority="rank"), "priority must be one of"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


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


def test_arguments_that_would_silently_mean_something_else():
    with pytest.raises(ValueError, match="cast flags to bool"):
        ReplayBuffer(8, num_envs=3, autoreset="disabled").end_episode([0, 0, 1])
    with pytest.raises(TypeError, match="steps take truncated="):
        ReplayBuffer(8).add(**STEP, truncation=True)
    with pytest.raises(ValueError, match="enable x64"):
        ReplayBuffer(8, float_dtype="float64", backend="jax")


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


def test_options_can_be_read_but_not_changed():
    buffer = PrioritizedReplayBuffer(8, alpha=0.5, beta_steps=9, dedup=True)
    assert (buffer.alpha, buffer.beta_steps, buffer.dedup, buffer.frame_stack) == (
        0.5,
        9,
        True,
        None,
    )
    for name, value in (("alpha", 0), ("beta_steps", None), ("dedup", False), ("gamma", 0.5)):
        with pytest.raises(AttributeError, match=name):
            setattr(buffer, name, value)
    assert buffer.alpha == 0.5


def test_a_subclass_keeps_an_attribute_named_like_an_option():
    class Greedy(PrioritizedReplayBuffer):
        def __init__(self):
            self.normalize = True
            super().__init__(8, alpha=0.5)
            self.alpha = 0.5

    buffer = Greedy()
    with pytest.warns(UserWarning, match="epsilon is fixed"):
        buffer.epsilon = 0.1
    twin = copy.deepcopy(buffer)
    assert (twin.normalize, twin.alpha, twin.epsilon) == (True, 0.5, 0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_write_that_runs_out_of_memory_changes_nothing():
    run_python(
        """
        import mmap, resource, numpy as np, rlcore
        count, unlimited = 200_000, resource.getrlimit(resource.RLIMIT_AS)
        ballast = []

        def leave_free(room):
            used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
            limit = used + room, unlimited[1]
            resource.setrlimit(resource.RLIMIT_AS, (used, unlimited[1]))
            try:
                while True:  # fill what malloc has kept, as after compiling kernels
                    ballast.append(np.empty(2**18, np.uint8))
            except MemoryError:
                resource.setrlimit(resource.RLIMIT_AS, limit)

        for sharing in ({}, {"dedup": True}):
            buffer = rlcore.replay.PrioritizedReplayBuffer(count, rng=0, **sharing)
            old, new = (np.broadcast_to(np.float32(x), (count, 8)) for x in (1, 2))
            buffer.extend(old, old, old[:, 0], old, True)
            before = buffer.__getstate__()
            for room in range(2**18, 2**27, 2**18):
                leave_free(room)
                try:
                    buffer.extend(new, new, new[:, 0], new, True)
                    break
                except MemoryError:
                    resource.setrlimit(resource.RLIMIT_AS, unlimited)
                    assert buffer.__getstate__() == before, room
            resource.setrlimit(resource.RLIMIT_AS, unlimited)
            assert room > 2**20 and (buffer.sample(99).obs == 2).all()
        """,
        MALLOC_MMAP_THRESHOLD_="65536",  # so that freed arrays leave the address space
    )


@pytest.mark.parametrize("stored", [0, 2])
def test_a_write_that_the_device_refuses_leaves_the_buffer_usable(stored, monkeypatch):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    buffer = fill(ReplayBuffer(8, backend="jax", rng=0), stored)
    before = buffer.__getstate__()
    with monkeypatch.context() as patch:
        patch.setattr("rlcore._replay.ring.write", refuse)
        with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
            fill(buffer, 3, stored)
        assert (len(buffer), buffer.__getstate__()) == (stored, before)
    assert len(fill(buffer, 3, stored)) == stored + 3
