"""The module paths of this package that stand in pickles made by rlcore 0.1.0."""

import pickle

import pytest

from rlcore_backends import choose
from support import run_python


def pickled(module, name):
    """Return the pickle of the function or class that was defined as `module.name`."""
    return f"c{module}\n{name}\n.".encode()


def test_the_settings_open_before_rlcore_is_imported():
    """They are the only public names of this package. No public object holds anything of it."""
    saved = [pickled("rlcore_backends._select", name) for name in ("use_backend", "use_kernels")]
    run_python(f"""
        import pickle
        loaded = [pickle.loads(data) for data in {saved!r}]
        import rlcore
        assert loaded == [rlcore.use_backend, rlcore.use_kernels]
    """)


@pytest.mark.parametrize(
    ("library", "name"),
    [("numpy", "NumPyBackend"), ("torch", "TorchBackend"), ("jax", "JaxBackend")],
)
def test_the_class_of_each_backend_opens(library, name):
    """A backend holds a module, which `pickle` refuses but `cloudpickle` saves."""
    assert pickle.loads(pickled(f"rlcore_backends._{library}", name)) is type(choose(library, None))
