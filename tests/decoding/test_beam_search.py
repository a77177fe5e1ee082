"""Beam search against an enumeration of all paths, a plain pruned search, and the losses."""

import functools
import itertools

import numpy as np
import pytest
from scipy import special
from toy_transducer import NUMPY, TOPOLOGIES, Toy, unpadded, utterances

from rlcore import decoding, losses
from rlcore.decoding._beams import extended_hashes
from rlcore_backends import HOST, resolve
from support import assert_close, assert_equal, host


@functools.cache
def all_paths(name):
    """Two labels, on at most three frames that take two each, make at most 127 transcripts."""
    toy = Toy(TOPOLOGIES[name], labels=2)
    encoded, lengths, state = utterances([3, 2] if name != "tdt_without_0" else [8, 5])
    paths = [toy.paths(x[:n], max_symbols=2) for x, n in zip(encoded, lengths, strict=True)]
    return toy, (encoded, lengths, state), paths


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.only(kernels=True)
def test_a_wide_beam_equals_exhaustive_search(lib, name):
    toy, arguments, all_found = all_paths(name)
    options = toy.options(max_symbols=2, beam=130)
    with lib.with_float64():
        model = toy.on(lib, "float64")
        result = host(decoding.beam_search(*model, *lib(arguments, "float64"), **options))
    for b, paths in enumerate(all_found):
        totals = {x: special.logsumexp([score for _, score in paths[x]]) for x in paths}
        ranked, unfilled = sorted(totals, key=totals.get, reverse=True), 130 - len(totals)
        assert unpadded(result)[b] == ranked + [()] * unfilled
        assert_close(result.scores[b], np.array([totals[x] for x in ranked] + [-np.inf] * unfilled))
        if not toy.durations:  # TDT also merges paths that go on at different frames
            for transcript, frames in zip(ranked, unpadded(result, "frames")[b], strict=False):
                assert frames in dict(paths[transcript])


def check_against_the_plain_search(lib, toy, lengths, size, dtype):
    encoded, lengths, state = utterances(lengths)
    arguments, options = (
        lib((encoded, lengths, state), dtype),
        toy.options(max_symbols=2, beam=size),
    )
    result = decoding.beam_search(*toy.on(lib, dtype), *arguments, **options)
    assert all(map(lib.owns, result[:4]))
    result = host(result)
    for b, length in enumerate(lengths):
        transcripts, scores = zip(*toy.beam_search(encoded[b, :length], 2, size), strict=True)
        filled = len(scores)
        assert unpadded(result)[b] == list(transcripts) + [()] * (size - filled)
        assert_close(result.scores[b], np.array(scores + (-np.inf,) * (size - filled)))
        hidden = np.array([toy.hidden(x) for x in transcripts])
        assert_close(result.state.predictor_state["hidden"][b, :filled], hidden)


@pytest.mark.parametrize("name", ["rnnt", "tdt"])
def test_a_narrow_beam_equals_a_plain_pruned_search(lib, name):
    check_against_the_plain_search(lib, Toy(TOPOLOGIES[name]), [9, 0, 4, 1, 8], 3, "float32")


@pytest.mark.parametrize("name", [name for name in TOPOLOGIES if name != "constrained"])
@pytest.mark.parametrize("size", [1, 2, 7])
def test_pruning_at_any_width(name, size):
    toy = Toy(TOPOLOGIES[name], seed=size, blank_bias=2)
    check_against_the_plain_search(NUMPY, toy, [14, 6], size, "float64")


@pytest.mark.only(kernels=True)
def test_equal_transcripts_add_their_probabilities(lib):
    def predictor(labels, state):
        return state, state

    encoded, state = lib((np.log([[[0.6, 0.4]] * 2]), np.zeros((1, 2))))
    result = decoding.beam_search(
        predictor, lambda a, b: a + b, encoded, [2], state, topology="modified", beam=3
    )
    assert unpadded(result) == [[(1,), (), (1, 1)]]
    assert_close(result.scores, np.log([[0.48, 0.36, 0.16]]))


