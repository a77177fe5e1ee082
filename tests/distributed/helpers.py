"""Filling, watching and disturbing shards. Workers import this, so it loads no framework."""

import contextlib
import os
import signal
import time

import numpy as np
import ray


def add_numbered(buffer, first, count, **options):
    """Add one episode, which lands on one shard, whose observations count from `first`."""
    observations = np.arange(first, first + count + 1)
    buffer.add_episode(observations, np.zeros(count, int), 1.0, terminated=True, **options)
    buffer.flush()


def sizes(buffer):
    len(buffer)
    return [status.size for status in buffer._store.client.statuses]


def process_of(buffer, shard):
    return ray.get(buffer._store.client.actors[shard].__ray_call__.remote(lambda _: os.getpid()))


def kill(buffer, shard):
    os.kill(process_of(buffer, shard), signal.SIGKILL)


@contextlib.contextmanager
def stopped(buffer, shard):
    process = process_of(buffer, shard)
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
