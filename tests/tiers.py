"""How many of each test's cases run, which `RLCORE_TEST_TIER` decides. A pytest plugin.

full
    Every case. This is the default, so a topic's tests can be run whole.
sample
    Every test, but only a fixed eighth of its costly cases: those that are marked `costly`, and
    those on the slow backends. A test keeps at least one case on each backend, unless it runs on
    NumPy too and so is not about that backend. In a rehearsal of the GPU command, a test may keep
    no case on CuPy. A test that is marked `every_case` is left whole.
quick
    The cases that run on NumPy without kernels and are neither `costly` nor `at_scale`, and those
    marked `quick`.
"""

import gc
import os
import re
import runpy
import zlib
from pathlib import Path

import pytest

# Python itself runs this file only in the processes that tests start.
runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))

TIER = os.environ.get("RLCORE_TEST_TIER", "full")
if TIER not in ("full", "sample", "quick"):
    raise pytest.UsageError(f"RLCORE_TEST_TIER must be full, sample or quick, got {TIER!r}")
ONE_IN = 8
# JAX and the stand-in for CuPy compile all that they meet, and array-api-strict is slow Python.
SLOW_BACKENDS = ("jax", "cupy", "strict")


def _hash(text):
    return zlib.crc32(text.encode())


def sampled(cases, name=repr):
    """Return all `cases` in the full tier, and otherwise a fixed eighth of them, rounded up."""
    cases = list(cases)
    if TIER == "full":
        return cases
    shuffled = sorted(cases, key=lambda case: _hash(name(case)))
    return shuffled[: -(-len(cases) // ONE_IN)]


def _backend(item):
    match = re.search(r"[\[-](numpy|torch|jax|strict|cupy)[\]-]", item.name)
    return match and match[1]


def _test(item):
    return item.nodeid.partition("[")[0]


def _is_costly(item):
    is_slow = _backend(item) in SLOW_BACKENDS or item.get_closest_marker("costly")
    return is_slow and not item.get_closest_marker("every_case")


def _sample(items):
    """Return the cases that the sample tier runs.

    The test's name is part of a case's hash, so that different tests take different cases.
    """
    # Under the GPU command, CuPy takes the cases that NumPy has elsewhere.
    on_numpy = {_test(item) for item in items if _backend(item) in ("numpy", "cupy")}
    groups, kept = {}, set()
    for item in items:
        is_repeat = _backend(item) in SLOW_BACKENDS and _test(item) in on_numpy
        if not _is_costly(item):
            kept.add(item)
        elif not is_repeat:
            groups.setdefault((_test(item), _backend(item)), []).append(item)
        elif _hash(item.nodeid) % ONE_IN == 0:
            kept.add(item)
    kept.update(*(sampled(group, lambda item: item.nodeid) for group in groups.values()))
    return [item for item in items if item in kept]


def _is_quick(item):
    is_slow = _is_costly(item) or item.get_closest_marker("at_scale")
    return ("numpy-portable" in item.name and not is_slow) or item.get_closest_marker("quick")


def pytest_configure(config):
    for marker in (
        "costly: the sample tier runs an eighth of these cases, and the quick tier none",
        "every_case: the sample tier runs all of these cases, even on the slow backends",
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
