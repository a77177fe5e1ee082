"""Greedy decoding that loops over labels, not frames.

Each turn of the outer loop gives every utterance its next label, and runs the predictor once. The
inner loop finds those labels, by following blanks with the joiner alone. Utterances that have
found theirs lend their rows of the joiner's batch to the others, which then try several frames at
once. So one long pause does not cost the whole batch a call for each of its frames.
"""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, resolve, trees

from .._array_ops import ArrayLike, along, cast_to, clamp
from .._compile import fused
from .._topologies import Topology, TopologyLike
from ._arcs import likeliest_arc
from ._arguments import Chunk, check_chunk, check_state, search_topology, starting_scores
from ._hypotheses import PADDING, GreedyState, Hypotheses, count_labels
from ._model import Joiner, Model, Prediction, Predictor

#: The most frames that an utterance tries at once.
_WIDEST_WINDOW = 16


class _Paths(NamedTuple):
    """How far each utterance has come. Each field has shape ``(B,)``."""

    frame: Array  # within the chunk
    symbols: Array  # how many labels have been emitted on that frame
    score: Array
    label: Array  # one that the predictor has yet to see, or `PADDING`
    label_frame: Array


class _Windows(NamedTuple):
    """How the joiner's `B` rows are shared out: a window of frames for each searching utterance."""

    searching: Array  # a scalar: the number of such utterances
    size: Array  # a scalar
    first_row: Array  # for each utterance
    utterance: Array  # for each row
    encoded_row: Array  # for each row, where its frame is in `Chunk.encoded`


class _Progress(NamedTuple):
    """What the loop over labels carries."""

    paths: _Paths
    prediction: Prediction
    turn: Array  # a scalar
    labels: Array  # shape (W, B), filled up to `turn`
    frames: Array


def _is_searching(paths: _Paths, lengths: Array) -> Array:
    return (paths.label == PADDING) & (paths.frame < lengths)


