"""Shards on two Ray nodes, both on this machine's loopback, of which one is stopped in mid-run.

The cluster is not the other tests', so it runs in a process of its own: this file as a script.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import psutil
import ray
import ray.cluster_utils
from helpers import process_of, sizes

import rlcore
from rlcore.distributed import ShardWarning, _private

EPISODE = 10


def test_a_node_that_stops_loses_exactly_the_steps_that_are_reported():
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for Ray's sockets
        environment = {
            **os.environ,
            _private.LISTENS_EVERYWHERE_VARIABLE: "0",
            "RAY_TMPDIR": folder,
        }
        result = subprocess.run(
            [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=280
        )
    assert result.returncode == 0, result.stderr[-4000:]


def write(buffer, episodes):
    """Add and flush numbered episodes one by one. Return the steps that are reported lost."""
    lost = set()
    for first in EPISODE * np.array(episodes):
        numbers = np.arange(first, first + EPISODE + 1)
        buffer.add_episode(numbers, numbers[:-1], 0.0, terminated=True)
        try:
            buffer.flush()
        except ConnectionError as error:
            assert re.match(f"{EPISODE} steps since the last flush", str(error))  # noqa: PT017
            lost |= set(numbers[:-1])
    return lost


def shards_on(node, buffer):
    calls = [
        actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        for actor in buffer._store.client.actors
    ]
    return [shard for shard, node_id in enumerate(ray.get(calls)) if node_id == node.node_id]


def run(cluster):
    other = cluster.add_node(num_cpus=1, object_store_memory=80 << 20)
    cluster.wait_for_nodes()
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    # Ray spreads actors as best it can, and now and then puts all four on one node.
    for _ in range(8):
        buffer = rlcore.distributed.ReplayBuffer(4000, shards=4, n_step=3, gamma=1.0)
        doomed = shards_on(other, buffer)
        if 0 < len(doomed) < 4:
            break
        buffer.close()
    assert 0 < len(doomed) < 4

    assert not write(buffer, range(20))
    assert sizes(buffer) == [5 * EPISODE] * 4
    before = buffer.get(buffer.ids())
    on_the_node = set(before.obs[np.isin(before.ids[:, 1] % 4, doomed)])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardWarning)
        processes = [psutil.Process(process_of(buffer, shard)) for shard in doomed]
        for process in processes:  # which would outlive their node for a while, unlike on a machine
            process.suspend()
        cluster.remove_node(other, allow_graceful=False)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        unconfirmed = write(buffer, range(20, 40))
        buffer._store.client.require(4)  # Ray restarts those shards on the node that is left
        assert not write(buffer, range(40, 50))
        after = buffer.get(buffer.ids())
    news = "\n".join(str(x.message) for x in caught)
    assert sorted(map(int, re.findall(r"shard (\d) died.*so it is empty", news))) == doomed
    assert sum(map(int, re.findall(r"(\d+) steps may be lost", news))) == len(unconfirmed)
    assert sorted(after.obs) == sorted(set(range(50 * EPISODE)) - on_the_node - unconfirmed)
    episode_ends = after.obs // EPISODE * EPISODE + EPISODE
    assert np.array_equal(after.next_obs, np.minimum(after.obs + 3, episode_ends))
    buffer.close()


if __name__ == "__main__":
    with _private.patched(_private.START_API_SERVER, lambda *_, **__: None):
        head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 80 << 20}
        two_nodes = ray.cluster_utils.Cluster(
            initialize_head=True, connect=True, head_node_args=head
        )
        try:
            run(two_nodes)
        finally:
            ray.shutdown()
            two_nodes.shutdown()
