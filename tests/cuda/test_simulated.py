"""The kernels in numba's simulator, where every access is checked against its array's bounds."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

import numpy as np
import pytest
from disguise import HostAsGpu
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import simulated

import rlcore_kernels.cuda
from rlcore._primitives.cases import CASES
from rlcore_kernels.cuda._jit import THREADS, WARP
from tolerances import TOLERANCES

GPU = HostAsGpu(np)
LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"


@pytest.mark.parametrize("name", rlcore_kernels.cuda.__all__)
@settings(max_examples=200 if LONG else 10, derandomize=not LONG, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([1, 3, 4, 5, 8, 9, 17, 33, 40]),
    threads=st.sampled_from([4, 8]),
    backwards=st.booleans(),
)
def test_kernel_equals_its_definition(name, seed, size, threads, backwards):
    """Blocks are shrunk, so that small arrays cross many of their boundaries."""
    dtypes = [dtype for dtype in CASES[name].dtypes if dtype != "bfloat16"]
    with simulated(threads, threads // 2, backwards) as launches:
        CASES[name].compare(GPU, seed, size, dtypes[seed % len(dtypes)], TOLERANCES)
    assert launches


@pytest.mark.parametrize("name", ["gather_scores", "scatter_scores", "tree_draw", "tree_write"])
def test_blocks_of_the_real_size(name):
    with simulated(THREADS, WARP) as launches:
        CASES[name].compare(GPU, 1, THREADS + 1, "float32", TOLERANCES)
    assert launches
