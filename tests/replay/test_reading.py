"""Reading given steps, writing back to them, and the options of one call."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch

import rlcore
from rlcore import replay
from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import assert_close, assert_equal, assert_fits, host

classes = pytest.mark.only(kernels=True)


def add_numbered(buffer, first, count, **extras):
    """Add one terminated episode, whose observations and rewards count from `first`."""
    numbers = np.arange(first, first + count + 1)
    buffer.add_episode(numbers, numbers[:-1], numbers[:-1] * 1.0, terminated=True, **extras)
    return buffer


@classes
def test_get_takes_ids_in_any_shape_and_gives_the_steps_as_stored(lib):
    buffer = add_numbered(ReplayBuffer(4, n_step=2, gamma=0.5), 0, 6)
    ids = host(buffer.ids())
    assert lib.owns(buffer.ids())
    assert_equal(buffer.get(lib(ids)).reward, np.array([3.5, 5, 6.5, 5]))
    assert_equal(buffer.get(ids.tolist(), n_step=1).reward, np.array([2, 3, 4, 5]))
    assert_equal(buffer.get(ids.reshape(2, 2), gamma=1).reward, np.array([[5, 7], [9, 5]]))
    assert_equal(buffer.get(ids[0])[:5], tuple(map(np.array, (2, 2, 3.5, 4, 0.25))))
    assert buffer.get([]).obs.shape == (0,)


@classes
@pytest.mark.parametrize("id", [1, 6, -1, 2**30 - 1])
def test_an_id_that_is_not_stored_is_named(lib, id):
    buffer = add_numbered(PrioritizedReplayBuffer(4), 0, 6)
    for read in (buffer.get, buffer.priorities):
        with pytest.raises(ValueError, match=r"1 of 2 are not, the first at \[1\]; a step goes"):
            read([5, id])


@classes
def test_a_buffer_without_steps_has_nothing_to_read(lib):
    new, cleared = PrioritizedReplayBuffer(4), add_numbered(PrioritizedReplayBuffer(4), 0, 2)
    cleared.clear()
    new.clear()
    for buffer in (new, cleared, copy.deepcopy(cleared)):
        assert buffer.ids().shape == buffer.priorities().shape == (0,)
        assert list(buffer.epoch(2)) == []
        with pytest.raises(ValueError, match="ids must be those of stored steps"):
            buffer.get([0])
        with pytest.raises(ValueError, match="is empty"):
            buffer.sample(1)
    with pytest.raises(ValueError, match="must hold a step to update"):
        new.update([0], reward=1.0)


def test_a_reset_step_leaves_a_cleared_buffer_empty():
    buffer = ReplayBuffer(4, autoreset="next_step")
    buffer.add(0, 0, 0.0, 1, True)
    buffer.clear()
    buffer.add(1, 0, 0.0, 5, False)
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)


def test_the_file_of_a_cleared_buffer_does_not_keep_its_steps(tmp_path):
    buffer = add_numbered(ReplayBuffer(10**5), 0, 10**5)
    buffer.clear()
    buffer.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 5000


@classes
def test_priorities_are_those_that_draws_follow(lib):
    buffer = PrioritizedReplayBuffer(4, alpha=0.5, epsilon=1.0)
    add_numbered(buffer, 0, 5, td_error=[99, 0, -3, 8, 15])
    assert_close(buffer.priorities(), np.array([1.0, 2, 3, 4]))
    assert lib.owns(buffer.priorities())
    buffer.clear()
    assert_close(add_numbered(buffer, 0, 1).priorities(), np.ones(1))


@classes
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_an_epoch_has_each_step_once(lib, drop_last, sizes):
    buffer = add_numbered(PrioritizedReplayBuffer(10, rng=0), 0, 13, td_error=np.arange(13))
    first, second = (list(buffer.epoch(4, drop_last=drop_last)) for _ in range(2))
    assert [batch.obs.shape[0] for batch in first] == sizes
    assert all(lib.owns(batch.obs) and (host(batch.weights) == 1).all() for batch in first)
    orders = [np.concatenate([host(x.obs) for x in epoch]).tolist() for epoch in (first, second)]
    assert len(set(orders[0]) & set(range(3, 13))) == sum(sizes)
    assert orders[0] != orders[1]


@classes
def test_an_epochs_order_follows_from_its_key_on_any_backend(lib):
    buffer, key = add_numbered(ReplayBuffer(9), 0, 9), rlcore.random.key(5)
    (batch,) = buffer.epoch(100, rng=key)
    assert_equal(batch.obs, rlcore.random.permutation(key, 9))


def test_any_step_is_as_likely_to_come_first_in_an_epoch():
    buffer = add_numbered(ReplayBuffer(5, rng=0), 0, 7)
    assert_fits(np.array([next(buffer.epoch(1)).obs[0] - 2 for _ in range(1000)]), np.ones(5))


@classes
def test_an_epoch_sees_what_is_written_while_it_runs(lib):
    buffer = add_numbered(ReplayBuffer(64, rng=0), 0, 64)
    batches = buffer.epoch(4, drop_last=True)
    early = [host(next(batches).obs) for _ in range(2)]
    buffer.update(buffer.ids(), reward=-1.0)
    early.append(host((batch := next(batches)).obs))
    assert (host(batch.reward) == -1).all()
    early.append(host(next(batches).obs))
    for t in range(32):
        buffer.add(100 + t, 0, 0.0, 0, True)
    late, due = np.array([host(x.obs) for x in batches]), set(range(32, 64)) - set(np.ravel(early))
    assert late.shape == (len(due) // 4, 4)
    assert len(set(late.ravel()) & due) == late.size


@classes
def test_a_given_rng_leaves_the_buffers_stream_alone(lib):
    buffer, twin = (add_numbered(ReplayBuffer(99, rng=0), 0, 99) for _ in range(2))
    key = rlcore.random.key(1)
    first = buffer.sample(8, rng=key)
    assert_equal(buffer.sample(8, rng=host(key)), first)
    assert_equal(buffer.sample_sequences(8, 1, rng=key).ids, first.ids)
    for source in (rlcore.random.Generator(0), np.random.default_rng(0), torch.Generator()):
        assert host(buffer.sample(8, rng=source).ids != buffer.sample(8, rng=source).ids).any()
    next(buffer.epoch(8, rng=key))
    assert_equal(buffer.sample(8), twin.sample(8))


def test_beta_moves_on_with_a_given_rng_too():
    buffer, twin = (PrioritizedReplayBuffer(99, beta=0.0, beta_steps=4, rng=0) for _ in range(2))
    add_numbered(buffer, 0, 99).sample(8, rng=rlcore.random.key(1))
    buffer = pickle.loads(pickle.dumps(buffer))
    assert buffer.beta == 0.25
    assert_equal(buffer.sample(8).ids, add_numbered(twin, 0, 99).sample(8).ids)


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        rng = rlcore.random.Generator(torch.utils.data.get_worker_info().seed)
        yield self.buffer.sample(16, rng=rng).obs


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_data_loader_workers_with_their_own_rng_draw_different_batches():
    buffer = add_numbered(ReplayBuffer(999, rng=0), 0, 999)
    buffer.sample(16)
    first, second = torch.utils.data.DataLoader(Batches(buffer), batch_size=None, num_workers=2)
    assert first.tolist() != second.tolist()


def test_a_longer_sum_for_one_call_warns_of_spliced_steps():
    buffer = ReplayBuffer(16, rng=0)
    for obs in (0, 1, 50, 51):
        buffer.add(obs, 0, 0.0, obs + 1, False)
    buffer.sample(32, n_step=1, gamma=0.5)
    with pytest.warns(UserWarning, match=r"truncated=True.*writer\(\)"):
        buffer.sample(32, n_step=3)


def with_states():
    states = (np.zeros((4, 2)), {"c": np.zeros(4, np.uint8)})
    return add_numbered(ReplayBuffer(4, rng=0), 0, 4, state=states, tag=np.arange(4))


@classes
def test_update_writes_trees_and_numbers_and_the_last_duplicate_wins(lib):
    buffer = with_states()
    ids = host(buffer.ids())
    buffer.update(ids[[1, 3, 1]], state=lib((np.arange(6.0).reshape(3, 2), {"c": [7, 8, 9]})))
    buffer.update(ids[:2].reshape(2, 1), reward=-1, tag=[[5], [6]])
    buffer.update(ids[3:], reward=[[9.0]])
    buffer.update([], reward=[])
    batch = buffer.get(ids)
    state = np.array([[0, 0], [4, 5], [0, 0], [2, 3]]), {"c": np.array([0, 9, 0, 8])}
    assert_equal(batch.extras, {"state": state, "tag": np.array([5, 6, 2, 3])})
    assert_equal(batch.reward, np.array([-1, -1, 2, 9]))


@classes
def test_any_kind_of_number_stands_for_all_steps_and_all_leaves(lib):
    buffer = with_states()
    buffer.update(buffer.ids(), reward=lib(2.0), state=3, tag=np.array(4))
    buffer.update_sequences([2], state=(lib(5.0), {"c": 6}), reward=([7.0], [8.0]))
    batch = buffer.get(buffer.ids())
    assert_equal((batch.reward, batch.extras["tag"]), (np.array([2, 2, 7, 8]), np.full(4, 4)))
    state = np.repeat([3, 5], 4).reshape(4, 2), {"c": np.array([3, 3, 6, 6])}
    assert_equal(batch.extras["state"], state)


def test_update_copies_and_detaches():
    buffer, rewards = with_states(), torch.ones(4, requires_grad=True)
    buffer.update(buffer.ids(), reward=rewards)
    rewards.data[:] = 5
    assert_equal(buffer.get(buffer.ids()).reward, np.ones(4))


REFUSED = [
    (lambda b: b.update([0], obs=[1]), r"only the reward and the extras .* 'tag'\], got \['obs'\]"),
    (lambda b: b.update([0]), "only the reward and the extras"),
    (lambda b: b.update([0], reward=[5.0], tag=[0.5]), r"extras\['tag'\] must hold int"),
    (lambda b: b.update([0, 1], reward=[5.0]), r"reward must have shape \(2,\)"),
    (lambda b: b.update([0], state=[[1.0, 2.0]]), "state must be a tuple of 2"),
    (lambda b: b.update([0], state=([[1.0, 2.0]], {"c": [256]})), r"\[1\]\['c'\] must be within"),
    (lambda b: b.update([0.0], reward=5.0), "ids must hold integers"),
    (lambda b: b.update_sequences([0, 1], reward=np.ones((2, 3))), r"must have shape \(2, 2\)"),
    (lambda b: b.update_sequences([0], reward=5.0), "leading time axis"),
    (lambda b: b.update_sequences([[0]], reward=[[5.0]]), "one entry for each window"),
    (lambda b: b.update_sequences([0], reward=[[5.0]], valid=[[1], [1]]), "valid must have shape"),
    (lambda b: b.sample(1, rng=3), r"pass rlcore.random.key\(3\)"),
    (lambda b: b.sample(1, n_step=0), "n_step must be at least 1"),
    (lambda b: b.sample(1, n_step=10**9), "n_step must be at most 4"),
    (lambda b: b.sample(1, gamma=1.5), r"gamma must be in \[0, 1\]"),
    (lambda b: b.sample(1, hindsight=True), "must be a replay.Hindsight"),
    (lambda b: b.sample(1, hindsight=replay.Hindsight(max)), "obs must be a dict with the keys"),
    (lambda b: b.sample_sequences(1, 4, burn_in=1, cross_episodes=True), "at most 4"),
    (lambda b: b.epoch(0), "batch_size must be at least 1"),
    (lambda b: b.epoch(1, drop_last="no"), "drop_last must be True or False"),
    (lambda b: jax.jit(lambda: b.get([0]))(), "use replay.pure"),
]


@classes
@pytest.mark.on_host
def test_a_refused_call_changes_nothing(lib):
    buffer = with_states()
    for call, message in REFUSED:
        with pytest.raises((TypeError, ValueError), match=message):
            call(buffer)
    assert buffer.__getstate__() == with_states().__getstate__()


class Named(PrioritizedReplayBuffer):
    def __init__(self):
        super().__init__(4, rng=0)
        self.epoch, self.ids = 3, None  # a subclass may already use these names


def test_load_returns_the_class_that_it_is_called_on(tmp_path):
    add_numbered(Named(), 0, 3).save(tmp_path / "prioritized")
    with_states().save(tmp_path / "uniform")
    twin = Named.load(tmp_path / "prioritized", backend="torch")
    assert type(twin) is Named
    assert_equal(twin.sample(4), add_numbered(Named(), 0, 3).sample(4))
    with pytest.raises(ValueError, match="a uniform buffer; load it with ReplayBuffer"):
        Named.load(tmp_path / "uniform")
    with pytest.raises(ValueError, match="load it with PrioritizedReplayBuffer"):
        ReplayBuffer.load(tmp_path / "prioritized")
