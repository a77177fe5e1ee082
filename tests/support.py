"""What tests need of each library, written without rlcore's adapters."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
import torch
import torch.utils._python_dispatch

from tolerances import SIGNIFICANCE, TOLERANCES

#: Whether the suite runs on a GPU. `tests/gpu.py` sets the variable.
ON_GPU = bool(os.environ.get("RLCORE_TEST_GPU"))
BACKENDS = ("cupy", "torch", "jax") if ON_GPU else ("numpy", "torch", "jax", "strict")
if ON_GPU:
    import cupy

    # JAX would otherwise multiply a layer's matrices in TF32, which no tolerance here allows for.
    jax.config.update("jax_default_matmul_precision", "highest")

# Every folder with tests, so that `run_python` can import any test module and its helpers.
_FOLDERS = sorted({str(path.parent) for path in Path(__file__).parent.rglob("test_*.py")})
_PATH = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))

torch.set_num_threads(1)


def tree_map(function, tree):
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        children = [tree_map(function, value) for value in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
    return None if tree is None else function(tree)


def tree_leaves(tree):
    if isinstance(tree, dict):
        return tree_leaves(tuple(tree[key] for key in sorted(tree)))
    if isinstance(tree, tuple):
        return [leaf for child in tree for leaf in tree_leaves(child)]
    return [] if tree is None else [tree]


def host(tree):
    def convert(x):
        if isinstance(x, torch.Tensor):
            return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
        if type(x).__module__.startswith("array_api_strict"):
            return np.from_dlpack(array_api_strict.asarray(x, device=array_api_strict.Device()))
        x = np.asarray(x.get() if type(x).__module__.startswith("cupy") else x)
        return x.astype(np.float32) if x.dtype.name == "bfloat16" else x

    return tree_map(convert, tree)


def dtype_name(x):
    return str(x.dtype).rpartition(".")[2]


def assert_close(actual, expected, tolerance=None):
    """Compare trees: floats within the tolerance of `actual`'s dtype, and the rest exactly."""
    if not isinstance(actual, tuple | dict):
        expected = np.asarray(expected) if isinstance(expected, tuple) else expected
    for a, e in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        limit = tolerance or TOLERANCES.get(dtype_name(a) if hasattr(a, "dtype") else "float64", 0)
        a, e = host(a), host(e)
        assert a.shape == e.shape
        np.testing.assert_allclose(a.astype(float), e.astype(float), rtol=limit, atol=limit)


def assert_equal(actual, expected):
    for a, e in zip(tree_leaves(host(actual)), tree_leaves(host(expected)), strict=True):
        assert a.shape == e.shape
        np.testing.assert_array_equal(a, e)


def assert_fits(draws, probs):
    """Check by chi-square that integer `draws` follow `probs`, and never hit a probability of 0."""
    probs = np.asarray(probs, float) / np.sum(probs)
    counts = np.bincount(host(draws).ravel(), minlength=len(probs))
    assert len(counts) == len(probs)
    assert not counts[probs == 0].any()
    counts, probs = counts[probs > 0], probs[probs > 0]
    assert len(probs) == 1 or scipy.stats.chisquare(counts, probs * counts.sum())[1] > SIGNIFICANCE


def assert_follows(draws, distribution):
    assert scipy.stats.kstest(host(draws).ravel(), distribution.cdf)[1] > SIGNIFICANCE


def run_python(code, *, check=True, **environment):
    """Run code in a new interpreter, and return the finished process."""
    command = (
        [sys.executable, "-c", textwrap.dedent(code)]
        if isinstance(code, str)
        else [sys.executable, *code]
    )
    process = subprocess.run(
        command,
        env={**os.environ, "PYTHONPATH": _PATH, **environment},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert not check or process.returncode == 0, process.stderr
    return process


class WithoutFloat64(torch.utils._python_dispatch.TorchDispatchMode):
    """Within this, Torch's meta device lacks float64, as Apple's GPUs do."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            raise AssertionError(f"{operator} made float64 on the device")
        return result


class Library:
    """One backend and kernel setting."""

    def __init__(self, name, kernels=True):
        self.name, self.kernels = name, kernels
        self.backend = array_api_strict if name == "strict" else name
        self.device = "cuda" if ON_GPU and name == "torch" else None
        self.differentiates = name in ("torch", "jax")

    def __call__(self, tree, dtype="float32"):
        """Convert a tree of NumPy arrays or lists, with floats as `dtype`."""
        return tree_map(lambda x: self._convert(x, dtype), tree)

    def _convert(self, x, dtype):
        x = np.array(x)
        if x.dtype.kind == "f":
            if dtype == "bfloat16":
                return (
                    torch.tensor(x, device=self.device).bfloat16()
                    if self.name == "torch"
                    else jnp.asarray(x, jnp.bfloat16)
                )
            x = x.astype(dtype)
        if self.name == "numpy":
            x.flags.writeable = False  # so that a write to an input raises, outside the kernels
            return x
        if self.name == "torch":
            return torch.asarray(x, device=self.device)
        return ({"jax": jnp, "strict": array_api_strict}.get(self.name) or cupy).asarray(x)

    def stream(self):
        """On a GPU, return a stream that the default one does not wait for."""
        if self.name == "cupy":
            return cupy.cuda.Stream(non_blocking=True)
        return torch.cuda.stream(torch.cuda.Stream()) if self.device else contextlib.nullcontext()

    def owns(self, x):
        roots = {"jax": ("jax", "jaxlib"), "strict": ("array_api_strict",)}.get(
            self.name, (self.name,)
        )
        return type(x).__module__.partition(".")[0] in roots

    @property
    def halves(self):
        return {"torch": ("float16", "bfloat16"), "jax": ("float16", "bfloat16"), "strict": ()}.get(
            self.name, ("float16",)
        )

    def with_float64(self):
        return jax.enable_x64(True) if self.name == "jax" else contextlib.nullcontext()

    def grad(self, function):
        """Return the gradient of the sum of `function`, through plain backpropagation."""
        if self.name == "jax":
            return jax.grad(lambda x: function(x).sum())

        def gradient(x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x)[0]

        return gradient

    def compile(self, function):
        """Compile afresh, since settings are read at trace time."""
        if self.name == "jax":
            return jax.jit(lambda *args, **kwargs: function(*args, **kwargs))
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    @property
    def transforms(self):
        """The module with `vmap`, `grad` and `jvp`."""
        return jax if self.name == "jax" else torch.func
