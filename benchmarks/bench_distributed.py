"""Prioritized replay on Ray. Every timed write is confirmed, and every update applied."""

import functools
import logging
import time

import ray
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, RayReplayBuffer

import rlcore
from bench_replay import CAPACITY, errors, steps
from harness import duration, faster, note, race

BATCH, CYCLES = 256, 20


def ours(shards, prefetch=0):
    buffer = rlcore.distributed.PrioritizedReplayBuffer(
        CAPACITY, shards=shards, prefetch=prefetch, backend="torch"
    )
    buffer.extend(**steps(), td_error=errors(CAPACITY))
    buffer.flush()
    return buffer


def tensors(rows):
    return {name: torch.tensor(x[rows]) for name, x in steps().items()}


def theirs():
    peer = RayReplayBuffer(
        storage=functools.partial(LazyTensorStorage, CAPACITY),
        sampler=functools.partial(PrioritizedSampler, CAPACITY, alpha=0.6, beta=0.4),
        remote_config={"num_cpus": 0},
    )
    for start in range(0, CAPACITY, 1 << 16):
        peer.extend(TensorDict(tensors(slice(start, start + (1 << 16))), [1 << 16]))
    return peer


def inserts(name, buffer, peer):
    for size, calls in ((1, 100), (100, 50), (10_000, 5)):
        data = tensors(0 if size == 1 else slice(size))
        record, method = TensorDict(data, [size][: size > 1]), "add" if size == 1 else "extend"

        def write(data=data, method=method, calls=calls):
            for _ in range(calls):
                getattr(buffer, method)(**data)
            buffer.flush()

        def write_theirs(record=record, method=method, calls=calls):
            for _ in range(calls):
                getattr(peer, method)(record)

        times = [t / calls for t in race(write, write_theirs, rounds=11)]
        work = f"one call that inserts {size:,}, {name}"
        faster(work, times[0], "TorchRL", times[1], 2)


def samples(name, buffer, peer):
    td_errors = torch.from_numpy(errors(BATCH))
    for update in (False, True):

        def draw(update=update):
            for _ in range(CYCLES):
                batch = buffer.sample(BATCH)
                if update:
                    buffer.update_priorities(batch.ids, td_errors)
            buffer.flush()

        def draw_theirs(update=update):
            for _ in range(CYCLES):
                _, info = peer.sample(BATCH, return_info=True)
                if update:
                    peer.update_priority(info["index"], td_errors)

        times = [t / CYCLES for t in race(draw, draw_theirs, rounds=11)]
        work = f"{'cycle' if update else 'sample'} of {BATCH}, {name}"
        faster(work, times[0], "TorchRL", times[1], 2)


def cost(name, buffer):
    """Print the processor time that a cycle takes in each process, and its messages."""

    def clocks():
        calls = [x.__ray_call__.remote(lambda _: time.process_time()) for x in client.actors]
        return sum(ray.get(calls)) / buffer.shards, time.process_time()

    client, sent, td_errors = buffer._store.client, [], errors(BATCH)
    call, before = client.call, clocks()
    client.call = lambda *a, **k: sent.append(None) or call(*a, **k)
    for _ in range(400):
        buffer.update_priorities(buffer.sample(BATCH).ids, td_errors)
    shard, learner = (duration((b - a) / 400) for a, b in zip(before, clocks(), strict=True))
    client.call = call
    note(f"cycle, {name}", f"{shard} a shard, {learner} in the learner, {len(sent) / 400} requests")


def main():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    single = ours(1)  # first, so that the peer joins a cluster on loopback
    peer = theirs()
    for shards, prefetch in ((1, 0), (2, 0), (2, 4), (4, 0)):
        buffer = single if shards == 1 else ours(shards, prefetch)
        name = f"{shards} shard{'s'[: shards - 1]}{', prefetch 4' * bool(prefetch)}"
        if shards <= 2:  # one for each core
            if not prefetch:
                inserts(name, buffer, peer)
            samples(name, buffer, peer)
        cost(name, buffer)
        buffer.close()
