"""The rules of every public function, for the decoders, whose loops no row of the table can run."""

import array_api_strict
import jax
import numpy as np
import pytest
import torch
from toy_transducer import (
    NUMPY,
    TOPOLOGIES,
    WIDTH,
    Toy,
    assert_same,
    both_decoders,
    unpadded,
    utterances,
)

from rlcore import decoding, trees
from rlcore.losses import TDT, MultiBlank
from support import Library, assert_close, assert_equal, dtype_name, host, run_python, tree_map

LENGTHS = [9, 0, 4, 1, 8]


def on_library(decode, lib, name):
    """Return `decode` as a function of the arrays alone."""
    toy = Toy(TOPOLOGIES[name])
    model, options = toy.on(lib), toy.options(max_symbols=2)
    return lambda encoded, lengths, state: decode(*model, encoded, lengths, state, **options)


def expected(decode, name, lengths=LENGTHS):
    return on_library(decode, NUMPY, name)(*NUMPY(utterances(lengths)))


@both_decoders
@pytest.mark.parametrize("name", ["rna", "multi_blank"])  # other tests compile RNN-T and TDT
@pytest.mark.only("jax", kernels=True)
def test_under_jit_in_the_strictest_modes(lib, decode, name):
    function, arguments = on_library(decode, lib, name), lib(utterances(LENGTHS))
    strict = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with strict[0], strict[1], jax.transfer_guard("disallow"):
        result = lib.compile(function)(*arguments)
    assert_same(result, expected(decode, name))
    assert result.labels.shape[-1] == (9 if name == "rna" else 18)


@both_decoders
@pytest.mark.only("torch", kernels=True)
@pytest.mark.costly
def test_compiles_to_one_torch_graph(lib, decode):
    compiled = lib.compile(on_library(decode, lib, "tdt"))
    assert_same(compiled(*lib(utterances(LENGTHS))), expected(decode, "tdt"))


@both_decoders
@pytest.mark.only("jax", kernels=True)
def test_under_vmap_a_bad_length_gives_nan_and_spares_the_others(lib, decode):
    encoded, _, state = lib(utterances(LENGTHS))
    function = jax.vmap(on_library(decode, lib, "rnnt"), (None, 0, None))
    results = host(jax.jit(function)(encoded, lib([LENGTHS, [10, -1, 4, 1, 8]]), state))
    good, spoilt = trees.take(results, 0), trees.take(results, 1)
    assert_same(good, expected(decode, "rnnt"))
    assert np.isnan(spoilt.scores[:2]).all()
    assert not spoilt.lengths[:2].any()
    assert_same(trees.take(spoilt, slice(2, 5)), trees.take(good, slice(2, 5)))


@both_decoders
@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.only("torch", kernels=False)
def test_where_no_value_is_at_hand_as_on_a_gpu(lib, decode, name, monkeypatch):
    monkeypatch.setattr("rlcore_backends._torch.adapter.TorchBackend.known", lambda *_: None)
    assert_same(on_library(decode, lib, name)(*lib(utterances(LENGTHS))), expected(decode, name))


def check_under_shard_map():
    lib, lengths = Library("jax"), [4] * 4
    mesh, split = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)), jax.P("d")
    encoded, _, state = utterances(lengths)
    for decode in (decoding.greedy, decoding.beam_search):
        function, same_on_each = on_library(decode, lib, "rnnt"), tree_map(lambda x: x[:2], state)
        sharded = jax.shard_map(
            lambda x, f=function, state=same_on_each: f(x, [4, 4], state),
            mesh=mesh,
            in_specs=split,
            out_specs=split,
        )
        assert_same(jax.jit(sharded)(lib(encoded)), expected(decode, "rnnt", lengths))


@pytest.mark.only("jax", kernels=True)
@pytest.mark.on_host
def test_under_shard_map(lib):
    code = "import test_decoder_rules; test_decoder_rules.check_under_shard_map()"
    run_python(code, JAX_NUM_CPU_DEVICES="2")


