"""How many of each test's cases run, which `RLCORE_TEST_TIER` decides. A pytest plugin.

full
    Every case. This is the default, so a topic's tests can be run whole.
sample
    Every test, on every backend, but only one in five of its costly cases. Those are the cases
    that run on JAX or the stand-in for CuPy, which compile all that they meet, and those marked
    `costly`. A test that is marked `every_case` is left whole.
quick
    The cases that run on NumPy without kernels and are neither `costly` nor `at_scale`, and those
    marked `quick`.
"""

import gc
import os
import re
import zlib

import pytest

# Torch, JAX and numba keep millions of objects, and at Python's own thresholds their compilers
# spend much of their time in the garbage collector.
gc.set_threshold(200_000, 20, 100)

TIER = os.environ.get("RLCORE_TEST_TIER", "full")
if TIER not in ("full", "sample", "quick"):
    raise pytest.UsageError(f"RLCORE_TEST_TIER must be full, sample or quick, got {TIER!r}")
ONE_IN = 5


def sampled(cases, name=repr):
    """Return all `cases` in the full tier, and otherwise a fixed fifth of them, rounded up."""
    cases = list(cases)
    if TIER == "full":
        return cases
    shuffled = sorted(cases, key=lambda case: zlib.crc32(name(case).encode()))
    return shuffled[: -(-len(cases) // ONE_IN)]


def _backend(item):
    match = re.search(r"[\[-](numpy|torch|jax|strict|cupy)[\]-]", item.name)
    return match and match[1]


def _is_costly(item):
    compiles = _backend(item) in ("jax", "cupy") or item.get_closest_marker("costly")
    return compiles and not item.get_closest_marker("every_case")


def _sample(items):
    groups = {}
    for item in filter(_is_costly, items):
        groups.setdefault((item.nodeid.partition("[")[0], _backend(item)), []).append(item)
    # The test's name is part of the hash, so that different tests take different cases.
    kept = {x for group in groups.values() for x in sampled(group, lambda item: item.nodeid)}
    return [item for item in items if item in kept or not _is_costly(item)]


def _is_quick(item):
    is_plain_numpy = "numpy-portable" in item.name and not _is_costly(item)
    is_plain_numpy = is_plain_numpy and not item.get_closest_marker("at_scale")
    return is_plain_numpy or item.get_closest_marker("quick")


def pytest_configure(config):
    for marker in (
        "costly: the sample tier runs a fifth of these cases, and the quick tier none",
        "every_case: the sample tier runs all of these cases, even on JAX",
        "quick: the quick tier runs this, though it takes no `lib`",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(trylast=True)  # so that it samples from what `-k` and `-m` leave
def pytest_collection_modifyitems(config, items):
    if TIER != "full":
        kept = _sample(items) if TIER == "sample" else list(filter(_is_quick, items))
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    gc.freeze()
