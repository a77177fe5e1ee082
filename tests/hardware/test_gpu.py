"""What only a real GPU can show. `tests/gpu.py` runs these."""

import numpy as np
import pytest
import torch

import rlcore
import rlcore_backends
import rlcore_kernels
from rlcore._primitives.cases import CASES
from support import assert_close, assert_equal
from tolerances import TOLERANCES

pytestmark = pytest.mark.only(kernels=True)


@pytest.mark.parametrize("name", CASES)
def test_kernel_runs_and_equals_its_definition(lib, name, monkeypatch):
    find, handles = rlcore_kernels.find, []

    def spying(name, platform):
        def kernel(stream, *arrays, **options):
            find(name, platform)(stream, *arrays, **options)
            handles.append(stream.handle)

        return kernel if platform == "cuda" else find(name, platform)

    monkeypatch.setattr(rlcore_kernels, "find", spying)
    dtypes = [d for d in CASES[name].dtypes if d in ("float32", "float64", *lib.halves)]
    for dtype in dtypes:
        for seed, size in enumerate((1, 33, 257, 1100, 5000)):
            handles.clear()
            with lib.with_float64():
                CASES[name].compare(rlcore_backends.current(), seed, size, dtype, TOLERANCES)
            assert any(handles), "nothing ran on a stream other than the default one"


def transducer(lib, shape=(4, 60, 21, 50)):
    rng, (batch, frames, width, classes) = np.random.default_rng(0), shape
    labels = rng.integers(1, classes, (batch, width - 1))
    return lib((rng.normal(size=shape), labels, [frames] * batch, [width - 1] * batch))


def loss_and_gradient(*arrays):
    return rlcore.losses.rnnt_loss_and_grad(*arrays, from_logits=True)


@pytest.mark.only("cupy", "torch", kernels=True)
def test_kernels_wait_for_earlier_work_on_the_callers_stream(lib):
    logits, *rest = transducer(lib)
    expected, slow = loss_and_gradient(logits, *rest), lib(np.zeros((4096, 4096)))
    late = logits * 0
    for _ in range(20):
        slow = slow @ slow
    late += logits + slow[0, 0]
    assert_equal(loss_and_gradient(late, *rest), expected)


def test_results_are_the_same_every_time(lib):
    arrays = transducer(lib, (8, 200, 101, 300))
    first = loss_and_gradient(*arrays)
    for _ in range(5):
        assert_equal(loss_and_gradient(*arrays), first)


@pytest.mark.only("torch", kernels=True)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_training_and_replay_never_synchronise(lib):
    logits, *rest = transducer(lib)
    buffer, steps = rlcore.replay.PrioritizedReplayBuffer(1000, n_step=3), lib(np.arange(64.0))

    def work():
        rlcore.losses.rnnt_loss(logits.requires_grad_(), *rest, from_logits=True).sum().backward()
        buffer.extend(steps, steps, steps, steps, steps < 0)
        batch = buffer.sample(256)
        buffer.update_priorities(batch.ids, batch.reward)
        return batch

    work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert work().obs.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.only("torch", kernels=True)
def test_offsets_beyond_32_bits(lib):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    logits = torch.zeros((33, 256, 64, 4096), dtype=torch.bfloat16, device="cuda")
    costs, gradient = loss_and_gradient(
        logits, *lib((np.ones((33, 63), int), [256] * 33, [63] * 33))
    )
    assert_close(costs, np.full(33, 2497.956))
    assert_equal(gradient[-1], gradient[0])
    del logits, gradient
    torch.cuda.empty_cache()
