"""Reward vectors, trailing axes of 1, and frames along an axis or under some keys."""

import pickle

import numpy as np
import pytest
from test_reading import classes

from rlcore.replay import ReplayBuffer
from support import assert_equal, tree_leaves


@classes
def test_a_reward_vector_is_summed_and_its_discount_broadcasts(lib):
    buffer = ReplayBuffer(9, reward_shape=2, n_step=2, gamma=0.5)
    buffer.add_episode([0, 1, 2], [0, 0], [[1, 10], [2, 20]], terminated=False)
    buffer.add_episode([0, 1, 2], [0, 0], [4, 40], terminated=True)  # a final score
    batch = buffer.get(buffer.ids())
    assert_equal(batch.reward, np.array([[2, 20], [2, 20], [2, 20], [4, 40]]))
    assert_equal(batch.discount, np.array([[0.25], [0.5], [0], [0]]))
    assert buffer.sample_sequences(3, 4).discount.shape == (4, 3, 1)
    with pytest.raises(ValueError, match=r"reward must have shape \(2,\), got \(\)"):
        buffer.add(0, 0, 1.0, 0, False)


@classes
@pytest.mark.parametrize("lead", [(), (1,), (2,)])
def test_a_trailing_axis_of_1_is_dropped(lib, lead):
    def filled(*column):
        options = {"num_envs": lead[0], "autoreset": "disabled"} if lead else {}
        buffer = ReplayBuffer(20, rng=0, **options)
        for write, time in ((buffer.add, ()), (buffer.add, ()), (buffer.extend, (3,))):
            obs, ones = np.zeros((*time, *lead)), np.ones((*time, *lead, *column))
            write(*lib((obs, obs, ones, obs, ones < 0, ones)))
        if not lead:
            buffer.add_episode(
                [0.0] * 3, [0.0] * 2, np.ones((2, *column)), terminated=np.ones(column)
            )
        return buffer

    assert filled(1).__getstate__() == filled().__getstate__()


def stored_bytes(buffer):
    return sum(x.nbytes for x in tree_leaves(buffer._store.state.steps))


@classes
@pytest.mark.parametrize(("frame", "axis"), [((5, 6, 1), -1), ((3, 5, 6), 0), ((5, 2, 6), 1)])
def test_frames_joined_along_an_axis_come_back_and_are_stored_once(lib, frame, axis):
    frames = np.random.default_rng(0).integers(256, size=(9, *frame), dtype=np.uint8)
    stacks = np.array([np.concatenate(frames[t : t + 3], axis) for t in range(7)])
    buffer = ReplayBuffer(100, frame_stack=3, frame_axis=axis)
    for t in range(6):
        buffer.add(stacks[t], np.uint8(0), 0.0, stacks[t + 1], False)
    batch = buffer.get(buffer.ids())
    assert_equal((batch.obs, batch.next_obs), (stacks[:-1], stacks[1:]))
    if lib.name == "numpy":
        assert stored_bytes(buffer) == 101 * (frames[0].nbytes + 7)


def test_only_the_named_keys_share_frames_and_the_others_may_jump():
    buffer = ReplayBuffer(100, frame_stack={"pixels": 2})
    observations = [{"pixels": np.uint8([t, t + 1]), "speed": np.uint8(t)} for t in range(3)]
    buffer.add(observations[0], np.uint8(0), 0.0, observations[1], False)
    buffer.add(observations[1] | {"speed": np.uint8(9)}, 0, 0.0, observations[2], False)
    twin = pickle.loads(pickle.dumps(buffer))
    assert twin.frame_stack == {"pixels": 2}
    assert_equal(
        twin.get(twin.ids()).obs, {"pixels": np.array([[0, 1], [1, 2]]), "speed": np.array([0, 9])}
    )
    assert stored_bytes(twin) == 101 * (1 + 2 + 7)


@pytest.mark.parametrize(
    ("options", "obs", "message"),
    [
        ({"frame_axis": 0}, 0, "frame_axis needs frame_stack"),
        ({"frame_stack": {}}, 0, "must name some keys"),
        ({"frame_stack": {"a": 0}}, 0, r"frame_stack\['a'\] must be at least 1"),
        ({"frame_stack": {"a": 2}}, [1, 2], r"the keys of frame_stack, \['a'\], got no dict"),
        ({"frame_stack": {"a": 2}}, {"b": [1, 2]}, r"got the keys \['b'\]"),
        ({"frame_stack": {"a": 2}}, {"a": [1, 2, 3]}, r"obs\['a'\] must stack 2 frames"),
        ({"frame_stack": 2, "frame_axis": 0}, [1, 2, 3], "join 2 equal frames along frame_axis=0"),
        ({"frame_stack": 2, "frame_axis": 1}, [1, 2], "join 2 equal frames along frame_axis=1"),
        ({"reward_shape": (-1,)}, 0, "each size in reward_shape"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, obs, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer(9, **options).add(obs, 0, 0.0, obs, False)
