"""What only a real GPU can show. `tests/gpu.py` runs these."""

import dataclasses

import numpy as np
import pytest
import torch

import rlcore
import rlcore_backends
import rlcore_kernels
from rlcore._primitives.cases import CASES
from rlcore._primitives.transducer_cases import DURATIONS, lattice_with
from rlcore_backends import _cuda
from support import assert_close, assert_equal, host
from tiers import TIER
from tolerances import TOLERANCES

pytestmark = pytest.mark.only(kernels=True)


@pytest.mark.parametrize("name", [x for x in CASES if rlcore_kernels.find(x, "cuda")])
def test_kernel_runs_and_equals_its_definition(lib, name, monkeypatch):
    load, streams = _cuda.load, []

    def spying(plan, gpu):
        queue = load(plan, gpu)
        return lambda stream, addresses: (streams.append(stream), queue(stream, addresses))

    monkeypatch.setattr(_cuda, "load", spying)
    monkeypatch.setattr(_cuda, "_calls", {})
    primitive = CASES[name].primitive
    runs_kernel = lib.name != "jax" or not (primitive.eager_only or primitive.plain_gather)
    dtypes = [d for d in CASES[name].dtypes if d in ("float32", "float64", *lib.halves)]
    for dtype in dtypes if TIER == "full" else dtypes[:1]:
        for seed, size in enumerate((1, 33, 257, 400) + (1100, 6000) * (name != "lattice")):
            streams.clear()
            with lib.with_float64():
                CASES[name].compare(rlcore_backends.current(), seed, size, dtype, TOLERANCES)
            assert any(streams) == runs_kernel  # on a stream other than the default one


@pytest.mark.only(kernels=True)
@pytest.mark.parametrize("topology", DURATIONS)
@pytest.mark.parametrize("width", [17, pytest.param(400, marks=pytest.mark.at_scale)])
def test_the_lattice_of_every_topology(lib, topology, width):
    for best in (0, 1):
        make = lattice_with(DURATIONS[topology], best=best, flows=1)
        case = dataclasses.replace(CASES["lattice"], make=make)
        case.compare(rlcore_backends.current(), best, width, "float32", TOLERANCES)


def transducer(lib, shape=(4, 60, 21, 50)):
    rng, (batch, frames, width, classes) = np.random.default_rng(0), shape
    labels = rng.integers(1, classes, (batch, width - 1))
    return lib((rng.normal(size=shape), labels, [frames] * batch, [width - 1] * batch))


def loss_and_gradient(*arrays):
    return rlcore.losses.rnnt_loss_and_grad(*arrays, from_logits=True)


@pytest.mark.at_scale
@pytest.mark.only("cupy", "torch", kernels=True)
def test_kernels_wait_for_earlier_work_on_the_callers_stream(lib):
    logits, *rest = transducer(lib)
    expected, slow = loss_and_gradient(logits, *rest), lib(np.zeros((4096, 4096)))
    late = logits * 0
    for _ in range(20):
        slow = slow @ slow
    late += logits + slow[0, 0]
    assert_equal(loss_and_gradient(late, *rest), expected)


@pytest.mark.at_scale
def test_results_are_the_same_every_time(lib):
    arrays = transducer(lib, (8, 200, 101, 300))
    first = loss_and_gradient(*arrays)
    for _ in range(5):
        assert_equal(loss_and_gradient(*arrays), first)


@pytest.mark.at_scale
@pytest.mark.only("torch", kernels=True)
@pytest.mark.parametrize("shape", [(3, 900, 500, 8), (5, 300, 60, 1025)])
@pytest.mark.parametrize("loss", ["rnnt_loss_and_grad", "rna_loss_and_grad"])
def test_a_long_transducer_equals_the_cpus_in_float64(lib, shape, loss):
    logits, labels, frames, lengths = transducer(lib, shape)
    arrays = (
        logits,
        labels,
        frames - lib(np.arange(shape[0]) * 7),
        lengths - lib(np.arange(shape[0])),
    )
    function = getattr(rlcore.losses, loss)
    expected = function(*host((logits.double(), *arrays[1:])), from_logits=True)
    assert_close(function(*arrays, from_logits=True), expected)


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
