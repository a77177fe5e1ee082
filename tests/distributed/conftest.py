"""One real Ray instance, which the first buffer starts on loopback as it would for a user."""

import os
import sys
import warnings

import pytest
import ray

import rlcore
from rlcore.distributed import ShardWarning


@pytest.fixture(scope="session", autouse=True)
def _cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_ADDRESS", "RLCORE_BACKEND", "RLCORE_DEVICE"):
            patch.delenv(name, raising=False)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # or other tests on the machine starve the shards
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray may leave a token there
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # workers import the test modules
        rlcore.distributed.ReplayBuffer(8, shards=1).close()
        yield
        ray.shutdown()


@pytest.fixture
def new():
    """Make buffers that are closed after the test. `alpha` asks for priorities."""
    made = []

    def make(source, **options):
        module = rlcore.distributed
        kind = module.PrioritizedReplayBuffer if "alpha" in options else module.ReplayBuffer
        made.append((kind if isinstance(source, int) else module.load)(source, **options))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


@pytest.fixture
def news():
    """Return a function that gives all shard warnings so far, from any thread."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardWarning)
        yield lambda: "\n".join(str(x.message) for x in caught if x.category is ShardWarning)
