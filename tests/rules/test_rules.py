"""The rules that every public function keeps, applied to each row of the table."""

import concurrent.futures
import re

import array_api_strict
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcore
from support import (
    Library,
    WithoutFloat64,
    assert_close,
    assert_equal,
    dtype_name,
    host,
    tree_leaves,
)
from table import ROWS, pruning, transducers
from tolerances import TOLERANCES

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
with_floats = pytest.mark.parametrize(
    "row", [r for r in ROWS if not r.name.startswith("random")], ids=lambda row: row.name
)
BROADCASTING = [
    row
    for row in ROWS
    if row.name.startswith(("losses", "returns", "distributions"))
    and row.batch_axis is not None
    and row not in (*transducers.ROWS, *pruning.ROWS)
]
TAKE_TREES = "evolution", "trees", "losses.clip_gradient"  # where a list is a tree, not an array
# These hold state or take no arrays, and have files of their own.
ELSEWHERE = {"random.Generator", "mutation.skip_normalization", "trees.map"}
ELSEWHERE |= {
    "distributions.Discrete",
    "distributions.Distribution",
    "evolution.CMAESState",
    "evolution.DiagonalState",
    "evolution.OpenESState",
    "evolution.Strategy",
    "losses.TDT",
    "losses.MultiBlank",
}


def lead(arguments):
    return next(iter(arguments))


def naming(argument):
    """A trailing underscore marks a second array that goes by the same public name."""
    return re.escape(argument.rstrip("_"))


@pytest.mark.quick
def test_table_has_every_public_function():
    """But for the decoders, whose loops read values. `tests/decoding/` holds them to the rules."""
    modules = ("random", "distributions", "returns", "losses", "mutation", "evolution", "trees")
    public = {f"{m}.{name}" for m in modules for name in getattr(rlcore, m).__all__}
    assert {row.public for row in ROWS} == public - ELSEWHERE | {"replay.sequence_errors"}


@every_row
@given(seed=st.integers(0, 2**32), scale=st.sampled_from([0.125, 1.0, 8.0]))
@pytest.mark.every_case
def test_agrees_with_its_oracle(lib, row, seed, scale):
    arguments = row.arguments(seed, scale=scale)
    results = row(lib(arguments))
    expected = row.expected(arguments if row.oracle else Library("numpy")(arguments))
    assert_close(results, expected, TOLERANCES["float32"] * max(1, scale))


@every_row
@pytest.mark.only(kernels=True)
def test_arrays_decide_the_backend(lib, row):
    arguments = lib(row.arguments())
    with rlcore.use_backend("torch" if lib.name == "numpy" else "numpy"):
        assert all(map(lib.owns, tree_leaves(row(arguments))))


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.name.startswith(("losses", "returns"))], ids=lambda row: row.name
)
@pytest.mark.only(kernels=True)
def test_lists_go_to_the_current_backend(lib, row):
    arguments = row.arguments()
    results = row({name: x.tolist() for name, x in arguments.items()})
    assert all(map(lib.owns, results))
    assert "float64" not in map(dtype_name, results)
    assert_close(results, row.expected(arguments))


@every_row
@pytest.mark.only("torch", "jax", "strict", kernels=True)
def test_host_data_is_moved_and_never_widens(lib, row):
    arguments = row.arguments()
    natives = lib(arguments)
    second_host = {
        name: natives[name] for name in ("logits_", "members_", "q_atoms_t") if name in natives
    }
    results, expected = (
        row({**arguments, lead(arguments): natives[lead(arguments)], **second_host}),
        row(natives),
    )
    assert all(map(lib.owns, results))
    assert list(map(dtype_name, results)) == list(map(dtype_name, expected))
    assert_close(results, expected)


@pytest.mark.parametrize(
    "row", [r for r in ROWS if len(r.arguments()) > 1], ids=lambda row: row.name
)
def test_two_libraries_or_devices_raise(row):
    arguments = row.arguments()
    tensors, first = Library("torch")(arguments), lead(arguments)
    with pytest.raises(TypeError, match="one library"):
        row({**tensors, first: Library("jax")(arguments[first])})
    with pytest.raises(ValueError, match="one device"):
        row({**tensors, first: tensors[first].to("meta")})


