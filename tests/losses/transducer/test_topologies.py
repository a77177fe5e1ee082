"""Every topology in every loss and alignment, against the enumeration of its paths."""

import collections
import pickle

import jax
import numpy as np
import pytest
import torch
from scipy import special

import rlcore
from rlcore import losses
from rlcore.losses import TDT, MultiBlank
from support import assert_close, assert_equal, dtype_name, host
from table.topologies import (
    best_frames,
    cost_and_gradient,
    duration_count,
    log_probs_of,
    scored_paths,
    spread,
)

TOPOLOGIES = {
    "modified": "modified",
    "constrained": "constrained",
    "tdt": TDT([0, 1, 2, 3, 4], sigma=0.05),
    "tdt-unordered": TDT([2, 0, 1]),
    "tdt-without-0": TDT([1, 2]),
    "tdt-without-1": TDT([3, 2]),
    "multi-blank": MultiBlank([4, 2], sigma=0.1),
}
N, T, U, TOKENS, BLANK = 4, 6, 4, 5, -1
WEIGHTS = np.arange(1.0, N + 1)


def topologies(*names):
    names = names or list(TOPOLOGIES)
    return pytest.mark.parametrize("topology", [TOPOLOGIES[name] for name in names], ids=names)


one_of_each = topologies("constrained", "tdt-unordered", "multi-blank")


def targets(rng):
    """The first sample is full and the second has no label. Labels avoid the last three classes."""
    frames, lengths = rng.integers(1, T + 1, N), rng.integers(0, U, N)
    frames[0], lengths[0], lengths[1] = T, U - 1, 0
    labels = np.where(np.arange(U - 1) < lengths[:, None], rng.integers(2, size=(N, U - 1)), 99)
    return labels, frames, lengths


def random_batch(seed, topology):
    """Logits that are exact in half precision, some impossible arcs, and NaN in the padding."""
    rng = np.random.default_rng(seed)
    x = np.round(rng.normal(0, 2, (N, T, U, TOKENS + duration_count(topology))) * 16) / 16
    for column in (0, -1):
        x[..., column][rng.random(x.shape[:3]) < 0.05] = -np.inf
    labels, frames, lengths = targets(rng)
    for n in range(N):
        x[n, frames[n] :] = x[n, :, lengths[n] + 1 :] = np.nan
    return x, labels, frames, lengths


def random_sides(seed, topology):
    rng, outputs = np.random.default_rng(seed), TOKENS + duration_count(topology)
    encoded, predicted = (rng.normal(0, 2, (N, n, outputs)).astype("f") for n in (T, U))
    labels, frames, lengths = targets(rng)
    for n in range(N):
        encoded[n, frames[n] :] = predicted[n, lengths[n] + 1 :] = np.nan
    return encoded.astype(float), predicted.astype(float), labels, frames, lengths


def joined(encoded, predicted, *rest):
    return encoded[:, :, None] + predicted[:, None], *rest


def add(a, b):
    return a + b


def expected(batch, topology, **options):
    samples = zip(*batch, strict=True)
    results = [cost_and_gradient(*x, topology, blank=BLANK, **options) for x in samples]
    return tuple(map(np.array, zip(*results, strict=True)))


def expected_frames(log_probs, *rest, topology):
    return np.array([best_frames(*x, topology, BLANK) for x in zip(log_probs, *rest, strict=True)])


@topologies()
@pytest.mark.parametrize("from_logits", [True, False])
def test_loss_and_gradient(lib, topology, from_logits):
    options = {"topology": topology, "blank": BLANK, "from_logits": from_logits}
    options |= {"fastemit_lambda": 0.5, "delay_penalty": 0.3}
    finite = 0
    for seed in range(6):
        x, *rest = random_batch(seed, topology)
        batch = x if from_logits else log_probs_of(x, topology), *rest
        costs, gradient = expected(
            batch, topology, from_logits=from_logits, fastemit=0.5, delay=0.3
        )
        result = losses.rnnt_loss_and_grad(*lib(batch), **options)
        assert_close(result, (costs, gradient))
        assert not host(result[1])[np.isnan(x) | np.isinf(costs)[:, None, None, None]].any()
        finite += np.isfinite(costs).sum()
    assert finite >= 4


