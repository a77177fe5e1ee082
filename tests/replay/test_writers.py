"""Several actors on one local buffer."""

import copy
import threading

import numpy as np
import pytest
import torch
from test_reading import classes

from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import assert_equal, host


def stored(buffer):
    """Return each step's `obs`, and its `next_obs` after as much of its episode as is stored."""
    batch = host(buffer.get(buffer.ids(), n_step=buffer.capacity - 1))
    return list(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


@classes
@pytest.mark.parametrize("dedup", [False, True])
def test_threads_keep_their_episodes_whole(lib, dedup):
    buffer = ReplayBuffer(4000, n_step=5, gamma=1.0, dedup=dedup, rng=0)
    together = threading.Barrier(4)

    def act(first):
        with buffer.writer() as writer:
            for obs in range(first, first + 200):
                together.wait()
                writer.add(obs, 0, 1.0, obs + 1, obs % 8 == 7)

    threads = [threading.Thread(target=act, args=(1000 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    batch = host(buffer.get(buffer.ids()))
    assert len(set(batch.obs)) == 800
    assert_equal(batch.next_obs, np.minimum(batch.obs + 5, batch.obs // 8 * 8 + 8))


@classes
def test_each_writing_method_stores_only_finished_episodes(lib):
    buffer = ReplayBuffer(20, dedup=True)
    writer, obs = buffer.writer(), np.arange(5)
    writer.extend(*lib((obs, obs, 1.0 * obs, obs + 1, obs == 1)))
    assert stored(buffer) == [(0, 2), (1, 2)]
    writer.add_episode([10, 11], [0], 0.0, terminated=True)
    assert stored(buffer)[2:] == [(2, 5), (3, 5), (4, 5), (10, 11)]
    writer.add(20, 0, 0.0, 21, False)
    writer.end_episode([])
    assert len(buffer) == 6
    writer.end_episode()
    assert stored(buffer)[6:] == [(20, 21)]


def test_a_flush_truncates_and_the_episode_may_go_on():
    buffer = ReplayBuffer(20, dedup=True, gamma=0.5)
    with buffer.writer() as writer:
        writer.add(0, 0, 0.0, 1, False)
        writer.flush()
        writer.flush()
        writer.add(1, 0, 0.0, 2, False)
    assert stored(buffer) == [(0, 1), (1, 2)]
    assert_equal(buffer.get(buffer.ids(), n_step=3).discount, np.array([0.5, 0.5]))


def test_a_writers_episode_truncates_the_buffers_own():
    buffer = ReplayBuffer(20, n_step=2)
    buffer.add(0, 0, 0.0, 1, False)
    buffer.writer().add(50, 0, 0.0, 51, True)
    buffer.add(1, 0, 0.0, 2, False)
    assert stored(buffer) == [(0, 1), (50, 51), (1, 2)]


@pytest.mark.parametrize(("width", "most"), [(1, 1 << 14), (1 << 19, 63)])
def test_an_endless_episode_is_stored_before_it_grows_large(width, most):
    buffer, obs = ReplayBuffer(2 * most), np.zeros(width, np.uint8)
    with buffer.writer() as writer:
        for _ in range(most - 1):
            writer.add(obs, 0, 0.0, obs, False)
        assert len(buffer) == 0
        writer.add(obs, 0, 0.0, obs, False)
        assert len(buffer) == most


def test_a_writer_copies_its_steps_and_their_td_errors():
    buffer = PrioritizedReplayBuffer(9, alpha=1.0, epsilon=0.0)
    writer, obs, errors = buffer.writer(), torch.zeros(2), np.float32([2, 3])
    writer.extend(obs, [0, 0], [0.0, 0.0], obs, False, td_error=errors)
    obs[:], errors[:] = 5, 5
    writer.add(0.0, 0, 0.0, 0.0, True)
    assert_equal(buffer.get(buffer.ids()).obs, np.zeros(3))
    assert_equal(buffer.priorities(), np.array([2, 3, 3]))


def test_a_bad_step_is_refused_at_once_and_the_episode_stays():
    buffer = ReplayBuffer(9, dedup=True)
    first, second = buffer.writer(), buffer.writer()
    first.add(0, 0, 0.0, 1, False)
    with pytest.raises(ValueError, match=r"obs must have shape \(\)"):
        second.add([0], 0, 0.0, [1], False)
    with pytest.raises(ValueError, match="obs must equal the previous next_obs"):
        first.add(7, 0, 0.0, 8, True)
    first.add(1, 0, 0.0, 2, True)
    assert stored(buffer) == [(0, 2), (1, 2)]


def test_a_writer_takes_the_final_obs_of_same_step_autoreset():
    buffer = ReplayBuffer(9, autoreset="same_step", dedup=True)
    writer = buffer.writer()
    writer.add(0, 0, 0.0, 50, False, True, final_obs=1)
    writer.add(50, 0, 0.0, 60, True, final_obs=51)
    assert stored(buffer) == [(0, 1), (50, 51)]


def test_a_writer_that_is_dropped_with_steps_warns():
    with pytest.warns(RuntimeWarning, match="1 steps that it never stored"):
        ReplayBuffer(9).writer().add(0, 0, 0.0, 1, False)


def test_what_a_writer_cannot_do_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="without num_envs"):
        ReplayBuffer(9, num_envs=2, autoreset="disabled").writer()
    with pytest.raises(ValueError, match="without autoreset='next_step'"):
        ReplayBuffer(9, autoreset="next_step").writer()
    with pytest.raises(TypeError, match=r"use rlcore\.distributed for other processes"):
        copy.deepcopy(ReplayBuffer(9).writer())
