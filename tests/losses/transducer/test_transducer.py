import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import rlcore
from rlcore import losses
from rlcore.compat import torchaudio
from support import assert_close, assert_equal, dtype_name, host
from table.transducers import arc_scores, path_scores, reference

topologies = pytest.mark.parametrize("topology", ["rnnt", "rna"])
differentiable = pytest.mark.only("torch", "jax")
N, T, U, V = 4, 5, 4, 3


def loss(topology, suffix=""):
    return getattr(losses, f"{topology}_loss{suffix}")


def random_batch(seed, blank=0, from_logits=True):
    """Lengths from the least to the most, some impossible arcs, and rubbish in the padding."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 2, (N, T, U, V))
    x[(rng.random(x.shape) < 0.05) & (np.arange(V) < 2)] = -np.inf
    x = (x if from_logits else scipy.special.log_softmax(x, axis=-1)).astype("f").astype(float)
    frames, lengths = rng.integers(1, T + 1, N), rng.integers(0, U, N)
    labels = (blank + rng.integers(1, V, (N, U - 1))) % V
    for n in range(N):
        x[n, frames[n] :] = x[n, :, lengths[n] + 1 :] = np.nan
        labels[n, lengths[n] :] = -1
    return x, labels, frames, lengths


def expected(batch, topology, **options):
    results = [reference(*sample, topology, **options) for sample in zip(*batch, strict=True)]
    return tuple(map(np.array, zip(*results, strict=True)))


def compacted(x, labels, frames, lengths):
    cells = (np.arange(T)[:, None] < frames[:, None, None]) & (
        np.arange(U) <= lengths[:, None, None]
    )
    return x[cells], labels[np.arange(U - 1) < lengths[:, None]], frames, lengths


@topologies
@pytest.mark.parametrize(("from_logits", "blank"), [(True, 0), (False, -1)])
@given(
    seed=st.integers(0, 2**32),
    fastemit=st.sampled_from([0.0, 0.5]),
    delay=st.sampled_from([0.3, -1.0]),
)
def test_agrees_with_path_enumeration(lib, topology, from_logits, blank, seed, fastemit, delay):
    batch = random_batch(seed, blank, from_logits)
    costs, gradient = expected(
        batch, topology, from_logits=from_logits, blank=blank, fastemit=fastemit, delay=delay
    )
    options = {
        "blank": blank,
        "from_logits": from_logits,
        "fastemit_lambda": fastemit,
        "delay_penalty": delay,
    }
    x, *rest = lib(batch)
    result = loss(topology, "_and_grad")(x, *rest, **options)
    assert_close(result, (costs, gradient))
    assert not host(result[1])[np.isnan(batch[0])].any()
    assert_close(loss(topology)(x, *rest, gather=True, **options), costs)
    if lib.differentiates:
        weights = np.arange(1.0, N + 1)
        actual = lib.grad(lambda x: loss(topology)(x, *rest, **options) * lib(weights))(x)
        assert_close(actual, gradient * weights[:, None, None, None])


@topologies
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.costly
def test_compact_equals_padded(lib, topology, seed):
    batch, options = (
        random_batch(seed),
        {"from_logits": True, "compact": True, "delay_penalty": 0.2, "average_frames": True},
    )
    costs, gradient = expected(batch, topology, delay=0.2)
    costs, gradient = (
        costs / batch[2],
        compacted(gradient / batch[2][:, None, None, None], *batch[1:])[0],
    )
    arrays = lib(compacted(*batch))
    assert_close(loss(topology, "_and_grad")(*arrays, **options), (costs, gradient))
    if lib.differentiates:
        function = loss(topology)
        compiled = lib.compile(lambda *arrays: function(*arrays, **options))
        assert_close(lib.grad(lambda x: compiled(x, *arrays[1:]))(arrays[0]), gradient)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_reductions_and_samples_without_a_path(lib, reduction):
    batch = random_batch(4)
    costs, gradient = expected(batch, "rna")
    assert 0 < np.isinf(costs).sum() < N
    weights = 1 / batch[2] / (N if reduction == "mean" else 1)
    costs = np.where(np.isinf(costs), 0, costs) * weights
    result = losses.rna_loss_and_grad(
        *lib(batch), True, reduction, from_logits=True, zero_infinity=True
    )
    assert_close(
        result,
        (costs if reduction == "none" else costs.sum(), gradient * weights[:, None, None, None]),
    )


@pytest.mark.parametrize(
    ("frames", "length", "vocabulary"),
    [(3, 2, 4), (3, 0, 4), (2, 3, 4), (1, 0, 1), (40, 1100, 2), (300, 37, 20)],
)
def test_uniform_logits_count_the_paths(lib, frames, length, vocabulary):
    batch = lib(
        (
            np.zeros((1, frames + 2, length + 1, vocabulary)),
            np.ones((1, length), int),
            [frames],
            [length],
        )
    )
    arcs_and_paths = {
        "rnnt": (frames + length, math.comb(frames + length - 1, length)),
        "rna": (frames, math.comb(frames, length)),
    }
    for topology, (arcs, paths) in arcs_and_paths.items():
        cost = arcs * math.log(vocabulary) - math.log(paths) if paths else np.inf
        assert_close(loss(topology)(*batch, from_logits=True), np.array([cost]))


def test_fastemit_scales_label_arcs_only(lib):
    cost, gradient = losses.rnnt_loss_and_grad(
        lib(np.log(np.full((1, 2, 2, 2), 0.5))), [[1]], [2], [1], fastemit_lambda=0.5
    )
    assert_close(cost, np.array([1.386294]))
    assert_close(gradient, -np.array([[[[0.5, 0.75], [0.5, 0]], [[0, 0.75], [1, 0]]]]))


def test_a_confident_model_costs_nearly_nothing_and_never_less(lib):
    logits = np.zeros((1, 30, 2, 3))
    logits[..., 0], logits[0, 7, 0] = 40, [0, 40, 0]
    cost, gradient = host(
        losses.rnnt_loss_and_grad(lib(logits), [[1]], [30], [1], from_logits=True)
    )
    assert 0 <= cost[0] < 1e-6
    assert np.abs(gradient).max() < 1e-6


def test_an_empty_batch(lib):
    batch = lib((np.zeros((0, 2, 2, 3)), np.zeros((0, 1), int), np.zeros(0, int), np.zeros(0, int)))
    assert_close(losses.rnnt_loss_and_grad(*batch, reduction="mean"), (0.0, np.zeros((0, 2, 2, 3))))


def float64_gradient(logits, labels):
    """The textbook alpha and beta of one RNN-T sample, a frame at a time."""
    log_probs = scipy.special.log_softmax(logits.astype(float), axis=-1)
    stay, move = arc_scores(log_probs, labels, len(labels))
    totals = np.pad(move.cumsum(axis=1), ((0, 0), (1, 0)))
    alpha, beta = np.empty_like(stay), np.full((len(stay) + 1, stay.shape[1]), -np.inf)
    entering, beta[-1, -1] = np.where(np.arange(stay.shape[1]) == 0, 0, -np.inf), 0
    for t in range(len(stay)):
        alpha[t] = totals[t] + np.logaddexp.accumulate(entering - totals[t])
        entering = alpha[t] + stay[t]
    for t in reversed(range(len(stay))):
        beta[t] = (
            np.logaddexp.accumulate((stay[t] + beta[t + 1] + totals[t])[::-1])[::-1] - totals[t]
        )
    gradient = np.exp(log_probs + (alpha + beta[:-1] - beta[0, 0])[..., None])
    gradient[..., 0] -= np.exp(alpha + stay + beta[1:] - beta[0, 0])
    gradient[:, np.arange(len(labels)), labels] -= np.exp(
        alpha[:, :-1] + move + beta[:-1, 1:] - beta[0, 0]
    )
    return -beta[0, 0], gradient


def stated_error(kernels):
    """Return the bound that the manual gives."""
    page = (Path(__file__).parents[3] / "docs" / "transducers.md").read_text("utf-8")
    bounds = re.search(r"below (\S+) with kernels and (\S+) on the portable path", page)
    return float(bounds[1 if kernels else 2])


@pytest.mark.only("numpy")
@pytest.mark.at_scale
def test_accuracy_on_a_long_utterance(lib):
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.standard_normal((1, 1500, 301, 50), np.float32),
        rng.integers(1, 50, (1, 300)),
    )
    batch = lib((logits, labels, [1500], [300]))
    cost, gradient = host(losses.rnnt_loss_and_grad(*batch, from_logits=True))
    exact_cost, exact_gradient = float64_gradient(logits[0], labels[0])
    assert cost[0] == pytest.approx(exact_cost, rel=1e-6)
    print(f"largest error of the gradient: {np.abs(gradient[0] - exact_gradient).max():.1e}")
    assert np.abs(gradient[0] - exact_gradient).max() < stated_error(lib.kernels)


@topologies
@given(seed=st.integers(0, 2**32))
def test_alignment_is_the_best_path(lib, topology, seed):
    batch = random_batch(seed, from_logits=False)
    found = host(losses.transducer_align(*lib(batch), topology=topology))
    for x, labels, frames, length, times in zip(*batch, found, strict=True):
        arcs, scores = path_scores(*arc_scores(x, labels, length), frames, length, topology)
        best = [t for t, _ in arcs[scores.argmax()][0]] if np.isfinite(scores).any() else []
        assert times.tolist() == best + [-1] * (U - 1 - len(best))


def test_ties_align_as_early_as_possible(lib):
    batch = lib((np.zeros((1, 4, 3, 3)), [[1, 2]], [4], [2]))
    assert_equal(losses.transducer_align(*batch, from_logits=True), np.array([[0, 0]]))
    assert_equal(
        losses.transducer_align(*batch, topology="rna", from_logits=True), np.array([[0, 1]])
    )


@topologies
def test_lattice_of_gathered_scores_is_the_loss(lib, topology):
    x, labels, frames, lengths = batch = random_batch(1, from_logits=False)
    picked = np.take_along_axis(x, np.pad(labels, ((0, 0), (0, 1)))[:, None, :, None], axis=-1)[
        ..., 0
    ]
    costs = losses.transducer_lattice(
        *lib((x[..., 0], picked, frames, lengths)), topology=topology, delay_penalty=0.4
    )
    assert_close(costs, expected(batch, topology, from_logits=False, delay=0.4)[0])


@differentiable
def test_torchaudio_defaults_and_clamp(lib):
    batch = random_batch(2, blank=-1)
    costs, gradient = expected(batch, "rnnt", blank=-1)
    x, *rest = lib(batch)
    assert_close(torchaudio.rnnt_loss(x, *rest, reduction="none"), costs)
    assert_close(lib.grad(lambda x: torchaudio.rnnt_loss(x, *rest))(x), gradient / N)
    assert_close(
        lib.grad(lambda x: torchaudio.rnnt_loss(x, *rest, clamp=0.1))(x),
        gradient.clip(-0.1, 0.1) / N,
    )
    half = lib(batch[0], "bfloat16")
    assert (
        dtype_name(lib.grad(lambda x: torchaudio.rnnt_loss(x, *rest, clamp=0.1))(half))
        == "bfloat16"
    )
    assert_close(torchaudio.rnnt_loss(lib(np.zeros((1, 2, 2, 2))), [[0]], [2], [1]), math.log(4))


@differentiable
def test_no_gradient_work_without_a_gradient(lib, monkeypatch):
    from rlcore.losses._transducer import arcs

    asked, lattice = [], arcs.lattice
    monkeypatch.setattr(
        arcs, "lattice", lambda *arrays, **o: asked.append(o["flows"]) or lattice(*arrays, **o)
    )
    x = lib(np.zeros((1, 6, 2, 7 + lib.kernels)))  # a shape that nothing has compiled
    losses.rnnt_loss(x, [[1]], [6], [1], from_logits=True)
    assert asked == [0]


SPOILT = [
    (1, 0, "labels"),
    (1, V, "labels"),
    (1, -1, "labels"),
    (2, 0, "frames_lengths"),
    (2, 2**31 - 1, "frames_lengths"),
    (3, -1, "labels_lengths"),
    (3, 2**31 - 1, "labels_lengths"),
]


def spoilt_batches(compact):
    """Yield batches whose last sample is bad, and the good one."""
    good = random_batch(3)
    good[1][-1, 0], good[3][-1], good[0][-1] = 1, 1, 0
    good = compacted(*good) if compact else good
    for position, value, name in SPOILT:
        batch = [x.copy() for x in good]
        batch[position][(-1, 0) if batch[position].ndim == 2 else -1] = value
        yield tuple(batch), name, good


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.on_host
def test_errors_name_the_sample(lib, compact):
    for batch, name, _ in spoilt_batches(compact):
        with pytest.raises(ValueError, match=f"^{name} must .* in sample {N - 1}$"):
            losses.rnnt_loss(*lib(batch), from_logits=True, compact=compact)


@pytest.mark.parametrize("compact", [False, True])
@differentiable
@pytest.mark.costly
def test_a_compiled_bad_sample_costs_nan_and_spares_the_others(lib, compact):
    compiled = lib.compile(
        lambda *x: losses.rnnt_loss_and_grad(*x, from_logits=True, compact=compact)
    )
    for batch, _, good in spoilt_batches(compact):
        costs, gradient = losses.rnnt_loss_and_grad(*good, from_logits=True, compact=compact)
        costs[-1], gradient[-2 * good[2][-1] if compact else -1 :] = np.nan, 0
        assert_close(compiled(*lib(batch)), (costs, gradient))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.on_host
def test_raw_logits_draw_a_warning_at_the_callers_line(lib, compact):
    batch = compacted(*random_batch(0)) if compact else random_batch(0)
    with pytest.warns(UserWarning, match="pass from_logits=True") as caught:
        losses.rnnt_loss(*lib(batch), compact=compact)
    assert caught[0].filename == __file__


@pytest.mark.only("numpy", kernels=True)
@pytest.mark.on_host
def test_an_alignment_warns_at_the_callers_line_too(lib):
    with pytest.warns(UserWarning, match="pass from_logits=True") as caught:
        losses.transducer_align(*lib(random_batch(0)))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blank": 3}, "blank must be below the 3 classes"),
        ({"blank": -4}, "blank must be at least -3"),
        ({"blank": -1, "log_probs": np.zeros((1, 2, 2, 2))}, "already gathered"),
        ({"labels": [[1, 1]]}, r"labels must have shape \(1, 1\)"),
        ({"labels": [[1.0]]}, "labels must hold integers"),
        ({"log_probs": np.zeros((2, 2, 3))}, r"must have shape \(N, T, U, V\)"),
        ({"log_probs": np.zeros((1, 0, 2, 3))}, r"must have shape \(N, T, U, V\)"),
        ({"log_probs": np.zeros((5, 3)), "labels": [1], "compact": True}, "= 4 rows"),
        ({"log_probs": np.zeros((4, 3)), "compact": True}, "labels must be flat"),
        ({"fastemit_lambda": -1}, "fastemit_lambda must be at least 0"),
        ({"reduction": "batchmean"}, "reduction must be one of"),
    ],
)
def test_bad_input(changes, message):
    arguments = {
        "log_probs": np.zeros((1, 2, 2, 3)),
        "labels": [[1]],
        "frames_lengths": [2],
        "labels_lengths": [1],
    }
    with pytest.raises((TypeError, ValueError), match=message):
        rlcore.losses.rnnt_loss(**{**arguments, **changes}, from_logits=True)


def test_offsets_past_two_to_the_31():
    """Pages that are never written take no memory, and padding is never read."""
    logits = np.zeros((33, 256, 64, 4096), np.float16)
    logits[-1, ..., 0] = 1
    frames, lengths = np.array([1] * 32 + [256]), np.array([0] * 32 + [63])
    costs = losses.rnnt_loss(logits, np.ones((33, 63), int), frames, lengths, from_logits=True)
    assert_close(costs[-1], 319 * math.log(4095 + math.e) - 256 - math.log(math.comb(318, 63)))


@pytest.mark.only("numpy", "torch", kernels=True)
def test_padding_of_a_batch_large_enough_for_zeroed_pages(lib):
    logits = np.random.default_rng(0).standard_normal((2, 60, 20, 3600), np.float32)
    batch = lib((logits, np.ones((2, 19), int), [60, 25], [7, 19]))
    result = losses.rnnt_loss_and_grad(*batch, from_logits=True)
    with rlcore.use_kernels(False):
        assert_close(result, losses.rnnt_loss_and_grad(*batch, from_logits=True))