@pytest.mark.parametrize("topology", ["rnnt", "rna"])
@pytest.mark.parametrize("peak", [0, 1, 2])
def test_merged_paths_keep_the_frames_of_the_likelier(topology, peak):
    def predictor(labels, state):  # rules out a second label
        return np.where(labels[:, None] == 1, [0, -np.inf], 0), state

    encoded = np.array([[[0.0, 2 if t == peak else -3] for t in range(3)]])
    result = decoding.beam_search(predictor, np.add, encoded, [3], None, topology=topology)
    assert unpadded(result, "frames") == [[(peak,), (), (), ()]]


@pytest.mark.parametrize("topology", ["rnnt", "rna"])
def test_a_score_is_minus_the_loss_of_its_transcript(topology):
    toy, (encoded, lengths, state) = Toy(topology, labels=2), utterances([2])
    options = toy.options(max_symbols=3, beam=127)
    result = decoding.beam_search(*toy.on(NUMPY, "float64"), encoded, lengths, state, **options)
    scores = dict(zip(unpadded(result)[0][:7], result.scores[0], strict=False))
    for transcript in [x for x in scores if 0 < len(x) <= 3]:
        prefixes = [transcript[:u] for u in range(len(transcript) + 1)]
        logits = np.array([[[toy.logits(x, prefix) for prefix in prefixes] for x in encoded[0]]])
        loss = getattr(losses, f"{topology}_loss")(
            logits, [transcript], lengths, [len(transcript)], blank=toy.blank, from_logits=True
        )
        assert_close(scores.pop(transcript), -loss[0])
    assert len(scores) < 5


@pytest.mark.only(kernels=True)
def test_ties_go_to_the_lower_label(lib):
    encoded, state = lib((np.zeros((1, 1, 9)), np.zeros((1, 9))))
    result = decoding.beam_search(
        lambda _, x: (x, x), lambda a, b: a + b, encoded, [1], state, topology="rna"
    )
    assert unpadded(result) == [[(), (1,), (2,), (3,)]]


@pytest.mark.parametrize("k", [1, 3, 70])
@pytest.mark.only(kernels=True)
def test_top_k_is_the_start_of_a_stable_sort(lib, k):
    x = np.random.default_rng(0).integers(20, size=(3, 80)).astype(float)
    order = np.argsort(-x, stable=True)[:, :k]
    assert_equal(resolve(lib(x)).top_k(lib(x), k), (np.take_along_axis(x, order, 1), order))


def test_different_transcripts_have_different_hashes():
    def hashes_of(transcripts):
        hashes = np.zeros((len(transcripts), 2), np.int32)
        for labels in np.array(transcripts).T:
            hashes = extended_hashes(HOST, hashes, labels)
        return hashes

    short = [hashes_of(list(itertools.product(range(4), repeat=n))) for n in range(9)]
    # This pair collides under every polynomial hash modulo a power of two.
    thue_morse = np.bitwise_count(np.arange(2048)).astype(int) % 2
    hashes = np.concatenate([*short, hashes_of([thue_morse, 1 - thue_morse])])
    assert len(np.unique(hashes, axis=0)) == len(hashes)


def test_one_spare_place_merges_a_tdt_label_that_stays_with_one_that_moves_on():
    def predictor(labels, state):
        return np.zeros((len(labels), 4)), state

    encoded = np.log([[[0.45, 0.55, 0.2, 0.8]]])  # the blank, the label, and durations 0 and 1
    options = {"topology": losses.TDT([0, 1]), "max_symbols": 1, "beam": 3}
    result = decoding.beam_search(predictor, np.add, encoded, [1], None, **options)
    assert_close(np.exp(result.scores[0]), np.array([0.55 * (0.8 + 0.2 * 0.45), 0.45, 0]))