@one_of_each
def test_compact_equals_padded(lib, topology):
    x, labels, frames, lengths = batch = random_batch(0, topology)
    costs, gradient = expected(batch, topology, delay=0.2)
    is_cell = ~np.isnan(x[..., 1])
    arrays = lib((x[is_cell], labels[labels != 99], frames, lengths))
    options = {"topology": topology, "blank": BLANK, "from_logits": True, "delay_penalty": 0.2}
    result = losses.rnnt_loss_and_grad(*arrays, compact=True, **options)
    assert_close(result, (costs, gradient[is_cell]))


@topologies("tdt", "multi-blank")
@pytest.mark.only("numpy", "torch", "jax")
def test_half_precision(lib, topology):
    batch = random_batch(1, topology)
    options = {"topology": topology, "blank": BLANK, "from_logits": True}
    for half in lib.halves:
        result = losses.rnnt_loss_and_grad(*lib(batch, half), **options)
        assert [dtype_name(x) for x in result] == ["float32", half]
        assert_close(result, expected(batch, topology))


@pytest.mark.parametrize(
    ("shape", "labels", "options", "cost"),
    [
        ((1, 3, 2, 7), [0], {"durations": [0, 1, 2], "sigma": 0.05}, 4.155739),  # NeMo's own test
        ((1, 4, 2, 6), [0], {"durations": [1, 2]}, 3.572834),
        ((1, 3, 1, 6), [], {"durations": [0, 2]}, np.inf),
    ],
)
def test_tdt_of_uniform_logits(lib, shape, labels, options, cost):
    x, *rest = lib((np.zeros(shape), np.array([labels], int), [shape[1]], [len(labels)]))
    assert_close(losses.tdt_loss(x, *rest, blank=3, **options), np.array([cost]))
    if lib.differentiates:
        gradient = lib.grad(lambda x: losses.tdt_loss(x, *rest, blank=3, **options))(x)
        assert host(gradient).any() == np.isfinite(cost)


@topologies("tdt-unordered", "tdt-without-1")
@pytest.mark.parametrize("weight", [0.0, 0.25, 1.0])
@pytest.mark.only("torch", "jax")
def test_rnnt_weight_mixes_in_the_loss_of_the_tokens(lib, topology, weight):
    """A sample costs infinity, and has no gradient, unless each loss that counts has a path."""
    x, *rest = batch = random_batch(2, topology)
    costs, gradient = np.zeros(N), np.zeros(x.shape)
    for share, part, arcs in (
        (1 - weight, batch, TDT(topology.durations, 0.1)),
        (weight, (x[..., :TOKENS], *rest), "rnnt"),
    ):
        if share:
            part_costs, part_gradient = expected(part, arcs, fastemit=0.5)
            costs += share * part_costs
            gradient[..., : part_gradient.shape[-1]] += share * part_gradient
    gradient *= np.where(np.isinf(costs), 0, WEIGHTS)[:, None, None, None]
    options = {"durations": topology.durations, "sigma": 0.1, "blank": -1, "fastemit_lambda": 0.5}

    def loss(x):
        return losses.tdt_loss(x, *lib(tuple(rest)), rnnt_weight=lib(weight), **options)

    assert_close(loss(lib(x)), costs)
    assert_close(lib.grad(lambda x: loss(x) * lib(WEIGHTS))(lib(x)), gradient)


