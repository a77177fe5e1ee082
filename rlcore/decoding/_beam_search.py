"""Beam search: the loop over rounds, which calls the joiner and the predictor."""

import math
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, cast_to, padded
from .._compile import fused
from .._topologies import Topology, TopologyLike
from ._arcs import longest_duration
from ._arguments import Chunk, check_chunk, check_state, search_topology, starting_scores
from ._beams import Beam, only, total_scores
from ._history import new_history, nodes_of_row, trace_back
from ._hypotheses import PADDING, BeamState, Hypotheses, count_labels
from ._model import Joiner, Model, Prediction, Predictor
from ._rounds import SLOTS_PER_PLACE, Extensions, Search, first_slots, is_on_frame, play_round


class _Progress(NamedTuple):
    """What the loop over rounds carries."""

    search: Search
    predictions: Prediction  # with one row for each slot
    history: Array


def _take(be: Backend, tree: Any, rows: Array) -> Any:
    return trees.map(lambda x: be.take(x, rows), tree)


def _flagged_rows(be: Backend, flags: Array) -> Array | None:
    """Return the indices of the true flags, or None where a varying number of rows would not pay.

    That is under a compiler, on a library that compiles for each shape, and on a GPU.
    """
    known = None if be.compiles else be.known(flags)
    return None if known is None else be.adopt(np.flatnonzero(known))


@fused
def _joiner_inputs(
    be: Backend, search: Search, starts: Array, lengths: Array
) -> tuple[Array, Array, Array]:
    """Return whether each active hypothesis needs the joiner, its frame's row and its slot."""
    xp, (batch, size) = be.xp, search.active.slots.shape
    # Padding may hold NaN, so an utterance that has ended borrows the frame of one that has not.
    running = search.frame < lengths
    frame_rows = xp.where(running, starts + search.frame, 0)
    borrowed = xp.max(padded(be, frame_rows, 0, batch + 1))  # an empty batch has no maximum
    frame_rows = xp.where(running, frame_rows, borrowed)
    frame_rows = xp.broadcast_to(frame_rows[:, None], (batch, size))
    inputs = is_on_frame(search, lengths), frame_rows, search.active.slots
    needed, frame_rows, slots = (be.reshape(x, (batch * size,)) for x in inputs)
    return needed, frame_rows, slots


def _join(
    be: Backend, model: Model, chunk: Chunk, search: Search, predicted: Array
) -> tuple[Array, Array, int]:
    """Return the active hypotheses' logits, the row of each among them, and the blank's class."""
    needed, frame_rows, slots = _joiner_inputs(be, search, chunk.starts, chunk.lengths)
    logit_rows, rows = be.arange(needed.shape[0]), _flagged_rows(be, needed)
    if rows is not None:
        rows = rows if rows.shape[0] else logit_rows[:1]  # the user's joiner may refuse 0 rows
        frame_rows, slots = be.take(frame_rows, rows), be.take(slots, rows)
        logit_rows = be.put(be.xp.zeros_like(logit_rows), rows, be.arange(rows.shape[0]))
    logits, blank = model.join(be.take(chunk.encoded, frame_rows), be.take(predicted, slots))
    return logits, be.reshape(logit_rows, search.active.slots.shape), blank


def _predict(
    be: Backend, model: Model, predictions: Prediction, extensions: Extensions, batch: int
) -> Prediction:
    """Store the predictor's result for each extension that has survived its round."""

    def predict_rows(predictions: Prediction, rows: Array) -> Prediction:
        _, labels, parent_slots, slots = _take(be, extensions, rows)
        new = model.predict(labels, _take(be, predictions, parent_slots))
        return trees.map(lambda x, values: be.put(x, slots, values), predictions, new)

    if (rows := _flagged_rows(be, extensions.survives)) is not None:
        return predict_rows(predictions, rows) if rows.shape[0] else predictions

    # Few survive, so where shapes must not vary they go first, in as many blocks as they fill.
    survives = cast_to(be, extensions.survives, be.index)
    count, survivors_first = be.xp.sum(survives), be.xp.argsort(-survives, stable=True)

    def predict_block(carry: tuple[Array, Prediction]) -> tuple[Array, Prediction]:
        done, predictions = carry
        rows = be.take(survivors_first, done + be.arange(batch))
        return done + batch, predict_rows(predictions, rows)

    start = be.full((), 0, be.index), predictions
    return be.while_loop(lambda carry: carry[0] < count, predict_block, start, extensions)[1]


def _first_state(be: Backend, model: Model, chunk: Chunk, state: Any, shape: Shape) -> BeamState:
    """Return beams that hold only the empty transcript. `shape` is that of their scores."""
    xp, (batch, size, durations) = be.xp, shape
    utterances = xp.broadcast_to(be.arange(batch)[:, None], (batch, size))
    is_start = (be.arange(size) == 0)[:, None] & (be.arange(durations) == 0)
    predicted, predictor_state = _take(be, model.start(state), utterances)
    return BeamState(
        predicted,
        predictor_state,
        scores=xp.where(is_start, be.full(shape, 0, chunk.dtype), -math.inf),
        frames_seen=xp.zeros_like(chunk.lengths),
        hashes=be.full((batch, size, 2), 0, xp.int32),
        parents=xp.zeros_like(utterances),
    )


