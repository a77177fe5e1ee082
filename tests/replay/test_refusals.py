"""Calls that a buffer refuses: the error says why, and nothing has changed."""

import copy
import os
import sys

import jax
import numpy as np
import pytest
from test_buffers import EXACT, classes, fill

import rlcore
from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import run_python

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


def test_arguments_that_would_silently_mean_something_else():
    with pytest.raises(ValueError, match="cast flags to bool"):
        ReplayBuffer(8, num_envs=3, autoreset="disabled").end_episode([0, 0, 1])
    with pytest.raises(TypeError, match="steps take truncated="):
        ReplayBuffer(8).add(**STEP, truncation=True)
    with pytest.raises(ValueError, match="enable x64"):
        ReplayBuffer(8, float_dtype="float64", backend="jax")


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


def test_traced_arrays_are_refused_with_advice():
    buffer = fill(PrioritizedReplayBuffer(8, **EXACT), 2)
    before = buffer.__getstate__()
    for write in (
        lambda x: buffer.add(2, 2, x[0], 3, False),
        lambda x: buffer.update_priorities([0, 1], x),
        lambda x: rlcore.replay.SumTree(2).set([0, 1], x),
    ):
        with pytest.raises(TypeError, match=r"cannot take traced arrays.*replay\.pure"):
            jax.jit(write)(np.ones(2))
    assert buffer.__getstate__() == before


def test_a_number_is_not_taken_for_a_file_descriptor(tmp_path):
    with open(tmp_path / "log", "w+b") as file:
        for load in (rlcore.replay.load, ReplayBuffer.load, rlcore.replay.pure.make(8).load):
            with pytest.raises(TypeError, match="not int"):
                load(file.fileno())
        os.fstat(file.fileno())  # raises if it has been closed
