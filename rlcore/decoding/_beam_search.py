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
from ._beams import Beam, keep_only, total_scores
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
    """Return the indices of the true flags, or None if the networks should get fixed shapes.

    They should under a compiler, on a library that compiles for each shape, and on a GPU, where
    reading the flags would mean waiting for it.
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

    # Shapes must not vary here. Few extensions survive, so sort those to the front, and run the
    # predictor on blocks of `batch` rows until all of them are done.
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
    """Return the loop's first value: the beams of `start`, active on the chunk's first frame."""
    xp, (batch, size, _) = be.xp, start.scores.shape
    scores = starting_scores(be, chunk, start.scores)
    has_nan, zeros = xp.any(xp.isnan(scores), axis=(1, 2)), xp.zeros_like(chunk.lengths)
    slots = first_slots(be, batch, size) + be.arange(size)
    hashes = cast_to(be, start.hashes, xp.int32)  # wider words would hash to other values
    beam = Beam(scores, hashes, nodes_of_row(be, 0, batch, size), slots)
    active, waiting = keep_only(be, beam, ~has_nan), keep_only(be, beam, xp.zeros_like(has_nan))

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
    """Return the final beams, with their labels read from the history and padded to `width`."""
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

    # If labels can stay on their frame, a frame takes a round for each label and one for the blank.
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
    """Transcribe a batch with a transducer, keeping the `beam` likeliest transcripts of each.

    The search goes frame by frame. Paths with equal transcripts are merged by adding their
    probabilities, and keep the frames of the likelier. So if `beam` exceeds the number of possible
    transcripts, the search is exhaustive::

        score = log(sum of the probabilities of the transcript's paths)

    Only paths with at most `max_symbols` labels on a frame count. Transcripts are compared by a
    64-bit hash, so the cost of a frame does not grow with their length.

    Gradients: no result carries gradient.

    Parameters
    ----------
    predictor : callable
        ``predictor(labels, state)`` takes ``(rows,)`` labels, the blank at first, and returns its
        output ``(rows, H')`` and its new state, in the same shapes for every label. `rows` is any
        number from 1 to ``B * beam``, and row `i` need not belong to utterance `i`. So put whatever
        belongs to an utterance into `encoded` or `state`, not into a closure.
    joiner : callable
        ``joiner(frames, predicted)`` maps ``(rows, H)`` and ``(rows, H')`` to logits or
        log-probabilities ``(rows, V)``. A class at -inf is never emitted. Neither function may
        change its arguments.
    encoded : array (B, T, H)
        The encoder's output, for `B` utterances of at most `T` frames. Padding may hold anything.
        Half precision reaches the joiner as it is, and is scored in float32.
    frames_lengths : int array (B,)
        Each utterance's number of frames, from 0 to `T`.
    state : tree of arrays (B, ...) or None or BeamState
        The predictor's first state, with the batch axis first in every array. Or, to carry on with
        a stream, the `state` of the result for its previous chunk.
    topology : str or TDT or MultiBlank, default "rnnt"
        The one that the model was trained with: "rnnt", "rna" (or "modified"), "constrained", a
        `TDT` or a `MultiBlank`. For the last two, scores are not those of the loss: `sigma` is not
        subtracted, and a path ends with any arc that reaches or passes the last frame. A TDT blank
        of duration 0 moves on by one frame.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens, and costs one more call
        of each network, to learn the number of classes.
    max_symbols : int, default 10
        The most labels on one frame. After that many, a path must take a blank. Memory grows with
        ``B * beam * T * max_symbols``.
    beam : int, default 4
        How many transcripts are kept for each utterance.

    Returns
    -------
    hypotheses : Hypotheses
        Best first: `labels` and their `frames`, both ``(B, beam, W)`` and padded with -1, `lengths`
        and `scores` ``(B, beam)``, and a `BeamState` as `state`. `W` is ``T * max_symbols``, or `T`
        if every label moves on to a later frame. Scores are not normalised by length. If there are
        fewer transcripts than `beam`, the rest have score -inf and length 0. For a chunk of a
        stream, each hypothesis has only the labels that it adds to hypothesis ``state.parents`` of
        the previous chunk; `concatenate` joins them.

    Notes
    -----
    - It works under `jax.jit` and ``torch.compile(fullgraph=True)``. Outside a compiler the loops
      run in Python, and each turn waits for the device, so in JAX use `jit`.
    - Under `torch.compile`, each turn copies the labels so far, which makes long utterances slow.
    - `torch.vmap` and CUDA graphs cannot hold a loop whose length depends on the data.
    - NaN from the joiner gives that utterance NaN scores. So does a length that is out of range,
      where it cannot be checked (under a compiler, or on a GPU).
    - Processes that decode different data call the networks different numbers of times. Gather a
      sharded model first.

    Examples
    --------
    Two frames, on each of which the blank has probability 0.6 and label 1 has 0.4. The likeliest
    path is two blanks, but the likeliest transcript is one label, which has two paths:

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
    searched, max_symbols = search_topology(topology, max_symbols)
    size = _checks.count("beam", beam)
    with be.scope():
        chunk = check_chunk(be, encoded, frames_lengths)
        state = check_state(be, state, chunk, BeamState)
    model = Model(be, predictor, joiner, chunk, searched, blank)
    shape = chunk.lengths.shape[0], size, longest_duration(searched) + 1
    with be.scope():
        if isinstance(state, BeamState):
            _checks.has_shape("state.scores", state.scores, shape, " for this beam and topology")
        else:
            state = _first_state(be, model, chunk, state, shape)
        result = _decode(be, model, chunk, state, searched, max_symbols)
    model.close()
    return result
