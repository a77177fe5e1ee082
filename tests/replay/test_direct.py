"""Steps that go straight into the ring, against the same steps through its array code."""

import numpy as np
import pytest
from test_interruptions import contents

from rlcore import replay
from support import assert_equal

pytestmark = [pytest.mark.only("numpy", "torch"), pytest.mark.on_host]


def steps(rng, lead, prioritized):
    while True:
        obs = {"x": rng.normal(size=(*lead, 2, 3)), "none": np.zeros((*lead, 0))}
        step = {
            "obs": obs,
            "action": (rng.integers(9, size=lead), rng.integers(9, size=(*lead, 1), dtype="u1")),
            "reward": rng.choice([0.1, np.inf, np.nan], lead),
            "next_obs": obs,
            "terminated": rng.random(lead) < 0.3,
            "truncated": rng.random(lead) < 0.3,
            "value": rng.normal(size=lead),
        }
        if prioritized and rng.random() < 0.5:
            step["td_error"] = rng.lognormal(0, 3, lead)
        yield step


@pytest.mark.parametrize("priorities", [None, {"normalize": "buffer"}, {"priority": "lap"}])
@pytest.mark.parametrize("num_envs", [None, 1, 3])
@pytest.mark.parametrize("near_the_last_id", [False, True])
@pytest.mark.costly
def test_both_ways_store_the_same_bytes(lib, priorities, num_envs, near_the_last_id, tmp_path):
    make = replay.ReplayBuffer if priorities is None else replay.PrioritizedReplayBuffer
    options = {"num_envs": num_envs, "autoreset": "disabled", "float_dtype": "float16", "rng": 0}
    direct, general = (
        make(15, directory=d, **options, **priorities or {}) for d in (tmp_path, None)
    )
    rng = np.random.default_rng(0)
    source = steps(rng, (num_envs,) if num_envs else (), priorities is not None)
    for turn in range(60):
        for _ in range(16 if turn == 9 else rng.integers(1, 5)):
            step = next(source)
            for buffer in (direct, general):
                buffer.add(**step)
            general._store._direct = None
        batches = direct.sample(4), general.sample(4)
        assert_equal(*batches)
        if priorities is not None:
            td_errors = rng.lognormal(0, 2, 4)
            for buffer in (direct, general):
                buffer.update_priorities(batches[0].ids, td_errors)
        assert contents(direct) == contents(general)
        if turn == 20 and near_the_last_id:
            for store in (direct._store, general._store):
                store.state.cursor[:] = (store.options.id_period // store.options.envs) - 7
    assert direct._store._direct is not None


def test_both_ways_keep_the_same_index_of_episodes(lib):
    buffers, rng = [replay.ReplayBuffer(7) for _ in range(2)], np.random.default_rng(0)
    for _ in range(60):
        for ends in rng.random(rng.integers(1, 5)) < 0.3:
            for buffer in buffers:
                buffer.add(0, 0, 0.0, 0, ends)
            buffers[1]._store._direct = None
        for buffer in buffers:
            buffer._store.index_episodes()
        assert contents(buffers[0]) == contents(buffers[1])
    assert len(buffers[0]._store.state.episodes.row) == 8


@pytest.mark.parametrize("truncated", [True, 1, np.True_, np.array(True)], ids=repr)
def test_a_later_truncated_step_still_needs_its_final_obs(lib, truncated):
    buffer = replay.ReplayBuffer(4, autoreset="same_step")
    for flag in (False, np.False_, np.array(False)):
        buffer.add(0.0, 0, 0.0, 1.0, False, flag)
    with pytest.raises(ValueError, match="final_obs must be given"):
        buffer.add(0.0, 0, 0.0, 1.0, False, truncated)
    assert len(buffer) == 3


def test_a_number_too_large_for_its_table_becomes_infinite_without_a_warning(lib):
    buffer = replay.ReplayBuffer(1, float_dtype="float16")
    for obs in (0.0, 1e5):
        buffer.add(obs, 0, 0.0, 0.0, False)
    assert_equal(buffer.sample(1).obs, np.array([np.inf]))