@every_row
def test_stays_on_its_device_and_reads_nothing_back(row):
    arguments = row.arguments()
    device = array_api_strict.Device("device1")
    moved = {
        k: array_api_strict.asarray(x, device=device)
        for k, x in Library("strict")(arguments).items()
    }
    assert {x.device for x in row(moved)} == {device}
    shells = {name: x.to("meta") for name, x in Library("torch")(arguments).items()}
    for kernels in (True, False):  # on this device, a kernel hides its primitive's definition
        with rlcore.use_kernels(kernels):
            assert {x.device for x in row(shells)} == {torch.device("meta")}


@with_floats
@pytest.mark.costly
def test_float64_stays_float64(lib, row):
    arguments = row.arguments()
    with lib.with_float64():
        results = row(lib(arguments, "float64"))
    assert {dtype_name(x) for x in results} <= {"float64", "int64", "bool"}
    assert_close(results, row.expected(arguments), None if row.oracle else TOLERANCES["float32"])


@with_floats
@pytest.mark.only("numpy", "torch", "jax")
def test_half_precision_is_computed_in_float32(lib, row):
    arguments = row.arguments()
    full = row(lib(arguments))
    assert {dtype_name(x) for x in full} <= {
        "float32",
        "int32" if lib.name == "jax" else "int64",
        "bool",
    }
    for half in lib.halves[-1:] if lib.name == "jax" else lib.halves:
        for i, (result, expected) in enumerate(zip(row(lib(arguments, half)), full, strict=True)):
            follows = i in row.follows and dtype_name(expected) == "float32"
            assert dtype_name(result) == (half if follows else dtype_name(expected))
            assert_close(result, expected)


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.batch_axis is not None], ids=lambda row: row.name
)
@pytest.mark.only("numpy", "torch", "strict")
def test_further_batch_axes_need_no_vmap(lib, row):
    def fold(x):
        return (
            x.reshape(*x.shape[: row.batch_axis], 2, 3, *x.shape[row.batch_axis + 1 :])
            if x.ndim
            else x
        )

    arguments = row.arguments(batch=6)
    folded = {name: x if name in row.shared else fold(x) for name, x in arguments.items()}
    assert_close(row(lib(folded)), tuple(map(fold, host(row(lib(arguments))))))


@pytest.mark.parametrize("row", BROADCASTING, ids=lambda row: row.name)
def test_a_batch_axis_of_one_is_as_if_repeated(lib, row):
    arguments = row.arguments()
    for name in list(arguments)[1:]:
        if name not in row.shared and (x := arguments[name]).ndim > row.batch_axis:
            one = x.take([1], row.batch_axis)
            given, repeated = (arguments | {name: y} for y in (one, np.broadcast_to(one, x.shape)))
            assert_close(row(lib(given)), row(lib(repeated)))


@every_row
@pytest.mark.only("numpy", "torch", kernels=True)
def test_a_stray_axis_is_refused_by_name(lib, row):
    arguments = row.arguments()
    for name in list(arguments)[1:]:
        if (row.public, name) == ("losses.grpo_loss", "advantages") and arguments[name].ndim == 1:
            continue  # (B, 1) is one advantage for all tokens
        with pytest.raises(
            (ValueError, TypeError), match="other" if name == "logits_" else naming(name)
        ):
            row(
                lib(
                    {
                        **arguments,
                        name: arguments[name][..., None] if name != "index" else np.zeros((1, 1)),
                    }
                )
            )


@every_row
def test_text_is_refused_by_name(row):
    arguments = row.arguments()
    for name in arguments:
        with pytest.raises(TypeError, match=naming(name)):
            row({**arguments, name: "text"})


