"""The kernels as numba-cuda compiles them, launched by the adapters through a stand-in driver."""

import concurrent.futures
import dataclasses
import importlib.metadata
import os
import re
from pathlib import Path
from types import SimpleNamespace

from driver import Driver

from xla import QUICK_FLAGS

os.environ["XLA_FLAGS"] = QUICK_FLAGS
DRIVER = Driver()

# ruff: noqa: E402
import array_api_compat.cupy
import cupy
import cupyx.scipy.special
import jax
import numpy as np
import pytest
import scipy.special
import torch
from cuda.bindings import nvjitlink
from disguise import DEVICE, STREAM, HostAsGpu, disguise_frameworks

import rlcore
import rlcore_backends
import rlcore_kernels
import rlcore_kernels.cuda
from rlcore import __main__ as command
from rlcore._primitives.cases import CASES
from rlcore._primitives.lattice import duration_options
from rlcore._primitives.transducer_cases import DURATIONS, lattice_with
from rlcore_backends import _cuda, _jax, _torch
from rlcore_kernels import private
from rlcore_kernels.cuda import _driver, _rows
from slopes import WITH_SLOPES, assert_slopes_agree
from support import Library, assert_close, assert_equal, host, run_python
from tiers import TIER
from tolerances import TOLERANCES

ROOT = Path(__file__).parents[2]
CASES = {name: CASES[name] for name in rlcore_kernels.cuda.__all__}
#: What float32 kernels do in float64, which most GPUs run slowly. These keep long sums in it.
IN_FLOAT64 = {
    "lattice": "abs add sub cvt ld st max mov selp setp",
    "recurrence": "add cvt fma ld mov mul selp setp st",
    "updated_moments": "add cvt div fma ld max mov mul neg selp setp st sub",
}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Every launch must be on the caller's device and stream, and nothing may copy or wait."""
    disguise_frameworks(monkeypatch)
    monkeypatch.setattr(_cuda, "_calls", {})
    DRIVER.launches.clear()
    rlcore_kernels.cuda_failures.clear()
    yield DRIVER.launches
    assert {launch[:2] for launch in DRIVER.launches} <= {(DEVICE, STREAM)}
    assert not [call for call in DRIVER.calls if re.search("Synchronize|Memcpy|Alloc", call)]
    assert not DRIVER.contexts


def kernel_names(launches):
    return [re.search(r"\d_([a-z_]+)_[0-9a-f]{12}B", launch.name)[1] for launch in launches]


def assembler_report(ptx, architecture, registers):
    options = f"-arch=sm_{architecture}", f"-maxrregcount={registers}", "-verbose", "-Xptxas=-v"
    link = nvjitlink.create(len(options), options)
    nvjitlink.add_data(link, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "kernel")
    nvjitlink.complete(link)
    nvjitlink.get_info_log(link, log := bytearray(nvjitlink.get_info_log_size(link)))
    nvjitlink.destroy(link)
    return log.decode()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if dtype == "float32" else pytest.mark.costly)
        for name in CASES
        for dtype in CASES[name].dtypes
    ],
)
def test_kernel_compiles_cleanly_and_equals_its_definition(name, dtype, launches):
    backend = rlcore_backends.choose("torch", None)
    for seed, size in enumerate((1, 17, 33) if name == "lattice" else (1, 17, 257, 1100, 1100)):
        CASES[name].compare(backend, seed, size, dtype, TOLERANCES)
    assert_compiled_cleanly(name, dtype, launches)


