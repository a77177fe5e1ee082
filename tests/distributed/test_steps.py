"""What comes back is what the writers put in, however their blocks interleave."""

import contextlib
import copy
import itertools
import threading
import weakref

import numpy as np
import pytest
import ray
from helpers import add_numbered, eventually, sizes
from interrupt import ctrl_c, interrupted, moments
from model import Environments, Model, stack, truncated_where_cut

import rlcore

GAMMA, WRITERS = 0.5, 3


def play(buffer, options, rounds):
    """Have several handles take turns at random, and return the list model of all their steps."""
    each, rng = options.get("num_envs", 1), np.random.default_rng(0)
    envs = Environments(WRITERS * each, options.get("frame_stack"), options.get("autoreset"))
    model = Model(10**9, WRITERS * each, 0)
    writers = [copy.copy(buffer) for _ in range(WRITERS)]

    def step(writer):
        fields = []
        for env in range(writer * each, (writer + 1) * each):
            shown, record = envs.step(env, rng.choice([None] * 18 + ["terminated", "truncated"]))
            fields.append(shown)
            if record:
                model.add(env, record, None)
        return stack(fields) if "num_envs" in options else fields[0]

    for _ in range(rounds):
        writer, move = rng.integers(WRITERS), rng.random()
        if move < 0.6:
            writers[writer].add(**step(writer))
        elif move < 0.75:
            writers[writer].extend(**stack([step(writer) for _ in range(rng.integers(2, 12))]))
        elif move < 0.93:
            writers[writer].flush()
        else:
            env = rng.integers(each)
            writers[writer].end_episode([env])
            envs.reset(writer * each + env)
            model.end_episode(writer * each + env)
    for writer in writers:
        writer.flush()
    return model


def check_sequences(buffer, model, *, whole):
    windows = buffer.sample_sequences(1024, 9, burn_in=4)
    for i, number in enumerate(windows.action[4]):
        for t, record in enumerate(truncated_where_cut(model.window(number, 4, 9))):
            assert windows.valid[t, i] == bool(record) or (not whole and record and t < 4)
            if windows.valid[t, i]:
                assert windows.action[t, i] == record.number
                assert windows.truncated[t, i] == record.truncated
                assert np.array_equal(windows.obs[t, i], record.obs)
                assert np.array_equal(windows.next_obs[t, i], record.next_obs)


def check_transitions(buffer, model):
    batch = buffer.sample(2048)
    for i, number in enumerate(batch.action):
        records = [record for record in model.window(number, 0, 3) if record]
        assert np.array_equal(batch.obs[i], records[0].obs)
        assert np.array_equal(batch.next_obs[i], records[-1].next_obs)
        assert batch.reward[i] == sum(GAMMA**k * record.reward for k, record in enumerate(records))
        assert batch.discount[i] == GAMMA ** len(records) * (not records[-1].terminated)
        assert batch.extras["note"][i, 0] == number


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.6, "frame_stack": 3},
        {"num_envs": 3, "autoreset": "next_step", "dedup": True},
        {"num_envs": 2, "autoreset": "same_step", "frame_stack": 2, "shards": 1},
    ],
    ids=str,
)
def test_returns_sequences_and_frames_with_interleaved_writers(new, options):
    buffer = new(20_000, n_step=3, gamma=GAMMA, **options)
    model = play(buffer, options, 250)
    assert len(buffer) == len(model.steps())
    assert min(sizes(buffer)) > len(buffer) / 5
    check_transitions(buffer, model)
    check_sequences(buffer, model, whole=True)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 3}], ids=str)
def test_windows_never_reach_into_overwritten_steps(new, options):
    buffer = new(100, n_step=3, gamma=GAMMA, shards=1, **options)
    model = play(buffer, options, 400)
    assert len(model.steps()) > 5 * buffer.capacity
    assert len(buffer) == 100 or (options and len(buffer) > 30)
    check_transitions(buffer, model)
    check_sequences(buffer, model, whole=False)


def test_an_endless_episode_fills_every_shard(new):
    buffer, obs = new(1600, n_step=2, gamma=1.0), np.arange(5001)
    buffer.extend(obs[:-1], obs[:-1], np.ones(5000), obs[1:], False)
    assert sizes(buffer) == [800, 800]
    batch = buffer.sample(20_000)
    assert batch.obs.min() >= 5000 - 2400
    assert np.array_equal(batch.next_obs - batch.obs, batch.reward)
    assert len(set(batch.obs[batch.reward == 1])) <= 3  # where it moved, and its last step


@ray.remote(num_cpus=0)
def write_with(buffer, backend, first, flush):
    with rlcore.use_backend(backend):
        for number in range(first, first + 50):
            obs, next_obs = ({"x": rlcore.asarray([n, 0.0])} for n in (number, number + 1))
            buffer.add(obs, number, 1.0, next_obs, False)
        if flush:
            buffer.flush()
        return flush and type(buffer.sample(2).reward).__module__


def test_tasks_on_other_backends_race_to_write_first_and_need_not_flush(new):
    buffer = new(1000, n_step=2, gamma=1.0)
    jobs = ("torch", 0, True), ("jax", 100, True), ("numpy", 200, False)
    kinds = ray.get([write_with.remote(buffer, *job) for job in jobs])
    assert kinds[0] == "torch"
    assert kinds[1].startswith("jax")
    eventually(lambda: len(buffer) == 150)
    batch = buffer.sample(3000)
    assert set(batch.action) == {first + i for _, first, _ in jobs for i in range(50)}
    assert np.array_equal(batch.next_obs["x"][:, 0], batch.action + 2 - (batch.action % 50 == 49))


