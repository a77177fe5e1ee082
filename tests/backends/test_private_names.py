"""The private names of Torch, JAX and numba: where they may stand, and what happens if one moves.

If a test here fails after an upgrade, its error gives the name to mend in that library's
`private.py`. numba's names are tested in `test_numba_names.py`.
"""

import ast
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import rlcore
from rlcore_backends._jax import private as jax_private
from rlcore_backends._torch import private as torch_private
from support import assert_close, run_python

ROOT = Path(__file__).parents[2]

#: By the one module that may hold them, the private names that can be told from the text.
PRIVATE = {
    "backends/rlcore_backends/_torch/private.py": r"""
        torch(\.\w+)*\._[A-Za-z] | from\ torch\S*\ import\ .*\b_[A-Za-z] | _current_level
        | require_forward_param_sync | \.one_graph | NestedTensor
    """,
    "backends/rlcore_backends/_jax/private.py": r"""
        \bjax(\.\w+)*\._[A-Za-z] | \bjax\.(core|experimental|extend|interpreters)\b | \bjaxlib\b
        | from\ jax\ import\ .*\b(core|experimental|extend|interpreters)\b | \bjax\.\w+\.value\b
        | (Eval|JVP|Linearize)Trace | parent_trace | to_concrete_value | manual_axis_type
        | auto_axes | context\.stream
    """,
    "kernels/rlcore_kernels/private.py": r"""
        numba(\.\w+)*\._[A-Za-z] | numba\.(core|np|cuda\.np)\b | cgutils | \b_nrt\b
        | no_c(func|python)_wrapper | \.(overloads|make_array|call_conv|enable_boundscheck)\b
    """,
}
#: Underscored attributes that the adapters and kernels may read on objects other than `self`:
#: those of named tuples, and rlcore's own.
HARMLESS_ATTRIBUTES = {"_asdict", "_fields", "_replace", "_flatten", "_unflatten", "_identity"}


def named_in(source):
    """Return the private names in `source`, as pairs of the module that may hold each and it."""
    return [
        (home, match[0])
        for home, pattern in PRIVATE.items()
        for match in re.finditer(pattern, source, re.VERBOSE)
    ]


def underscored_attributes(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and re.match("_[A-Za-z]", node.attr)
        and node.attr not in HARMLESS_ATTRIBUTES
        and ast.unparse(node.value) != "self"
    ]


def sources(*packages):
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


@pytest.mark.parametrize(
    "line",
    [
        "torch._C._is_tracing()",
        "import torch.utils._pytree",
        "from torch import nn, _dynamo",
        "module.require_forward_param_sync = False",
        "from jax.experimental import io_callback",
        "from jax import core",
        "jax._src.core.trace_ctx",
        "type(trace).__name__ == 'JVPTrace'",
        "jax.enable_x64.value",
        "from numba.core import types",
        "numba.njit(_nrt=False)",
        "dispatcher._cache",
        "tensor._version",
    ],
)
def test_each_kind_of_private_name_is_seen(line):
    assert named_in(line) or underscored_attributes(line)


def test_each_librarys_private_names_stand_in_its_private_module_only():
    found = {
        (path, home, name)
        for path, source in sources("rlcore", "backends", "kernels").items()
        for home, name in named_in(source)
    }
    assert {(path, name) for path, home, name in found if path != home} == set()
    assert {path for path, _, _ in found} == set(PRIVATE)


def test_only_the_private_modules_read_underscored_attributes_of_other_objects():
    found = {path: underscored_attributes(x) for path, x in sources("backends", "kernels").items()}
    assert {path: names for path, names in found.items() if names and path not in PRIVATE} == {}


def loaded_again(module):
    """Return a second copy of a module, which has looked its names up anew."""
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    return copy


def raises_about(name, library):
    message = f"{name}, which {library.__name__} {library.__version__} does not have"
    return pytest.raises(RuntimeError, match=re.escape(message))


@pytest.mark.parametrize("private", [torch_private, jax_private], ids=["torch", "jax"])
def test_every_name_that_is_looked_up_exists(private):
    assert private.NAMES.missing == []


# Torch


def test_torch_tells_which_transforms_are_active():
    def active(x):
        seen.append((torch_private.in_vmap(), torch_private.in_func_or_forward_mode()))
        return x.sum()

    seen, x = [], torch.ones(2)
    for function in (active, torch.func.grad(active), torch.vmap(active)):
        function(x)
    with forward_ad.dual_level():
        active(x)
    assert seen == [(False, False), (False, True), (True, True), (False, True)]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_tells_whether_it_compiles_a_full_graph(fullgraph):
    @torch.compiler.assume_constant_result
    def ask():
        return torch_private.compiling_full_graph()

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + ask(), fullgraph=fullgraph, backend="eager")
    assert compiled(torch.zeros(())) == fullgraph


def test_torch_marks_a_constant_function_as_expected():
    ours, theirs = [lambda: None for _ in range(2)]
    torch_private.run_while_compiling(ours)
    assert vars(ours).items() <= vars(torch.compiler.assume_constant_result(theirs)).items()