@pytest.mark.parametrize("topology", DURATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.costly
def test_the_lattice_of_every_topology(topology, dtype, launches):
    for switch in (0, 1):
        make = lattice_with(DURATIONS[topology], best=switch, ends_with_blank=1 - switch, flows=1)
        case = dataclasses.replace(CASES["lattice"], make=make)
        case.compare(rlcore_backends.choose("torch", None), switch, 17, dtype, TOLERANCES)
    assert_compiled_cleanly("lattice", dtype, launches)


def assert_compiled_cleanly(name, dtype, launches):
    assert launches
    for entry in {launch.name for launch in launches}:
        for major in (8, 9) if TIER == "full" or name == "gather_scores" else (9,):
            ptx = DRIVER.libraries[entry].get_asm_str(cc=(major, 0))
            report = assembler_report(
                ptx, 10 * major, DRIVER.libraries[entry]._max_registers or 128
            )
            assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
            doubles = set(re.findall(r"\s([a-z]+)[a-z0-9.]*\.f64", ptx))
            if dtype != "float64":
                assert doubles <= set(IN_FLOAT64.get(name, "").split())


@pytest.mark.parametrize("name", WITH_SLOPES)
def test_slopes_equal_the_definitions_gradient(name, launches):
    assert_slopes_agree(rlcore_backends.choose("torch", None), name, "float32")
    assert launches


@pytest.mark.parametrize(
    ("frames", "width", "durations", "best"),
    [
        (5, 1030, DURATIONS["RNN-T"], 0),
        (5, 1030, DURATIONS["RNN-T"], 1),
        (420, 400, DURATIONS["RNN-T"], 0),
        (420, 400, DURATIONS["RNA"], 0),
        (70, 50, ((1, 2, 64), (0,)), 0),  # the ring then has room for few threads
    ],
)
@pytest.mark.costly
def test_lattice_wider_than_any_block(frames, width, durations, best):
    rng = np.random.default_rng(0)
    arcs = [rng.normal(-1, 1, (len(x), frames * width)) for x in durations]
    inputs = *arcs, np.array([[0, width, frames, width - 1]])
    options = {"ends_with_blank": 1, "best": best, "flows": 1, **duration_options(*durations)}
    options |= {"max_frames": frames, "max_width": width}
    lattice = CASES["lattice"].primitive
    expected = rlcore_backends.HOST.run(lattice.portable, inputs, options)
    assert np.isfinite(expected[0]).all()
    assert_close(lattice(HostAsGpu(np), *inputs, **options), expected)


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_an_arc_that_overshoots_the_end_is_never_read(score):
    blank, label = np.zeros((2, 6 * 3)), np.zeros((2, 6 * 3))
    options = {"ends_with_blank": 1, "best": 0, "flows": 1, "max_frames": 6, "max_width": 3}
    options |= duration_options((1, 2), (1, 2))
    lattice, samples = CASES["lattice"].primitive, np.array([[0, 3, 6, 2]])
    expected = rlcore_backends.HOST.run(lattice.portable, (blank, label, samples), options)
    blank[1, -3:] = label[1, -3:] = score  # two frames on from the last one
    assert_close(lattice(HostAsGpu(np), blank, label, samples, **options), expected)


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].primitive.eager_only])
def test_jax_launches_every_kernel_but_plain_gathers(name, launches):
    CASES[name].compare(rlcore_backends.choose("jax", None), 0, 17, "float32", TOLERANCES)
    assert bool(launches) == (name != "take_rows")


def test_jax_loads_a_kernel_on_every_gpu_while_it_traces(launches):
    _driver._loaded.cache_clear()
    DRIVER.functions.clear()
    jax.jit(rlcore.losses.token_entropy).trace(jax.numpy.zeros((2, 3)))
    assert len({context for context, _ in DRIVER.functions.values()}) == 2
    assert not launches


class Misaligned(HostAsGpu):
    """Inputs start one entry after a multiple of sixteen bytes, as slices may."""

    def contiguous(self, arrays):
        return [np.append(x.flat[:1], x)[-x.size :].reshape(x.shape) for x in arrays]


@pytest.mark.parametrize(
    "name",
    [
        "gather_scores",
        "scatter_scores",
        "log_softmax_gradient",
        "logit_entropy",
        "token_gradient",
        "take_rows",
    ],
)
def test_arrays_need_not_be_aligned(name):
    for dtype in {"float32", "float16"} & set(CASES[name].dtypes):
        for seed, width in enumerate((4, 64, 64, 501)):
            CASES[name].compare(Misaligned(np), seed, width, dtype, TOLERANCES)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_row_is_standardized_by_several_blocks(seed, launches):
    CASES["standardize"].compare(HostAsGpu(np), seed, 5121 + 1000 * seed, "float32", TOLERANCES)
    assert len(launches) == 4


def test_threads_that_launch_at_once_keep_their_own_parameters():
    x = np.arange(4000, dtype=np.float32).reshape(1000, 1, 4) % 7
    be, log_softmax = HostAsGpu(np), CASES["log_softmax"].primitive
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: log_softmax(be, row)[0], x))
    assert_close(np.stack(results), scipy.special.log_softmax(x, axis=-1))


