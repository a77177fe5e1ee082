"""Importing, and the first call of each family of kernels."""

import os
import statistics
import subprocess
import sys
import tempfile

from harness import under

FIRST_CALLS = {
    "random": "rlcore.random.normal(key, 8)",
    "distributions": "p = rlcore.distributions.Categorical(x[0, 0]); p.sample(key); p.entropy()",
    "transducer": "rlcore.losses.rnnt_loss_and_grad(x, [[1]], [2], [1], from_logits=True)",
    "replay": "b = rlcore.replay.PrioritizedReplayBuffer(8); b.add(0, 0, 0, 0, False); b.sample(2)",
    "mutation": "rlcore.mutation.erl_mutate(x, key)",
    "returns": "rlcore.returns.discounted_returns([1.0], [0])",
}
SETUP = "import numpy as np, rlcore; key, x = rlcore.random.key(0), np.ones((1, 2, 2, 3), 'f')"


def timed(setup, statement, **environment):
    code = f"from time import time; {setup}; t = time(); {statement}; print(time() - t)"
    return float(
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **environment})
    )


def main():
    imports = [timed("import numpy", "import rlcore") for _ in range(9)]
    under("import rlcore, after NumPy", statistics.median(imports), 0.1)
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            times = [timed(SETUP, call, NUMBA_CACHE_DIR=cache) for _ in range(4)]
        under(f"first call, {name}, cold", times[0], 10)
        under(f"first call, {name}, cached", statistics.median(times[1:]), 1)