@both_decoders
@pytest.mark.only("jax", kernels=True)
def test_a_compiled_training_step_may_decode(lib, decode):
    def loss(weight):
        def predictor(labels, state):
            return weight[labels], state

        encoded = weight[None] * 2
        return decode(predictor, jax.numpy.add, encoded, [3], None).scores.max() + weight.sum()

    assert_equal(jax.jit(jax.grad(loss))(lib(np.eye(3))), np.ones((3, 3)))


@both_decoders
@pytest.mark.only("torch", kernels=True)
def test_torch_modules_give_results_without_gradient(lib, decode):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(5, WIDTH, device=lib.device)
    cell = torch.nn.LSTMCell(WIDTH, WIDTH, device=lib.device)
    output = torch.nn.Linear(WIDTH, 5, device=lib.device)

    def predictor(labels, state):
        state = cell(embedding(labels), state)
        return state[0], state

    encoded, lengths, _ = lib(utterances(LENGTHS))
    arguments = predictor, lambda a, b: output(a + b), encoded.requires_grad_(), lengths, None
    result = decode(*arguments)
    assert not any(x.requires_grad for x in (result.scores, *result.state.predictor_state))
    with torch.inference_mode():
        assert_same(decode(*arguments), result)
    with torch.autocast(lib.device or "cpu", torch.bfloat16):
        assert decode(*arguments).scores.dtype == torch.float32


@both_decoders
@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_half_precision_reaches_the_model_and_is_scored_in_float32(lib, decode):
    """Quarters add exactly in every float type, so the results must be those of float32."""
    rng, seen = np.random.default_rng(0), set()
    table, encoded = rng.integers(-8, 8, (4, 4)) / 4, rng.integers(-8, 8, (2, 5, 4)) / 4

    def run(lib, dtype):
        def joiner(a, b):
            seen.update(map(dtype_name, (a, b)))
            return a + b

        seen.clear()
        rows = lib(table, dtype)
        return decode(lambda x, _: (rows[x], None), joiner, lib(encoded, dtype), [5, 3], None)

    for half in lib.halves[-1:] if lib.name == "jax" else lib.halves:
        result = run(lib, half)
        assert (seen, dtype_name(result.scores)) == ({half}, "float32")
        assert_same(result, run(NUMPY, "float32"))


@both_decoders
def test_stays_on_its_device(decode):
    device = array_api_strict.Device("device1")

    def lib(tree, dtype="float32"):
        return tree_map(lambda x: x.to_device(device), Library("strict")(tree, dtype))

    encoded, lengths, state = utterances(LENGTHS)
    result = on_library(decode, lib, "tdt")(lib(encoded), lengths, state)  # host data is moved
    assert {x.device for x in (*result[:4], result.state.predicted)} == {device}
    assert_same(result, expected(decode, "tdt"))


@both_decoders
@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize(("lengths", "max_frames"), [([], 3), ([0, 0], 0), ([0, 0], 2)])
def test_nothing_to_decode(lib, decode, lengths, max_frames):
    result = on_library(decode, lib, "tdt")(*lib(utterances(lengths, max_frames)))
    assert (result.labels.shape[0], result.labels.shape[-1]) == (len(lengths), 2 * max_frames)
    assert not host(result.lengths).any()
    best = result.scores if decode is decoding.greedy else result.scores[:, 0]
    assert_close(best, np.zeros(len(lengths)))


@both_decoders
@pytest.mark.only("jax", kernels=True)
def test_an_empty_batch_can_be_traced(lib, decode):
    result = jax.eval_shape(on_library(decode, lib, "rnnt"), *lib(utterances([], 3)))
    assert result.scores.shape[0] == 0


@both_decoders
@pytest.mark.only("numpy", "torch", kernels=True)
def test_nan_in_a_real_frame_gives_nan_and_spares_the_others(lib, decode):
    encoded, lengths, state = utterances(LENGTHS)
    encoded[0, 2] = np.nan
    result, others = host(on_library(decode, lib, "rnnt")(*lib((encoded, lengths, state)))), [2, 4]
    assert np.isnan(result.scores[0]).all()
    assert_same(trees.take(result, others), trees.take(expected(decode, "rnnt"), others))