def test_cupy_launches_on_the_gpu_that_holds_its_arrays():
    run_python("""
        from driver import Driver
        driver = Driver()
        import test_cupy_devices
        test_cupy_devices.check(driver)
        assert {launch.device for launch in driver.launches} == {1}
    """)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    key, mutate = rlcore.random.key(0), rlcore.mutation.gaussian_mutate
    for std in (2.0**-7, 2.0**-21):
        noise = mutate(torch.zeros(len(values)), key, std=std, num_mutation_frac=0.999)
        assert_equal(
            mutate(values, key, std=std, num_mutation_frac=0.999), (values.float() + noise).to(half)
        )


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.parametrize("how", ["eager", "compile", "vmap"])
def test_transducer_passes_over_the_logits_in_two_kernels(name, how, launches):
    lib, x = Library(name), np.random.default_rng(0).normal(size=(2, 2, 7, 3, 11))
    rest = [[1, 2], [3, 4]], [7, 5], [2, 1]
    native = lib(rest)

    def loss(logits):
        return rlcore.losses.rnnt_loss(logits, *native, reduction="sum", from_logits=True)

    if how == "vmap":
        gradient = lib.transforms.vmap(lib.transforms.grad(loss))(lib(x))[1]
    else:
        function = lib.grad(loss) if how == "eager" else lib.compile(lib.transforms.grad(loss))
        gradient = function(lib(x[1]))
    assert_close(gradient, rlcore.losses.rnnt_loss_and_grad(x[1], *rest, from_logits=True)[1])
    each = [
        "gather_scores",
        "copy_arcs",
        "scores",
        "meet",
        "flows",
        "clear",
        "copy_arcs",
        "scatter_scores",
    ]
    once = ["padded_cells"] * (name == "torch" and how == "eager")
    assert sorted(kernel_names(launches)) == sorted(once + each * (2 if how == "vmap" else 1))


def test_compact_batch_reads_nothing_back(monkeypatch):
    x, rest = torch.zeros(3 * 3 + 2, 4), ([1, 2], [3, 2], [2, 0])
    monkeypatch.setattr(torch.Tensor, "__int__", lambda self: pytest.fail("read back"))
    costs = rlcore.losses.rnnt_loss(x, *rest, compact=True, from_logits=True)
    assert_close(costs, np.array([5.139712, 2 * np.log(4)]))


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_replay_on_a_gpu_draws_what_it_draws_on_the_host(name, launches):
    def batches(lib):
        buffer = rlcore.replay.PrioritizedReplayBuffer(300, backend=lib.name, rng=0)
        steps = np.arange(400.0)
        buffer.extend(*lib((steps[:, None], steps, steps, steps[:, None], steps < 0)))
        for _ in range(3):
            yield host(batch := buffer.sample(40))
            if lib.name != "numpy":
                names.append(kernel_names(launches))
            launches.clear()
            buffer.update_priorities(batch.ids, batch.reward)

    names = []
    assert_close(*(tuple(batches(Library(backend))) for backend in (name, "numpy")))
    eager = ["checked_priorities", "write", "draw", "take", "discounts"]
    assert names[-1] == (eager if name == "torch" else ["write", "draw"])


def test_kernels_are_loaded_from_the_disk_cache(monkeypatch):
    CASES["entropy"].compare(HostAsGpu(np), 0, 5, "float32", TOLERANCES)
    _driver._loaded.cache_clear()
    _cuda._calls.clear()
    monkeypatch.setattr("numba.cuda.dispatcher.compile_cuda", lambda *_, **__: pytest.fail("built"))
    CASES["entropy"].compare(HostAsGpu(np), 0, 5, "float32", TOLERANCES)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_kernel_that_does_not_compile_warns_once_and_yields(name, monkeypatch, launches):
    def _log_softmax(x, layout, out):
        x.no_such_attribute()

    monkeypatch.setattr(_rows, "_log_softmax", _log_softmax)
    backend = rlcore_backends.choose(name, None)
    with pytest.warns(RuntimeWarning, match="(?s)log_softmax failed.*no_such_attribute") as caught:  # noqa: PT031
        for size, dtype in ((3, "float32"), (4, "float32"), (4, "float64")):
            CASES["log_softmax"].compare(backend, 0, size, dtype, TOLERANCES)
    assert len(caught) == 1
    assert not launches


@pytest.fixture
def break_kernel(monkeypatch):
    """Have the compiler fail on every kernel whose function has this name."""

    def spoil(name):
        compiled = _driver._loaded
        _cuda._calls.clear()
        monkeypatch.setattr(
            _driver,
            "_loaded",
            lambda f, *key: "no NVVM" if f.__name__ == name else compiled(f, *key),
        )

    return spoil


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_describe_reports_kernels_only_if_one_compiles(name, break_kernel, launches):
    with rlcore.use_backend(name):
        assert rlcore.describe().endswith(", cuda kernels")
        break_kernel("_entropy")
        rlcore.distributions.Categorical(np.ones((2, 41)).tolist()).entropy()
        assert rlcore.describe().endswith(", cuda kernels, except for entropy: no NVVM")
        break_kernel("_threefry")
        assert rlcore.describe().endswith(", portable path, as no NVVM")