@pytest.mark.parametrize("average_frames", [False, True])
def test_mean_volume_divides_the_sum_by_all_labels(lib, average_frames):
    topology = TOPOLOGIES["tdt"]
    _, _, frames, lengths = batch = random_batch(3, topology)
    costs, gradient = expected(batch, topology)
    weights = (1 / frames if average_frames else np.ones(N)) / lengths.sum()
    wanted = costs[np.isfinite(costs)] @ weights[np.isfinite(costs)]
    wanted = wanted, gradient * weights[:, None, None, None]
    options = {"topology": topology, "blank": BLANK, "from_logits": True, "zero_infinity": True}
    options |= {"reduction": "mean_volume", "average_frames": average_frames}
    x, *rest = lib(batch)
    assert_close(losses.rnnt_loss_and_grad(x, *rest, **options), wanted)
    if lib.differentiates:
        assert_close(lib.grad(lambda x: losses.rnnt_loss(x, *rest, **options))(x), wanted[1])


def test_mean_volume_without_any_label_is_the_sum(lib):
    batch = lib((np.zeros((2, 3, 1, 4)), np.zeros((2, 0), int), [3, 1], [0, 0]))
    loss = losses.rnnt_loss(*batch, reduction="mean_volume", from_logits=True)
    assert_close(loss, 4 * np.log(4))


@topologies()
def test_alignment(lib, topology):
    for seed in range(4):
        x, *rest = batch = random_batch(seed, topology)
        x += np.random.default_rng(seed).normal(0, 0.1, x.shape)  # which leaves no ties
        found = losses.transducer_align(
            *lib(batch), topology=topology, blank=BLANK, from_logits=True
        )
        assert_equal(found, expected_frames(log_probs_of(x, topology), *rest, topology=topology))


@one_of_each
def test_lattice_of_gathered_scores(lib, topology):
    x, labels, *sizes = batch = random_batch(0, topology)
    x = log_probs_of(x, topology)
    classes = np.pad(labels % 99, ((0, 0), (0, 1)))[:, None, :, None]
    blanks = x[..., [4, 3, 2]] if isinstance(topology, MultiBlank) else x[..., 4]
    durations = x[..., TOKENS:] if isinstance(topology, TDT) else None
    costs = losses.transducer_lattice(
        *lib((blanks, np.take_along_axis(x, classes, axis=-1)[..., 0], *sizes)),
        topology=topology,
        duration_scores=lib(durations),
    )
    assert_close(costs, expected(batch, topology)[0])


@one_of_each
@pytest.mark.parametrize("tile_size", [8, 50])
def test_tiled_loss_and_alignment(lib, topology, tile_size):
    batch = random_sides(0, topology)
    logits, *rest = whole = joined(*batch)
    costs, gradient = expected(whole, topology, fastemit=0.5)
    (encoded, *others), options = lib(batch), {"topology": topology, "blank": BLANK}
    options["tile_size"] = tile_size

    def loss(x):
        return losses.tiled_transducer_loss(add, x, *others, fastemit_lambda=0.5, **options)

    assert_close(loss(encoded), costs)
    if lib.differentiates:
        assert_close(lib.grad(loss)(encoded), gradient.sum(axis=2))
    frames = losses.tiled_transducer_align(add, encoded, *others, **options)
    assert_equal(frames, expected_frames(log_probs_of(logits, topology), *rest, topology=topology))


def test_tiled_alignment_shows_the_joiner_only_tiles():
    sizes = []

    def joiner(a, b):
        sizes.append((a + b)[..., 0].size)
        return a + b

    sides = np.zeros((2, 100, 3)), np.zeros((2, 5, 3))
    losses.tiled_transducer_align(joiner, *sides, [[1] * 4] * 2, [100, 90], [4, 2], tile_size=50)
    assert max(sizes) <= 50


