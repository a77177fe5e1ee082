"""What each package may know of the others, read from the source."""

import ast
import inspect
from pathlib import Path

import pytest

from rlcore_backends import HOST, Backend

ROOT = Path(__file__).parents[1]
LIBRARIES = {"numpy", "torch", "jax", "cupy"}
#: What the mathematics may read of a backend, besides calling it. Each says what it can do or where
#: it runs. Any other attribute, such as a new flag for one library, counts as asking who it is.
CAPABILITIES = {"xp", "index", "device", "platform", "kernels"}
CAPABILITIES |= {"compiles", "donates", "enters_compilers", "wraps_host_memory"}
#: Replay keeps and checks steps in NumPy where it can, and saves the name of their library.
EXCEPTION = ROOT / "rlcore" / "_replay" / "placement.py"
BACKEND_NAMES = {"be", "checker", "holder", "owner", "adapter", "HOST"}


def nodes_of(source):
    return list(ast.walk(ast.parse(source)))


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def names_a_library(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(names_a_library, node.elts))
    if isinstance(node, ast.Constant):
        return node.value in LIBRARIES
    return last_name(node) in ("xp", "np", "HOST", "__module__")


def questions(source):
    """Return the expressions in `source` that ask which library a backend or an array is."""
    nodes = nodes_of(source)
    methods = {name for name, _ in inspect.getmembers(Backend, inspect.isfunction)}
    identities = {name for name in dir(HOST) if name.startswith("is_")} - methods
    in_messages = {x for node in nodes if isinstance(node, ast.JoinedStr) for x in ast.walk(node)}

    def asks(node):
        if isinstance(node, ast.Compare):
            return any(map(names_a_library, [node.left, *node.comparators]))
        if isinstance(node, ast.Call) and last_name(node.func) in ("isinstance", "type", "hasattr"):
            return last_name(node.args[0]) in ("be", "xp")
        if isinstance(node, ast.Attribute) and node not in in_messages:
            if node.attr == "__name__":
                return last_name(node.value) == "xp"
            of_backend = last_name(node.value) in BACKEND_NAMES
            return node.attr in identities or (
                of_backend and node.attr not in CAPABILITIES | methods
            )
        return False

    return [ast.unparse(node) for node in nodes if asks(node)]


@pytest.mark.parametrize(
    "question",
    [
        "be.xp is np",
        "be is HOST",
        "adapter_of(x) in (None, HOST)",
        "be.is_host",
        "be.name.startswith('t')",
        "kind == 'jax'",
        "'torch' in be.xp.__name__",
        "type(x).__module__ == root",
        "isinstance(be, TorchBackend)",
        "hasattr(be.xp, 'jit')",
    ],
)
def test_each_way_of_asking_is_seen(question):
    assert questions(question)


def test_the_mathematics_never_asks_which_library_it_runs_on():
    found = {path: questions(path.read_text("utf-8")) for path in (ROOT / "rlcore").rglob("*.py")}
    assert found.pop(EXCEPTION)
    assert {path.name: asked for path, asked in found.items() if asked} == {}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("rlcore", {"torch", "jax", "cupy", "numba", "array_api_compat"}),
        ("backends", {"rlcore", "numba"}),
        ("kernels", {"rlcore", "rlcore_backends", "torch", "jax", "cupy"}),
    ],
)
def test_imports_point_down(package, forbidden):
    nodes = [
        n for path in (ROOT / package).rglob("*.py") for n in nodes_of(path.read_text("utf-8"))
    ]
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    assert names
    assert not {name.partition(".")[0] for name in names} & forbidden