@fused
def _share_rows(be: Backend, paths: _Paths, starts: Array, lengths: Array) -> _Windows:
    """Give each searching utterance equally many rows, for its next frames."""
    xp, batch = be.xp, lengths.shape[0]
    searching = cast_to(be, _is_searching(paths, lengths), be.index)
    count = xp.sum(searching)
    num_windows = clamp(be, count, low=1)
    size = clamp(be, batch // num_windows, high=_WIDEST_WINDOW)
    rows, searching_first = be.arange(batch), xp.argsort(-searching, stable=True)
    # Spare rows, and rows beyond an utterance's end, repeat a real frame: padding may hold NaN.
    utterance = be.take(searching_first, xp.minimum(rows // size, num_windows - 1))
    encoded_row = xp.minimum(
        be.take(starts + paths.frame, utterance) + rows % size,
        be.take(starts + lengths - 1, utterance),
    )
    return _Windows(count, size, (be.cumsum(searching, 0) - 1) * size, utterance, encoded_row)


@fused
def _cross_windows(
    be: Backend,
    paths: _Paths,
    windows: _Windows,
    logits: Array,
    starts: Array,
    lengths: Array,
    *,
    topology: Topology,
    blank: int,
    max_symbols: int,
) -> tuple[_Paths, _Windows]:
    """Move each searching utterance over the one-frame blanks in its window, and one arc more.

    Return the next windows too, which saves a backend the cost of a second call.
    """
    xp, batch = be.xp, lengths.shape[0]
    opens_window = be.arange(batch) % windows.size == 0
    must_move = opens_window & (be.take(paths.symbols, windows.utterance) >= max_symbols)
    arcs = likeliest_arc(be, logits, must_move, topology, blank)

    searching, ahead = _is_searching(paths, lengths), be.arange(_WIDEST_WINDOW)
    usable = xp.minimum(windows.size, lengths - paths.frame)[:, None]
    rows = xp.where(searching[:, None] & (ahead < usable), windows.first_row[:, None] + ahead, 0)
    is_last = be.take((arcs.label != PADDING) | (arcs.duration != 1), rows) | (ahead + 1 >= usable)
    blanks = xp.argmax(cast_to(be, is_last, xp.int8), axis=1)
    last_row = be.take_last(rows, blanks)
    label, duration = be.take(arcs.label, last_row), be.take(arcs.duration, last_row)

    gained = xp.sum(xp.where(ahead <= blanks[:, None], be.take(arcs.score, rows), 0.0), axis=1)
    symbols = xp.where(duration > 0, 0, xp.where(blanks > 0, 0, paths.symbols) + 1)
    last_frame = paths.frame + blanks
    moved = _Paths(last_frame + duration, symbols, paths.score + gained, label, last_frame)
    paths = _Paths(*[xp.where(searching, new, old) for new, old in zip(moved, paths, strict=True)])
    return paths, _share_rows(be, paths, starts, lengths)


def _decode(
    be: Backend,
    model: Model,
    chunk: Chunk,
    start: GreedyState,
    topology: Topology,
    max_symbols: int,
) -> Hypotheses:
    xp, lengths, reads = be.xp, chunk.lengths, (chunk.encoded, chunk.lengths)
    batch, width = lengths.shape[0], chunk.max_frames * max_symbols
    zeros, no_labels = be.full((batch,), 0, be.index), be.full((batch,), PADDING, be.index)

    def find_labels(paths: _Paths, predicted: Array) -> _Paths:
        def try_frames(carry: tuple[_Paths, _Windows]) -> tuple[_Paths, _Windows]:
            paths, windows = carry
            logits, blank = model.join(
                be.take(chunk.encoded, windows.encoded_row), be.take(predicted, windows.utterance)
            )
            options: dict[str, Any] = {
                "topology": topology,
                "blank": blank,
                "max_symbols": max_symbols,
            }
            return _cross_windows(be, paths, windows, logits, chunk.starts, lengths, **options)

        first = paths, _share_rows(be, paths, chunk.starts, lengths)
        return be.while_loop(lambda carry: carry[1].searching > 0, try_frames, first, reads)[0]

    def emit_labels(progress: _Progress) -> _Progress:
        paths, before, turn, labels, frames = progress
        found = paths.label != PADDING  # only an utterance that has ended has none
        frame = xp.where(found, start.frames_seen + paths.label_frame, PADDING)
        labels = be.put(labels, turn[None], paths.label[None, :])
        frames = be.put(frames, turn[None], frame[None, :])
        # An utterance that has ended is given label 0, and ignores the result.
        after = model.predict(xp.where(found, paths.label, 0), before)
        after = trees.map(lambda new, old: xp.where(along(be, found, new), new, old), after, before)
        paths = find_labels(paths._replace(label=no_labels), after.predicted)
        return _Progress(paths, after, turn + 1, labels, frames)

    scores = starting_scores(be, chunk, start.scores)
    first = _Progress(
        find_labels(_Paths(start.frames_to_skip, zeros, scores, no_labels, zeros), start.predicted),
        Prediction(start.predicted, start.predictor_state),
        turn=be.full((), 0, be.index),
        labels=be.full((max(width, 1), batch), PADDING, be.index),
        frames=be.full((max(width, 1), batch), PADDING, be.index),
    )
    paths, (predicted, predictor_state), _, labels, frames = be.while_loop(
        lambda x: xp.any(x.paths.label != PADDING), emit_labels, first, reads
    )
    frames_seen, frames_to_skip = start.frames_seen + lengths, paths.frame - lengths
    state = GreedyState(predicted, predictor_state, paths.score, frames_seen, frames_to_skip)
    labels, frames = labels[:width, :].T, frames[:width, :].T
    return Hypotheses(labels, count_labels(be, labels), frames, paths.score, state)


def greedy(
    predictor: Predictor,
    joiner: Joiner,
    encoded: ArrayLike,
    frames_lengths: ArrayLike,
    state: Any,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
    max_symbols: int = 10,
) -> Hypotheses:
    """Decode a batch by following the likeliest arc out of each cell.

    The predictor runs once at the start, and once for each label of the longest transcript. A
    negative `blank` costs one more call of each network, to learn the number of classes.

    Parameters
    ----------
    predictor
        ``predictor(labels, state)`` takes ``(B,)`` labels, the blank at first, and returns
        ``(B, H')`` and its new state.
    joiner
        Maps ``(B, H)`` frames and ``(B, H')`` predictions to ``(B, V)`` logits or
        log-probabilities, each row by itself. Several rows may belong to one utterance.
    encoded
        Shape ``(B, T, H)``. Its padding may hold anything.
    frames_lengths
        Shape ``(B,)``, from 0 to `T`.
    state
        The predictor's first state, which is None or a tree of arrays with a leading batch axis.
        Or, to carry on with a stream, the `state` of the result for its previous chunk.
    topology
        "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a `MultiBlank`, whose `sigma`
        plays no part. A TDT blank of duration 0 moves on by one frame.
    blank
        The blank's class. A negative one counts from the end of the tokens.
    max_symbols
        The most labels on one frame. After that many, the path takes a blank of one frame.

    Returns
    -------
    hypotheses
        Each utterance's labels and their frames, the log-probability of its path, and a
        `GreedyState`. None of them carries gradient.

    Examples
    --------
    >>> def predictor(labels, state):  # discourages a repeat of the last label
    ...     return -2.0 * np.eye(3)[labels] * (labels[:, None] > 0), state
    >>> encoded = np.array([[[0.5, 1, 0], [0.5, 1, 0], [0.5, -1, 1]]])
    >>> result = rlcore.decoding.greedy(predictor, np.add, encoded, [3], None, max_symbols=2)
    >>> result.labels, result.frames
    (array([[ 1,  2, -1, -1, -1, -1]]), array([[ 0,  2, -1, -1, -1, -1]]))
    """
    be = resolve(encoded, frames_lengths, *trees.leaves(state))
    arcs, max_symbols = search_topology(topology, max_symbols)
    with be.scope():
        chunk = check_chunk(be, encoded, frames_lengths)
        state = check_state(be, state, chunk, GreedyState)
    model = Model(be, predictor, joiner, chunk, arcs, blank)
    with be.scope():
        if not isinstance(state, GreedyState):
            zeros = be.xp.zeros_like(chunk.lengths)
            state = GreedyState(*model.start(state), cast_to(be, zeros, chunk.dtype), zeros, zeros)
        result = _decode(be, model, chunk, state, arcs, max_symbols)
    model.close()
    return result
