"""Ctrl-C, and a signal handler that uses the buffer, at every line of every kind of write."""

import copy
import functools
import gc

import numpy as np
import pytest
from interrupt import ctrl_c, interrupted, moments
from model import Environments, Model, stack
from test_hindsight import add_reaching, relabelled

import rlcore
from rlcore import replay
from support import assert_equal, host, tree_leaves

CAPACITY, MOST_PENDING = 14, 4
KINDS = {
    "uniform": {},
    "prioritized": {"alpha": 1.0, "normalize": "buffer"},
    "frames": {"frame_stack": 2, "n_step": 2, "alpha": 1.0, "normalize": "buffer"},
    "vector": {"num_envs": 2, "autoreset": "next_step", "alpha": 1.0, "normalize": "buffer"},
}


class History:
    """Calls on a buffer, and the list model of what it holds after them."""

    def __init__(self, options):
        self.options, self.count, frames = (
            options,
            options.get("num_envs", 1),
            options.get("frame_stack"),
        )
        self.envs = Environments(self.count, frames, options.get("autoreset"))
        self.model, self.calls = Model(CAPACITY, self.count, frames or 0), []

    def buffer(self):
        if "alpha" in self.options:
            options = {"beta": 1.0, "epsilon": 0.0, **self.options}
            buffer = replay.PrioritizedReplayBuffer(CAPACITY, rng=0, **options)
        else:
            buffer = replay.ReplayBuffer(CAPACITY, rng=0, **self.options)
        for call in self.calls:
            call(buffer)
        return buffer

    def then(self, write, *arguments):
        """Return the history with one more call."""
        later = copy.copy(self)
        later.envs, later.model = copy.deepcopy((self.envs, self.model))
        later.calls = [*self.calls, write(later, *arguments)]
        return later

    def step(self, ending=None):
        rows = []
        for env in range(self.count):
            fields, record = self.envs.step(env, ending if env == 0 else None)
            if "alpha" in self.options:
                fields["td_error"] = 1.0 + fields["action"] % 3
            if record:
                self.model.add(env, record, fields.get("td_error"))
            rows.append(fields)
        return stack(rows) if "num_envs" in self.options else rows[0]

    def add(self):
        step = self.step()
        return lambda buffer: buffer.add(**step)

    def extend(self, count=4):
        steps = stack([self.step("terminated" if t == 1 else None) for t in range(count)])
        return lambda buffer: buffer.extend(**steps)

    def end_episode(self):
        self.envs.reset(0)
        self.model.end_episode(0)
        return lambda buffer: buffer.end_episode([0])

    def add_episode(self):
        self.end_episode()
        steps = stack([self.step(), self.step("terminated")])
        observations = np.concatenate([steps.pop("obs"), steps.pop("next_obs")[-1:]])
        arguments = observations, steps.pop("action"), steps.pop("reward")
        del steps["truncated"]
        return lambda buffer: buffer.add_episode(*arguments, **steps | {"terminated": True})

    def update_priorities(self):
        batch, steps = host(self.buffer().sample(4)), self.model.steps()
        for number in batch.action:
            steps[number].priority = self.model.highest = 5.0
        return lambda buffer: buffer.update_priorities(batch.ids, np.full(4, 5.0))

    def update_sequences(self):
        batch = host(self.buffer().sample(2))
        for number in batch.action:
            for record in filter(None, self.model.window(number, 0, 2)):
                record.reward = 9.0
        return lambda buffer: buffer.update_sequences(batch.ids, reward=np.full((2, 2), 9.0))

    def clear(self):
        self.model.clear()
        return lambda buffer: buffer.clear()

    def sample(self):
        return lambda buffer: buffer.sample(2)

    def check(self, buffer):
        """Compare all that can be drawn from `buffer` with the model."""
        steps = self.model.steps()
        assert len(buffer) == len(steps)
        if not steps:
            return
        drawn = host(buffer.sample_sequences(512, 1))
        assert set(drawn.action[0]) == set(steps)
        records = [steps[number] for number in drawn.action[0]]
        for name in ("obs", "next_obs", "reward", "terminated", "truncated"):
            assert_equal(getattr(drawn, name)[0], np.array([getattr(r, name) for r in records]))
        priorities = np.array([r.priority for r in records])
        np.testing.assert_allclose(drawn.weights, priorities.min() / priorities, rtol=1e-6)

    def contents(self):
        """Return the `contents` of a buffer that was never interrupted, and equals the model."""
        buffer = self.buffer()
        self.check(buffer)
        return contents(buffer)


def contents(buffer):
    """Return every byte of the ring, the inner nodes of its trees too, but not its spare row."""
    store = buffer._store
    state = store.log.read(lambda: store.state and host(store.state))
    if state is None or not state.sizes.any():  # a file leaves out the bytes of cleared steps
        return len(buffer), None
    tables = [x[:-1] for x in tree_leaves((state.steps, state.ids, state[9:]))]
    return len(buffer), [x.tobytes() for x in tables + tree_leaves(state[2:9])]


