"""Saving, loading, and storage on disk."""

import collections
import copy
import gc
import json
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer, load
from support import assert_close, assert_equal, host, run_python

SAVED = Path(__file__).parents[1] / "data"
classes = pytest.mark.only(kernels=True)


def play(buffer, start, stop):
    """Add steps of two environments, sampling and updating on the way, and return the batches."""
    batches = []
    for t in range(start, stop):
        obs, next_obs = (
            {"b": np.uint8([[s, s + 1]] * 2), "a": (np.float32([[s, s + 1]] * 2),)}
            for s in (t, t + 1)
        )
        buffer.add(obs, [t, -t], [t, 0.5], next_obs, [t % 5 == 4, False], tag=[True, False])
        batches.append(host(buffer.sample(3)))
        buffer.update_priorities(batches[-1].ids, batches[-1].reward)
    return tuple(batches)


def played(**options):
    buffer = PrioritizedReplayBuffer(
        16,
        n_step=2,
        num_envs=2,
        autoreset="next_step",
        frame_stack=2,
        beta_steps=20,
        normalize="buffer",
        rng=0,
        **options,
    )
    play(buffer, 0, 10)
    return buffer


@classes
def test_a_resumed_run_draws_the_same_batches_on_any_backend(lib, tmp_path):
    buffer = played()
    buffer.save(tmp_path / "buffer")
    twins = load(tmp_path / "buffer"), pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)
    assert all(lib.owns(copy.deepcopy(twin).sample(1).reward) for twin in twins)
    expected = play(buffer, 10, 16)
    for twin in (
        *twins,
        load(tmp_path / "buffer", backend="numpy"),
        load(tmp_path / "buffer", directory=tmp_path),
    ):
        assert_close(play(twin, 10, 16), expected)


@classes
def test_format_version_1_opens(lib):
    assert_close(play(load(SAVED / "replay-1.zip"), 10, 16), play(played(), 10, 16))


def test_the_pickle_of_format_version_1_opens():
    twin = pickle.loads((SAVED / "replay-1.pickle").read_bytes())
    assert_close(play(twin, 10, 16), play(played(), 10, 16))


def with_every_newer_option():
    """Return the buffer of the files of format version 2. It has been cleared, and has wrapped."""
    buffer = PrioritizedReplayBuffer(
        9, frame_stack={"pixels": 2}, frame_axis=-1, reward_shape=(2,), n_step=2, rng=0
    )
    for first in (0, 10, 20, 30):
        t = np.arange(first, first + 4, dtype=np.int32)
        observations = {"pixels": np.stack([t, t + 1], 1).astype(np.uint8), "speed": t}
        buffer.add_episode(observations, t[1:], [1.0, first], terminated=True, td_error=t[1:])
        if first == 0:
            buffer.clear()
    return buffer


@classes
def test_format_version_2_opens(lib):
    expected = with_every_newer_option().sample(16)
    assert_close(load(SAVED / "replay-2.zip").sample(16), expected)
    assert_close(pickle.loads((SAVED / "replay-2.pickle").read_bytes()).sample(16), expected)


def test_empty_and_staged_buffers_save_what_they_hold(tmp_path):
    buffer, path = ReplayBuffer(10**6, rng=0), tmp_path / "buffer"
    buffer.save(path)
    assert type(load(path)) is ReplayBuffer
    assert len(load(path)) == 0
    buffer.add({3: 1.0}, 2**40, 3, {3: 4.0}, False)
    buffer.save(str(path))
    assert_equal(load(path).sample(2), buffer.sample(2))
    assert path.stat().st_size < 5000
    assert np.load(path)["action_0"].tolist() == [2**40]
    with pytest.raises(ValueError, match="enable x64"):
        load(path, backend="jax")


