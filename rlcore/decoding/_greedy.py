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
    label_frame: Array  # the frame on which that label was emitted


class _Windows(NamedTuple):
    """How the joiner's `B` rows are shared out: a window of frames for each searching utterance.

    An utterance is *searching* while it has frames left and has not found its next label.
    """

    searching: Array  # a scalar: the number of such utterances
    size: Array  # a scalar: the frames in each window
    first_row: Array  # for each utterance, where its window starts
    utterance: Array  # for each row, the utterance that uses it
    encoded_row: Array  # for each row, where its frame is in `Chunk.encoded`


class _Progress(NamedTuple):
    """What the loop over labels carries."""

    paths: _Paths
    prediction: Prediction
    turn: Array  # a scalar: how many turns the outer loop has made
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

    # All rows of a window share one prediction, so they hold only up to the first label or jump.
    searching, ahead = _is_searching(paths, lengths), be.arange(_WIDEST_WINDOW)
    usable = xp.minimum(windows.size, lengths - paths.frame)[:, None]
    rows = xp.where(searching[:, None] & (ahead < usable), windows.first_row[:, None] + ahead, 0)
    is_last = be.take((arcs.label != PADDING) | (arcs.duration != 1), rows) | (ahead + 1 >= usable)
    num_blanks = xp.argmax(cast_to(be, is_last, xp.int8), axis=1)
    last_row = be.take_last(rows, num_blanks)
    label, duration = be.take(arcs.label, last_row), be.take(arcs.duration, last_row)

    gained = xp.sum(xp.where(ahead <= num_blanks[:, None], be.take(arcs.score, rows), 0.0), axis=1)
    symbols = xp.where(duration > 0, 0, xp.where(num_blanks > 0, 0, paths.symbols) + 1)
    last_frame = paths.frame + num_blanks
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
    xp, lengths = be.xp, chunk.lengths
    loop_inputs = chunk.encoded, lengths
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
        return be.while_loop(lambda carry: carry[1].searching > 0, try_frames, first, loop_inputs)[
            0
        ]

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
        lambda x: xp.any(x.paths.label != PADDING), emit_labels, first, loop_inputs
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
    """Transcribe a batch with a transducer, taking the likeliest token at each step.

    The predictor runs once at the start, and once for each label of the longest transcript.

    Gradients: no result carries gradient.

    Parameters
    ----------
    predictor : callable
        ``predictor(labels, state)`` takes ``(B,)`` labels, the blank at first, and returns its
        output ``(B, H')`` and its new state, in the same shapes for every label. It must not change
        its arguments.
    joiner : callable
        ``joiner(frames, predicted)`` maps ``(B, H)`` and ``(B, H')`` to logits or log-probabilities
        ``(B, V)``, and must not change its arguments. A class at -inf is never emitted. Row `i`
        need not belong to utterance `i`, since several frames of one utterance are tried at once.
        So put whatever belongs to an utterance into `encoded` or `state`, not into a closure.
    encoded : array (B, T, H)
        The encoder's output, for `B` utterances of at most `T` frames. Padding may hold anything.
        Half precision reaches the joiner as it is, and is scored in float32.
    frames_lengths : int array (B,)
        Each utterance's number of frames, from 0 to `T`.
    state : tree of arrays (B, ...) or None or GreedyState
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
        The most labels on one frame. After that many, the path takes a blank of one frame, whose
        log-probability counts in the score.

    Returns
    -------
    hypotheses : Hypotheses
        `labels` and their `frames`, both ``(B, W)`` and padded with -1, `lengths` ``(B,)``, the
        log-probability of each path as `scores` ``(B,)``, and a `GreedyState` as `state`. `W` is
        ``T * max_symbols``, or `T` if every label moves on to a later frame.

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
    >>> def predictor(labels, state):  # discourages a repeat of the last label
    ...     return -2.0 * np.eye(3)[labels] * (labels[:, None] > 0), state
    >>> encoded = np.array([[[0.5, 1, 0], [0.5, 1, 0], [0.5, -1, 1]]])
    >>> result = rlcore.decoding.greedy(predictor, np.add, encoded, [3], None, max_symbols=2)
    >>> result.labels, result.frames
    (array([[ 1,  2, -1, -1, -1, -1]]), array([[ 0,  2, -1, -1, -1, -1]]))
    """
    be = resolve(encoded, frames_lengths, *trees.leaves(state))
    searched, max_symbols = search_topology(topology, max_symbols)
    with be.scope():
        chunk = check_chunk(be, encoded, frames_lengths)
        state = check_state(be, state, chunk, GreedyState)
    model = Model(be, predictor, joiner, chunk, searched, blank)
    with be.scope():
        if not isinstance(state, GreedyState):
            zeros = be.xp.zeros_like(chunk.lengths)
            state = GreedyState(*model.start(state), cast_to(be, zeros, chunk.dtype), zeros, zeros)
        result = _decode(be, model, chunk, state, searched, max_symbols)
    model.close()
    return result
