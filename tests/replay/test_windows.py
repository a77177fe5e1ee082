"""Windows across episodes, and writing back to windows."""

import numpy as np
import pytest
from test_reading import add_numbered, classes

from rlcore import replay
from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer
from support import assert_close, assert_equal, assert_fits, host


@pytest.mark.parametrize("options", [{}, {"dedup": True}, {"alpha": 1.0}], ids=str)
def test_whole_windows_are_drawn_evenly(lib, options):
    kind = PrioritizedReplayBuffer if "alpha" in options else ReplayBuffer
    buffer = kind(20, rng=0, **options)
    for first in range(0, 27, 3):
        add_numbered(buffer, first, 3)
    oldest = 27 - len(buffer)
    windows = host(buffer.sample_sequences(4000, 4, burn_in=2, cross_episodes=True))
    assert_equal(windows.obs, windows.obs[0] + np.arange(6)[:, None])
    assert_fits(windows.obs[0] - oldest, np.ones(len(buffer) - 5))
    assert windows.valid.all()
    assert_equal(windows.is_first[1:], windows.obs[1:] % 3 == 0)
    assert windows.is_first[0].all()


def test_environments_that_hold_more_steps_give_more_windows(lib):
    buffer, t = ReplayBuffer(40, num_envs=2, autoreset="next_step", rng=0), np.arange(12)
    obs, ends = np.stack([t, t + 100], 1), np.stack([t % 2 == 0, t < 0], 1)
    buffer.extend(obs, obs, 0.0 * obs, obs + 1, ends)
    first = host(buffer.sample_sequences(2000, 3, cross_episodes=True).obs)[0]
    assert_fits(np.where(first < 100, first // 2, first - 96), np.ones(4 + 10))


def test_the_priority_of_a_step_too_new_for_a_window_does_not_swamp_the_others(lib):
    buffer = PrioritizedReplayBuffer(300, alpha=1.0, epsilon=0.0, rng=0)
    add_numbered(buffer, 0, 300, td_error=[1e-3, 3e-3] * 149 + [1e30, 1e30])
    windows = buffer.sample_sequences(20_000, 3, cross_episodes=True)
    assert_fits(host(windows.obs)[0], [1, 3] * 149)
    buffer.update_priorities(windows.ids[:1], [7.0])
    assert_close(buffer.priorities(windows.ids[:1]), np.array([7.0]))


@classes
@pytest.mark.on_host
@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_too_few_steps_for_a_window_spend_no_key(lib, kind):
    buffer, twin = (add_numbered(kind(99, rng=0), 0, 5) for _ in range(2))
    with pytest.raises(ValueError, match="must hold 6 consecutive steps"):
        buffer.sample_sequences(1, 6, cross_episodes=True)
    assert_equal(buffer.sample(9), twin.sample(9))


@classes
@pytest.mark.parametrize("dedup", [False, True])
@pytest.mark.parametrize(("crosses", "expected"), [(False, [7, 8, 2, 3]), (True, [7, 8, 9, 10])])
def test_a_write_goes_as_far_as_its_window_did(lib, dedup, crosses, expected):
    buffer = add_numbered(add_numbered(ReplayBuffer(9, dedup=dedup, rng=0), 0, 2), 2, 2)
    windows = host(buffer.sample_sequences(32, 4, cross_episodes=crosses))
    buffer.update_sequences(windows.ids[windows.obs[0] == 0][:1], reward=[[7], [8], [9], [10]])
    assert_equal(buffer.get(buffer.ids()).reward, np.array(expected))


@classes
def test_valid_keeps_a_write_off_the_steps_that_came_after_the_draw(lib):
    buffer = ReplayBuffer(9)
    buffer.add(0, 0, 0.0, 1, False)
    windows = buffer.sample_sequences(1, 2)
    buffer.add(1, 0, 1.0, 2, False)
    buffer.update_sequences(windows.ids, reward=windows.reward + 5, valid=windows.valid)
    assert_equal(buffer.get(buffer.ids()).reward, np.array([5, 1]))


def test_valid_is_refused_where_an_extra_has_that_name():
    buffer = add_numbered(ReplayBuffer(9), 0, 2, valid=[True, True])
    with pytest.raises(TypeError, match="valid is ambiguous"):
        buffer.update_sequences([0], valid=[[False]])


@classes
def test_an_episode_that_starts_without_a_flag_is_marked_in_a_window_across_it(lib):
    """Shared frames tell of a jump in `obs`, which a compiled write cannot refuse."""
    functions = replay.pure.make(9, dedup=True)
    state = functions.init(lib({"obs": 0, "action": 0}))
    state = functions.add(state, 0, 0, 0.0, 1, False)
    state = functions.add(state._replace(running=~state.running), 5, 0, 0.0, 6, False)
    windows = functions.sample_sequences(state, np.uint32([0, 1]), 1, 2, cross_episodes=True)
    assert_equal(windows.obs, np.array([[0], [5]]))
    assert_equal(windows.truncated, np.array([[True], [False]]))


def test_sequence_errors_leave_out_the_padding(lib):
    errors = lib([[1.0, np.nan, np.inf], [-3.0, 2.0, np.nan], [np.nan, 4.0, 0.0]])
    valid = lib([[True, False, False], [True, True, False], [False, True, False]])
    assert_close(replay.sequence_errors(errors, valid), np.array([2.9, 3.9, 0.0]))
