import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore import losses
from support import assert_close, assert_equal, host
from table.pruning import occupancy, pruned_arcs, simple_arcs
from table.transducers import lattice_cost

topologies = pytest.mark.parametrize("topology", ["rnnt", "rna"])
N, T, U, V = 4, 5, 5, 4


def random_batch(seed, pace=U):
    """Return both sides' logits and the targets, with at most `pace` labels to a frame."""
    rng = np.random.default_rng(seed)
    am, lm = (rng.normal(0, 2, (N, n, V)).astype("f").astype(float) for n in (T, U))
    frames, labels = rng.integers(1, T + 1, N), rng.integers(V - 1, size=(N, U - 1))
    lengths = np.minimum(rng.integers(U, size=N), pace * frames)
    for n in range(N):
        am[n, frames[n] :] = lm[n, lengths[n] + 1 :] = np.nan
        labels[n, lengths[n] :] = -1
    return am, lm, labels, frames, lengths


def delayed(arcs, frames, penalty):
    return arcs[0], arcs[1] + penalty * ((frames - 1) / 2 - np.arange(T))[:, None]


@topologies
@given(seed=st.integers(0, 2**32), scales=st.sampled_from([(0.0, 0.0), (0.25, 0.1), (0.0, 1.0)]))
def test_simple_loss_and_occupancy_agree_with_path_enumeration(lib, topology, seed, scales):
    batch, costs, shares = random_batch(seed), [], []
    for am, lm, labels, frames, length in zip(*batch, strict=True):
        arcs = delayed(simple_arcs(am, lm, labels, length, *scales, blank=-1), frames, 0.3)
        costs.append(lattice_cost(*arcs, frames, length, topology))
        shares.append(occupancy(arcs, frames, length, topology, (T, U)))
    options = dict(zip(("lm_only_scale", "am_only_scale"), scales, strict=True))
    results = losses.simple_transducer_loss(
        *lib(batch), topology=topology, blank=-1, delay_penalty=0.3, **options
    )
    assert_close(results, (np.array(costs), np.array(shares)))


@topologies
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
@given(seed=st.integers(0, 2**32), width=st.sampled_from([2, 3]))
def test_any_occupancy_gives_a_band_with_a_path(lib, topology, seed, width):
    width -= topology == "rna"
    _, _, labels, *sizes = random_batch(seed, pace=width - 1 if topology == "rnnt" else 1)
    rng = np.random.default_rng(seed)
    noise, logits = rng.random((N, T, U)) ** 8, rng.normal(size=(N, T, width, V)).astype("f")
    band = losses.transducer_band(*lib((noise, *sizes)), width, topology=topology)
    expected = [
        lattice_cost(*delayed(pruned_arcs(x, b, y, length, -1), t, 0.3), t, length, topology)
        for x, b, y, t, length in zip(logits, host(band), labels, *sizes, strict=True)
    ]
    assert np.isfinite(expected).all()
    costs = losses.pruned_transducer_loss(
        lib(logits), band, *lib((labels, *sizes)), topology=topology, blank=-1, delay_penalty=0.3
    )
    assert_close(costs, np.array(expected))


@topologies
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_band_follows_a_confident_model_and_then_loses_nothing(lib, topology):
    times, frames = np.array([2, 3, 4, 5, 6, 7, 20, 37]), 40
    am, lm, labels = np.zeros((1, frames, 9)), np.full((1, 9, 9), -30.0), np.arange(1, 9)[None]
    am[..., 0], am[0, times, labels[0]], lm[0, :, 0], lm[0, range(8), labels[0]] = 15, 30, 0, 0
    am, lm, *rest = lib((am, lm, labels, [frames], [8]))
    exact, shares = losses.simple_transducer_loss(am, lm, *rest, topology=topology)
    band = losses.transducer_band(shares, *rest[1:], 3, topology=topology)
    a, b = losses.gather_band(am, lm, band)
    assert_close(losses.pruned_transducer_loss(a + b, band, *rest, topology=topology), exact)
    assert_equal(band[0, 10:18, 1], np.full(8, 6))  # centred on a path that stays at 6


@topologies
@pytest.mark.only("torch", "jax")
def test_a_band_as_wide_as_the_labels_gives_the_exact_loss_and_gradient(lib, topology):
    am, lm, *rest = lib(random_batch(1, pace=1))
    options = {"blank": -1, "reduction": "mean", "fastemit_lambda": 0.1, "average_frames": True}

    def plain(x):
        function = getattr(losses, f"{topology}_loss")
        return function(x[:, :, None] + lm[:, None], *rest, from_logits=True, **options)

    def simple(x):
        return losses.simple_transducer_loss(x, lm, *rest, topology=topology, **options)

    def pruned(x):
        band = losses.transducer_band(simple(x)[1], *rest[1:], U + 3, topology=topology)
        a, b = losses.gather_band(x, lm, band)
        return losses.pruned_transducer_loss(a + b, band, *rest, topology=topology, **options)

    expected = plain(am), lib.grad(plain)(am)
    for function in (lambda x: simple(x)[0], pruned):
        both = lambda x, f=function: (f(x), lib.grad(f)(x))  # noqa: E731
        assert_close((jax.jit(both) if lib.name == "jax" else both)(am), expected)


@pytest.mark.only(kernels=True)
def test_a_batch_of_empty_transcripts(lib):
    am, lm, *rest = lib(
        (np.zeros((2, 3, 4)), np.zeros((2, 1, 4)), np.ones((2, 0), int), [3, 1], [0, 0])
    )
    costs, shares = losses.simple_transducer_loss(am, lm, *rest, lm_only_scale=0.25)
    band = losses.transducer_band(shares, *rest[1:], 5)
    a, b = losses.gather_band(am, lm, band)
    expected = np.log(4) * np.array([3, 1])
    assert_close((costs, losses.pruned_transducer_loss(a + b, band, *rest)), (expected, expected))


