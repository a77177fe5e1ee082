"""Greedy decoding against a float64 loop over utterances and frames."""

import numpy as np
import pytest
from toy_transducer import NUMPY, TOPOLOGIES, Toy, unpadded, utterances

from rlcore import decoding
from rlcore.losses import TDT
from support import assert_close, assert_equal


def check_against_the_loop(lib, toy, lengths, max_symbols, dtype="float32", seed=1):
    encoded, lengths, state = utterances(lengths, seed=seed)
    arguments = lib((encoded, lengths, state), dtype)
    result = decoding.greedy(
        *toy.on(lib, dtype), *arguments, **toy.options(max_symbols=max_symbols)
    )
    expected = [toy.greedy(x[:n], max_symbols) for x, n in zip(encoded, lengths, strict=True)]
    transcripts, frames, scores = map(list, zip(*expected, strict=True))
    assert (unpadded(result), unpadded(result, "frames")) == (transcripts, frames)
    assert_close(result.scores, np.array(scores))
    assert_close(result.state.predicted, np.array([toy.hidden(x) for x in transcripts]))
    assert_equal(result.state.predictor_state["calls"][0], np.array([len(x) + 1 for x in frames]))
    assert all(map(lib.owns, result[:4]))
    return result


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_equals_a_loop_over_frames(lib, name):
    result = check_against_the_loop(lib, Toy(TOPOLOGIES[name]), [9, 0, 4, 1, 8], max_symbols=2)
    assert any(unpadded(result))


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("blank_bias", [-3, 1, 4])
@pytest.mark.parametrize("batch", [1, 3, 20])
def test_equals_the_loop_however_rare_labels_are(name, blank_bias, batch):
    """Where labels are rare, a few utterances share all of the joiner's rows."""
    toy = Toy(TOPOLOGIES[name], seed=batch, blank_bias=blank_bias)
    lengths = np.random.default_rng(batch).integers(1, 12 if blank_bias < 4 else 60, batch)
    check_against_the_loop(NUMPY, toy, lengths, 1 + batch % 3, "float64", seed=batch)


def constant_model(lib, logits):
    """Return decoder arguments for 7 frames, on each of which the joiner gives `logits`."""
    zeros = lib(np.zeros((1, len(logits))))
    return lambda _, state: (zeros, state), lambda a, b: a + b, lib([[logits] * 7]), [7], None


def test_a_tdt_label_moves_by_its_duration_alone_even_at_the_limit(lib):
    model = constant_model(lib, [0.0, 1, 0, 0, 0, 1])
    result = decoding.greedy(*model, topology=TDT([0, 1, 2, 3]), max_symbols=1)
    assert unpadded(result, "frames") == [(0, 3, 6)]
    assert_equal(result.state.frames_to_skip, np.array([2]))


def test_a_tdt_blank_of_duration_zero_moves_one_frame():
    result = decoding.greedy(*constant_model(NUMPY, [1.0, 0, 1, 0]), topology=TDT([0, 2]))
    assert unpadded(result) == [()]
    assert_close(result.scores, np.array([14 * np.log(np.e / (np.e + 1))]))


def test_a_model_that_never_gives_a_blank_fills_the_whole_width(lib):
    result = decoding.greedy(*constant_model(lib, [0.0, 1]), max_symbols=3)
    assert_equal(result.frames, np.repeat(np.arange(7), 3)[None])


def test_the_predictor_runs_once_a_label_and_the_joiner_looks_ahead():
    toy, calls = Toy("rnnt", blank_bias=8), {"predictor": [], "joiner": []}
    predictor, joiner = toy.on(NUMPY)

    def recorded(name, function):
        return lambda x, y: calls[name].append(x) or function(x, y)

    model = recorded("predictor", predictor), recorded("joiner", joiner)
    result = decoding.greedy(*model, *NUMPY(utterances([200] + [3] * 15)), **toy.options())
    assert len(calls["predictor"]) == result.lengths.max() + 1 > 3
    assert len(calls["joiner"]) < len(calls["predictor"]) + 200 / 8  # not one for each frame
    assert_equal(calls["predictor"][0], np.full(16, toy.blank))
    assert {len(x) for x in calls["predictor"] + calls["joiner"]} == {16}
