"""What the decoders return, and joining the results of a stream's chunks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, resolve, trees

from .._array_ops import cast_to, count_true
from .._compile import fused

#: What `labels` and `frames` hold where there is no label.
PADDING = -1


class GreedyState(NamedTuple):
    """Where `greedy` stopped in `B` streams. Pass it as `state` with their next chunk.

    Every array has the batch axis first, so `trees.take` and `trees.concatenate` can regroup
    streams. To get a new stream's state in this form, decode no frames from the predictor's first
    state. It can be pickled. `torch.load` needs its class in `torch.serialization.safe_globals`.

    Attributes
    ----------
    predicted : array (B, ...)
        The predictor's output after the last label.
    predictor_state : tree of arrays (B, ...) or None
        The predictor's state after the last label.
    scores : array (B,)
        The log-probability of the path so far.
    frames_seen : int array (B,)
        The length of the stream so far.
    frames_to_skip : int array (B,)
        By how many frames the last duration reached beyond the end of the chunk.

    Examples
    --------
    >>> def predictor(labels, state):
    ...     return np.zeros((len(labels), 3)), state
    >>> chunk, state = np.eye(3)[None, [1, 0]], None
    >>> for _ in range(3):
    ...     result = rlcore.decoding.greedy(predictor, np.add, chunk, [2], state, topology="rna")
    ...     state = result.state
    >>> state.frames_seen, result.frames
    (array([6]), array([[ 4, -1]]))
    """

    predicted: Array
    predictor_state: Any
    scores: Array
    frames_seen: Array
    frames_to_skip: Array


class BeamState(NamedTuple):
    """Where `beam_search` stopped in `B` streams. Pass it as `state` with their next chunk.

    Every array has the batch axis first, so `trees.take` and `trees.concatenate` can regroup
    streams. To get a new stream's state in this form, decode no frames from the predictor's first
    state. It can be pickled. `torch.load` needs its class in `torch.serialization.safe_globals`.

    Attributes
    ----------
    predicted : array (B, beam, ...)
        The predictor's output after each hypothesis's last label.
    predictor_state : tree of arrays (B, beam, ...) or None
        The predictor's state after that label.
    scores : array (B, beam, D + 1)
        Entry `d` is the log-probability of the hypothesis's paths that skip the first `d` frames of
        the next chunk. `D` is the topology's longest duration.
    frames_seen : int array (B,)
        The length of the stream so far.
    hashes : int32 array (B, beam, 2)
        A 64-bit hash of each hypothesis's whole transcript.
    parents : int array (B, beam)
        Which hypothesis of the previous chunk each one continues.

    Examples
    --------
    >>> def predictor(labels, state):
    ...     return np.zeros((len(labels), 3)), state
    >>> def decode(probs, state):
    ...     chunk = np.log([[probs]])  # of one frame
    ...     return rlcore.decoding.beam_search(predictor, np.add, chunk, [1], state, topology="rna")
    >>> first = decode([0.1, 0.5, 0.4], None)
    >>> second = decode([0.9, 0.05, 0.05], first.state)
    >>> parent = second.state.parents[0, 0]  # which the best hypothesis continues
    >>> first.labels[0, parent], second.labels[0, 0]
    (array([1]), array([-1]))
    """

    predicted: Array
    predictor_state: Any
    scores: Array
    frames_seen: Array
    hashes: Array
    parents: Array


class Hypotheses(NamedTuple):
    """The transcripts of `B` utterances, as `greedy` and `beam_search` return them.

    The shapes below are those of `greedy`. Beam search adds a beam axis after the batch axis, with
    the best hypothesis first.

    Attributes
    ----------
    labels : int array (B, W)
        The labels that this call emitted, padded with -1. `W` is the most that its `T` frames
        allow: ``T * max_symbols``, or `T` if every label moves on to a later frame.
    lengths : int array (B,)
        How many labels there are.
    frames : int array (B, W)
        Each label's frame, counted from the stream's start and padded with -1.
    scores : array (B,)
        The log-probability, from the stream's start. If there are fewer transcripts than the beam
        holds, the rest have -inf, and no labels.
    state : GreedyState or BeamState
        Pass it to the same decoder with the stream's next chunk.

    Examples
    --------
    >>> def predictor(labels, state):
    ...     return np.zeros((len(labels), 3)), state
    >>> encoded = np.eye(3)[[[1, 0, 2], [0, 2, 0]]]
    >>> result = rlcore.decoding.greedy(predictor, np.add, encoded, [3, 2], None, topology="rna")
    >>> [labels[:n].tolist() for labels, n in zip(result.labels, result.lengths)]
    [[1, 2], [2]]
    """

    labels: Array
    lengths: Array
    frames: Array
    scores: Array
    state: Any


def count_labels(be: Backend, labels: Array) -> Array:
    return cast_to(be, count_true(be, labels != PADDING, axis=-1), be.index)


def _check_chunks(chunks: Any) -> None:
    is_sequence = isinstance(chunks, list | tuple) and not isinstance(chunks, Hypotheses)
    if not is_sequence or not all(isinstance(chunk, Hypotheses) for chunk in chunks):
        raise TypeError(f"chunks must be a list of Hypotheses, got {chunks!r:.60}")
    if not chunks:
        raise ValueError("chunks must hold at least one result, got none")
    first = tuple(chunks[0].lengths.shape)
    for chunk in chunks:
        if tuple(chunk.lengths.shape) != first:
            raise ValueError(
                "chunks must come from one decoder, with one batch size and beam, got lengths of "
                f"shapes {first} and {tuple(chunk.lengths.shape)}"
            )


def _trimmed(be: Backend, x: Array, lengths: Array) -> Array:
    """Drop the columns that are padding in every row, if the lengths are known."""
    known = be.known(lengths)
    return x if known is None else x[..., : int(known.max(initial=0))]


@fused
def _padding_last(be: Backend, labels: Array, frames: Array) -> tuple[Array, Array]:
    """Move each row's padding behind its labels, which keep their order."""
    order = be.xp.argsort(cast_to(be, labels == PADDING, be.xp.int8), axis=-1, stable=True)
    return be.take_along(labels, order, axis=-1), be.take_along(frames, order, axis=-1)


