"""What goes into a buffer: steps as users hold them, and steps that do not fit together."""

import collections
import threading
import warnings

import gymnasium
import numpy as np
import pytest
from test_model import Functional

from rlcore import replay
from support import Library, assert_equal, host, run_python

SPLICED = [(0, 1), (1, 2), (50, 51), (51, 52)]


def in_each_way(rows):
    """Return functions that write `rows` of obs and next_obs, with no flag, to a buffer."""
    obs, next_obs = np.array(rows).T
    return {
        "add": lambda buffer: [buffer.add(a, 0, 1.0, b, False) for a, b in rows],
        "add_arrays": lambda buffer: [
            buffer.add(np.array(a), 0, 1.0, np.array(b), False) for a, b in rows
        ],
        "extend": lambda buffer: buffer.extend(obs, 0 * obs, obs, next_obs, False),
        "fragments": lambda buffer: [
            buffer.extend(obs[part], obs[part], obs[part], next_obs[part], False)
            for part in (slice(2), slice(2, None))
        ],
    }


@pytest.mark.parametrize("way", in_each_way(SPLICED))
@pytest.mark.parametrize("pure", [False, True], ids=["class", "pure"])
def test_spliced_rows_draw_one_warning(way, pure):
    def buffer():
        if pure:
            return Functional(Library("numpy"), {"obs": 0, "action": 0}, 16, n_step=3)
        return replay.ReplayBuffer(16, n_step=3)

    in_each_way([(0, 1), (1, 2), (2, 3), (3, 4)])[way](buffer())
    spliced = buffer()
    with pytest.warns(UserWarning, match="truncated=True") as caught:
        in_each_way(SPLICED * (1 if pure else 2))[way](spliced)
    assert len(caught) == 1
    assert "rlcore/" not in caught[0].filename.replace("\\", "/").rpartition("tests/")[2]
    assert len(spliced) == (4 if pure else 8)


def test_spliced_rows_are_harmless_until_they_are_drawn_as_sequences():
    buffer = replay.ReplayBuffer(16, rng=0)
    in_each_way(SPLICED)["add"](buffer)
    buffer.sample(8)
    with pytest.warns(UserWarning, match="truncated=True"):
        buffer.sample_sequences(32, 3)


def test_two_threads_that_add_their_own_episodes_draw_a_warning():
    buffer = replay.ReplayBuffer(16, n_step=3)
    buffer.add(0, 0, 0.0, 1, False)
    with pytest.warns(UserWarning, match=r"truncated=True.*writer\(\)"):  # noqa: PT031
        thread = threading.Thread(target=buffer.add, args=(50, 0, 0.0, 51, False))
        thread.start()
        thread.join()


def test_a_warning_that_is_an_error_refuses_the_step():
    buffer = replay.ReplayBuffer(16, n_step=3)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        in_each_way(SPLICED)["add"](buffer)
    assert len(buffer) == 2


def test_d4rl_timeouts_draw_a_warning_that_names_truncated():
    steps, timeouts = np.arange(4), [False, True, False, True]
    with pytest.warns(UserWarning, match="timeouts is stored as an extra.*truncated="):
        replay.ReplayBuffer(8).extend(steps, steps, steps, steps + 1, False, timeouts=timeouts)
    with pytest.warns(UserWarning, match="timeouts is stored as an extra"):
        replay.ReplayBuffer(8).extend(steps, steps, steps, steps, 0, 0 * steps, timeouts=timeouts)
    replay.ReplayBuffer(8).extend(
        steps, steps, steps, steps + 1, False, truncated=timeouts, timeouts=timeouts
    )


@pytest.mark.parametrize("sharing", [{}, {"dedup": True, "n_step": 2}], ids=str)
def test_one_environment_that_resets_itself(sharing):
    env = gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1", max_episode_steps=5))
    buffer = replay.ReplayBuffer(99, autoreset="next_step", rng=0, **sharing)
    obs, _ = env.reset(seed=0)
    for t in range(18):  # three episodes of five steps, each followed by a reset
        next_obs, reward, terminated, truncated, _ = env.step(t % 2)
        buffer.add(obs, t, reward, next_obs, terminated, truncated)
        obs = next_obs
    assert len(buffer) == 15
    assert set(buffer.sample(500).action) == set(range(18)) - {5, 11, 17}