class Case:
    """A write to interrupt, with a history before it and a step to add after it."""

    def __init__(self, kernels, kind, write):
        history = History(KINDS[kind])
        if write != "first add":  # a ring that has wrapped round, and steps that are pending
            history = history.then(History.extend, 16)
            for _ in range(MOST_PENDING if write == "add that flushes" else 2):
                history = history.then(History.add)
        written = history.then(getattr(History, "add" if "add" in write.split() else write))
        continued = written.then(History.add)
        self.buffer, (*_, self.write, self.next_write) = history.buffer, continued.calls
        self.before, self.after, self.last = (x.contents() for x in (history, written, continued))
        assert (self.before == self.after) == (write == "sample")
        self.write(self.buffer())  # so that nothing is left to compile or cache
        self.moments = moments(functools.partial(self.write, self.buffer()))
        if not kernels:  # only the primitives differ
            self.moments = [x for x in self.moments if x[0][0].endswith("tree.py")]
        assert len(self.moments) > 15

    def run(self, moment, handler):
        """Return a new buffer, after the write with ``handler(buffer)`` at `moment`."""
        buffer = self.buffer()
        assert interrupted(lambda: self.write(buffer), moment, lambda: handler(buffer)), moment
        return buffer


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("rlcore._replay.writer._MOST_PENDING_STEPS", MOST_PENDING)
    monkeypatch.setattr("os.fsync", lambda _: None)


def on(name, kernels, kind, *writes):
    ids = [f"{name}-{'kernels' if kernels else 'portable'}-{kind}-{write}" for write in writes]
    return [
        pytest.param((name, kernels), kind, x, id=id) for x, id in zip(writes, ids, strict=True)
    ]


# On the host, Torch's buffers are NumPy's. JAX's writes donate their arrays, and take another path.
each_write = pytest.mark.parametrize(
    ("library", "kind", "write"),
    [
        *on("numpy", True, "frames", "first add", "add", "add that flushes", "extend"),
        *on("numpy", True, "frames", "add_episode", "end_episode", "update_priorities", "sample"),
        *on("numpy", True, "frames", "update_sequences", "clear"),
        *on("numpy", True, "uniform", "add", "add that flushes"),
        *on("numpy", True, "prioritized", "add that flushes", "update_priorities"),
        *on("numpy", True, "vector", "extend"),
        *on("numpy", False, "vector", "update_priorities"),
        *on("jax", True, "uniform", "first add", "add that flushes", "extend", "end_episode"),
        *on("jax", True, "vector", "update_priorities", "clear"),
    ],
)


@pytest.fixture
def case(library, kind, write):
    with rlcore.use_backend(library[0]), rlcore.use_kernels(library[1]):
        yield Case(library[1], kind, write)


@each_write
@pytest.mark.costly
def test_ctrl_c_leaves_a_write_whole_or_undone(case):
    outcomes = []
    for moment in case.moments:
        buffer = case.run(moment, lambda _: ctrl_c())
        outcomes.append(contents(buffer))
        assert outcomes[-1] in (case.before, case.after), moment
        if outcomes[-1] != case.after:
            case.write(buffer)
        case.next_write(buffer)
        assert contents(buffer) == case.last, moment
    assert outcomes[0] == case.before
    assert case.after in outcomes


@each_write
@pytest.mark.costly
def test_a_handler_sees_the_buffer_before_or_after_a_write(case, tmp_path):
    path, seen = tmp_path / "saved", []

    def summary(buffer):
        return len(buffer), len(buffer) and [
            x.tobytes() for x in tree_leaves(host(buffer.sample(8)))
        ]

    def handler(buffer):
        size = len(buffer)
        buffer.save(path)
        seen.append(summary(buffer))
        assert size == seen[-1][0]

    @functools.cache
    def loaded(file_bytes):
        buffer = replay.load(path)
        return contents(buffer), summary(buffer)

    for moment in case.moments:
        buffer = case.run(moment, handler)
        assert loaded(path.read_bytes()) in [(x, seen[-1]) for x in (case.before, case.after)], (
            moment
        )
        assert contents(buffer) == case.after, moment
        case.next_write(buffer)
        assert contents(buffer) == case.last, moment


def numbered(*numbers):
    """Return the arguments of `extend` for unrelated steps."""
    return *[np.array(numbers)] * 4, True


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_handler_may_write_too(backend):
    def start():
        buffer = replay.PrioritizedReplayBuffer(8, backend=backend, rng=0)
        buffer.extend(*numbered(0))
        buffer.add(1, 1, 1.0, 1, True)
        return buffer, lambda: buffer.extend(*numbered(2, 3))

    def handler(buffer):
        buffer.add(4, 4, 1.0, 4, True)
        steps = numbered(5)
        buffer.extend(*steps)
        steps[0][:] = -1  # which the buffer must have copied

    start()[1]()
    for moment in moments(start()[1]):
        buffer, write = start()
        assert interrupted(write, moment, functools.partial(handler, buffer)), moment
        assert sorted(host(buffer.sample(6).obs)) == list(range(len(buffer))), moment


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("stops", [True, False], ids=["ctrl_c", "handler"])
def test_a_writers_episode_is_stored_once_and_whole(backend, stops):
    def start():
        buffer = replay.ReplayBuffer(8, backend=backend, dedup=True)
        writer = buffer.writer()
        writer.add(0, 0, 0.0, 1, False)
        writer.add(1, 1, 0.0, 2, False)
        return buffer, writer, lambda: writer.add(2, 2, 0.0, 3, True)

    start()[2]()
    for moment in moments(start()[2]):
        (buffer, writer, write), sizes = start(), []
        handler = ctrl_c if stops else lambda: sizes.append(len(buffer))  # noqa: B023
        assert interrupted(write, moment, handler), moment
        assert {*sizes, len(buffer)} <= {0, 3}, moment
        writer.flush()
        steps = host(buffer.get(buffer.ids())).obs.tolist()
        assert steps == [0, 1, 2] or (stops and steps == [0, 1]), moment


