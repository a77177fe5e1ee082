"""A mark for the tests that import `flax.nnx`."""

import importlib.metadata

import pytest
from packaging.specifiers import SpecifierSet


def _installed(package, versions):
    found = importlib.metadata.distributions(name=package)
    return any(x.version in SpecifierSet(versions) for x in found)


needs_nnx = pytest.mark.xfail(
    _installed("jax", ">=0.12.2") and _installed("flax", "<=0.12.12"),
    reason="this Flax imports a private name that this JAX has removed",
    raises=ImportError,
    strict=True,
)