def test_a_tensordict_is_stored_as_a_dict():
    """Importing TensorDict patches `torch.vmap`, so it gets a process of its own."""
    run_python("""
        import numpy as np, rlcore, tensordict, torch

        def observations(x):
            return {"x": x, "nested": {"y": 2 * x[..., 0]}}

        def filled(wrap):
            buffer, x = rlcore.replay.ReplayBuffer(16, rng=0), torch.arange(12.0).reshape(4, 3)
            for t in range(2):
                buffer.add(wrap(x[t]), 0, 0.0, wrap(x[t + 1]), False)
            buffer.extend(wrap(x[:3]), [1] * 3, [0.0] * 3, wrap(x[1:]), False)
            buffer.add_episode(wrap(x), [2] * 3, 1.0, terminated=True)
            return buffer.sample(32)

        batch = filled(lambda x: tensordict.TensorDict(observations(x), batch_size=x.shape[:-1]))
        assert type(batch.obs) is dict
        np.testing.assert_equal(batch, filled(observations))
    """)


@pytest.mark.parametrize(
    "final_obs",
    [
        [(1, 2), (3, 4)],
        np.array([(1, 2), (3, 4)], object),
        np.array([(1, 2), (3, 4), None], object)[:2],
        ([1, 3], [2, 4]),
    ],
    ids=["list", "object matrix", "object vector", "batch"],
)
def test_final_tuples_when_every_environment_ends_at_once(final_obs):
    buffer, obs = replay.ReplayBuffer(8, num_envs=2, autoreset="same_step", rng=0), ([0, 0],) * 2
    for _ in range(2):
        buffer.add(obs, [0, 1], [0, 0], obs, False, True, final_obs=final_obs)
    batch = buffer.sample(32)
    assert set(zip(batch.action, *batch.next_obs, strict=True)) == {(0, 1, 2), (1, 3, 4)}


@pytest.mark.parametrize("pure", [False, True], ids=["class", "pure"])
def test_named_tuples_are_stored_by_name(pure):
    first = collections.namedtuple("First", "position speed")(1.0, 2.0)
    swapped = collections.namedtuple("Swapped", "speed position")(2.0, 1.0)
    buffer = replay.ReplayBuffer(8, rng=0)
    if pure:
        buffer = Functional(Library("numpy"), {"obs": first, "action": 0}, 8)
    buffer.add(first, 0, 0.0, swapped, False)
    buffer.add(swapped, 0, 0.0, first, False)
    buffer.extend([swapped], [0], [0.0], [swapped], False)
    batch = host(buffer.sample(32))
    assert_equal((batch.obs, batch.next_obs), ((np.full(32, 1), np.full(32, 2)),) * 2)
    with pytest.raises(ValueError, match=r"obs must be a tuple of the fields \['position', 'speed"):
        buffer.add(collections.namedtuple("Other", "speed angle")(2.0, 1.0), 0, 0.0, first, False)


@pytest.mark.parametrize("pure", [False, True], ids=["class", "pure"])
def test_steps_without_observations_have_n_step_returns(pure):
    buffer = replay.ReplayBuffer(8, n_step=2, gamma=1.0, rng=0)
    if pure:
        buffer = Functional(Library("numpy"), {"obs": {}, "action": 0}, 8, n_step=2, gamma=1.0)
    for _ in range(3):
        buffer.add({}, 0, 1.0, {}, False)
    assert set(buffer.sample(32).reward) == {1, 2}


def test_a_pending_step_that_underflows_blocks_no_draw():
    buffer = replay.ReplayBuffer(8, rng=0)
    with np.errstate(all="raise"):
        for _ in range(2):
            buffer.add(0, 0, np.float64(0.0 if not len(buffer) else 1e-60), 0, True)
        assert set(buffer.sample(32).reward) == {0}


def test_a_list_in_place_of_a_tuple_is_named():
    buffer = replay.ReplayBuffer(8)
    buffer.add((1, 2), 0, 0.0, (1, 2), True)
    with pytest.raises(ValueError, match=r"obs must be a tuple of 2 .* got a list"):
        buffer.add([1, 2], 0, 0.0, (1, 2), True)