@topologies()
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_simple_loss_and_occupancy(lib, topology):
    batch = random_sides(1, topology)
    logits, *rest = whole = joined(*batch)
    occupancy = np.zeros((N, T, U))
    for n, sample in enumerate(zip(log_probs_of(logits, topology), *rest, strict=True)):
        paths, scores = scored_paths(*sample, topology, BLANK)
        for path, share in zip(paths, special.softmax(scores) if paths else [], strict=True):
            for t in range(sample[2]):
                occupancy[n, t, sum(arc.is_label and arc.t < t for arc in path)] += share
    costs, gradient = expected(whole, topology)
    encoded, *others = lib(batch)

    def simple(x):
        return losses.simple_transducer_loss(x, *others, topology=topology, blank=BLANK)

    assert_close(simple(encoded), (costs, occupancy))
    if lib.differentiates:
        assert_close(lib.grad(lambda x: simple(x)[0])(encoded), gradient.sum(axis=2))


@topologies("modified", "constrained", "tdt-unordered", "tdt-without-0", "multi-blank")
@pytest.mark.only("numpy", "torch", "strict")
def test_the_narrowest_band_keeps_a_path_and_gives_the_loss_and_alignment_within_it(lib, topology):
    for seed in range(8):
        rng, options = np.random.default_rng(seed), {"topology": topology, "blank": BLANK}
        labels, *sizes = rest = targets(rng)
        noise = lib((rng.random((N, T, U)) ** 8, *sizes))
        band = losses.transducer_band(*noise, 1, topology=topology)
        logits = rng.normal(size=(*band.shape, TOKENS + duration_count(topology))).astype("f")
        within = np.array([spread(*x, U, topology) for x in zip(logits, host(band), strict=True)])
        costs = expected((within, *rest), topology, from_logits=False)[0]
        without_band = expected((np.zeros(within.shape), *rest), topology)[0]
        assert_equal(np.isfinite(costs), np.isfinite(without_band))
        arrays = lib(logits), band, *lib((labels, *sizes))
        assert_close(losses.pruned_transducer_loss(*arrays, **options), costs)
        frames = losses.pruned_transducer_align(*arrays, **options)
        assert_equal(frames, expected_frames(within, *rest, topology=topology))


@pytest.mark.only("numpy")
@pytest.mark.at_scale
def test_tdt_stays_accurate_on_a_long_utterance(lib):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((1, 600, 121, 25), np.float32)
    rest, options = (rng.integers(1, 20, (1, 120)), [600], [120]), {"topology": TOPOLOGIES["tdt"]}
    result = losses.rnnt_loss_and_grad(*lib((logits, *rest)), from_logits=True, **options)
    with rlcore.use_kernels(not lib.kernels):
        exact = losses.rnnt_loss_and_grad(
            *lib((logits, *rest), "float64"), from_logits=True, **options
        )
    assert_close(result, exact)


