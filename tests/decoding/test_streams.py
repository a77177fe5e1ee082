"""A stream that is decoded in chunks equals the whole."""

import itertools

import jax
import numpy as np
import pytest
from toy_transducer import NUMPY, TOPOLOGIES, Toy, assert_same, both_decoders, utterances

from rlcore import decoding, trees
from support import assert_equal, host


def in_chunks(decode, model, arguments, edges, options):
    (encoded, lengths, state), results = arguments, []
    for start, stop in itertools.pairwise(edges):
        chunk_lengths = np.clip(lengths - start, 0, stop - start)
        results.append(decode(*model, encoded[:, start:stop, :], chunk_lengths, state, **options))
        state = results[-1].state
    return results


@both_decoders
@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("edges", [range(15), (0, 0, 5, 5, 6, 14)], ids=["frames", "uneven"])
def test_chunks_equal_the_whole(decode, name, edges):
    toy, arguments = Toy(TOPOLOGIES[name]), utterances([14, 9, 0, 13])
    model, options = toy.on(NUMPY, "float64"), toy.options(max_symbols=2)
    chunks = in_chunks(decode, model, arguments, edges, options)
    whole = decode(*model, *arguments, **options)
    assert_same(decoding.concatenate(chunks), whole)
    middle = decoding.concatenate(chunks[2:4])
    assert_same(decoding.concatenate([*chunks[:2], middle, *chunks[4:]]), whole)
    assert decoding.concatenate(chunks).labels.shape[-1] == whole.lengths.max()
    assert_equal(chunks[-1].state.frames_seen, arguments[1])


@both_decoders
@pytest.mark.only(kernels=True)
def test_durations_reach_over_the_ends_of_chunks(lib, decode):
    toy, (encoded, lengths, state) = Toy(TOPOLOGIES["tdt"]), utterances([9, 0, 4, 1, 8])
    options = toy.options(max_symbols=2)
    arguments = lib(encoded), lengths, lib(state)
    chunks = in_chunks(decode, toy.on(lib), arguments, (0, 3, 6, 9), options)
    if decode is decoding.greedy:
        assert any(
            host(x.state.frames_to_skip)[lengths > 3 * i].any() for i, x in enumerate(chunks, 1)
        )
    whole = decode(*toy.on(NUMPY, "float64"), encoded, lengths, state, **options)
    assert_same(decoding.concatenate(chunks), whole)


@both_decoders
@pytest.mark.only("numpy", "torch", kernels=True)
def test_a_state_can_be_used_twice_and_split_by_stream(lib, decode):
    toy, (encoded, lengths, state) = Toy(TOPOLOGIES["tdt"]), lib(utterances([6, 6, 6]))
    model, options = toy.on(lib), toy.options()
    state = decode(*model, encoded, lengths, state, **options).state
    before = trees.map(lambda x: x + 0, state)
    together = decode(*model, encoded, lengths, state, **options)
    assert_equal(state, before)
    alone = decode(*model, encoded[2:], [6], trees.take(state, [2]), **options)
    assert_same(alone, trees.take(together, [2]))


@both_decoders
@pytest.mark.only("jax", kernels=True)
def test_a_stream_is_one_compiled_scan(lib, decode):
    toy, (encoded, lengths, state) = Toy(TOPOLOGIES["tdt"]), utterances([9, 5])
    model, options = toy.on(lib), toy.options(max_symbols=2)

    @jax.jit
    def stream(encoded, lengths, state):
        def step(state, start):
            chunk = jax.lax.dynamic_slice_in_dim(encoded, start, 3, axis=1)
            result = decode(*model, chunk, (lengths - start).clip(0, 3), state, **options)
            return result.state, result

        first = decode(*model, encoded[:, :0], 0 * lengths, state, **options).state
        _, results = jax.lax.scan(step, first, lib([0, 3, 6]))
        return decoding.concatenate([trees.take(results, i) for i in range(3)])

    whole = decode(*toy.on(NUMPY, "float64"), encoded, lengths, state, **options)
    assert_same(stream(*lib((encoded, lengths, state))), whole)


def test_chunks_that_do_not_belong_together_are_refused():
    toy = Toy("rnnt")
    arguments = *toy.on(NUMPY), *NUMPY(utterances([2]))
    greedy, beams = decoding.greedy(*arguments), decoding.beam_search(*arguments)
    for chunks, error in ((greedy, TypeError), ([], ValueError), ([greedy, beams], ValueError)):
        with pytest.raises(error, match="chunks must"):
            decoding.concatenate(chunks)
    with pytest.raises(TypeError, match=r"state must be .* a BeamState, got a GreedyState"):
        decoding.beam_search(*arguments[:4], greedy.state)
    with pytest.raises(TypeError, match=r"state must be .* a GreedyState, got a BeamState"):
        decoding.greedy(*arguments[:4], beams.state)
    for options in ({"beam": 3}, {"topology": TOPOLOGIES["tdt"]}):
        with pytest.raises(ValueError, match=r"state.scores must .* this beam and topology"):
            decoding.beam_search(*arguments[:4], beams.state, **options)


@both_decoders
@pytest.mark.only("torch", kernels=True)
def test_a_stream_carries_on_from_numpy_copies_with_wider_integers(lib, decode):
    toy, (encoded, lengths, state) = Toy("rnnt"), lib(utterances([9, 7]))
    model, options = toy.on(lib), toy.options(max_symbols=2)
    first = decode(*model, encoded[:, :4, :], [4, 4], state, **options)
    saved = trees.map(lambda x: x.astype(np.int64) if x.dtype.kind == "i" else x, host(first))
    rest = decode(*model, encoded[:, 4:, :], [5, 3], saved.state, **options)
    whole = decode(*model, encoded, lengths, state, **options)
    assert_same(decoding.concatenate([saved, rest]), whole)
