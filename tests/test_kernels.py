"""Kernels against their portable definitions, and the launchers and threads around them."""

import concurrent.futures
import math

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcore
import rlcore_kernels
from rlcore_backends import HOST
from rlcore_backends._primitive import PRIMITIVES
from rlcore_kernels import shared, threads
from support import Library, assert_close, assert_equal, host, run_python

PORTABLE = HOST.on(None, kernels=False)


def rows(rng, width, dtype=np.float32):
    x = rng.normal(0, 3, (35, width)).astype(dtype)
    x[rng.random(x.shape) < 0.2] = -np.inf
    x[0], x[1, -1], x[2, 0] = -np.inf, np.nan, np.inf
    return x


def log_probs(rng, width):
    return HOST.run(PRIMITIVES["log_softmax"].portable, (rows(rng, width),), {})[0]


def keys(rng, count):
    return rng.integers(1 << 32, size=(count, 2), dtype=np.uint32)


def scores(rng, width):
    return rows(rng, width, np.float16), rng.integers(-2, width, 35, np.int32), np.float32([0.7])


def scatter(rng, width):
    inputs, options = scores(rng, width), {"column": width // 2, "normalize": int(rng.integers(2))}
    statistics = HOST.run(PRIMITIVES["gather_scores"].portable, inputs, options)[2:]
    cotangents = rng.normal(size=(2, 35)).astype("f") * (np.arange(35) > 2)
    return (*inputs, *cotangents, *statistics), options


def lattice(rng, width):
    width, frames = min(width, 40), 21
    samples = np.stack(
        [
            np.arange(6) * frames * width,
            [width] * 6,
            rng.integers(-1, frames + 1, 6),
            rng.integers(-1, width + 1, 6),
        ],
        1,
    )
    samples[0, 0] = rng.choice([0, -1, 10**6])
    arcs = rng.normal(-1, 1, (2, 6 * frames * width))
    arcs[rng.random(arcs.shape) < 0.03] = -np.inf
    options = {name: int(rng.integers(2)) for name in ("skew", "best", "flows")}
    return (*arcs, samples), {**options, "max_frames": frames, "max_width": width}


def tree(rng, capacity, least=0):
    empty = np.zeros(shared.tree_levels(capacity)[-1], np.float32)
    values = (rng.lognormal(0, 3, capacity) * (rng.random(capacity) < 0.6)).astype("f")
    return PRIMITIVES["tree_write"](
        PORTABLE, empty, np.arange(capacity), values, capacity=capacity, least=least
    )[0]


def write(rng, n, *stamps):
    least = int(rng.integers(2))
    indices = rng.integers(-2, 2 * n, 40, np.int32)
    return (tree(rng, n, least), indices, rng.random(40, "f") * 1e3, *stamps), {
        "capacity": n,
        "least": least,
    }


def find(rng, n):
    sums = tree(rng, n)
    return (
        sums,
        np.append(rng.random(300, "f") * sums[0], np.float32([0, sums[0], np.inf, np.nan])),
    ), {"capacity": n}


def recurrence(rng, width):
    series, flags = rng.normal(size=(4, 19, width)).astype("f"), rng.random((2, 19, width)) < 0.1
    factors = series[3] / 3 if rng.integers(2) else np.float32([[0.8]])
    return (*series[:3], *flags, np.float32([[0.9]]), factors), {}


#: Arguments and options for each primitive, given a generator and a size.
CASES = {
    "threefry": lambda r, n: (
        (keys(r, 3), r.integers(-(2**31), 2**31, 3, np.int32)),
        {"count": n, "form": int(r.integers(4))},
    ),
    "scale_words": lambda r, n: ((keys(r, n), r.integers(-(2**31), 2**31, n, np.int32)), {}),
    "log_softmax": lambda r, n: ((rows(r, n, r.choice([np.float32, np.float64])),), {}),
    "entropy": lambda r, n: ((log_probs(r, n),), {}),
    "logit_entropy": lambda r, n: ((rows(r, n), r.choice(np.float32([0, 0.5, 2]), 35)), {}),
    "logit_entropy_gradient": lambda r, n: (
        (rows(r, n)[3:], r.choice(np.float32([0, 0.5, 2]), 32), r.random(32, "f")),
        {},
    ),
    "choose": lambda r, n: ((log_probs(r, n), r.random((35, 3), "f")), {}),
    "gather_scores": lambda r, n: (
        scores(r, n),
        {"column": n - 1, "normalize": int(r.integers(2))},
    ),
    "scatter_scores": scatter,
    "lattice": lattice,
    "recurrence": recurrence,
    "take_rows": lambda r, n: (
        (r.integers(9, size=70), r.random((9, n)), r.random(9) < 0.5, np.zeros((9, 0), "f")),
        {},
    ),
    "tree_write": write,
    "tree_update": lambda r, n: write(
        r, n, (np.arange(n) + n * r.integers(2, size=n)).astype(np.int32)
    ),
    "tree_find": find,
    "tree_draw": lambda r, n: (
        (tree(r, n), keys(r, 1)[0], tree(r, n, 1)),
        {
            "capacity": n,
            "count": 300,
            "stratified": int(r.integers(2)),
            "overall": int(r.integers(2)),
        },
    ),
    "perturb": lambda r, n: (
        (
            r.normal(size=(5, n)).astype("f"),
            keys(r, 5),
            r.random((5, 7), "f") * np.float32([2, 4, 0.5, 0.5, 9, 1, 1]),
        ),
        {"count": int(r.integers(n + 1))},
    ),
}


def compare(name, seed, size):
    inputs, options = CASES[name](np.random.default_rng(seed), size)
    actual, expected = (
        be.run(PRIMITIVES[name], [x.copy() for x in inputs], options) for be in (HOST, PORTABLE)
    )
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    (assert_equal if name.startswith(("tree", "take")) else assert_close)(actual, expected)


def test_every_primitive_has_a_kernel_and_a_case():
    assert set(CASES) == set(PRIMITIVES)
    assert all(rlcore_kernels.find(name, "cpu") for name in PRIMITIVES)


@pytest.mark.parametrize("name", CASES)
@given(seed=st.integers(0, 2**32))
def test_kernel_equals_its_definition(name, seed):
    for size in (1, 2, 15, 16, 17, 33, 255, 257, 513, 1100):
        compare(name, seed, size)


def test_kernels_stay_in_bounds_on_a_plain_processor():
    """Built with bounds checks and without AVX, from a folder that no cache can be written to."""
    run_python(
        """
        import numba.core.caching
        numba.core.caching.CacheImpl._locator_classes = []
        from test_kernels import CASES, compare
        for name in CASES:
            for seed, size in enumerate((1, 16, 17, 257, 33, 2)):
                compare(name, seed, size)
        """,
        NUMBA_BOUNDSCHECK="1",
        NUMBA_CPU_NAME="generic",
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    key = rlcore.random.key(0)
    noise = rlcore.mutation.gaussian_mutate(torch.zeros(len(values)), key, std=0.01, fraction=0.999)
    for scale in (1.0, 2.0**-14):
        mutated = rlcore.mutation.gaussian_mutate(values, key, std=0.01 * scale, fraction=0.999)
        assert_equal(mutated, (values.float() + noise * scale).to(half))


def workload():
    """Large enough for every kernel that has threads to use them."""
    key = rlcore.random.key(0)
    logits = rlcore.random.normal(key, (6, 70, 40, 60))
    labels = rlcore.random.randint(key, (6, 39), 1, 60)
    lengths = [70, 9, 33, 70, 1, 50], [39, 3, 0, 20, 39, 7]
    policy = rlcore.distributions.Categorical(logits)
    series = logits.reshape(-1, 2400)
    return (
        *rlcore.losses.rnnt_loss_and_grad(logits, labels, *lengths, from_logits=True),
        policy.sample(key),
        policy.entropy(),
        rlcore.mutation.ERLMutation()(logits, key),
        rlcore.returns.discounted_returns(series, series > 2),
    )


@pytest.mark.only("numpy", "torch", kernels=True)
def test_results_do_not_depend_on_threads_or_concurrent_callers(lib, monkeypatch):
    monkeypatch.setenv("RLCORE_NUM_THREADS", "1")
    expected = workload()
    monkeypatch.setenv("RLCORE_NUM_THREADS", "5")

    def call(_):
        with rlcore.use_backend(lib.backend):
            return workload()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for result in pool.map(call, range(3)):
            assert_equal(result, expected)


def test_bad_thread_count_warns(monkeypatch):
    monkeypatch.setenv("RLCORE_NUM_THREADS", "many")
    with pytest.warns(RuntimeWarning, match="RLCORE_NUM_THREADS must be a positive integer"):
        assert threads.thread_count() >= 1


def test_threads_work_in_forked_dataloader_workers():
    run_python(
        """
        import threading, torch, rlcore

        def draw():
            key = rlcore.asarray(rlcore.random.key(0), backend="torch")
            values = rlcore.random.normal(key, 1 << 21)[::4096]
            return values, any(t.name.startswith("rlcore") for t in threading.enumerate())

        class Draws(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, i: draw()

        expected, threaded = draw()
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        loader = torch.utils.data.DataLoader(Draws(), None, **options)
        assert threaded and [torch.equal(x, expected) and t for x, t in loader] == [True] * 4
        """,
        RLCORE_NUM_THREADS="2",
    )


@pytest.fixture
def launches(monkeypatch):
    """The address of the first array of each kernel call, by kernel."""
    seen, find = {}, rlcore_kernels.find

    def spying(name, platform):
        def kernel(stream, first, *arrays, **options):
            seen[name] = first.ctypes.data
            find(name, platform)(stream, first, *arrays, **options)

        return kernel

    monkeypatch.setattr(rlcore_kernels, "find", spying)
    return seen


@pytest.mark.only("torch", "jax", kernels=True)
def test_compiled_gradients_launch_kernels_on_the_callers_memory(lib, launches):
    x = np.random.default_rng(0).normal(size=(2, 7, 3, 11))  # a shape that no other test compiles
    logits, rest = lib(x), lib(([[1, 2], [3, 4]], [7, 5], [2, 1]))

    def loss(logits):
        return rlcore.losses.rnnt_loss(logits, *rest, reduction="sum", from_logits=True)

    gradient = host(lib.compile(lib.transforms.grad(loss))(logits))
    address = logits.data_ptr() if lib.name == "torch" else logits.unsafe_buffer_pointer()
    assert launches["gather_scores"] == launches["scatter_scores"] == address
    assert "lattice" in launches
    assert_close(gradient, rlcore.losses.rnnt_loss_and_grad(x, *host(rest), from_logits=True)[1])


def test_inductor_compiles_a_training_step_with_changing_shapes():
    def step(logits, labels, frames, lengths, key):
        policy = rlcore.distributions.Categorical(logits[:, 0, 0])
        loss = rlcore.losses.rnnt_loss(logits, labels, frames, lengths, from_logits=True)
        return (loss + policy.sample_and_log_prob(key)[1]).sum()

    torch.compiler.reset()
    compiled, lib = torch.compile(step, fullgraph=True), Library("torch")
    for frames in (5, 9):
        logits = torch.randn(2, frames, 3, 4)
        rest = lib(([[1, 2], [3, 1]], [frames, 4], [2, 1], np.uint32([0, frames])))
        assert_close(
            *(lib.grad(lambda x, f=f, rest=rest: f(x, *rest))(logits) for f in (compiled, step))
        )


def test_jax_can_export_with_kernels_off():
    logits = jax.numpy.zeros((1, 3, 3, 4))
    with rlcore.use_kernels(False):
        loss = jax.jit(lambda x: rlcore.losses.rnnt_loss(x, [[1, 2]], [3], [2], from_logits=True))
        exported = jax.export.export(loss)(logits)
    assert_close(exported.call(logits), np.array([5 * math.log(4) - math.log(6)]))