def _first_progress(be: Backend, chunk: Chunk, start: BeamState, rounds: int) -> _Progress:
    xp, (batch, size, _) = be.xp, start.scores.shape
    scores = starting_scores(be, chunk, start.scores)
    has_nan, zeros = xp.any(xp.isnan(scores), axis=(1, 2)), xp.zeros_like(chunk.lengths)
    slots = first_slots(be, batch, size) + be.arange(size)
    beam = Beam(scores, start.hashes, nodes_of_row(be, 0, batch, size), slots)
    active, waiting = only(be, beam, ~has_nan), only(be, beam, xp.zeros_like(has_nan))

    def into_slots(x: Array) -> Array:
        repeated = xp.concat([x] * SLOTS_PER_PLACE, axis=1)
        return be.reshape(repeated, (batch * SLOTS_PER_PLACE * size, *x.shape[2:]))

    return _Progress(
        Search(active, waiting, zeros, zeros, has_nan, rounds=be.full((), 0, be.index)),
        trees.map(into_slots, Prediction(start.predicted, start.predictor_state)),
        new_history(be, rounds, batch, size),
    )


def _result(
    be: Backend, last: _Progress, chunk: Chunk, frames_seen: Array, width: int
) -> Hypotheses:
    xp, beam = be.xp, last.search.active
    scores = xp.where(last.search.has_nan[:, None, None], math.nan, beam.scores)
    totals = total_scores(be, scores)
    # An empty place points to its own root, which has no labels.
    nodes = xp.where(totals > -math.inf, beam.nodes, nodes_of_row(be, 0, *totals.shape))
    labels, frames, parents = trace_back(be, last.history, nodes, width)
    frames = xp.where(labels == PADDING, PADDING, frames_seen[:, None, None] + frames)
    predicted, predictor_state = _take(be, last.predictions, beam.slots)
    frames_seen = frames_seen + chunk.lengths
    state = BeamState(predicted, predictor_state, scores, frames_seen, beam.hashes, parents)
    return Hypotheses(labels, count_labels(be, labels), frames, totals, state)


def _decode(
    be: Backend, model: Model, chunk: Chunk, start: BeamState, topology: Topology, max_symbols: int
) -> Hypotheses:
    def step(progress: _Progress) -> _Progress:
        search, predictions, history = progress
        logits, logit_rows, blank = _join(be, model, chunk, search, predictions.predicted)
        options: dict[str, Any] = {"topology": topology, "blank": blank, "max_symbols": max_symbols}
        search, extensions, nodes = play_round(
            be, search, logits, logit_rows, chunk.lengths, **options
        )
        history = be.put(history, search.rounds[None], nodes[None, ...])
        predictions = _predict(be, model, predictions, extensions, chunk.lengths.shape[0])
        return _Progress(search, predictions, history)

    # If labels can stay on their frame, it takes a round for each of them and one for the blank.
    rounds_per_frame = max_symbols + 1 if 0 in topology.label_durations else 1
    last = be.while_loop(
        lambda x: be.xp.any(x.search.frame < chunk.lengths),
        step,
        _first_progress(be, chunk, start, chunk.max_frames * rounds_per_frame),
        (chunk.encoded, chunk.lengths),
    )
    return _result(be, last, chunk, start.frames_seen, chunk.max_frames * max_symbols)


def beam_search(
    predictor: Predictor,
    joiner: Joiner,
    encoded: ArrayLike,
    frames_lengths: ArrayLike,
    state: Any,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
    max_symbols: int = 10,
    beam: int = 4,
) -> Hypotheses:
    """Decode a batch by keeping the `beam` likeliest transcripts of each utterance, frame by frame.

    Paths with equal transcripts are merged by adding their probabilities, and keep the frames of
    the likelier. So if the beam has more places than there are transcripts, a score is the
    logarithm of the summed probability of all paths with at most `max_symbols` labels on a frame.

    Parameters
    ----------
    predictor, joiner
        As for `greedy`, but with any number of rows from 1 to ``B * beam``.
    encoded, frames_lengths, state, topology, blank, max_symbols
        As for `greedy`. The predictor's first state has no beam axis.
    beam
        How many transcripts are kept.

    Returns
    -------
    hypotheses
        With a beam axis after the batch axis, best first, and a `BeamState`. Scores are not
        normalised by length. For a chunk of a stream, each hypothesis has the labels that it adds
        to hypothesis ``state.parents`` of the previous chunk; `concatenate` joins them.

    Examples
    --------
    Two frames, on each of which the blank has probability 0.6 and label 1 has 0.4:

    >>> def predictor(labels, state):
    ...     return np.zeros((len(labels), 2)), state
    >>> encoded = np.log([[[0.6, 0.4], [0.6, 0.4]]])
    >>> result = rlcore.decoding.beam_search(
    ...     predictor, np.add, encoded, [2], None, topology="rna", beam=3
    ... )
    >>> result.labels[0].tolist(), np.exp(result.scores[0]).round(2).tolist()
    ([[1, -1], [-1, -1], [1, 1]], [0.48, 0.36, 0.16])
    """
    be = resolve(encoded, frames_lengths, *trees.leaves(state))
    arcs, max_symbols = search_topology(topology, max_symbols)
    size = _checks.count("beam", beam)
    with be.scope():
        chunk = check_chunk(be, encoded, frames_lengths)
        state = check_state(be, state, chunk, BeamState)
    model = Model(be, predictor, joiner, chunk, arcs, blank)
    shape = chunk.lengths.shape[0], size, longest_duration(arcs) + 1
    with be.scope():
        if isinstance(state, BeamState):
            _checks.has_shape("state.scores", state.scores, shape, " for this beam and topology")
        else:
            state = _first_state(be, model, chunk, state, shape)
        result = _decode(be, model, chunk, state, arcs, max_symbols)
    model.close()
    return result
