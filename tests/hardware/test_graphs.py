"""Capturing rlcore's calls in CUDA graphs, on a real GPU."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rlcore
from support import assert_close, assert_equal, host, tree_leaves
from table import ROWS

pytestmark = [pytest.mark.only("cupy", "torch", kernels=True), pytest.mark.every_case]
WITH_MATRIX_PRODUCTS = (
    "losses.simple_transducer_loss",
    "losses.linear_token_log_probs",
    "evolution.OpenES[low rank]",
)


def captured(lib, function):
    """Run and capture `function`. Return a function that replays it and gives its result."""
    function()
    if lib.name == "torch":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function()
        return lambda function=function: (graph.replay(), host(result))[1]
    import cupy

    # A pool of its own keeps the graph's temporary arrays from being given to others.
    stream, pool = cupy.cuda.get_current_stream(), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return lambda pool=pool: (graph.launch(stream), host(result))[1]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_graph_of_any_function_follows_its_inputs(lib, row):
    def results_and_gradients(arguments):
        if not (lib.differentiates and row.variables):
            return row(arguments)
        variables = {name: arguments[name].detach().requires_grad_() for name in row.variables}
        results = row({**arguments, **variables})
        total = sum(x.sum() for x in results)
        gradients = torch.autograd.grad(total, list(variables.values()), allow_unused=True)
        return *(x.detach() for x in results), *gradients

    arguments, others = lib(row.arguments(seed=0)), lib(row.arguments(seed=1))
    if row.name == "evolution.CMAES":
        with pytest.raises(ValueError, match="cannot capture tell"):
            captured(lib, lambda: row(arguments))
        return
    if (
        lib.name == "cupy"
        and row.name.startswith(WITH_MATRIX_PRODUCTS)
        and "support" not in row.name
    ):
        with pytest.raises(NotImplementedError, match="cuBLAS"):  # CuPy captures no matrix product
            captured(lib, lambda: row(arguments))
        return
    replay = captured(lib, lambda: results_and_gradients(arguments))
    for name, x in others.items():
        arguments[name][...] = x
    assert_close(replay(), results_and_gradients(others))


def test_a_graph_that_splits_its_key_draws_new_numbers(lib):
    logits, key = lib(np.zeros((64, 100))), rlcore.random.key(0)

    def sample():
        key[...], used = rlcore.random.split(key)
        return rlcore.distributions.Categorical(logits).sample(used)

    replay = captured(lib, sample)
    assert len({replay().tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize("prioritized", [True, False])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_graph_of_a_buffer_does_what_eager_calls_do(lib, prioritized, n_step):
    kind = rlcore.replay.PrioritizedReplayBuffer if prioritized else rlcore.replay.ReplayBuffer
    buffer, twin = (kind(1000, n_step=n_step, rng=0) for _ in range(2))
    steps = lib(np.arange(4.0))

    def cycle(buffer):
        buffer.extend(steps, steps, steps, steps, steps > 2)
        batch = buffer.sample(64)
        if prioritized:
            buffer.update_priorities(batch.ids, batch.reward / batch.obs)  # some are not finite
        return batch

    replay = captured(lib, lambda: cycle(buffer))
    cycle(twin)
    for i in range(300):
        if i % 7 == 0:
            for each in (buffer, twin):
                each.add(1.0, 2.0, float(i), 3.0, True)
        assert_equal(cycle(buffer) if i % 11 == 0 else replay(), cycle(twin))
        assert (len(buffer), buffer.rejected) == (len(twin), twin.rejected)
    assert_equal(copy.deepcopy(buffer).sample(64), twin.sample(64))


@pytest.mark.parametrize("prioritized", [True, False])
def test_a_graph_may_relabel_and_write_back(lib, prioritized):
    kind = rlcore.replay.PrioritizedReplayBuffer if prioritized else rlcore.replay.ReplayBuffer
    buffer, twin = (kind(50, rng=0) for _ in range(2))
    steps, hindsight = lib(np.arange(4.0)), rlcore.replay.Hindsight(lambda a, goal, _: goal - a)
    obs = {"achieved_goal": steps, "desired_goal": 0 * steps}

    def cycle(buffer):
        buffer.extend(obs, steps, steps, obs, steps > 2)
        windows = buffer.sample_sequences(8, 3, cross_episodes=True)
        buffer.update_sequences(windows.ids, reward=windows.reward + 1)
        return buffer.get(windows.ids), buffer.sample(16, hindsight=hindsight)

    replay = captured(lib, lambda: cycle(buffer))
    cycle(twin)
    for i in range(40):
        if i == 20:
            buffer.clear(), twin.clear()
        assert_equal(replay(), cycle(twin))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_would_freeze_is_refused(lib):
    policy, rng = rlcore.distributions.Categorical(lib(np.zeros(3))), rlcore.random.Generator(0)
    with pytest.raises(ValueError, match="no Generator"):
        captured(lib, lambda: policy.sample(rng))
    if lib.name == "cupy":
        with pytest.raises(ValueError, match="pass a key"):
            captured(lib, policy.sample)
    buffer = rlcore.replay.PrioritizedReplayBuffer(8, beta_steps=100)
    buffer.add(0.0, 0, 0.0, 0.0, True)
    with pytest.raises(ValueError, match="beta_steps"):
        captured(lib, lambda: buffer.sample(4))
    with pytest.raises(ValueError, match="a key on the GPU"):
        captured(lib, lambda: buffer.sample(4, rng=np.uint32([0, 1])))
    assert buffer.sample(4).obs.shape == (4,)
    steps = lib(np.ones(2))
    with pytest.raises(ValueError, match="first step"):
        captured(lib, lambda: rlcore.replay.ReplayBuffer(8).extend(*[steps] * 4, True))


def test_an_episode_may_run_through_steps_from_the_host_and_from_a_graph(lib):
    buffer, obs = rlcore.replay.ReplayBuffer(8, n_step=3, dedup=True), lib([0.0])
    replay = captured(lib, lambda: buffer.extend(obs, obs, obs, obs + 1, False))
    buffer.add(1.0, 1.0, 1.0, 2.0, False)
    obs[...] = 2
    replay()
    buffer.add(3.0, 3.0, 3.0, 4.0, True)
    batch = host(buffer.sample(64))
    assert_equal(batch.next_obs, np.minimum(batch.obs + 3, 4))


@pytest.mark.only("torch", kernels=True)
def test_the_manuals_graph_learns(lib):
    page = (Path(__file__).parents[2] / "docs" / "gpus.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    buffer, network = names["buffer"], names["network"]
    before = host(network.weight)
    names["graph"].replay()
    assert (host(network.weight) != before).any()
    assert buffer.sample(256).weights.min() < 1


def test_a_graph_of_pure_replay_follows_a_state_that_is_copied_back(lib):
    replay, steps = rlcore.replay.pure.make(64, prioritized=True), lib(np.arange(4.0))

    def cycle(state, key):
        state = replay.extend(state, steps, steps, steps, steps, steps > 2)
        key[...], used = rlcore.random.split(key)
        batch = replay.sample(state, used, 16)
        return replay.update_priorities(state, batch.ids, batch.reward), batch

    def in_place():
        new, batch = cycle(state, key)
        for old, values in zip(tree_leaves(state), tree_leaves(new), strict=True):
            old[...] = values
        return batch

    state, twin = (replay.init({"obs": steps[0], "action": steps[0]}) for _ in range(2))
    key, twins_key = rlcore.random.key(0), rlcore.random.key(0)
    graph, (twin, _) = captured(lib, in_place), cycle(twin, twins_key)
    for _ in range(20):
        twin, expected = cycle(twin, twins_key)
        assert_equal(graph(), expected)
