"""Reading the joiner's logits as the arcs that leave a cell, one cell for each row.

The arcs are those of the losses, but for three things. A TDT blank of duration 0 moves on by one
frame. An arc may reach beyond the last frame, since the stream may go on. And `sigma`, which only
shapes training, is not subtracted.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend

from .._primitives.cells import is_blank
from .._primitives.softmax import normalized
from .._topologies import Topology
from ._hypotheses import PADDING


class Arc(NamedTuple):
    """One arc for each row. Each field has shape ``(rows,)``."""

    label: Array  # `PADDING` for a blank
    duration: Array
    score: Array


class Arcs(NamedTuple):
    """Each row's blank arcs and its likeliest labels, as log-probabilities."""

    #: Shape ``(rows, longest duration + 1)``: entry `d` scores a blank that moves on by `d` frames.
    blank_scores: Array
    #: The same shape: what to add to a label's score for moving on by `d` frames.
    duration_scores: Array
    #: Shape ``(rows, count)``, likeliest first.
    label_scores: Array
    labels: Array


def longest_duration(topology: Topology) -> int:
    return max(topology.blank_durations + topology.label_durations)


def _split(logits: Array, topology: Topology) -> tuple[Array, Array]:
    """Return the tokens' logits and the durations' logits. Only TDT has any of the latter."""
    tokens = logits.shape[1] - topology.duration_logits
    return logits[:, :tokens], logits[:, tokens:] if topology.duration_logits else None


def _look_up(be: Backend, durations: tuple[int, ...], index: Array) -> Array:
    """Return ``durations[index]``, and the first duration where `index` is out of range."""
    found = be.full(index.shape, durations[0], be.index)
    for i, duration in enumerate(durations[1:], 1):
        found = be.xp.where(index == i, duration, found)
    return found


def likeliest_arc(
    be: Backend, logits: Array, must_move: Array, topology: Topology, blank: int
) -> Arc:
    """Return the likeliest token and duration, or a blank of one frame where `must_move` holds.

    `must_move` flags the rows that have emitted `max_symbols` labels on their frame.
    """
    xp = be.xp
    token_logits, duration_logits = _split(logits, topology)
    token = xp.where(must_move, blank, xp.argmax(token_logits, axis=1))
    chose_blank = is_blank(token, blank, topology.big_blanks)
    score = be.take_last(normalized(be, token_logits), token)
    if duration_logits is None:
        blank_duration = _look_up(be, topology.blank_durations, blank - token)
        duration = xp.where(chose_blank, blank_duration, topology.label_durations[0])
    else:
        durations, choice = topology.label_durations, xp.argmax(duration_logits, axis=1)
        if 0 in durations:  # otherwise no label stays on its frame, and no row must move
            choice = xp.where(must_move, durations.index(0), choice)
        score = score + be.take_last(normalized(be, duration_logits), choice)
        duration = _look_up(be, durations, choice)
        duration = xp.where(chose_blank & (duration == 0), 1, duration)
    return Arc(xp.where(chose_blank, PADDING, token), duration, score)


def likeliest_arcs(be: Backend, logits: Array, count: int, topology: Topology, blank: int) -> Arcs:
    """Return all blank arcs, and the arcs of up to `count` labels."""
    xp = be.xp
    token_logits, duration_logits = _split(logits, topology)
    log_probs = normalized(be, token_logits)
    rows, tokens = log_probs.shape
    impossible = be.full((rows,), -math.inf, logits.dtype)

    def by_duration(scores: dict[int, Array]) -> Array:
        columns = [scores.get(d, impossible) for d in range(longest_duration(topology) + 1)]
        return xp.stack(columns, axis=1)

    if duration_logits is None:
        of_blanks = {d: log_probs[:, blank - i] for i, d in enumerate(topology.blank_durations)}
        of_durations = {topology.label_durations[0]: xp.zeros_like(impossible)}
    else:
        duration_log_probs = normalized(be, duration_logits)
        of_durations = {d: duration_log_probs[:, i] for i, d in enumerate(topology.label_durations)}
        of_blanks = {d: log_probs[:, blank] + score for d, score in of_durations.items()}
        if 0 in of_blanks:
            of_blanks[1] = xp.logaddexp(of_blanks.pop(0), of_blanks.get(1, impossible))
    blanks = is_blank(be.arange(tokens), blank, topology.big_blanks)
    of_labels = xp.where(blanks, -math.inf, log_probs)
    label_scores, labels = be.top_k(of_labels, min(count, tokens))
    return Arcs(by_duration(of_blanks), by_duration(of_durations), label_scores, labels)
