"""Choosing backends, converting arrays, and what the package does to a process."""

import doctest
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rlcore
import rlcore_backends
import rlcore_kernels
from support import Library, assert_equal, dtype_name, run_python


@pytest.mark.parametrize(
    ("text", "name"), [("torch", "torch"), (" JaX\n", "jax"), ("", "numpy"), (" ", "numpy")]
)
def test_variable_is_read_at_call_time_whatever_its_case(monkeypatch, text, name):
    monkeypatch.setenv("RLCORE_BACKEND", text)
    assert Library(name).owns(rlcore.random.key(0))
    assert rlcore.describe().startswith(name)


def test_context_beats_variable_nests_and_stays_in_its_thread(monkeypatch):
    monkeypatch.setenv("RLCORE_BACKEND", "jax")
    seen = []
    with rlcore.use_backend("torch"), rlcore.use_kernels(False):
        thread = threading.Thread(target=lambda: seen.append(rlcore.describe()))
        thread.start()
        thread.join()
        with pytest.raises(KeyError), rlcore.use_backend("numpy"):
            raise KeyError
        assert rlcore.describe().startswith("torch on cpu, portable")
    assert seen == ["jax, cpu kernels"] == [rlcore.describe()]


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("RLCORE_BACKEND", "tensorflow", "RLCORE_BACKEND must be one of numpy, torch, jax, cupy"),
        ("RLCORE_DEVICE", "cuda", "device must be 'cpu' on numpy"),
        ("RLCORE_KERNELS", "maybe", "RLCORE_KERNELS must be 0 or 1"),
    ],
)
def test_bad_variables(monkeypatch, variable, text, message):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=message):
        rlcore.random.key(0)


def test_the_examples_of_the_context_managers():
    """They are defined outside `rlcore/`, where pytest collects no doctests."""
    results = doctest.testmod(rlcore_backends._registry, extraglobs={"rlcore": rlcore})
    assert results == (0, 2)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_unknown_device(name):
    with pytest.raises(ValueError, match="device"), rlcore.use_backend(name, "abacus"):
        pass


def test_device_variable_places_new_arrays(monkeypatch):
    monkeypatch.setenv("RLCORE_BACKEND", "torch")
    monkeypatch.setenv("RLCORE_DEVICE", "meta")
    assert rlcore.losses.huber_loss([1.0]).device.type == "meta"


def test_kernels_switch_decides_whether_a_kernel_is_looked_up(monkeypatch):
    asked = []
    monkeypatch.setattr(rlcore_kernels, "find", lambda name, platform: asked.append(name))
    key = rlcore.random.key(0)
    monkeypatch.setenv("RLCORE_KERNELS", "0")
    rlcore.random.bits(key)
    assert not asked
    with rlcore.use_kernels(True):
        rlcore.random.bits(key)
    assert asked == ["threefry"]


def test_an_empty_slice_of_a_reversed_array_converts(lib):
    assert rlcore.asarray(np.zeros((3, 2), "f")[::-1][:0]).shape == (0, 2)


@pytest.mark.parametrize(
    "source",
    [
        np.arange(3.0, dtype="f")[::-1],
        torch.tensor([2.0, 1, 0], requires_grad=True),
        jnp.array([2, 1, 0], jnp.bfloat16),
        [2.0, 1, 0],
    ],
    ids=type,
)
def test_asarray_converts_anything(lib, source):
    converted = rlcore.asarray(source, "float32" if hasattr(source, "at") else None)
    assert lib.owns(converted)
    assert dtype_name(converted) == "float32"
    assert_equal(rlcore.to_numpy(converted), np.array([2, 1, 0]))
    assert rlcore.namespace(converted, [1]) is rlcore.namespace()
    for dtype in ("int32", np.int32, torch.int32, jnp.int32):
        assert dtype_name(rlcore.asarray(source, dtype)) == "int32"


def test_asarray_takes_host_data_under_torch_compile():
    def convert(obs):
        sources = (obs, None), (obs, "float32"), ([0.1], None), ([0.1], "float64"), (3, None)
        return [rlcore.asarray(x, dtype, backend="torch") for x, dtype in sources]

    compiled, obs = torch.compile(convert, fullgraph=True, backend="eager"), np.array([0.1])
    torch.testing.assert_close(compiled(obs), convert(obs), rtol=0, atol=0)


def test_integers_are_never_wrapped_for_jax():
    with pytest.raises(ValueError, match="does not fit"):
        rlcore.asarray(np.array([2**40]), backend="jax")


def test_import_is_light_and_numpy_alone_suffices():
    process = run_python(
        """
        import sys
        import rlcore
        assert not {"torch", "jax", "cupy", "numba", "ray"} & set(sys.modules)
        sys.modules.update(torch=None, jax=None, cupy=None)
        print(rlcore.distributions.Greedy([0, 1]).sample())
        import runpy
        runpy.run_module("rlcore", run_name="__main__")
        rlcore.asarray(1, backend="torch")
        """,
        check=False,
    )
    assert process.stdout.startswith("1\nrlcore ")
    assert "cpu: cpu kernels" in process.stdout
    assert "jax: not installed; run `pip install jax`" in process.stdout
    assert "ValueError: backend is torch, which cannot be imported" in process.stderr
    assert "pip install torch" in process.stderr


def test_without_numba_everything_is_portable_after_one_warning():
    process = run_python("""
        import sys
        sys.modules["numba"] = None
        import rlcore
        loss = rlcore.losses.rna_loss([[[[0.0]]]], [[]], [1], [0])
        print(rlcore.random.uniform(rlcore.random.key(0)), loss)
        print(rlcore.describe())
    """)
    assert process.stdout.startswith(
        "0.947667 [0.]\nnumpy, portable path, as the cpu kernels failed to load"
    )
    assert process.stderr.count("RuntimeWarning") == 1


def test_command_reports_a_bad_variable_without_a_traceback():
    process = run_python(["-m", "rlcore"], check=False, RLCORE_BACKEND="abacus")
    assert process.returncode == 1
    assert process.stderr.startswith("rlcore: RLCORE_BACKEND must be one of")


def test_with_numbas_compiler_off_everything_is_portable():
    code = """
        import rlcore
        print(rlcore.random.uniform(rlcore.random.key(0)), rlcore.describe())
    """
    process = run_python(code, NUMBA_DISABLE_JIT="1")
    assert process.stdout == "0.947667 numpy, portable path, as NUMBA_DISABLE_JIT is set\n"
    assert not process.stderr


def test_describe_gives_the_cause_when_no_kernel_compiles(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("LLVM is too old")

    monkeypatch.setattr("rlcore_kernels.cpu.threefry", broken)
    assert rlcore.describe() == (
        "numpy, no kernel compiles, so set RLCORE_KERNELS=0: LLVM is too old"
    )


def test_the_kernel_setting_is_read_from_a_replaced_environ(monkeypatch):
    monkeypatch.setattr("os.environ", {"RLCORE_KERNELS": "0"})
    assert not rlcore_backends.kernels_enabled()
