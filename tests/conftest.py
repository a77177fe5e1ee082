"""Backends as fixtures. `RLCORE_BACKEND=jax pytest` narrows the suite to one."""

import os

# Compiling dominates the suite's time. Tests of what the optimiser does start their own process.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import array_api_strict
import hypothesis
import pytest

import rlcore
from support import BACKENDS, Library

_COMMON = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("ci", max_examples=12, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("long", max_examples=300, **_COMMON)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))
array_api_strict.set_array_api_strict_flags(boolean_indexing=False, data_dependent_shapes=False)


def pytest_generate_tests(metafunc):
    """Run a test that takes `lib` on every backend and kernel setting that `only` admits."""
    if "lib" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("only")
    names = mark.args if mark and mark.args else BACKENDS
    settings = [mark.kwargs["kernels"]] if mark and "kernels" in mark.kwargs else [True, False]
    # No kernel reaches array-api-strict, so one run there covers both settings.
    pairs = [(n, k) for n in names for k in (settings[-1:] if n == "strict" else settings)]
    ids = [f"{name}-{'kernels' if kernels else 'portable'}" for name, kernels in pairs]
    metafunc.parametrize("lib", pairs, ids=ids, indirect=True)


def pytest_collection_modifyitems(config, items):
    chosen = os.environ.get("RLCORE_BACKEND", "").strip().lower()
    if not chosen:
        return
    if chosen not in (*BACKENDS, "cupy"):
        raise pytest.UsageError(f"RLCORE_BACKEND must be one of {BACKENDS}, got {chosen!r}")
    others = [
        i
        for i in items
        if getattr(i, "callspec", None) and i.callspec.params.get("lib", (chosen,))[0] != chosen
    ]
    config.hook.pytest_deselected(items=others)
    dropped = set(others)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("RLCORE_BACKEND", "RLCORE_DEVICE", "RLCORE_KERNELS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def lib(request, monkeypatch):
    name, kernels = request.param
    library = Library(name, kernels)
    if name == "jax":  # small arrays would otherwise never reach some kernels
        monkeypatch.setattr("rlcore_backends._jax_launch.FUSED_ELEMENTS", 0)
    with rlcore.use_backend(library.backend), rlcore.use_kernels(kernels):
        yield library