def test_the_check_command_fails_a_kernel_that_does_not_compile(break_kernel, monkeypatch, capsys):
    monkeypatch.setattr(command, "with_kernels", lambda: [rlcore_backends.choose("torch", None)])
    monkeypatch.setattr(command, "CASES", {x: CASES[x] for x in ("entropy", "log_softmax")})
    monkeypatch.setattr(command, "_SIZES", (17,))
    assert command.check()
    break_kernel("_entropy")
    assert not command.check()
    assert capsys.readouterr().out.endswith("1 of 2 kernels agree\n  entropy: no NVVM\n")


def test_a_compact_batch_without_its_kernel_sweeps_no_more_than_it_must(break_kernel, monkeypatch):
    scan, swept = _torch.TorchBackend.scan, []

    def spy(be, step, start, *arrays, **options):
        swept.append(arrays[0].shape)
        return scan(be, step, start, *arrays, **options)

    monkeypatch.setattr(_torch.TorchBackend, "scan", spy)
    break_kernel("_meet")
    batch = torch.zeros(8 * 5 * 3, 4), [1] * 16, [5] * 8, [2] * 8
    rlcore.losses.rnnt_loss(*batch, compact=True, from_logits=True)
    assert swept == [(5 + 2, 8, 3)]  # diagonals, samples and label positions


def test_where_jax_has_a_gpu_its_cpu_arrays_never_reach_a_cuda_kernel(monkeypatch, launches):
    monkeypatch.setattr(_jax.launch, "_platforms", lambda: {"cpu": "cpu", "cuda": "cuda"})
    monkeypatch.setattr(_jax.launch, "MAX_FUSED_ELEMENTS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    choose, traced = jax.lax.platform_dependent, []

    def spy(*arrays, **routes):
        traced.append(isinstance(arrays[0], jax.core.Tracer))  # or JAX would go by its default
        return choose(*arrays, **routes)

    monkeypatch.setattr(jax.lax, "platform_dependent", spy)
    CASES["entropy"].compare(rlcore_backends.choose("jax", "cpu"), 0, 17, "float32", TOLERANCES)
    assert traced == [True]
    assert not launches


def test_loading_the_kernels_warns_of_nothing_and_leaves_numpy_as_it_was():
    code = """
        import numpy, rlcore_kernels
        before = hasattr(numpy, "row_stack")
        assert rlcore_kernels.unavailable("cuda") is None
        assert hasattr(numpy, "row_stack") == before
    """
    assert not run_python(code, PYTHONWARNINGS="error").stderr


def test_without_numba_cuda_the_report_gives_the_install_command():
    process = run_python("""
        import sys
        sys.modules["numba_cuda"] = None
        import rlcore, rlcore_backends, rlcore_kernels
        type(rlcore_backends.HOST).platform = "cuda"
        print(rlcore.random.uniform(rlcore.random.key(0)), rlcore.describe())
    """)
    assert process.stdout.startswith("0.947667 numpy, portable path, as numba-cuda is not")
    assert 'pip install "numba-cuda[cu13]"' in process.stdout
    assert not process.stderr


def test_names_that_only_a_gpu_would_reach_exist():
    def source(name):
        return (ROOT / "backends" / "rlcore_backends" / name).read_text("utf-8")

    roots = {"cupy": cupy, "torch": torch, "jax": jax}
    adapters = source("_cupy.py") + source("_torch/adapter.py") + source("_jax/cuda.py")
    names = set(re.findall(r"\b(?:cupy|torch\.cuda|jax)(?:\.\w+)+", adapters))
    assert {"cupy.cuda.get_current_stream", "torch.cuda.is_current_stream_capturing"} <= names
    for name in names:
        eval(name, roots)
    assert not _torch.private.NAMES.missing
    assert cupyx.scipy.special.erf
    assert all(hasattr(cupy.ndarray, name) for name in ("data", "device", "take", "astype"))
    assert hasattr(cupy.cuda.MemoryPointer, "ptr")
    assert cupy.cuda.Stream.null.ptr == 0

    library = "".join(path.read_text("utf-8") for path in ROOT.glob("rlcore/**/*.py"))
    used = set(re.findall(r"\bxp\.(\w+)", library + source("_base.py")))
    assert {name for name in used if not hasattr(array_api_compat.cupy, name)} <= {
        "__array_namespace_info__"
    }
    assert rlcore_backends.choose("cupy", "cuda:1").device == 1
    assert rlcore_kernels.unavailable("cuda") is None


def test_a_moved_name_of_numba_cuda_is_named_and_not_silently_created():
    version = importlib.metadata.version("numba-cuda")
    with pytest.raises(RuntimeError, match=f"_codelibrary, which numba-cuda {version} does not"):
        private.machine_code(SimpleNamespace())
