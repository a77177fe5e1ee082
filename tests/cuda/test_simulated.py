"""The kernels in numba's simulator, where every access is checked against its array's bounds."""

import collections
import dataclasses
import os
import sys
import threading

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

import numpy as np
import pytest
from disguise import HostAsGpu
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Pointer, simulated

import rlcore_kernels.cuda
from rlcore._primitives.cases import CASES
from rlcore._primitives.transducer_cases import DURATIONS, lattice_with
from rlcore_kernels.cuda._jit import THREADS, WARP
from tiers import TIER
from tolerances import TOLERANCES

GPU = HostAsGpu(np)
LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
EXAMPLES = 200 if LONG else 10 if TIER == "full" else 5


@pytest.mark.parametrize("name", rlcore_kernels.cuda.__all__)
@settings(max_examples=EXAMPLES, derandomize=not LONG, deadline=None, database=None)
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


@pytest.mark.parametrize("topology", DURATIONS)
@pytest.mark.parametrize("best", [0, 1])
@pytest.mark.parametrize("width", [4, pytest.param(17, marks=pytest.mark.costly)])
def test_the_lattice_of_every_topology(topology, best, width):
    """At the larger width there are three strips."""
    make = lattice_with(DURATIONS[topology], best=best, flows=1)
    with simulated(4, 2, backwards=best == 0):
        dataclasses.replace(CASES["lattice"], make=make).compare(
            GPU, 0, width, "float32", TOLERANCES
        )


def test_neighbouring_lanes_sweep_neighbouring_addresses(monkeypatch):
    """Each arc that a sweep writes is one that it has read."""
    write, steps = Pointer.__setitem__, collections.defaultdict(dict)

    def spy(pointer, i, value):
        if sys._getframe(1).f_code.co_name == "_write" and pointer.dtype == np.float32:
            me = threading.current_thread()
            steps[id(me.meeting[1]), pointer.address][me.threadIdx.x] = i, me.meeting
        write(pointer, i, value)

    monkeypatch.setattr(Pointer, "__setitem__", spy)
    arcs, samples = np.zeros((2, 1, 11 * 7), np.float32), np.array([[0, 7, 11, 6]])
    options = {"ends_with_blank": 1, "best": 0, "flows": 1, "max_frames": 11, "max_width": 7}
    with simulated(8, 4):
        CASES["lattice"].primitive(GPU, *arcs, samples, **options, blank_0=1, label_0=0)
    assert sum(map(len, steps.values())) == 2 * (11 * 7 + 11 * 6)
    for offsets in steps.values():
        assert set(np.abs(np.diff([offsets[lane][0] for lane in sorted(offsets)]))) <= {1}
