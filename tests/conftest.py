"""Backends as fixtures. `RLCORE_BACKEND=jax pytest` narrows the suite to one."""

import os

from xla import QUICK_FLAGS

os.environ["XLA_FLAGS"] = QUICK_FLAGS

import array_api_strict
import hypothesis
import pytest

import rlcore
import rlcore_kernels
from support import BACKENDS, ON_GPU, Library
from tiers import TIER

_COMMON = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
_EXAMPLES = 12 if TIER == "full" else 6
hypothesis.settings.register_profile("ci", max_examples=_EXAMPLES, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("long", max_examples=300, **_COMMON)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))
array_api_strict.set_array_api_strict_flags(boolean_indexing=False, data_dependent_shapes=False)


def pytest_generate_tests(metafunc):
    """Run a test that takes `lib` on every backend and kernel setting that `only` admits."""
    if "lib" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("only")
    names = mark.args if mark and mark.args else BACKENDS
    if ON_GPU:  # CuPy is to the GPU what NumPy is to the host
        names = [n for n in BACKENDS if n in names or (n == "cupy" and "numpy" in names)]
    settings = [mark.kwargs["kernels"]] if mark and "kernels" in mark.kwargs else [True, False]
    # No kernel reaches array-api-strict, so one run there covers both settings.
    pairs = [(n, k) for n in names for k in (settings[-1:] if n == "strict" else settings)]
    ids = [f"{name}-{'kernels' if kernels else 'portable'}" for name, kernels in pairs]
    metafunc.parametrize("lib", pairs, ids=ids, indirect=True)


def _selected(item, chosen):
    name = getattr(item, "callspec", None) and item.callspec.params.get("lib")
    name = name[0] if isinstance(name, tuple) else None
    if ON_GPU and (name is None or item.get_closest_marker("on_host")):
        return False
    return not chosen or name in (None, chosen)


def pytest_collection_modifyitems(config, items):
    chosen = os.environ.get("RLCORE_BACKEND", "").strip().lower()
    if chosen and chosen not in BACKENDS:
        raise pytest.UsageError(f"RLCORE_BACKEND must be one of {BACKENDS}, got {chosen!r}")
    config.hook.pytest_deselected(items=[item for item in items if not _selected(item, chosen)])
    items[:] = [item for item in items if _selected(item, chosen)]


def pytest_ignore_collect(collection_path):
    return (collection_path.name == "hardware" and not ON_GPU) or None


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("RLCORE_BACKEND", "RLCORE_DEVICE", "RLCORE_KERNELS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def lib(request, monkeypatch):
    name, kernels = request.param
    library = Library(name, kernels)
    if name == "jax":  # small arrays would otherwise never reach some kernels
        monkeypatch.setattr("rlcore_backends._jax.launch.MAX_FUSED_ELEMENTS", {"cpu": 0, "cuda": 0})
    if ON_GPU and (reason := rlcore_kernels.unavailable("cuda")):
        pytest.fail(reason)  # a kernel that does not compile warns, which fails a test too
    backend = rlcore.use_backend(library.backend, library.device)
    with backend, rlcore.use_kernels(kernels), library.stream():
        yield library
