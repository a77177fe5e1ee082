"""Torch's distributed training, between processes that talk over loopback."""

import concurrent.futures
import copy
import datetime
import socket

import numpy as np
import pytest
import torch
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from rlcore import losses
from support import Library, assert_close, run_python
from table import ROWS
from tiers import sampled

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def check_dtensors():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    mesh, outcomes = init_device_mesh("cpu", (1,)), set()

    def spread(x):
        return DTensor.from_local(x, mesh, [Shard(0) if x.ndim else Replicate()])

    for row in sampled(ROWS, lambda row: row.name):
        plain = Library("torch")(row.arguments())
        for names in (list(plain)[:1], plain):
            try:
                results = row(plain | {name: spread(plain[name]) for name in names})
            except TypeError as error:
                outcomes.add("refusal" if "full_tensor()" in str(error) else f"{row.name}: {error}")
            else:
                gathered = (x.full_tensor() if isinstance(x, DTensor) else x for x in results)
                assert_close(tuple(gathered), row(plain))
                outcomes.add("result")
    assert outcomes == {"result", "refusal"}, outcomes
    torch.distributed.destroy_process_group()


def test_a_dtensor_gets_the_result_or_a_refusal_that_says_what_to_pass():
    run_python("import test_processes; test_processes.check_dtensors()", **LOOPBACK)


class Joiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.output = torch.nn.Linear(4, 5)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, a, b):
        return self.output(torch.tanh(a + b)) * self.scale


def gradient(joiner, module, rank, extra_frames=8, loss=losses.tiled_transducer_loss):
    """The second rank has `extra_frames` more than the first, and by default more tiles."""
    rng, frames = np.random.default_rng(rank), 4 + extra_frames * rank
    sides = Library("torch")((rng.normal(size=(1, frames, 4)), rng.normal(size=(1, 3, 4))))
    module.zero_grad()
    loss(joiner, *sides, [[1, 2]], [frames], [2], tile_size=30).backward()
    return module.output.weight.grad.clone()


def check_ddp(alone, rank):
    mean = (gradient(alone, alone, 0) + gradient(alone, alone, 1)) / 2
    for unused in (False, True):
        wrapped = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=unused)
        for joiner in (wrapped, wrapped.forward, lambda a, b, inner=wrapped: inner(a, b)):
            wrapped.module.scale.fill_(2 + rank)  # the first rank's value must arrive in each step
            assert_close(gradient(joiner, wrapped.module, rank), mean)
    compiled = torch.compile(losses.tiled_transducer_loss, backend="eager")
    assert_close(gradient(wrapped, wrapped.module, rank, loss=compiled), mean)

    def fails_at_a_tile(a, b):
        if a.any():  # the first call, which finds the vocabulary, has only zeros
            raise MemoryError
        return wrapped(a, b)

    with pytest.raises(MemoryError):
        gradient(fails_at_a_tile, wrapped.module, rank)
    assert wrapped.will_sync_module_buffers()


def check_modules_that_wait_in_every_call(alone, rank):
    mean = (gradient(alone, alone, 0) + gradient(alone, alone, 1, extra_frames=1)) / 2
    sharded = fully_shard(copy.deepcopy(alone), mesh=init_device_mesh("cpu", (2,)))
    assert_close(gradient(sharded, sharded, rank, extra_frames=1).full_tensor(), mean)
    with pytest.raises(ValueError, match=r"FSDP unit waits .* not as a unit of its own"):
        gradient(sharded, sharded, rank)
    with pytest.raises(ValueError, match=r"SyncBatchNorm waits .* LayerNorm"):
        gradient(lambda a, b: torch.nn.SyncBatchNorm(4)(a + b), alone, rank)


def check_compiled_joiners(alone, rank):
    expected, compiled = gradient(alone, alone, rank), Library("torch").compile(alone)
    for joiner in (compiled, lambda a, b: compiled(a, b)):
        assert_close(gradient(joiner, alone, rank), expected)


def check_rank(rank, file):
    store, wait = torch.distributed.FileStore(file, 2), datetime.timedelta(seconds=90)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=wait)
    torch.manual_seed(0)
    for check in (check_ddp, check_modules_that_wait_in_every_call, check_compiled_joiners):
        check(Joiner(), rank)
    torch.distributed.destroy_process_group()


def test_no_joiner_hangs_on_ranks_of_different_lengths(tmp_path):
    def run(rank):
        call = f"check_rank({rank}, {str(tmp_path / 'store')!r})"
        run_python(f"from test_processes import check_rank; {call}", **LOOPBACK)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
