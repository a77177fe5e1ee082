"""The labels that a beam search has emitted, as a tree in which hypotheses share their beginnings.

The history has a row for each round of the search, and in it a node for each place in each beam.
A node holds a label, its frame, and the number of the node before it. Row 0 holds the roots: the
hypotheses that the chunk started from. So a round's cost does not grow with the transcripts.
"""

from rlcore_backends import Array, Backend

from .._array_ops import cast_to
from ._hypotheses import PADDING

_LABEL, _FRAME, _PREVIOUS = range(3)


def new_history(be: Backend, rounds: int, batch: int, size: int) -> Array:
    return be.full((rounds + 1, batch, size, 3), PADDING, be.xp.int32)


def nodes_of_row(be: Backend, row: Array | int, batch: int, size: int) -> Array:
    """Return the numbers of one row's nodes, in shape ``(batch, size)``."""
    return be.reshape(row * (batch * size) + be.arange(batch * size), (batch, size))


def new_nodes(be: Backend, labels: Array, frames: Array, previous: Array) -> Array:
    """Return a row for the history, given each of its nodes' parts."""
    parts = be.xp.broadcast_arrays(labels, frames, previous)
    return cast_to(be, be.xp.stack(parts, axis=-1), be.xp.int32)


def trace_back(be: Backend, history: Array, nodes: Array, width: int) -> tuple[Array, Array, Array]:
    """Return the labels and frames that lead to `nodes`, padded to `width`, and each one's root."""
    xp, (rows, batch, size, _) = be.xp, history.shape
    all_nodes, roots = be.reshape(history, (rows * batch * size, 3)), batch * size
    # A root has no label, so that a transcript that has reached its root collects only padding.
    backwards = be.full((width + 1, batch, size, 3), PADDING, history.dtype)

    def step_back(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        nodes, lengths, turn, backwards = carry
        found, goes_on = be.take(all_nodes, nodes), nodes >= roots
        previous = xp.where(goes_on, cast_to(be, found[..., _PREVIOUS], be.index), nodes)
        backwards = be.put(backwards, turn[None], found[None, ...])
        return previous, xp.where(goes_on, lengths + 1, lengths), turn + 1, backwards

    start = nodes, xp.zeros_like(nodes), be.full((), 0, be.index), backwards
    nodes, lengths, _, backwards = be.while_loop(
        lambda carry: xp.any(carry[0] >= roots), step_back, start, (history,)
    )
    turns = lengths[..., None] - 1 - be.arange(width)
    turns = xp.where(turns < 0, width, turns)  # the last row is never written

    def forwards(part: int) -> Array:
        by_hypothesis = xp.permute_dims(backwards[..., part], (1, 2, 0))
        return cast_to(be, be.take_along(by_hypothesis, turns, axis=2), be.index)

    return forwards(_LABEL), forwards(_FRAME), nodes % size