@pytest.mark.only("torch", "jax", kernels=True)
def test_sides_that_disagree_beyond_float32_give_a_finite_loss_and_gradient(lib):
    am, lm = lib(([[[300.0, 0, 0]] * 2], [[[0.0, 0, 300]] * 2]))

    def loss(x):
        return losses.simple_transducer_loss(x, lm, [[1]], [2], [1], am_only_scale=0.1)[0]

    assert np.isfinite(host(loss(am))).all()
    assert np.isfinite(host(lib.grad(loss)(am))).all()


@pytest.mark.parametrize(("topology", "width"), [("rnnt", 4), ("constrained", 2), ("rna", 1)])
def test_a_band_is_widened_until_every_sample_has_a_path(lib, topology, width):
    occupancy, sizes = lib(np.ones((2, 3, 6))), ([3, 2], [2, 5])
    for lengths in (sizes, lib(sizes)):
        band = losses.transducer_band(occupancy, *lengths, 1, topology=topology)
        assert tuple(band.shape) == (2, 3, width)
    assert losses.transducer_band(occupancy, *lengths, 5, topology=topology).shape[2] == 5


def test_under_jit_only_constant_lengths_can_widen_a_band():
    occupancy, sizes = np.ones((2, 3, 6), "f"), (np.array([3, 2]), np.array([2, 5]))
    assert jax.jit(lambda x: losses.transducer_band(x, *sizes, 3))(occupancy).shape[2] == 4
    traced = jax.jit(losses.transducer_band, static_argnums=3)
    assert [traced(occupancy, *sizes, width).shape[2] for width in (1, 3)] == [1, 3]


def test_a_band_too_narrow_names_the_width_needed():
    sizes, message = ([3, 2], [2, 5]), "at least 4 for the 5 labels in 2 frames of sample 1, got 3"
    arrays = np.zeros((2, 3, 3, 4)), np.tile(np.arange(3), (2, 3, 1)), np.ones((2, 5), int), *sizes
    with pytest.raises(ValueError, match=message):
        losses.pruned_transducer_loss(*arrays)
    costs = jax.jit(losses.pruned_transducer_loss)(*map(np.asarray, arrays))
    assert_close(costs, np.array([5.139712, np.nan]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"lm_only_scale": 0.7, "am_only_scale": 0.4},
            r"lm_only_scale \+ am_only_scale must be in",
        ),
        ({"am_only_scale": -0.1}, "am_only_scale must be in"),
        ({"predictor_logits": np.zeros((1, 2, 5))}, "predictor_logits must have a shape that ends"),
        (
            {"predictor_logits": np.zeros((2, 2, 3))},
            r"predictor_logits must have shape \(1, 2, 3\)",
        ),
        ({"topology": "ctc"}, "topology must be one of"),
    ],
)
def test_errors(options, message):
    logits = dict.fromkeys(("encoder_logits", "predictor_logits"), np.zeros((1, 2, 3)))
    with pytest.raises(ValueError, match=message):
        losses.simple_transducer_loss(
            **logits | options, labels=[[1]], frames_lengths=[2], labels_lengths=[1]
        )


def confident_sides():
    """Logits of deviation 5, whose products of probabilities underflow in float16."""
    rng = np.random.default_rng(0)
    sides = 5 * rng.normal(size=(2, 20, 50)), 5 * rng.normal(size=(2, 7, 50))
    return *sides, rng.integers(1, 50, (2, 6)), [20, 15], [6, 4]


@pytest.mark.only("torch")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["backward", "func", "compile"])
@pytest.mark.costly
def test_the_gradient_of_the_simple_loss_ignores_autocast(lib, half, how):
    am, *rest = lib(confident_sides())

    def loss(x):
        return losses.simple_transducer_loss(x, *rest, reduction="sum")[0]

    expected = lib.grad(loss)(am)
    gradient = torch.func.grad(loss) if how == "func" else lib.grad(loss)
    with torch.autocast(lib.device or "cpu", half):
        assert_close((lib.grad(lib.compile(loss)) if how == "compile" else gradient)(am), expected)


@pytest.mark.only("torch", "jax", kernels=True)
def test_the_products_of_the_simple_loss_cannot_be_lowered_to_tf32(lib):
    """No CPU has TF32, so this reads what the forward and the backward pass ask of the device."""
    am, *rest = lib(confident_sides())
    gradient = lib.grad(lambda x: losses.simple_transducer_loss(x, *rest)[0])
    if lib.name == "jax":
        with jax.default_matmul_precision("tensorfloat32"):
            program = jax.jit(gradient).lower(am).as_text()
        products = ["HIGHEST" in line for line in program.splitlines() if "dot_general" in line]
    else:
        products = []

        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                if operator is torch.ops.aten.bmm.default:
                    products.append(args[0].dtype == torch.float64)
                return operator(*args, **(kwargs or {}))

        with Watching():
            gradient(am)
    assert len(products) >= 2
    assert all(products)


def test_a_certain_transcript_never_costs_less_than_nothing(lib):
    rng = np.random.default_rng(0)
    am, lm = rng.normal(size=(200, 3, V)), rng.normal(size=(200, 1, V))
    am[..., 0] += 18
    targets = np.zeros((200, 0), int), np.full(200, 3), np.zeros(200, int)
    assert host(losses.simple_transducer_loss(*lib((am, lm, *targets)))[0]).min() == 0
