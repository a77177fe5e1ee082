"""What happens if numba moves one of the names in `rlcore_kernels.private`.

numba-cuda's names are tested in `tests/cuda`.
"""

import importlib

import numba
import pytest

from support import run_python


def double(x):
    return 2 * x


def test_every_name_exists():
    """The import raises an error with the name that has moved, and so does replacing the store."""
    private, seen = importlib.import_module("rlcore_kernels.private"), []
    private.replace_cache_store(numba.njit(cache=True)(double), seen.append)
    assert "double" in seen[0].stem


def test_a_moved_name_gives_one_warning_that_names_it_and_the_portable_path():
    process = run_python("""
        import numba.core.cgutils, rlcore
        del numba.core.cgutils.raw_memcpy
        print(rlcore.random.uniform(rlcore.random.key(0)), rlcore.describe())
    """)
    assert process.stdout.startswith("0.947667 numpy, portable path")
    assert process.stderr.count("RuntimeWarning") == 1
    assert f"cgutils.raw_memcpy, which numba {numba.__version__} does not have" in process.stderr


@pytest.mark.parametrize("name", ["_dump", "_open_for_write"])
def test_a_moved_name_of_the_disk_cache_costs_only_the_cache(monkeypatch, name):
    from rlcore_kernels import caching, private

    def triple(x):
        return 3 * x

    monkeypatch.delattr(f"numba.core.caching.IndexDataCacheFile.{name}")
    with pytest.raises(RuntimeError, match=f"{name}, which numba {numba.__version__} does not"):
        private.replace_cache_store(numba.njit(cache=True)(double), print)
    jitted = caching.cached(numba.njit, triple)
    assert jitted(2) == 6
    assert jitted.stats.cache_path is None
