"""Beams of hypotheses: merging equal transcripts, and keeping the likeliest.

A beam has `size` *places* for each utterance, each of which holds a hypothesis or is empty. The
predictor's results are too large to reorder with the beam, so they stay in a table of *slots*, and
a hypothesis holds the number of its slot.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend, trees

from .._array_ops import along, cast_to
from .._compile import fused

# Odd, so that multiplying loses no bits. One for each of a hash's two words.
_MULTIPLIERS = 0x2C1B3C6D, 0x297A2D39


class Beam(NamedTuple):
    """Different transcripts of each utterance. Each field starts with the axes ``(B, size)``."""

    #: Entry `d` of the last axis is the log-probability of the transcript's paths whose next arc
    #: starts `d` frames after the current one. All are -inf in an empty place.
    scores: Array
    #: A hash of the transcript in two int32 words, so that a comparison takes constant time.
    hashes: Array
    #: The node of the last label in the history.
    nodes: Array
    #: The slot that holds the predictor's result for the transcript.
    slots: Array


def extended_hashes(be: Backend, hashes: Array, labels: Array) -> Array:
    """Return the hashes of transcripts after one more label."""
    words = []
    for i, multiplier in enumerate(_MULTIPLIERS):
        # Adding 1 keeps a label of 0 from leaving the empty transcript's hash of 0 as it is.
        word = hashes[..., i] + cast_to(be, labels, hashes.dtype) + 1
        for _ in range(2):
            word = word * multiplier
            word = word ^ ((word >> 16) & 0xFFFF)
        words.append(word)
    return be.xp.stack(words, axis=-1)


@fused
def total_scores(be: Backend, scores: Array) -> Array:
    """Return each transcript's log-probability, summed over the frames that its paths reach."""
    total = scores[..., 0]
    for d in range(1, scores.shape[-1]):
        total = be.xp.logaddexp(total, scores[..., d])
    return total


def pick(be: Backend, x: Array, places: Array) -> Array:
    """Return ``x[b, places[b, i]]`` for an array of shape ``(B, size, ...)``."""
    batch, size = x.shape[:2]
    rows = be.arange(batch)[:, None] * size + places
    return be.take(be.reshape(x, (batch * size, *x.shape[2:])), rows)


def keep_only(be: Backend, beam: Beam, kept: Array) -> Beam:
    """Empty the places that are not `kept`, whose shape is ``(B,)`` or ``(B, size)``."""
    return beam._replace(scores=be.xp.where(along(be, kept, beam.scores), beam.scores, -math.inf))


def merged(be: Backend, first: Beam, second: Beam) -> Beam:
    """Join two beams into one of both sizes together.

    Where a transcript is in both, the likelier copy gets the sum of the two probabilities, and the
    other copy's place is emptied.
    """
    xp = be.xp
    first_total, second_total = total_scores(be, first.scores), total_scores(be, second.scores)
    same = (first_total > -math.inf)[:, :, None] & (second_total > -math.inf)[:, None, :]
    for i in range(len(_MULTIPLIERS)):
        same = same & (first.hashes[:, :, None, i] == second.hashes[:, None, :, i])
    first_wins = first_total[:, :, None] >= second_total[:, None, :]

    def after_merging(own: Beam, other: Beam, wins: Array, other_axis: int) -> Beam:
        twin = xp.argmax(cast_to(be, same, xp.int8), axis=other_axis)
        both = xp.logaddexp(own.scores, pick(be, other.scores, twin))
        scores = xp.where(xp.any(same & wins, axis=other_axis)[..., None], both, own.scores)
        return keep_only(be, own._replace(scores=scores), ~xp.any(same & ~wins, axis=other_axis))

    halves = (
        after_merging(first, second, first_wins, 2),
        after_merging(second, first, ~first_wins, 1),
    )
    return trees.map(lambda *pair: xp.concat(pair, axis=1), *halves)


def likeliest(be: Backend, beam: Beam, size: int) -> tuple[Beam, Array]:
    """Return the `size` likeliest transcripts, best first, and their total scores."""
    totals, places = be.top_k(total_scores(be, beam.scores), size)
    return keep_only(be, trees.map(lambda x: pick(be, x, places), beam), totals > -math.inf), totals