@both_decoders
@pytest.mark.parametrize("name", ["rnnt", "tdt", "multi_blank"])
def test_a_negative_blank_counts_from_the_end_of_the_tokens(decode, name):
    toy, (encoded, lengths, state) = Toy(TOPOLOGIES[name]), NUMPY(utterances(LENGTHS))
    options = toy.options(max_symbols=2, blank=-2)
    result = decode(*toy.on(NUMPY), encoded, lengths.astype(np.uint8), state, **options)
    assert_same(result, expected(decode, name))


@both_decoders
def test_a_masked_label_is_never_emitted(decode):
    def predictor(labels, state):
        return np.tile([0, -np.inf, 1], (len(labels), 1)), state

    result = decode(predictor, np.add, [[[0.0] * 3] * 2], [2], None, topology="rna")
    assert set(result.labels.ravel()) <= {2, -1}
    assert (2, 2) in (unpadded(result) if decode is decoding.greedy else unpadded(result)[0])


def echo(labels, state):
    return np.zeros((len(labels), 3)), state


def growing(labels, state):
    return echo(labels, np.concatenate([state, state], axis=1))


def changing(labels, state):
    return echo(labels, (state,))


GOOD = {
    "predictor": echo,
    "joiner": np.add,
    "encoded": np.tile([0.0, 1, 0], (2, 4, 1)),
    "frames_lengths": [4, 2],
    "state": np.zeros((2, 1)),
}


@both_decoders
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("predictor", None, "predictor must be a function"),
        ("predictor", lambda x, _: np.zeros((2, 3)), "predictor must return a pair"),
        ("predictor", lambda x, _: echo(x, np.zeros((1, 2, 3))), "predictor .* first axis of 2"),
        ("predictor", lambda x, _: echo(x, 0), "predictor must .* got a int"),
        ("predictor", growing, "predictor must return the same shapes"),
        ("predictor", changing, "predictor must"),
        ("joiner", "text", "joiner must be a function"),
        ("joiner", lambda a, b: a[:, None], r"joiner must .* shape \(2, V\)"),
        ("joiner", lambda a, b: torch.zeros(2, 3), "joiner must return numpy"),
        ("encoded", np.zeros((4, 3)), r"encoded must have shape \(B, T, H\)"),
        ("encoded", "text", "encoded must be an array"),
        ("frames_lengths", [4, 5], r"frames_lengths must .* got 5 at \[1\]"),
        ("frames_lengths", [-1, 2], "frames_lengths must .* got -1"),
        ("frames_lengths", [4], r"frames_lengths must have shape \(2,\)"),
        ("frames_lengths", [4.0, 2.0], "frames_lengths must hold integers"),
        ("state", np.zeros((1, 2, 3)), "state must have the batch axis first"),
        ("state", "text", "state must be an array"),
        ("topology", "tdt", "topology must be one of"),
        ("topology", TDT([0, 1, 2]), "a class for each token"),
        ("topology", MultiBlank([2]), "blank must have the 1 big"),
        ("blank", 3, "blank must be below"),
        ("blank", -4, "blank must be at least -3"),
        ("max_symbols", 0, "max_symbols must be at least 1"),
    ],
)
def test_bad_input_is_refused_by_name(decode, name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode(**GOOD | {name: value})


@both_decoders
def test_a_blank_that_breaks_the_predictors_embedding_is_refused_by_name(decode):
    def embedding_of(classes):
        return lambda labels, state: (np.eye(3)[:classes][labels], state)

    with pytest.raises(ValueError, match="blank must be below the 3 classes, got 3"):
        decode(**GOOD | {"predictor": embedding_of(3)}, blank=3)
    with pytest.raises(IndexError):  # the blank is right, and the embedding is too small
        decode(**GOOD | {"predictor": embedding_of(2)}, blank=2)


@both_decoders
def test_a_whole_result_is_not_taken_for_a_state(decode):
    with pytest.raises(TypeError, match="got the whole result"):
        decode(**GOOD | {"state": decode(**GOOD)})


def test_an_empty_beam_is_refused():
    with pytest.raises(ValueError, match="beam must be at least 1"):
        decoding.beam_search(**GOOD, beam=0)