@pytest.mark.only("torch", kernels=True)
def test_a_compiled_function_may_make_a_topology_or_be_given_another(lib):
    x, *rest = batch = random_batch(0, TDT([0, 1, 2]))
    arrays, options = lib(batch), {"blank": BLANK, "from_logits": True}

    def made(x):
        return losses.rnnt_loss(x, *arrays[1:], topology=TDT([0, 1, 2], 0.5), **options)

    assert_close(lib.grad(lib.compile(made))(arrays[0]), expected(batch, TDT([0, 1, 2], 0.5))[1])
    given = torch.compile(losses.rnnt_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for topology in (TDT([0, 1, 2], 0.5), TDT([0, 3, 2], 0.25), TDT([4, 1, 2])):
        gradient = lib.grad(lambda x, t=topology: given(x, *arrays[1:], topology=t, **options))
        assert_close(gradient(arrays[0]), expected((x, *rest), topology)[1])


def test_a_topology_is_a_value():
    for kind in (TDT, MultiBlank):
        topology = kind(np.array([2, 3]), np.float32(0.5))
        assert {topology, pickle.loads(pickle.dumps(topology))} == {kind(range(2, 4), 0.5)}
        assert repr(topology) == f"{kind.__name__}(durations=(2, 3), sigma=0.5)"
    assert TDT([2, 3]) != MultiBlank([2, 3])
    loss = jax.jit(losses.rnnt_loss, static_argnames=("topology", "from_logits", "blank"))
    batch = np.zeros((1, 4, 2, 6), "f"), np.array([[0]]), np.array([4]), np.array([1])
    assert_close(loss(*batch, topology=TDT([1, 2]), blank=3, from_logits=True), [3.572834])


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (TDT, (4,), "durations must be a list"),
        (TDT, ([],), "durations must include one of 1 or more"),
        (TDT, ([0],), "durations must include one of 1 or more"),
        (TDT, ([1, 1],), "durations must all differ"),
        (TDT, ([-1, 1],), "durations must be at least 0"),
        (TDT, ([1, 65],), "durations must be at most 64"),
        (TDT, ([1.0],), "durations must be an int"),
        (TDT, ([1], -0.1), "sigma must be at least 0"),
        (TDT, ([1], np.inf), "sigma must be finite"),
        (TDT, ("012",), "durations must be a list of ints, got a str"),
        (MultiBlank, ([],), "durations must include one of 2 or more"),
        (MultiBlank, ([1, 2],), "durations must be at least 2"),
    ],
)
def test_bad_topologies(kind, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(*arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topology": TDT([0, 1, 2, 3, 4])}, "a class for each token and then 5"),
        ({"topology": TDT([0, 1]), "blank": 3}, "blank must be below the 3 tokens"),
        ({"topology": TDT([0, 1])}, r"labels must be in \[0, 3\)"),
        ({"topology": MultiBlank([2])}, "blank must have the 1 big blanks' classes below it"),
        ({"topology": MultiBlank([2]), "blank": -1}, "not a blank, 3 to 4, got 3 in sample 0"),
        ({"topology": "tdt"}, r"topology must be one of .* a TDT\(durations\)"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        losses.rnnt_loss(np.zeros((1, 2, 2, 5)), [[3]], [2], [1], from_logits=True, **changes)


def test_what_tdt_needs_is_named():
    scores, sizes = np.zeros((1, 2, 2)), ([2], [1])
    with pytest.raises(ValueError, match=r"^logits must have shape \(N, T, U, V\)"):
        losses.tdt_loss(scores, [[1]], *sizes, durations=[1])
    with pytest.raises(ValueError, match="duration_scores must be given"):
        losses.transducer_lattice(scores, scores, *sizes, topology=TDT([1]))
    with pytest.raises(ValueError, match=r"duration_scores must have shape \(1, 2, 2, 1\)"):
        losses.transducer_lattice(scores, scores, *sizes, topology=TDT([1]), duration_scores=scores)
    with pytest.raises(ValueError, match="topology must have a duration of 1"):
        losses.transducer_band(scores, *sizes, 2, topology=TDT([0, 2]))


def test_durations_may_be_any_sequence_as_from_a_configuration_library():
    assert TDT(collections.UserList([0, 1])) == TDT([0, 1])


def test_durations_that_are_not_normalised_draw_a_warning():
    log_probs = np.log(np.tile([0.5, 0.5, 3, 3], (1, 2, 2, 1)))
    with pytest.warns(UserWarning, match="1.79 over its durations"):
        losses.rnnt_loss(log_probs, [[1]], [2], [1], topology=TDT([0, 1]))


def test_a_tdt_band_too_narrow_is_refused_and_never_passes_for_a_sample_without_a_path():
    arrays = np.zeros((1, 2, 2, 6)), [[[0, 1], [1, 2]]], [[1] * 4], [2], [4]

    def loss(*arrays):
        return losses.pruned_transducer_loss(*arrays, topology=TDT([0, 1]), zero_infinity=True)

    with pytest.raises(ValueError, match="width must be at least 3"):
        loss(*arrays)
    assert np.isnan(jax.jit(loss)(*map(np.asarray, arrays)))