def test_writers_of_endless_episodes_start_on_a_shard_each(new):
    buffer = new(3000, shards=3)
    for writer in (copy.copy(buffer) for _ in range(3)):
        writer.extend(*[np.zeros(900)] * 4, False)
        writer.flush()
    assert sizes(buffer) == [900] * 3


def test_threads_share_a_handle(new):
    buffer = new(4000, alpha=0.6, prefetch=1)
    add_numbered(buffer, 0, 1)

    def work(first):
        for number in range(first, first + 100):
            buffer.add(number, 0, 0.0, number + 1, True)
            batch = buffer.sample(4)
            assert np.array_equal(batch.next_obs, batch.obs + 1)
            buffer.update_priorities(batch.ids, np.ones(4))

    threads = [threading.Thread(target=work, args=(first,)) for first in (100, 200, 300)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert len(buffer) == 301


@pytest.mark.parametrize("stops", [True, False], ids=["ctrl_c", "handler"])
def test_each_step_is_stored_once_whatever_line_is_interrupted(new, stops):
    buffer, numbers, whole = new(4000, alpha=0.6, shards=1), itertools.count(step=4), set()

    def write():
        """Add four steps, of which the middle two go together."""
        first = next(numbers)
        buffer.add(first, 0, 0.0, 0, True)
        buffer.extend([first + 1, first + 2], [0, 0], [0.0, 0.0], [0, 0], True)
        buffer.add(first + 3, 0, 0.0, 0, True)
        buffer.flush()
        whole.update(range(first, first + 4))

    def handler():
        buffer.flush()
        buffer.sample(len(buffer))

    write()
    for moment in moments(write):
        interrupted(write, moment, ctrl_c if stops else handler)
        # Unlike a signal, a trace function can raise between a `with` block and its lock's release.
        with contextlib.suppress(RuntimeError):
            buffer._store.log.lock.release()
    stored = buffer.sample(len(buffer)).obs.tolist()  # equal priorities give each step once
    assert len(stored) == len(set(stored)) > 50
    assert whole <= set(stored)
    assert {x + 1 for x in stored if x % 4 == 1} == {x for x in stored if x % 4 == 2}
    assert stops != (len(stored) == next(numbers))


def test_a_dropped_handle_still_sends_its_steps(new):
    buffer = new(100, shards=1)
    copy.copy(buffer).add(0, 0, 0.0, 0, True)
    eventually(lambda: len(buffer) == 1)


@pytest.mark.parametrize("ending", ["flush", "close"])
def test_a_finished_handle_is_freed_by_the_thread_that_drops_it(new, ending, monkeypatch):
    """Ray ends the process if another thread frees an actor's handle during `ray.shutdown`."""
    monkeypatch.setattr("rlcore.distributed._sending._LINGER_SECONDS", 20)
    writer = copy.copy(new(1000, shards=1))
    client = weakref.ref(writer._store.client)
    writer.add(0, 0, 0.0, 0, True)
    getattr(writer, ending)()
    del writer
    assert client() is None


def test_options_can_be_read_but_not_changed(new):
    buffer = new(100, alpha=0.5, prefetch=2, timeout=9, shards=1)
    assert (buffer.alpha, buffer.beta_end, buffer.prefetch, buffer.timeout) == (0.5, 1, 2, 9)
    with pytest.raises(AttributeError, match="prefetch is fixed"):
        buffer.prefetch = 0


def test_spliced_steps_draw_a_warning(new):
    buffer = new(100, n_step=2, shards=1)
    buffer.add(0, 0, 0.0, 1, False)
    with pytest.warns(UserWarning, match="truncated=True"):
        buffer.add(50, 0, 0.0, 51, False)


def test_bad_input_is_refused_at_once_and_changes_nothing(new):
    buffer = new(100, alpha=0.6, dedup=True, backend="jax", shards=1)
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)
    buffer.add([0.0], 1 << 40, 1.0, [1.0], False)
    with pytest.raises(ValueError, match="obs must have shape"):
        copy.copy(buffer).add([0.0, 0.0], 0, 1.0, [1.0, 1.0], False)
    buffer.flush()
    with pytest.raises(ValueError, match="must equal the previous next_obs"):
        buffer.add([5.0], 0, 1.0, [6.0], False)
    with pytest.raises(ValueError, match="td_error"):
        buffer.add([1.0], 0, 1.0, [2.0], False, td_error=np.nan)
    with pytest.raises(ValueError, match="ids must be rows"):
        buffer.update_priorities([1, 2, 3], [1.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="td_errors"):
        buffer.update_priorities([[0, 0]], [np.inf])
    with pytest.raises(ValueError, match="does not fit"):
        buffer.sample(1)
    assert len(buffer) == 1
    buffer.close()
    with pytest.raises(ConnectionError, match="closed"):
        buffer.add([1.0], 0, 1.0, [2.0], False)


def test_steps_after_a_refused_one_are_still_sent_unasked(new):
    buffer = new(100, shards=1)
    add_numbered(buffer, 0, 1)
    eventually(lambda: buffer._store._background_thread is None)
    with pytest.raises(ValueError, match="obs must have shape"):
        buffer.add([0, 0], 0, 0.0, 0, True)
    buffer.add(0, 0, 0.0, 0, True)
    eventually(lambda reader=copy.copy(buffer): len(reader) == 2)  # noqa: B008


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 0}, "shards"),
        ({"shards": 8, "n_step": 2}, "capacity must be at least 16"),
        ({"prefetch": -1}, "prefetch"),
        ({"timeout": 0}, "timeout"),
        ({"device": "cpu"}, "sample_device"),
        ({"backend": "tensorflow"}, "backend"),
    ],
)
def test_bad_options(new, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        new(10, **options)
