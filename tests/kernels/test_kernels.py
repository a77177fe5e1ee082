"""Kernels against their portable definitions, and the launchers and threads around them."""

import concurrent.futures
import itertools
import math
import re
import threading
import time
from types import SimpleNamespace

import jax
import numba
import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcore
import rlcore_kernels
import rlcore_kernels.cpu
from rlcore import __main__ as command
from rlcore._primitives.cases import CASES
from rlcore_backends import HOST, Primitive, resolve
from rlcore_backends._primitive import PRIMITIVES
from rlcore_kernels import threads
from rlcore_kernels.cpu._jit import compiled
from support import Library, assert_close, assert_equal, host, run_python
from tolerances import TOLERANCES


def test_every_kernel_has_a_primitive_and_a_case():
    assert set(rlcore_kernels.cpu.__all__) <= set(CASES) <= set(PRIMITIVES)


@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_a_primitive_needs_no_kernel(lib, monkeypatch):
    def squared(be, x):
        return (x * x,)

    primitive = Primitive(
        "squared", squared, lambda be, x: [(x.shape, x.dtype)], differentiable=True
    )
    monkeypatch.setitem(PRIMITIVES, "squared", primitive)

    def square(x):
        return primitive(resolve(x), x)[0]

    assert_equal(square(lib([3.0])), np.array([9]))
    if lib.differentiates:
        assert_equal(lib.compile(square)(lib([3.0])), np.array([9]))
        assert_equal(lib.grad(square)(lib([3.0])), np.array([6]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if dtype == "float32" else pytest.mark.costly)
        for name in rlcore_kernels.cpu.__all__
        for dtype in CASES[name].dtypes
        if dtype != "bfloat16"
    ],
)
@given(seed=st.integers(0, 2**32))
def test_kernel_equals_its_definition(name, dtype, seed):
    for size in (1, 2, 15, 16, 17, 33, 255, 257, 513, 1100):
        CASES[name].compare(HOST, seed, size, dtype, TOLERANCES)


@pytest.mark.parametrize("wrong", [False, True])
def test_check_command_names_a_kernel_that_is_wrong(monkeypatch, capsys, wrong):
    find, some = rlcore_kernels.find, {name: CASES[name] for name in ("entropy", "tree_find")}
    if wrong:
        zeros = {"entropy": lambda stream, x, out: out.fill(0)}
        monkeypatch.setattr(rlcore_kernels, "find", lambda *key: zeros.get(key[0]) or find(*key))
    monkeypatch.setattr(command, "CASES", some)
    monkeypatch.setattr(command, "_SIZES", (17,))
    monkeypatch.setattr("sys.argv", ["rlcore", "--check"])
    with pytest.raises(SystemExit, match=str(int(wrong))):
        command.main()
    output = capsys.readouterr().out
    for name in ("numpy", "torch", "jax"):
        assert re.search(f"{name} on cpu.*: {2 - wrong} of 2 kernels agree", output)
    assert ("entropy in float32 at size 17" in output) == wrong


def test_a_kernel_that_changes_an_input_fails_its_case(monkeypatch):
    entropy = rlcore_kernels.find("entropy", "cpu")

    def careless(plan, x, out):
        entropy(plan, x, out)
        x[-1] = 0

    monkeypatch.setattr(rlcore_kernels, "find", lambda *_: careless)
    with pytest.raises(AssertionError, match="input 0 changed"):
        CASES["entropy"].compare(HOST, 0, 3, "float32")


def test_one_build_serves_every_mix_of_read_only_and_writable_inputs():
    @compiled
    def add(x, pair, out):
        out[0] = x[0] + pair[0][0] + pair[1][0]

    def call(arrays):
        add(arrays[0], arrays[1:], out := np.zeros(1))
        return out[0]

    read_only, writable = Library("numpy")([1.0], "float64"), np.ones(1)
    mixes = list(itertools.product((read_only, writable), repeat=3))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:  # which meet each new mix together
        assert set(pool.map(call, [mix for mix in mixes for _ in range(4)])) == {3}
    assert len(add.signatures) == 1
    add.compile = lambda types: pytest.fail("a known mix took the slow way to its build")
    assert set(map(call, mixes)) == {3}


