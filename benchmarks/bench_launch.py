"""The host's time for work on a GPU, measured on the tests' stand-in driver, which runs nothing.

Torch's arrays are on the CPU, and CuPy is the tests' stand-in. This needs the packages of the
`cuda` environment.
"""

import sys
from pathlib import Path

from harness import duration, note, race, under

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/cuda")]

LIMIT = 15e-6


def main():
    from driver import Driver

    Driver(idle=True)  # before Torch can load a real one
    import pytest
    import torch
    from disguise import disguise_frameworks

    import cupy_stand_in
    import rlcore
    from rlcore._primitives.softmax import log_softmax
    from rlcore_backends import resolve

    disguise_frameworks(pytest.MonkeyPatch(), gpu=0)
    logits = torch.zeros(256, 6)
    cupy = cupy_stand_in.install()
    # The stand-in's allocation is slow Python, where CuPy's takes a block from its pool.
    cupy.empty = lambda shape, dtype, block=cupy.empty((256, 6), "float32"): block  # noqa: B008
    for name, x in (("Torch", logits), ("CuPy", cupy.asarray(logits.numpy()))):
        be = resolve(x)
        (seconds,) = race(lambda be=be, x=x: log_softmax(be, x))
        under(f"one launch from {name}", seconds, LIMIT)

    buffer = rlcore.replay.PrioritizedReplayBuffer(1 << 20, backend="torch")
    buffer.extend(logits, logits, td_errors := logits[:, 0].clone(), logits, td_errors > 0)
    (seconds,) = race(lambda: buffer.update_priorities(buffer.sample(256).ids, td_errors))
    note("a prioritized cycle of 256 from Torch", duration(seconds))
