"""What the doctests may use without importing it."""

import numpy as np
import pytest

import rlcore


@pytest.fixture(autouse=True)
def _doctest_setting(request):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("doctest_namespace").update(np=np, rlcore=rlcore)
    with rlcore.use_backend("numpy"), rlcore.use_kernels(True):
        yield