@every_row
@pytest.mark.only("numpy", "torch")
def test_any_strides_and_integer_types_serve_and_inputs_survive(lib, row):
    def awkward(name, x):
        if x.dtype == bool and name != "terminated":
            x = x.astype(np.float32 if name == "truncated" else np.int8)
        elif x.dtype == np.int64:
            x = x.astype(np.uint8 if "lengths" in name else np.int16)
        return lib(np.stack([x, x], axis=-1))[..., 0]

    arguments = row.arguments()
    strided = {name: awkward(name, x) for name, x in arguments.items()}
    assert_close(row(strided), row(lib(arguments)))
    assert_equal(strided, lib(arguments))


def spoil(row, name):
    arguments = row.arguments()
    arguments[name] = arguments[name].copy()
    arguments[name].flat[0] = row.bad[name]
    return arguments


with_bad_values = pytest.mark.parametrize(
    ("row", "name"), [pytest.param(r, name, id=f"{r.name}-{name}") for r in ROWS for name in r.bad]
)


@with_bad_values
@pytest.mark.only(kernels=True)
@pytest.mark.on_host
def test_a_known_bad_value_raises(lib, row, name):
    with pytest.raises(ValueError, match=f"{name} must"):
        row(lib(spoil(row, name)))


@with_bad_values
@pytest.mark.only("torch")
def test_an_unknown_bad_value_gives_nan_and_spares_other_rows(lib, row, name):
    """Under vmap nothing is known. The second member is good."""
    good, spoilt = row.arguments(), spoil(row, name)
    results = host(torch.vmap(row)(lib({k: np.stack([spoilt[k], good[k]]) for k in good})))
    expected = host(row(lib(good)))
    assert any(np.isnan(x[0]).any() for x in results)
    assert_close(tuple(x[1] for x in results), expected)
    if name not in row.shared and row.batch_axis != 1 and expected[0].ndim:
        assert_close(tuple(x[0, 1:] for x in results), tuple(x[1:] for x in expected))


@every_row
@pytest.mark.only("numpy", "torch", kernels=True)
@pytest.mark.on_host
def test_threads_may_call_at_once(lib, row):
    batches = [lib(row.arguments(seed)) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_equal(tuple(pool.map(row, batches)), tuple(map(row, batches)))


@every_row
@pytest.mark.only("numpy", "torch", "jax")
def test_the_other_byte_order_gives_the_same(lib, row):
    """Such arrays come from HDF5, FITS and network data. Beside a framework they are host data."""
    arguments = Library("numpy")(row.arguments())
    swapped = {name: x.astype(x.dtype.newbyteorder()) for name, x in arguments.items()}
    if lib.name != "numpy":
        own = {lead(arguments): lib(arguments[lead(arguments)])}
        arguments, swapped = arguments | own, swapped | own
    results, expected = row(swapped), row(arguments)
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_equal(results, expected)


@every_row
def test_a_masked_array_is_refused_unless_it_hides_nothing(row):
    arguments = row.arguments()
    for name, x in arguments.items():
        first_entry = np.arange(x.size).reshape(x.shape) == 0
        with pytest.raises(TypeError, match="mask="):
            row({**arguments, name: np.ma.array(x, mask=first_entry)})
        assert_equal(row({**arguments, name: np.ma.array(x)}), row(arguments))


@pytest.mark.parametrize(
    "row",
    [r for r in ROWS if r.variables and not r.name.startswith(TAKE_TREES)],
    ids=lambda row: row.name,
)
def test_a_list_of_tensors_that_need_gradients_is_refused_by_name(row):
    arguments = Library("torch")(row.arguments())
    for name in row.variables:
        if arguments[name].ndim:
            pieces = list(arguments[name].clone().requires_grad_())
            with pytest.raises(TypeError, match=f"(?s){naming(name)}.*torch.stack"):
                row({**arguments, name: pieces})


@pytest.mark.parametrize(
    "row", [r for r in ROWS if len(r.arguments()) > 1], ids=lambda row: row.name
)
def test_host_data_brings_no_float64_to_a_device(row):
    on_host = {k: x.astype(float) if x.dtype == bool else x for k, x in row.arguments().items()}
    shell = Library("torch")(on_host[lead(on_host)]).to("meta")
    with WithoutFloat64():
        assert row({**on_host, lead(on_host): shell})[0].is_meta
