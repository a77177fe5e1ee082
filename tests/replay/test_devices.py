"""Buffers with Torch storage, on the meta device. It stands for a GPU: nothing can be read back."""

import numpy as np
import pytest
import torch

from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer, SumTree, pure
from support import WithoutFloat64, assert_equal

ON_META = {"backend": "torch", "device": "meta"}


def use(buffer, x):
    """Call every writer, with float64 and floats for flags beside the steps `x`."""
    floats = np.zeros(4)
    buffer.add(x[0], 0, 1.0, x[0], 0.0, 1.0)
    buffer.extend(x, [0] * 4, floats, x, floats, floats)
    buffer.add_episode(x, [0] * 3, 1.0, terminated=1.0)
    buffer.add_episode(x, [0] * 3, floats[:3], terminated=False)
    buffer.end_episode()
    batch = buffer.sample(4)
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.update_priorities(batch.ids, floats)
    assert batch.obs.is_meta
    assert buffer.sample_sequences(2, 2).obs.shape == (2, 2, 3)


kinds = pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
sources = pytest.mark.parametrize(
    "x", [np.zeros((4, 3)), torch.zeros(4, 3, device="meta")], ids=type
)


@kinds
@sources
def test_storage_made_under_inference_mode_works_outside_it(kind, x):
    with torch.inference_mode():
        buffer = kind(64, n_step=2, rng=0, **ON_META)
        use(buffer, x)
    use(buffer, x)
    assert not buffer.sample(2).obs.is_inference()


def test_a_sum_tree_made_under_inference_mode_works_outside_it():
    with torch.inference_mode():
        tree = SumTree(8, **ON_META)
    tree.set([1], [2.0])
    assert tree.find([0.5]).is_meta


@pytest.mark.only("torch")
def test_a_pure_state_made_under_inference_mode_works_outside_it(lib):
    replay, x = pure.make(8, prioritized=True), lib([3.0])
    with torch.inference_mode():
        state = replay.init({"obs": x, "action": 0})
    state = replay.add(state, x, 0, 1.0, x, False)
    assert_equal(replay.sample(state, np.uint32([0, 1]), 1).obs, np.array([[3]]))


@kinds
@sources
def test_no_float64_reaches_the_device(kind, x):
    with WithoutFloat64():
        use(kind(64, n_step=2, rng=0, **ON_META), x)