def concatenate(chunks: Sequence[Hypotheses]) -> Hypotheses:
    """Join the results of a stream's consecutive chunks into that of the whole.

    In beam search, this follows each hypothesis back through the ones that it continues. For a
    running transcript, call it on its own last result and the new chunk.

    Parameters
    ----------
    chunks : list of Hypotheses
        Results of one decoder, each decoded from the state of the one before. Any of them may
        itself come from `concatenate`.

    Returns
    -------
    hypotheses : Hypotheses
        With the last chunk's scores and state. `labels` and `frames` are as wide as the longest
        transcript. Under a compiler or on a GPU they are as wide as those of all chunks together.

    Examples
    --------
    >>> def predictor(labels, state):
    ...     return np.zeros((len(labels), 3)), state
    >>> encoded = np.eye(3)[None, [1, 0, 2, 1]]
    >>> def decode(chunk, state):
    ...     return rlcore.decoding.greedy(predictor, np.add, chunk, [2], state, topology="rna")
    >>> first = decode(encoded[:, :2], None)
    >>> rest = decode(encoded[:, 2:], first.state)
    >>> whole = rlcore.decoding.concatenate([first, rest])
    >>> whole.labels, whole.frames
    (array([[1, 2, 1]]), array([[0, 2, 3]]))
    """
    _check_chunks(chunks)
    be = resolve(*[chunk.labels for chunk in chunks])
    with be.scope():
        chunks = [x if be.owns(x.labels) else trees.map(be.asarray, x) for x in chunks]
        xp, scores, state = be.xp, chunks[-1].scores, chunks[-1].state
        labels = [_trimmed(be, chunk.labels, chunk.lengths) for chunk in chunks]
        frames = [_trimmed(be, chunk.frames, chunk.lengths) for chunk in chunks]
        if isinstance(state, BeamState):
            is_empty, ancestors = (scores == -math.inf)[..., None], state.parents
            for i in reversed(range(len(chunks) - 1)):
                for pieces in (labels, frames):
                    inherited = be.take_along(pieces[i], ancestors[..., None], axis=1)
                    pieces[i] = xp.where(is_empty, PADDING, inherited)
                ancestors = be.take_along(chunks[i].state.parents, ancestors, axis=1)
            state = state._replace(parents=ancestors)
        all_labels, all_frames = _padding_last(
            be, xp.concat(labels, axis=-1), xp.concat(frames, axis=-1)
        )
        lengths = count_labels(be, all_labels)
        all_labels, all_frames = (_trimmed(be, x, lengths) for x in (all_labels, all_frames))
    return Hypotheses(all_labels, lengths, all_frames, scores, state)
