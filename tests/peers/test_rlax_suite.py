"""The tests that come with rlax, run with rlcore in the place of rlax's functions.

Every case of `MODULES` must call rlcore and pass, unless it is in `NO_COUNTERPART` or in
`DIFFERENCES`. Some call rlcore through a function of rlax, as `td_lambda` calls `lambda_returns`.
"""

import contextlib
import importlib.util
import runpy
import sys
import unittest
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from rlax._src import nonlinear_bellman
from rlax_adapters import ADAPTERS

PAGE = Path(__file__).parents[2] / "docs" / "rlax.md"
MODULES = sorted([*ADAPTERS, "nonlinear_bellman"])

#: Cases that would run nothing but rlax's own code.
NO_COUNTERPART = [
    "losses.PixelControlLossTest.*Shape*",
    "nonlinear_bellman.IdentityTest.test_identity[03]",  # the pairs of identity and of sinh
    "policy_gradients.QPGLossTest.*",
    "policy_gradients.RMLossTest.*",
    "policy_gradients.RPGLossTest.*",
    "pop_art.*.test_cross_replica_*",
    "transforms.*.test_hyperbolic_sin_*",
    "transforms.*.test_identity_*",
    "transforms.*.test_sigmoid_*",
    "transforms.*.test_signed_power_*",
    "tree_util.*.test_select_*",
    "tree_util.*.test_tree_map_zipped_empty",
    "tree_util.*.test_tree_replace_masked",
    "tree_util.*.test_tree_split_*",
    "value_learning.PersistentQLearningTest.*",
    "value_learning.QV*",
]

#: The page's words for each difference, the error that it causes, and the cases that must raise it.
DIFFERENCES = {
    "One key gives other draws than there": (AssertionError, ["*.test_categorical_sample__*"]),
    "Invalid probabilities raise where values can be checked": (
        ValueError,
        ["*_invalid_distributions*__with_device", "*_invalid_distributions*__without_*"],
    ),
    "`gamma` and `lam` must be in `[0, 1]`": (
        AssertionError,
        ["*.test_importance_corrected_td_errors_batch__*"],
    ),
    "There is no `q_estimate`": (AttributeError, ["*.test_lambda_q_estimate__*"]),
    "`rate` is the weight of a batch": (AssertionError, ["*.test_learn_scale_shift"]),
    "The scale has no bounds": (AssertionError, ["*.test_scale_bounded"]),
    "Errors have other messages": (AssertionError, ["*.test_tree_map_zipped_wrong_structure"]),
}


@contextlib.contextmanager
def patched(adapters):
    """Put `adapters` in rlax's modules, and yield a set that collects those that are called."""
    called = set()

    def recording(module, name):
        # Being a new function, it has no earlier trace that JAX could run instead.
        def adapter(*args, **options):
            called.add((module, name))
            return adapters[module][name](*args, **options)

        return adapter

    with contextlib.ExitStack() as stack:
        for module, names in adapters.items():
            functions = {name: recording(module, name) for name in names}
            stack.enter_context(mock.patch.multiple(f"rlax._src.{module}", **functions))
        # This module binds functions of the others when it is imported, so it is run again.
        rebound = runpy.run_path(nonlinear_bellman.__file__)
        public = {name: x for name, x in rebound.items() if not name.startswith("_")}
        stack.enter_context(mock.patch.multiple(nonlinear_bellman, **public))
        yield called


def load_cases(module):
    """Return the cases by name. Some bind rlax's functions on import, so the file is run anew."""
    path = importlib.util.find_spec(f"rlax._src.{module}_test").origin
    partitionable = jax.config.jax_threefry_partitionable
    classes = [x for x in runpy.run_path(path).values() if isinstance(x, type)]
    jax.config.update("jax_threefry_partitionable", partitionable)  # some modules set it
    return {
        f"{module}.{cls.__name__}.{method}": (cls, method)
        for cls in classes
        if issubclass(cls, unittest.TestCase)
        for method in unittest.defaultTestLoader.getTestCaseNames(cls)
    }


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@contextlib.contextmanager
def must_call_rlcore(name):
    """Fail with pytest's own exception, which no expected failure covers, unless rlcore runs."""
    called = False

    def notice(frame, event, _):
        nonlocal called
        if event == "call" and frame.f_globals.get("__name__", "").startswith("rlcore."):
            called = True
            sys.setprofile(None)

    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(None)
        if not called:
            pytest.fail(f"{name} never called rlcore")


def run(name, adapters):
    """Run a case, and return the adapters that it called."""
    with patched(adapters) as called:
        cls, method = load_cases(name.split(".")[0])[name]
        case = cls(method)
        np.random.seed(0)  # noqa: NPY002  (some cases draw from the global generator)
        case.setUp()
        with must_call_rlcore(name):
            getattr(case, method)()
    return called


def expected_failures(name):
    return [
        pytest.mark.xfail(reason=reason, raises=error, strict=True)
        for reason, (error, patterns) in DIFFERENCES.items()
        if matches(name, patterns)
    ]


ALL_CASES = [name for module in MODULES for name in load_cases(module)]
CASES = [name for name in ALL_CASES if not matches(name, NO_COUNTERPART)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, id=name, marks=expected_failures(name)) for name in CASES]
)
def test_case(name):
    assert run(name, ADAPTERS)


def is_main_variant(name):
    """Choose one of chex's five variants of a case, for the checks that need not run them all."""
    return "__with" not in name or name.endswith("__with_jit")


@pytest.mark.parametrize("reason", DIFFERENCES)
def test_each_expected_failure_is_documented(reason):
    assert reason in PAGE.read_text("utf-8")
    assert any(matches(name, DIFFERENCES[reason][1]) for name in CASES)


def test_cases_without_a_counterpart_never_call_rlcore():
    for name in filter(is_main_variant, ALL_CASES):
        if matches(name, NO_COUNTERPART):
            with pytest.raises(pytest.fail.Exception, match="never called rlcore"):
                run(name, ADAPTERS)


def spoiled(x):
    """Return `x` with every number changed, also in what its functions return."""
    if callable(x):
        return lambda *args, **options: spoiled(x(*args, **options))
    return jax.tree.map(lambda leaf: spoiled(leaf) if callable(leaf) else 2 * leaf + 0.3, x)


def notices_spoiling(name, module, function):
    wrong = {**ADAPTERS[module], function: spoiled(ADAPTERS[module][function])}
    try:
        run(name, {**ADAPTERS, module: wrong})
    except AssertionError:
        return True
    return False


def test_a_wrong_result_from_any_adapter_fails_some_case():
    unnoticed = {(module, function) for module in ADAPTERS for function in ADAPTERS[module]}
    for name in filter(is_main_variant, CASES):
        if not expected_failures(name):
            suspects = run(name, ADAPTERS) & unnoticed
            unnoticed -= {adapter for adapter in suspects if notices_spoiling(name, *adapter)}
    assert unnoticed == {("tree_util", "tree_map_zipped")}  # rlax checks only its shapes
