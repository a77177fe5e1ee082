"""One round of beam search, in which each hypothesis on the current frame takes one arc.

Each utterance has two beams. The *active* one holds the hypotheses that have yet to leave the
current frame, and the *waiting* one those that have left it. A round moves the active hypotheses to
the waiting beam by their blanks, and extends them by their likeliest labels. Extensions that stay
on the frame are the next round's active beam. Once there are none, the utterance goes to its next
frame, without waiting for the rest of the batch.
"""

import math
from typing import NamedTuple

from rlcore_backends import Array, Backend, trees

from .._array_ops import along, cast_to
from .._compile import fused
from .._topologies import Topology
from ._arcs import Arcs, likeliest_arcs
from ._beams import Beam, extended_hashes, keep_only, likeliest, merged, pick
from ._history import new_nodes, nodes_of_row

#: Slots for the predictor's results, for each place in a beam: one for an active hypothesis, one
#: for a waiting one, and one for an extension. Hypotheses move by passing their slot's number on.
SLOTS_PER_PLACE = 3


class Search(NamedTuple):
    """How far each utterance has come."""

    active: Beam
    waiting: Beam
    frame: Array  # shape (B,), within the chunk
    symbols: Array  # shape (B,): how many labels the active hypotheses have emitted on that frame
    has_nan: Array  # shape (B,)
    rounds: Array  # a scalar


class Extensions(NamedTuple):
    """The transcripts that a round made by adding a label. Each field has shape ``(B * size,)``."""

    survives: Array  # whether it is still in a beam, so that the predictor must run on it
    labels: Array  # the label that was added
    parent_slots: Array  # where the predictor's state before that label is
    slots: Array  # where the predictor's new result goes


def first_slots(be: Backend, batch: int, size: int) -> Array:
    """Return each utterance's first slot, in shape ``(batch, 1)``."""
    return be.arange(batch)[:, None] * (SLOTS_PER_PLACE * size)


def is_on_frame(search: Search, lengths: Array) -> Array:
    """Flag the active hypotheses that have a path to the current frame, and so need the joiner."""
    return (search.active.scores[..., 0] > -math.inf) & (search.frame < lengths)[:, None]


def _free_slots(be: Backend, search: Search) -> Array:
    """Return, for each place in a beam, a slot that no hypothesis holds."""
    xp, (batch, size) = be.xp, search.active.slots.shape
    first = first_slots(be, batch, size)
    held = xp.concat([search.active.slots, search.waiting.slots], axis=1) - first
    is_held = xp.any(held[:, :, None] == be.arange(SLOTS_PER_PLACE * size), axis=1)
    return first + xp.argsort(cast_to(be, is_held, xp.int8), axis=1, stable=True)[:, :size]


def _extend(
    be: Backend, search: Search, arcs: Arcs, may_emit: Array, blank: int
) -> tuple[Beam, Beam, Array]:
    """Return the likeliest extensions by one label, the hypotheses they extend, and the labels."""
    xp, active = be.xp, search.active
    batch, size, count = arcs.labels.shape
    scores = xp.where(may_emit[..., None], active.scores[..., :1] + arcs.label_scores, -math.inf)
    scores, choices = be.top_k(be.reshape(scores, (batch, size * count)), size)
    exists, parent_places = scores > -math.inf, choices // count
    labels = xp.where(
        exists, pick(be, be.reshape(arcs.labels, (batch, size * count)), choices), blank
    )
    parents = trees.map(lambda x: pick(be, x, parent_places), active)
    extensions = Beam(
        scores=scores[..., None] + pick(be, arcs.duration_scores, parent_places),
        hashes=extended_hashes(be, parents.hashes, labels),
        nodes=nodes_of_row(be, search.rounds + 1, batch, size),
        slots=_free_slots(be, search),
    )
    return keep_only(be, extensions, exists), parents, labels


def _either(be: Backend, flags: Array, chosen: Beam, other: Beam) -> Beam:
    """Return the beam `chosen` for the utterances whose flag is true, and `other` for the rest."""
    return trees.map(lambda x, y: be.xp.where(along(be, flags, x), x, y), chosen, other)


@fused
def play_round(
    be: Backend,
    search: Search,
    logits: Array,
    logit_rows: Array,
    lengths: Array,
    *,
    topology: Topology,
    blank: int,
    max_symbols: int,
) -> tuple[Search, Extensions, Array]:
    """Return the search after one round, the predictor's work, and a new row for the history.

    `logit_rows` has shape ``(B, size)``, and gives the row of `logits` for each hypothesis that
    `is_on_frame` flags.
    """
    xp, active = be.xp, search.active
    batch, size, durations = active.scores.shape
    is_now = be.arange(durations) == 0
    arcs = likeliest_arcs(be, logits, size, topology, blank)
    arcs = trees.map(lambda x: be.take(x, logit_rows), arcs)
    on_frame = is_on_frame(search, lengths)
    is_nan = on_frame & xp.any(xp.isnan(arcs.blank_scores), axis=-1)
    on_frame = on_frame & ~is_nan

    # Hypotheses leave the frame by a blank, or have paths that already skip it.
    by_blanks = xp.where(on_frame[..., None], active.scores[..., :1] + arcs.blank_scores, -math.inf)
    leaving = xp.where(is_now, -math.inf, xp.logaddexp(active.scores, by_blanks))
    waiting = merged(be, search.waiting, active._replace(scores=leaving))

    # Extend by labels. An extension whose label takes time leaves the frame too.
    may_emit = on_frame & (search.symbols < max_symbols)[:, None]
    extensions, parents, labels = _extend(be, search, arcs, may_emit, blank)
    if max(topology.label_durations) > 0:
        leaving = xp.where(is_now, -math.inf, extensions.scores)
        waiting = merged(be, waiting, extensions._replace(scores=leaving))
    waiting, totals = likeliest(be, waiting, size)

    # Further arcs only lower a score, so an extension below the whole waiting beam is dropped.
    stays = extensions.scores[..., 0] > totals[:, -1:]
    staying = xp.where(stays[..., None] & is_now, extensions.scores, -math.inf)
    holds_slot = extensions.slots[:, :, None] == waiting.slots[:, None, :]
    survives = stays | xp.any(holds_slot & (totals > -math.inf)[:, None, :], axis=2)

    running, frame_goes_on = search.frame < lengths, xp.any(stays, axis=1)
    # On the next frame, every path is one frame nearer. A roll does that, as entry 0 is -inf.
    on_next_frame = waiting._replace(scores=xp.roll(waiting.scores, -1, axis=-1))
    next_active = _either(be, frame_goes_on, extensions._replace(scores=staying), on_next_frame)
    after = Search(
        active=_either(be, running, next_active, active),
        waiting=keep_only(be, waiting, frame_goes_on),
        frame=xp.where(running & ~frame_goes_on, search.frame + 1, search.frame),
        symbols=xp.where(frame_goes_on, search.symbols + 1, 0),
        has_nan=search.has_nan | xp.any(is_nan, axis=1),
        rounds=search.rounds + 1,
    )
    work = survives, labels, parents.slots, extensions.slots
    return (
        after,
        Extensions(*[be.reshape(x, (batch * size,)) for x in work]),
        new_nodes(be, labels, search.frame[:, None], parents.nodes),
    )
