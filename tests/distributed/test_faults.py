"""Shards that die, stall or fail, and saves that do."""

import copy
import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from helpers import add_numbered, eventually, kill, sizes, stopped

import rlcore

SAVED = Path(__file__).parents[1] / "data" / "distributed-1"


def test_a_killed_shard_comes_back_with_its_last_save(new, news, tmp_path):
    buffer = new(2000, alpha=1.0, beta=1.0, prefetch=1)
    add_numbered(buffer, 0, 30)
    add_numbered(buffer, 100, 20)
    victim, bystander = sizes(buffer).index(20), copy.copy(buffer)
    buffer.save(tmp_path / "saved")
    add_numbered(buffer, 200, 15)  # to the emptier shard
    before = buffer.sample(500)
    kill(buffer, victim)

    seen = []
    eventually(lambda: seen.append(set(buffer.sample(500).obs // 100)) or "restarted" in news())
    assert {0} in seen
    assert f"shard {victim} died" in news()
    assert "steps since the last save are gone: it has reloaded" in news()
    assert news().count("restarted") == 1
    assert len(bystander) == 50
    assert news().count("restarted") == 2

    lost = before.obs >= 100  # ids from before the restart may now mean other steps
    bystander.update_priorities(before.ids[lost], np.full(lost.sum(), 50.0))
    batch = bystander.sample(500)
    assert set(batch.obs) == {*range(30), *range(100, 120)}
    assert (batch.weights == 1).all()


def test_a_writer_goes_on_through_a_death_and_is_told_what_it_lost(new, news):
    buffer, obs = new(20_000, n_step=3, gamma=1.0), np.arange(401)

    def write(start, stop):
        buffer.extend(obs[start:stop], obs[start:stop], np.ones(100), obs[start + 1 : stop + 1], 0)

    write(0, 100)
    kill(buffer, sizes(buffer).index(100))
    write(100, 200)
    with pytest.raises(ConnectionError, match="100 steps since the last flush"):
        buffer.flush()
    assert "100 steps may be lost" in news()
    write(200, 300)
    buffer.flush()
    eventually(lambda: len(buffer) and "never saved, so it is empty" in news())
    write(300, 400)
    batch = buffer.sample(5000)
    assert set(batch.obs) == set(range(200, 400))
    assert np.array_equal(batch.next_obs, np.minimum(batch.obs + 3, 400))


def test_a_stalled_shard_holds_a_writer_back(new):
    buffer, written = new(800, shards=1), []
    add_numbered(buffer, 0, 100)

    def write():
        for _ in range(7):  # a block each
            buffer.extend(*[np.zeros(100, int)] * 4, True)
            written.append(100)

    writer = threading.Thread(target=write)
    with stopped(buffer, 0):
        writer.start()
        eventually(lambda: len(written) >= 4)
        writer.join(0.5)
        assert len(written) == 4
    writer.join()
    buffer.flush()
    assert len(buffer) == 800


def test_a_silent_shard_is_left_out_until_it_answers_and_none_at_all_is_an_error(new, news):
    buffer = new(2000)
    add_numbered(buffer, 0, 30)
    add_numbered(buffer, 100, 20)
    buffer.sample(100)
    buffer._store.client.timeout = 2.0  # now that kernels are loaded
    with stopped(buffer, sizes(buffer).index(20)):
        assert buffer.sample(100).obs.max() < 100
        assert "does not answer (GetTimeoutError)" in news()
    eventually(lambda: len(buffer) == 50)
    assert "restarted" not in news()
    for actor in buffer._store.client.actors:
        ray.kill(actor)

    def refused():
        try:
            buffer.sample(1)
        except ConnectionError as error:
            return "shards [0, 1] do not answer" in str(error)

    eventually(refused)
    with pytest.raises(ConnectionError):
        buffer.add(0, 0, 0.0, 0, True)


def test_no_call_waits_for_a_stalled_shard_without_bound(new, news, tmp_path):
    buffer = new(80, shards=1)
    add_numbered(buffer, 0, 10)
    buffer.sample(1)
    buffer._store.client.timeout = 0.3
    with stopped(buffer, 0), pytest.raises(ConnectionError, match="do not answer"):
        buffer.extend(*[np.zeros(100_000, int)] * 4, True)  # ten thousand blocks
    assert 0 < news().count("may be lost") <= 2

    def slow_down(shard):
        shard._replay.save = lambda *_: time.sleep(1)
        shard._replay.sample = lambda *a, draw=shard._replay.sample, **k: (
            time.sleep(0.4) or draw(*a, **k)
        )

    ray.get(buffer._store.client.actors[0].__ray_call__.remote(slow_down))
    with pytest.raises(ConnectionError, match=r"timeout=0\.3"):
        buffer.sample(1)
    with pytest.raises(ConnectionError, match=r"timeout=0\.3"):
        buffer.save(tmp_path / "saved")
    assert not (tmp_path / "saved" / "manifest.json").exists()


def test_a_write_that_fails_in_a_shard_is_never_silent(new, news):
    buffer, obs = new(1 << 29, shards=1), np.zeros(1 << 16)
    buffer.add(obs, 0, 0.0, obs, False)
    eventually(lambda: "a shard failed to store a write" in news())  # though no call follows
    with pytest.raises(ValueError, match="GB for steps like this one"):
        buffer.add(obs, 0, 0.0, obs, False)
    buffer.add(obs, 0, 0.0, obs, False)
    with pytest.raises(ValueError, match="GB for steps like this one"):
        buffer.flush()


def test_a_failed_save_leaves_the_earlier_one_whole(new, tmp_path):
    buffer, folder = new(2000), tmp_path / "saved"
    add_numbered(buffer, 0, 30)
    buffer.save(folder)
    (folder / "notes.txt").write_text("mine")
    (folder / "shard-0-0123abcd.zip").write_text("left by a killed save")
    add_numbered(buffer, 100, 20)
    buffer.save(folder)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert len(files) == 4
    assert "notes.txt" in files

    def fill_the_disk(shard):
        def save(file, settings):
            raise OSError(28, "No space left on device")

        shard._replay.save = save

    add_numbered(buffer, 200, 10)
    ray.get(buffer._store.client.actors[1].__ray_call__.remote(fill_the_disk))
    with pytest.raises(OSError, match="No space"):
        buffer.save(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files
    assert len(new(folder)) == 50


def test_format_version_1_opens_whole(new):
    buffer = new(SAVED, backend="torch")
    assert isinstance(buffer, rlcore.distributed.PrioritizedReplayBuffer)
    assert (len(buffer), buffer.capacity, buffer.shards, buffer.n_step) == (12, 64, 2, 2)
    assert buffer.beta == pytest.approx(0.55)
    batch = buffer.sample(400)
    obs, next_obs = batch.obs["x"].numpy(), batch.next_obs["x"].numpy()
    assert set(obs) == {first + i for first in (0, 10, 20) for i in range(4)}
    assert np.array_equal(next_obs, np.minimum(obs + 2, obs // 10 * 10 + 4))
    np.testing.assert_allclose(batch.weights, (obs + 1.0) ** -0.55, rtol=1e-5)
    buffer.add({"x": 30}, 0, 0.0, {"x": 31}, True)
    assert len(buffer) == 13


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade rlcore"),
        ({"format": "other"}, "not a saved buffer"),
        ({"files": ["../outside.zip"]}, "names the files"),
        ({"files": ["shard-0-00000000.zip"]}, "incomplete"),
        ({"options": {"capacity": 64}}, "corrupt"),
        ({}, "cut short"),
    ],
)
def test_a_damaged_save_is_refused(new, tmp_path, change, message):
    folder = shutil.copytree(SAVED, tmp_path / "saved")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | change))
    last = folder / manifest["files"][-1]
    last.write_bytes(last.read_bytes()[:-40])
    with pytest.raises(ValueError, match=message):
        new(folder)
