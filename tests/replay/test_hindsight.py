"""Which goals hindsight gives, and what it asks of its function. `test_model` has the rest."""

import dataclasses

import numpy as np
import pytest
from test_reading import classes

import rlcore
from rlcore.replay import Hindsight, ReplayBuffer
from support import assert_equal, assert_fits, host


def at_the_goal(achieved, goal, extras):
    xp = rlcore.namespace(goal)
    return xp.astype(achieved == goal, xp.float32) - 1


def add_reaching(buffer, first, count):
    """Add an episode whose achieved goals count from `first`, and whose actions from 0."""
    reached = np.arange(first, first + count + 1)
    observations = {"achieved_goal": reached, "desired_goal": np.full(count + 1, -1)}
    buffer.add_episode(observations, np.arange(count), np.full(count, -1.0), terminated=False)
    return buffer


def relabelled(buffer, count=3000, strategy="future", ratio=1.0, **options):
    hindsight = Hindsight(at_the_goal, ratio=ratio, strategy=strategy)
    return host(buffer.sample(count, hindsight=hindsight, **options))


def test_the_final_goal_is_reached_by_the_last_step(lib):
    batch = relabelled(add_reaching(ReplayBuffer(9, rng=0), 10, 3), 64, "final")
    assert set(batch.obs["desired_goal"]) == set(batch.next_obs["desired_goal"]) == {13}
    assert_equal(batch.reward, np.array([-1, -1, 0])[batch.action])


def test_each_step_of_a_sum_gets_its_new_reward(lib):
    batch = relabelled(
        add_reaching(ReplayBuffer(9, rng=0), 10, 3), 64, "final", n_step=2, gamma=0.5
    )
    assert_equal(batch.reward, np.array([-1.5, -1, 0])[batch.action])


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_goals_are_uniform_over_their_steps(lib, strategy):
    buffer = add_reaching(add_reaching(ReplayBuffer(9, rng=0), 10, 3), 20, 3)
    batch = relabelled(buffer, strategy=strategy)
    for step, action in np.ndindex(2, 3):
        goals = batch.obs["desired_goal"][batch.obs["achieved_goal"] == 10 + 10 * step + action]
        allowed = np.arange(3) >= action * (strategy == "future")
        assert_fits(goals - 11 - 10 * step, allowed)


@classes
def test_an_episode_longer_than_the_ring_gives_the_goals_that_are_left(lib):
    buffer = add_reaching(ReplayBuffer(4, rng=0), 0, 2)
    relabelled(buffer, 1)  # from here on, writes keep the index of episodes
    for t in range(10, 17):
        obs, next_obs = ({"achieved_goal": x, "desired_goal": -1} for x in (t, t + 1))
        buffer.add(obs, 0, 0.0, next_obs, False)
    assert_fits(relabelled(buffer, strategy="episode").obs["desired_goal"] - 14, np.ones(4))


@pytest.mark.parametrize("length", range(8, 14))
def test_an_episode_whose_start_was_never_written_gives_the_goals_that_are_left(lib, length):
    buffer = add_reaching(ReplayBuffer(6, dedup=True, rng=0), 0, 2)
    relabelled(buffer, 1)
    batch = relabelled(add_reaching(buffer, 10, length), 200, "episode")
    assert set(batch.obs["desired_goal"]) == set(range(6 + length, 11 + length))


@pytest.mark.parametrize("ratio", [0.0, 0.3, 0.8, 1.0])
def test_the_share_is_exact_and_each_row_has_the_same_chance(ratio):
    buffer = add_reaching(ReplayBuffer(9, rng=0), 10, 3)
    is_new = np.array(
        [relabelled(buffer, 10, ratio=ratio).obs["desired_goal"] > 0 for _ in range(400)]
    )
    assert set(is_new.sum(axis=1)) == {round(10 * ratio)}
    assert (abs(is_new.mean(axis=0) - ratio) < 0.1).all()


@classes
def test_hindsight_changes_neither_the_steps_drawn_nor_those_stored(lib):
    buffer, twin = (add_reaching(ReplayBuffer(99, rng=0), 10, 50) for _ in range(2))
    assert_equal(relabelled(buffer, 16).ids, twin.sample(16).ids)
    assert buffer.__getstate__() == twin.__getstate__()


@classes
def test_goals_may_be_trees_under_any_keys_and_the_function_gets_the_users_arrays(lib):
    def compute_reward(achieved, goal, extras):
        assert all(map(lib.owns, (*achieved, *goal, extras["bonus"])))
        return (goal[0][:, 0] - achieved[0][:, 0] + extras["bonus"])[:, None]

    here = np.arange(4.0)[:, None], np.arange(4)
    buffer = ReplayBuffer(9, rng=0)
    buffer.add_episode({"at": here, "to": here}, [0, 1, 2], 0.0, terminated=True, bonus=[0.5] * 3)
    settings = {"ratio": 1, "strategy": "final", "goal": "to", "achieved": "at"}
    batch = host(buffer.sample(8, hindsight=Hindsight(compute_reward, **settings)))
    assert_equal(batch.reward, 2.5 - batch.action)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compute_reward": None}, "compute_reward must be a function"),
        ({"ratio": 4}, r"ratio must be in \[0, 1\]"),
        ({"strategy": "random"}, "strategy must be one of 'future', 'final', 'episode'"),
        ({"goal": ["a"]}, "must name keys of obs"),
        ({"goal": "achieved_goal"}, "two keys of obs"),
        ({"goal": "target"}, r"the keys \['target', 'achieved_goal'\] for hindsight, got the keys"),
        ({"compute_reward": lambda *_: 0.0}, r"compute_reward's result must have shape \(8,\)"),
        ({"compute_reward": lambda *_: None}, "compute_reward's result must be an array"),
    ],
)
def test_a_refused_hindsight_spends_no_key(changes, message):
    buffer, twin = (add_reaching(ReplayBuffer(99, rng=0), 10, 50) for _ in range(2))
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.sample(8, hindsight=dataclasses.replace(Hindsight(at_the_goal), **changes))
    assert_equal(buffer.sample(8), twin.sample(8))


def test_goals_of_two_shapes_are_refused():
    buffer, obs = ReplayBuffer(9), {"achieved_goal": [1, 2], "desired_goal": [1]}
    buffer.add(obs, 0, 0.0, obs, True)
    with pytest.raises(ValueError, match=r"equal shapes, got \(1,\) and \(2,\)"):
        relabelled(buffer)


@pytest.mark.parametrize(("achieved", "goal"), [(0.9, 5), (np.int32(300), np.uint8(5))])
def test_a_goal_that_cannot_hold_what_was_achieved_is_refused(achieved, goal):
    buffer, obs = ReplayBuffer(9), {"achieved_goal": achieved, "desired_goal": goal}
    buffer.add(obs, 0, 0.0, obs, True)
    with pytest.raises(TypeError, match="cannot hold an achieved goal of"):
        relabelled(buffer)
