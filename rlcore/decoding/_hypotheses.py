"""What the decoders return, and joining the results of a stream's chunks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, resolve

from .._array_ops import cast_to, count_true
from .._compile import fused

#: What `labels` and `frames` hold where there is no label.
PADDING = -1


class GreedyState(NamedTuple):
    """Where `greedy` stopped. Pass it as `state` with the next chunk of the stream.

    Attributes
    ----------
    predicted, predictor_state
        What the predictor returned for the last label.
    scores
        Shape ``(B,)``: the log-probability of the path so far.
    frames_seen
        Shape ``(B,)``: the length of the stream so far.
    frames_to_skip
        Shape ``(B,)``: by how many frames the last duration reached beyond the stream's end.
    """

    predicted: Array
    predictor_state: Any
    scores: Array
    frames_seen: Array
    frames_to_skip: Array


class BeamState(NamedTuple):
    """Where `beam_search` stopped. Pass it as `state` with the next chunk of the stream.

    Attributes
    ----------
    predicted, predictor_state
        What the predictor returned for each hypothesis's last label, with the leading axes
        ``(B, beam)``.
    scores
        Shape ``(B, beam, longest duration + 1)``: entry `d` is the log-probability of the
        hypothesis's paths that go on after skipping `d` frames.
    frames_seen
        Shape ``(B,)``: the length of the stream so far.
    hashes
        Shape ``(B, beam, 2)``: 64 bits that stand for each hypothesis's whole transcript.
    parents
        Shape ``(B, beam)``: which hypothesis of the previous chunk each one continues.
    """

    predicted: Array
    predictor_state: Any
    scores: Array
    frames_seen: Array
    hashes: Array
    parents: Array


class Hypotheses(NamedTuple):
    """The result of decoding. Beam search adds a beam axis after the batch axis, best first.

    Attributes
    ----------
    labels
        Shape ``(B, W)``: the labels that this call emitted, padded with -1. `W` is the most that
        its frames allow: ``T * max_symbols``, or `T` if every label moves on to a later frame.
    lengths
        Shape ``(B,)``: how many labels there are.
    frames
        Shape ``(B, W)``: each label's frame, counted from the stream's start and padded with -1.
    scores
        Shape ``(B,)``: the log-probability, from the stream's start. A place in the beam that no
        transcript fills has -inf, and no labels.
    state
        A `GreedyState` or a `BeamState`, to carry on from.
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
    order = be.xp.argsort(cast_to(be, labels == PADDING, be.xp.int8), axis=-1, stable=True)
    return be.take_along(labels, order, axis=-1), be.take_along(frames, order, axis=-1)


def concatenate(chunks: Sequence[Hypotheses]) -> Hypotheses:
    """Join the results of a stream's consecutive chunks into that of the whole.

    In beam search, this follows each hypothesis back through the ones that it continues.

    Parameters
    ----------
    chunks
        Results of one decoder, each decoded from the state of the one before. Any of them may
        itself come from `concatenate`.

    Returns
    -------
    hypotheses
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
    xp, scores, state = be.xp, chunks[-1].scores, chunks[-1].state
    with be.scope():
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