@pytest.mark.parametrize("name", ["tree_write", "tree_update"])
def test_a_read_only_tree_is_never_overwritten(name):
    (tree, *others), options = CASES[name].arguments(HOST, 0, 17, "float32")
    with pytest.raises(numba.TypingError, match="readonly"):
        CASES[name].primitive(HOST, Library("numpy")(tree), *others, **options)


def test_kernels_stay_in_bounds_on_a_plain_processor():
    """Built with bounds checks and without AVX, from a folder that no cache can be written to."""
    run_python(
        """
        import numba.core.caching
        numba.core.caching.CacheImpl._locator_classes = []
        from rlcore._primitives.cases import CASES, HOST
        from tiers import sampled
        from tolerances import TOLERANCES
        for case in map(CASES.get, sampled(CASES)):
            for seed, size in enumerate((1, 16, 17, 257, 33, 2)):
                dtype = "float16" if "float16" in case.dtypes else "float32"
                case.compare(HOST, seed, size, dtype, TOLERANCES)
        """,
        NUMBA_BOUNDSCHECK="1",
        NUMBA_CPU_NAME="generic",
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    key = rlcore.random.key(0)
    noise = rlcore.mutation.gaussian_mutate(
        torch.zeros(len(values)), key, std=0.01, num_mutation_frac=0.999
    )
    for scale in (1.0, 2.0**-14):
        mutated = rlcore.mutation.gaussian_mutate(
            values, key, std=0.01 * scale, num_mutation_frac=0.999
        )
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
@pytest.mark.on_host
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


def test_a_job_is_waited_for_though_the_pool_raised_after_taking_it(monkeypatch):
    """A pool that is refused a new thread raises, but keeps the job for another worker."""
    started, done = threading.Event(), []

    def submit(*job):
        threading.Thread(target=job[0], args=job[1:]).start()
        started.wait()
        raise RuntimeError("can't start new thread")

    def loop(start, stop):
        if not started.is_set():
            started.set()
            time.sleep(0.2)
        done.extend(range(start, stop))

    monkeypatch.setenv("RLCORE_NUM_THREADS", "2")
    monkeypatch.setattr(threads, "_pool", lambda _: SimpleNamespace(submit=submit))
    threads.in_parallel(loop, 4, 1e9)
    assert sorted(done) == [0, 1, 2, 3]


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

        return find(name, platform) and kernel

    monkeypatch.setattr(rlcore_kernels, "find", spying)
    return seen


@pytest.mark.only("torch", "jax", kernels=True)
@pytest.mark.on_host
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


@pytest.mark.parametrize(("rows", "on_kernel"), [(1024, False), (1025, True)])
def test_jax_leaves_its_program_for_a_kernel_only_beyond_8192_entries(rows, on_kernel, launches):
    """This takes no `lib`, which would lower the threshold."""
    x = np.random.default_rng(0).normal(size=(rows, 8)).astype("f")
    policy = jax.jit(lambda x: rlcore.distributions.Categorical(x))(x)
    assert_close(policy.log_probs, scipy.special.log_softmax(x, axis=-1))
    assert ("log_softmax" in launches) == on_kernel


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


def test_threads_started_under_xla_do_not_flush_other_callers_tiny_numbers():
    run_python(
        """
        import jax, numpy as np, rlcore

        rewards = np.full((8, 1 << 18), 1e-40, np.float32)
        np.asarray(rlcore.returns.discounted_returns(jax.numpy.asarray(rewards), rewards < 0))
        assert all(rlcore.returns.discounted_returns(rewards, rewards < 0).all() for _ in range(9))
        """,
        RLCORE_NUM_THREADS="2",
    )


def test_a_shared_cache_serves_each_signature_its_own_code_and_survives_damage(tmp_path):
    def hits(dtype):
        code = f"""
            import numpy as np, rlcore
            from rlcore_kernels.cpu._recurrence import _recurrence
            assert rlcore.returns.discounted_returns(np.ones(2, "{dtype}"), [0, 0], gamma=1)[0] == 2
            print(len(_recurrence.stats.cache_hits))
        """
        return int(run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(hits, "fd")) == [0, 0]
    files = [x for x in tmp_path.rglob("*") if x.is_file()]
    assert len(files) == 2  # and no index that two processes could both rewrite
    files[0].write_bytes(files[0].read_bytes()[:-9])
    assert sorted(map(hits, "fd")) == [0, 1]
