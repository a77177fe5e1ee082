"""Reading given steps and writing back to them, over several shards."""

import copy
from pathlib import Path

import numpy as np
import pytest
import ray
from helpers import add_numbered, eventually, kill, sizes

import rlcore

SAVED = Path(__file__).parents[1] / "data" / "distributed-2"


def by_obs(buffer, **options):
    """Return all steps, in the order of their observations."""
    ids = buffer.ids()
    return buffer.get(ids[np.argsort(buffer.get(ids).obs)], **options)


def test_every_step_can_be_read_by_its_id_and_once_in_an_epoch(new):
    buffer = new(40, alpha=1.0, epsilon=0.0, n_step=2, gamma=0.5)
    assert buffer.ids().shape == (0, 2)
    assert list(buffer.epoch(4)) == []
    for first in (0, 10):
        add_numbered(buffer, first, 3, td_error=[first + 1, first + 2, first + 3])
    assert sizes(buffer) == [3, 3]
    batch = by_obs(copy.copy(buffer))
    assert batch.obs.tolist() == [0, 1, 2, 10, 11, 12]
    assert batch.reward.tolist() == [0, 0.5, 1] * 2
    assert by_obs(buffer, n_step=3, gamma=1.0).reward.tolist() == [1] * 6
    assert set(buffer.sample(99, n_step=1, gamma=0.25).discount) == {0, 0.25}
    assert buffer.get(batch.ids.reshape(2, 3, 2)).obs.tolist() == [[0, 1, 2], [10, 11, 12]]
    assert buffer.get(batch.ids[4]).obs == 11
    assert buffer.priorities(batch.ids).tolist() == (batch.obs + 1).tolist()
    buffer.update_priorities(batch.ids[:1], [7.0])
    assert sorted(buffer.priorities()) == [2, 3, 7, 11, 12, 13]
    batches = list(buffer.epoch(4))
    assert [len(x.obs) for x in batches] == [4, 2]
    assert sorted(np.concatenate([x.obs for x in batches])) == batch.obs.tolist()


def test_steps_since_overwritten_are_neither_read_nor_written(new):
    buffer = new(8, shards=1)
    add_numbered(buffer, 0, 8)
    ids, batches = buffer.ids(), buffer.epoch(2)
    add_numbered(buffer, 100, 4)
    with pytest.raises(ValueError, match=r"4 of 8 are not, the first at \[0\]"):
        buffer.get(ids)
    assert sorted(np.concatenate([x.obs for x in batches])) == [4, 5, 6, 7]
    buffer.update(ids, reward=5.0)
    assert by_obs(buffer).reward.tolist() == [5, 5, 5, 5, 0, 0, 0, 1]


def test_a_write_to_windows_follows_each_writers_own_episode(new):
    buffer = new(100, shards=1, reward_shape=2)
    handles = [copy.copy(buffer) for _ in range(2)]
    for t, i in np.ndindex(4, 2):
        handles[i].add(10 * i + t, 0, [0, 0], 10 * i + t + 1, t == 2, state=0.0)
        handles[i].flush()
    ids, states = by_obs(buffer).ids[[1, 4]], np.arange(1.0, 7).reshape(3, 2)
    buffer.update_sequences(ids, state=states, valid=[[1, 1], [1, 0], [1, 1]])
    buffer.update(ids[:1], reward=[[3, 4]])
    batch = by_obs(buffer)
    assert batch.extras["state"].tolist() == [0, 1, 3, 0, 2, 0, 6, 0]
    assert batch.reward[1].tolist() == [3, 4]
    assert batch.discount.shape == (8, 1)
    assert buffer.sample_sequences(5, 3).discount.shape == (3, 5, 1)
    with pytest.raises(ValueError, match=r"extras\['state'\] must have shape \(3, 2\)"):
        buffer.update_sequences(ids, state=states[:, :1])


def test_frames_by_key_and_along_an_axis(new):
    buffer, t = new(100, frame_stack={"pixels": 2}, frame_axis=-1), np.arange(5)
    observations = {"pixels": np.stack([t, t + 1], 1), "speed": -t}
    buffer.add_episode(observations, t[:-1], 0.0, terminated=True)
    batch = buffer.get(buffer.ids())
    assert np.array_equal(batch.obs["pixels"], observations["pixels"][:-1])
    assert np.array_equal(batch.next_obs["speed"], -t[1:])


def test_cleared_steps_come_back_neither_from_a_prefetch_nor_from_a_restart(new, news, tmp_path):
    buffer = new(100, shards=1, prefetch=4)
    add_numbered(buffer, 0, 10)
    buffer.save(tmp_path / "saved")
    ids = buffer.sample(4).ids
    buffer.clear()
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(4)
    kill(buffer, 0)
    eventually(lambda: len(buffer) == 0 and "restarted" in news())
    add_numbered(buffer, 50, 10)
    with pytest.raises(ValueError, match="4 of 4 are not"):
        buffer.get(ids)


@ray.remote(num_cpus=0)
def act(writer, first):
    with writer:
        for obs in range(first, first + 3):
            writer.add(obs, 0, 0.0, obs + 1, False)


def test_a_writer_may_go_to_a_task_and_its_flush_truncates(new):
    buffer = new(100)
    ray.get([act.remote(buffer.writer(), first) for first in (0, 10)])
    windows = buffer.sample_sequences(200, 1)
    assert set(windows.obs[0]) == {0, 1, 2, 10, 11, 12}
    assert set(windows.obs[windows.truncated]) == {2, 12}


def test_what_shards_cannot_do_is_refused_with_the_reason(new):
    buffer = new(10, shards=1)
    with pytest.raises(ValueError, match="depend on when messages arrive"):
        buffer.sample(1, rng=rlcore.random.key(0))
    with pytest.raises(ValueError, match="hindsight needs a local buffer"):
        buffer.sample(1, hindsight=rlcore.replay.Hindsight(max))
    with pytest.raises(ValueError, match="cross_episodes needs a local buffer"):
        buffer.sample_sequences(1, 2, cross_episodes=True)
    with pytest.raises(ValueError, match="rows of a batch's ids"):
        buffer.get([1, 2, 3])


class Mine(rlcore.distributed.ReplayBuffer):
    def __init__(self):
        super().__init__(8, reward_shape=2, samples_per_insert=2, min_size=2, tolerance=0)
        self.add_episode([0, 1, 2, 3], [0, 0, 0], [1.0, 2.0], terminated=True)


def test_format_version_2_opens_whole_as_a_subclass():
    """The save is that of `Mine`."""
    buffer = Mine.load(SAVED)
    assert type(buffer) is Mine
    assert (buffer.samples_per_insert, buffer.min_size, buffer.tolerance) == (2, 2, 0)
    assert by_obs(buffer).reward.tolist() == [[0, 0], [0, 0], [1, 2]]
    buffer.sample(2)
    buffer._store.client.timeout = 2.0  # now that kernels are loaded
    buffer.sample(1)  # from a balance of 0
    with pytest.raises(TimeoutError):
        buffer.sample(1)
    buffer.close()
    with pytest.raises(ValueError, match="holds a uniform buffer"):
        rlcore.distributed.PrioritizedReplayBuffer.load(SAVED)