def test_any_damage_is_noticed_or_harmless(tmp_path):
    whole, path = (SAVED / "replay-1.zip").read_bytes(), tmp_path / "damaged"
    expected, messages = load(SAVED / "replay-1.zip").__getstate__(), []
    versions = [whole[:size] for size in range(0, len(whole), 97)]
    versions += [
        whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(0, len(whole), 3)
    ]
    for version in versions:
        path.write_bytes(version)
        try:
            assert load(path).__getstate__() == expected
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(versions) / 2
    assert all("is cut short, corrupt or not a saved buffer" in message for message in messages)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "rlcore.replay", "version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*upgrade rlcore"):
        load(tmp_path / "new")


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_previous_file(tmp_path, killed):
    """A limit on file size stands in for both: past it a write fails, or the signal kills."""
    path = Path(shutil.copy(SAVED / "replay-1.zip", tmp_path))
    process = run_python(
        f"""
        import resource, signal, numpy as np, rlcore
        buffer = rlcore.replay.ReplayBuffer(100)
        buffer.add_episode(np.ones((51, 9999)), np.ones(50), 0.0, terminated=True)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        buffer.save({str(path)!r})
        """,
        check=False,
    )
    assert path.read_bytes() == (SAVED / "replay-1.zip").read_bytes()
    if killed:
        assert process.returncode < 0
    else:
        assert "OSError: [Errno 27] cannot save the buffer (File too large)" in process.stderr
        assert list(tmp_path.iterdir()) == [path]


def peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_directory_keeps_steps_out_of_memory_even_to_save_load_and_copy(tmp_path):
    frames, scratch = (
        np.arange(101, dtype=np.uint8)[:, None] * np.ones(10_000, np.uint8),
        tmp_path / "a" / "b",
    )
    played().sample(256)  # so that no compiler runs in the measured part

    def work():
        buffer = ReplayBuffer(5000, directory=scratch, rng=0)
        for _ in range(50):
            buffer.add_episode(frames, np.zeros(100), 0.0, terminated=True)
        buffer.save(tmp_path / "buffer")
        return buffer, load(tmp_path / "buffer", directory=scratch), copy.deepcopy(buffer)

    buffers, peak = peak_memory(work)
    assert peak < (tmp_path / "buffer").stat().st_size / 4
    batches = [buffer.sample(8) for buffer in buffers]
    assert_equal(batches[0].next_obs, batches[0].obs + 1)
    assert_equal(tuple(batches[1:]), (batches[0],) * 2)
    del buffers
    gc.collect()
    assert not list(scratch.iterdir())
    with pytest.raises(ValueError, match="GB free in"):
        ReplayBuffer(2**29, directory=scratch).add(np.zeros(10**7), 0, 0, np.zeros(10**7), False)


def test_a_million_atari_frames_fit_in_seven_and_a_half_gigabytes():
    """Pages that are never written cost nothing, but are counted."""
    buffer, stack = (
        PrioritizedReplayBuffer(10**6, frame_stack=4, n_step=3),
        np.zeros((4, 84, 84), np.uint8),
    )
    _, peak = peak_memory(lambda: buffer.add(stack, 0, 0.0, stack, False))
    assert 7.056e9 < peak < 7.5e9


class Scaled(ReplayBuffer):
    pass


def test_copies_keep_named_tuples_and_added_attributes():
    buffer, obs = Scaled(4, n_step=2), collections.namedtuple("Obs", "position")(1.0)
    buffer.add(obs, 0, 0, obs, False)
    buffer.scale = [2]
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        twin.add(obs, 0, 0, obs, False)
        assert (repr(twin), twin.n_step, twin.scale) == ("<Scaled of 2 steps in 4 slots>", 2, [2])
        assert twin.sample(1).obs.position == 1


def test_a_save_keeps_permissions_and_clears_away_killed_saves(tmp_path):
    path = tmp_path / "buffer[1]"
    path.touch(0o600)
    (tmp_path / "buffer[1].0123abcd.partial").touch()
    ReplayBuffer(4).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600