@pytest.mark.parametrize("method", ["add", "extend"])
def test_a_handler_may_flush_the_writer_that_it_interrupts(method):
    def start():
        buffer = replay.ReplayBuffer(16, dedup=True)
        writer = buffer.writer()
        writer.add(0, 0, 0.0, 1, False)
        if method == "add":
            return buffer, writer, lambda: [writer.add(t, 0, 0.0, t + 1, t == 1) for t in (1, 2)]
        return buffer, writer, lambda: writer.extend([1, 2], [0, 0], [0.0, 0.0], [2, 3], [1, 0])

    for _ in range(2):  # the first time, some lines fill caches
        _, writer, write = start()
        with writer:
            found = moments(write)
    for moment in found:
        buffer, writer, write = start()
        with writer:
            assert interrupted(write, moment, writer.flush), moment
        steps = buffer.get(buffer.ids(), n_step=3)
        assert steps.obs.tolist() == [0, 1, 2], moment
        assert steps.next_obs.tolist() in ([1, 2, 3], [2, 2, 3]), moment


def test_a_handler_may_write_while_episodes_are_first_indexed():
    def start():
        buffer = add_reaching(replay.ReplayBuffer(16, rng=0), 10, 3)
        return buffer, lambda: relabelled(buffer, 4)

    start()[1]()
    for moment in moments(start()[1]):
        buffer, draw = start()
        assert interrupted(draw, moment, functools.partial(add_reaching, buffer, 20, 2)), moment
        batch = relabelled(buffer, 64, "final")
        expected = np.where(batch.obs["achieved_goal"] < 20, 13, 22)
        assert batch.obs["desired_goal"].tolist() == expected.tolist(), moment


# Only a trace function can stop Python between a `with` block and the closing of its file.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("handler", ["ctrl_c", "save"])
def test_an_interrupted_save_leaves_the_old_file_or_the_new(handler, tmp_path):
    buffer, path = replay.ReplayBuffer(8, rng=0), tmp_path / "saved"
    files = []
    for number in range(2):
        buffer.add(number, 0, 0.0, 0, True)
        buffer.save(path)
        files.append(path.read_bytes())
    save, outcomes = functools.partial(buffer.save, path), set()
    for moment in moments(save):
        for leftover in tmp_path.iterdir():
            leftover.unlink()
        path.write_bytes(files[0])
        assert interrupted(save, moment, ctrl_c if handler == "ctrl_c" else save), moment
        outcomes.add(files.index(path.read_bytes()))
    gc.collect()
    assert outcomes == ({0, 1} if handler == "ctrl_c" else {1})


@pytest.mark.parametrize(("backend", "kernels"), [("numpy", True), ("numpy", False), ("jax", True)])
@pytest.mark.parametrize("stops", [True, False], ids=["ctrl_c", "handler"])
def test_a_sum_tree_is_set_whole_or_not_at_all(backend, kernels, stops):
    def start():
        tree = replay.SumTree(40, backend=backend)
        tree.set([0], 1.0)
        return tree, lambda: tree.set([0, 39], [2.0, 4.0])

    def look(tree):
        return float(tree.total), host(tree.find([0.5, 2.5])).tolist()

    with rlcore.use_kernels(kernels):
        start()[1]()
        for moment in moments(start()[1]):
            (tree, write), seen = start(), []
            handler = ctrl_c if stops else lambda: seen.append(look(tree))  # noqa: B023
            assert interrupted(write, moment, handler), moment
            assert (seen or [look(tree)])[0] in [(1, [0, 0]), (6, [0, 39])], moment
            assert stops or look(tree) == (6, [0, 39]), moment


def test_a_draw_within_a_draw_takes_a_key_of_its_own():
    def start():
        buffer = replay.ReplayBuffer(999, rng=0)
        buffer.extend(*numbered(*range(999)))
        drawn = []
        return drawn, lambda: drawn.append(buffer.sample(4).obs.tolist())

    expected, draw = start()
    draw()
    draw()
    for moment in moments(start()[1]):
        drawn, draw = start()
        assert interrupted(draw, moment, draw), moment
        assert sorted(drawn) == sorted(expected), moment
