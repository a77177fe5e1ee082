"""The limit on samples per insert."""

import os
import signal
import threading

import numpy as np
import pytest
import ray
from helpers import add_numbered, eventually, kill

import rlcore


def impatient(buffer):
    """Shorten the timeout, once the shards have loaded their kernels."""
    buffer._store.client.timeout = 2.0
    return buffer


def times_until_blocked(call, message):
    for count in range(1000):
        try:
            call()
        except TimeoutError as error:
            assert message in str(error)  # noqa: PT017
            return count
    return None


def test_each_side_is_blocked_at_the_edge_of_the_tolerance(new):
    buffer = new(1000, shards=1, samples_per_insert=4, min_size=10, tolerance=80)
    add_numbered(buffer, 0, 10)
    buffer.sample(8)
    impatient(buffer)
    assert times_until_blocked(lambda: buffer.sample(8), "writers are behind") == 9
    added = times_until_blocked(lambda: buffer.add(0, 0, 0.0, 0, True), "samplers are behind")
    assert added == 40
    assert len(buffer) == 50


def test_min_size_alone_holds_samplers_back(new):
    buffer = new(100, min_size=5)
    add_numbered(buffer, 0, 4)
    with pytest.raises(TimeoutError, match="holds 4 steps, fewer than min_size=5"):
        impatient(buffer).sample(1)
    buffer._store.client.timeout = 60.0
    threading.Timer(0.3, buffer.add, (4, 0, 0.0, 5, True)).start()
    assert set(buffer.sample(200).obs) == set(range(5))


def test_full_shards_count_as_min_size_though_frames_take_some_slots(new):
    buffer = new(100, dedup=True, min_size=100, timeout=20)
    for first in range(0, 200, 10):
        add_numbered(buffer, first, 10)
    assert len(buffer) < 100
    assert len(buffer.sample(4).obs) == 4


@ray.remote(num_cpus=0)
def act(buffer, steps):
    for _ in range(steps):
        buffer.add(0, 0, 0.0, 0, True)
    buffer.flush()


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.costly
def test_writers_and_a_sampler_keep_the_rate(new, prefetch):
    buffer = new(10_000, samples_per_insert=2, min_size=100, tolerance=160, prefetch=prefetch)
    add_numbered(buffer, 0, 100)
    writers = [act.remote(buffer, 450) for _ in range(2)]
    for drawn in range(20, 1801, 20):
        buffer.sample(20)
        assert 2 * (len(buffer) - 100) - drawn <= 160 + 20 * prefetch
    ray.get(writers)
    spare = times_until_blocked(lambda: impatient(buffer).sample(20), "writers are behind")
    assert spare == 8


def test_calls_larger_than_the_tolerance_take_turns_even_on_one_handle(new):
    buffer = new(10_000, shards=1, samples_per_insert=1, tolerance=0)
    writer = threading.Thread(target=lambda: [add_numbered(buffer, 0, 100) for _ in range(5)])
    writer.start()
    for _ in range(7):
        buffer.sample(70)
    writer.join()
    assert len(buffer) == 500


def test_refused_steps_and_reset_steps_earn_no_samples(new):
    buffer = new(100, shards=1, autoreset="next_step", samples_per_insert=1, tolerance=40)
    buffer.extend(*[np.zeros(10)] * 4, np.arange(10) % 2 == 0)
    buffer.flush()
    with pytest.raises(ValueError, match="obs must have shape"):
        buffer.extend(np.zeros((30, 2)), *[np.zeros(30)] * 4)
    assert buffer._store.limiter.leased == 0
    buffer.sample(1)
    assert times_until_blocked(lambda: impatient(buffer).sample(1), "behind") == 5 - 1 + 40 - 1


@ray.remote(num_cpus=0, max_retries=0)
def die_with_a_lease(buffer):
    buffer.add(0, 0, 0.0, 0, True)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_writer_or_shard_holds_nobody_up(new, news):
    buffer = new(
        1000, samples_per_insert=1, min_size=20, tolerance=16, actor_options={"max_restarts": 0}
    )
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(die_with_a_lease.remote(buffer))
    add_numbered(buffer, 0, 10)
    add_numbered(buffer, 100, 10)
    buffer.sample(4)
    kill(buffer, 0)  # which kept the balance, and half of the steps
    eventually(lambda: len(buffer) == 10)
    for _ in range(10):
        add_numbered(buffer, 200, 8)
        buffer.sample(8)
    assert "shard 0 does not answer" in news()
    assert times_until_blocked(lambda: impatient(buffer).sample(8), "writers are behind") == 2


def test_clear_starts_the_count_again_and_load_may_drop_the_limit(new, tmp_path):
    buffer = new(100, shards=1, samples_per_insert=1, min_size=10, tolerance=0)
    add_numbered(buffer, 0, 30)
    buffer.save(tmp_path / "saved")
    buffer.clear()
    for _ in range(3):
        add_numbered(buffer, 0, 5)
    changed = new(tmp_path / "saved", tolerance=7)
    assert (changed.samples_per_insert, changed.min_size, changed.tolerance) == (1, 10, 7)
    offline = new(tmp_path / "saved", samples_per_insert=None)
    assert times_until_blocked(lambda: offline.sample(50), "") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples_per_insert": 0}, "samples_per_insert must be in"),
        ({"tolerance": 5}, "tolerance needs samples_per_insert"),
        ({"samples_per_insert": 1, "tolerance": -1}, "tolerance must be in"),
        ({"min_size": 11}, "min_size must be at most the capacity, 10"),
    ],
)
def test_a_limit_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rlcore.distributed.ReplayBuffer(10, **options)
