"""Checking the arguments that the decoders share."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType, trees

from .. import _checks
from .._array_ops import ArrayLike, along, as_rows, cast_to, padded, widened
from .._topologies import RNNT, Topology, TopologyLike, check_topology
from ._hypotheses import BeamState, GreedyState, Hypotheses


class Chunk(NamedTuple):
    """The frames that one call decodes: whole utterances, or the next part of each stream."""

    #: Shape ``(B * T, H)``. If `T` is 0, each utterance gets one frame of padding.
    encoded: Array
    #: Shape ``(B,)``: the row of `encoded` at which each utterance starts.
    starts: Array
    #: Shape ``(B,)``. A length that is out of range and could not be checked is 0 here.
    lengths: Array
    #: Shape ``(B,)``: False for such a length.
    length_in_range: Array
    #: `T`.
    max_frames: int
    #: The dtype in which scores are computed.
    dtype: DType


def check_chunk(be: Backend, encoded: ArrayLike, frames_lengths: ArrayLike) -> Chunk:
    encoded = be.stop_gradient(_checks.stored_floats(be, "encoded", encoded))
    if encoded.ndim != 3:
        raise ValueError(f"encoded must have shape (B, T, H), got {tuple(encoded.shape)}")
    batch, max_frames, _ = encoded.shape
    lengths = _checks.indices(be, "frames_lengths", frames_lengths, max_frames + 1)
    _checks.has_shape("frames_lengths", lengths, (batch,), ", one per utterance")
    length_in_range = (lengths >= 0) & (lengths <= max_frames)
    encoded = padded(be, encoded, 1, max(max_frames, 1))
    return Chunk(
        encoded=as_rows(be, encoded),
        starts=be.arange(batch) * encoded.shape[1],
        lengths=be.xp.where(length_in_range, lengths, 0),
        length_in_range=length_in_range,
        max_frames=max_frames,
        dtype=widened(be, encoded.dtype),
    )


def starting_scores(be: Backend, chunk: Chunk, scores: Array) -> Array:
    """Return a state's scores in the chunk's dtype, with NaN for an utterance of bad length."""
    length_in_range = along(be, chunk.length_in_range, scores)
    return be.xp.where(length_in_range, cast_to(be, scores, chunk.dtype), math.nan)


def search_topology(topology: TopologyLike, max_symbols: Any) -> tuple[Topology, int]:
    """Return the topology to search, and the most labels that it allows on one frame."""
    checked, max_symbols = check_topology(topology), _checks.count("max_symbols", max_symbols)
    if checked.label_pays_blank:  # then each label is followed by RNN-T's blank on the same frame
        return RNNT, 1
    return checked, max_symbols if 0 in checked.label_durations else 1


def check_state(be: Backend, state: Any, chunk: Chunk, state_class: type) -> Any:
    """Return a predictor's first state, or a decoder's state of `state_class`, on `be`."""
    if isinstance(state, Hypotheses):
        raise TypeError("state must be the `state` of the previous result, got the whole result")
    if isinstance(state, GreedyState | BeamState) and not isinstance(state, state_class):
        raise TypeError(
            f"state must be the predictor's first state or a {state_class.__name__}, got a "
            f"{type(state).__name__}; carry a stream on with the decoder that began it"
        )

    def check_leaf(x: Any) -> Array:
        if not be.owns(x):
            holder, x = _checks.array_without_moving(be, "state", x)
            x = be.asarray(x, chunk.dtype if _checks.kind(holder, x) == "float" else None)
        if x.ndim == 0 or x.shape[0] != chunk.lengths.shape[0]:
            raise ValueError(
                f"each array in state must have the batch axis first, of length "
                f"{chunk.lengths.shape[0]}, got shape {tuple(x.shape)}"
            )
        return be.stop_gradient(x)

    return trees.map(check_leaf, state)