def test_torch_names_its_nested_tensor_class_as_expected():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    assert type(nested).__name__ == torch_private.NESTED_TENSOR_CLASS


def test_a_moved_torch_function_raises_when_it_is_called_and_not_before(monkeypatch):
    monkeypatch.delattr(torch._C, "_has_storage")
    private = loaded_again(torch_private)
    assert private.NAMES.missing == ["torch._C._has_storage"]
    assert not private.in_vmap()
    with raises_about("torch._C._has_storage", torch):
        private.has_storage(torch.ones(1))


def test_a_moved_torch_attribute_reaches_the_user_by_name(monkeypatch):
    monkeypatch.delattr(forward_ad, "_current_level")
    with raises_about("torch.autograd.forward_ad._current_level", torch):
        rlcore.distributions.Categorical(torch.ones(2))


def test_a_moved_ddp_flag_is_not_silently_created():
    """That the flag exists and works is tested with real processes, in `test_processes.py`."""
    pause = torch_private.without_buffer_broadcast([SimpleNamespace()])
    with raises_about("DistributedDataParallel.require_forward_param_sync", torch), pause:
        pass


def test_eager_torch_calls_do_not_load_the_compiler():
    run_python("""
        import sys, torch, rlcore
        logits = torch.ones(2, 3, requires_grad=True)
        rlcore.distributions.Categorical(logits).entropy().sum().backward()
        assert "torch._dynamo" not in sys.modules
    """)


# JAX


@pytest.mark.parametrize(
    ("transform", "tracing"),
    [
        pytest.param(lambda f: f, False, id="EvalTrace"),
        pytest.param(lambda f: lambda x: jax.jvp(f, (x,), (x,)), False, id="JVPTrace"),
        pytest.param(jax.grad, False, id="LinearizeTrace"),
        pytest.param(lambda f: jax.jit(jax.grad(f)), True, id="parent_trace"),
        pytest.param(jax.vmap, True, id="vmap"),
    ],
)
def test_jax_tells_whether_it_is_tracing(transform, tracing):
    def function(x):
        has_value = not isinstance(x, jax_private.Tracer)
        has_value = has_value or jax_private.concrete_value(x) is not None
        seen.append((jax_private.is_tracing(), has_value))
        return x.sum()

    seen = []
    transform(function)(jnp.ones(2))
    assert seen == [(tracing, not tracing)]


def test_jax_tells_how_an_array_is_sharded():
    def function(x):
        seen.append(jax_private.varying_axes(x))
        return x

    seen, spec = [], jax.sharding.PartitionSpec("batch")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("batch",))
    x = jax.device_put(jnp.ones(2), jax.sharding.NamedSharding(mesh, spec))
    jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)(x)
    assert seen == [{"batch"}]
    assert jax_private.auto_axis_sizes(x) == [1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", True),
        ("default_device", "cpu"),
        ("numpy_rank_promotion", "raise"),
        ("numpy_dtype_promotion", "strict"),
    ],
)
def test_jax_tells_its_settings(name, value):
    with getattr(jax, name)(value):
        assert jax_private.current_setting(name) == value


def test_a_jax_callback_can_ask_for_its_stream():
    """Only a GPU has a stream to read, so this checks the class."""
    from jax.experimental.buffer_callback import ExecutionContext

    assert hasattr(ExecutionContext, "stream")


def test_moved_jax_attributes_are_named(monkeypatch):
    monkeypatch.setattr(jax, "typeof", lambda x: x)
    monkeypatch.setattr(jax, "enable_x64", object())
    for read, name in [
        (jax_private.concrete_value, "Tracer.to_concrete_value"),
        (jax_private.varying_axes, "manual_axis_type.varying"),
        (jax_private.auto_axis_sizes, "mesh.auto_axes"),
        (jax_private.callback_stream, "ExecutionContext.stream"),
        (jax_private.current_setting, "jax.enable_x64.value"),
    ]:
        with raises_about(name, jax):
            read("enable_x64")


@pytest.mark.parametrize(
    ("trace", "name"), [("JVPTrace", "JVPTrace.parent_trace"), ("NewTrace", "core.EvalTrace")]
)
def test_changed_jax_traces_raise_instead_of_giving_a_wrong_answer(monkeypatch, trace, name):
    monkeypatch.setattr("jax.extend.core.find_top_trace", lambda _: type(trace, (), {})())
    monkeypatch.delattr("jax._src.core.EvalTrace")
    with raises_about(name, jax):
        loaded_again(jax_private).is_tracing()


def test_without_buffer_callback_jax_takes_the_portable_path(monkeypatch):
    monkeypatch.delattr("jax.experimental.buffer_callback.buffer_callback")
    monkeypatch.setattr(jax_private, "buffer_callback", loaded_again(jax_private).buffer_callback)
    with rlcore.use_backend("jax"):
        assert "portable path, as this JAX has no jax.experimental" in rlcore.describe()
        drawn = rlcore.random.uniform(rlcore.random.key(0), 9973)  # no other test compiles this
    assert_close(drawn, rlcore.random.uniform(rlcore.random.key(0), 9973))
