"""Entropies and means of the rows of a matrix. A row's later passes find it in the cache."""

from typing import Any

from ..interface import Stream, View
from ._groups import load_four, over_rows, place, span, total
from ._jit import THREADS, cuda, device
from ._math import INF, ONE, ZERO, exp, load, log, real, store
from ._rows import statistics


@device
def _row_entropy(room: Any, x: Any, cover: Any, shift: Any, scale: Any, log_mass: Any) -> Any:
    (i, stop, step), result = cover, real(x, ZERO)
    while i < stop:
        for entry in load_four(x, i, stop, step):
            log_prob = (entry - shift) * scale - log_mass
            if log_prob != -INF:
                result -= exp(log_prob) * log_prob
        i += 4 * step
    return total(room, result, step)


def _softmax_mean(x: Any, layout: Any, values: Any, out: Any) -> None:
    row, lane = place(layout[2])
    start, stop, step = span(layout, row, lane, row < layout[0])
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    shift, mass = statistics(room, x, (start, stop, step), ONE)
    moment = real(x, ZERO)
    for i in range(start, stop, step):
        moment += exp(x[i] - shift) * values[i - row * layout[1]]
    moment = total(room, moment, step)
    if lane == 0 and row < layout[0]:
        out[row] = moment / mass


def softmax_mean(stream: Stream, x: View, values: View, out: View) -> None:
    over_rows(stream, _softmax_mean, x, values, out)


def _entropy(log_probs: Any, layout: Any, out: Any) -> None:
    row, lane = place(layout[2])
    room = cuda.shared.array(THREADS, type(real(log_probs, ZERO)))
    result = _row_entropy(
        room, log_probs, span(layout, row, lane, row < layout[0]), ZERO, ONE, ZERO
    )
    if lane == 0 and row < layout[0]:
        out[row] = result


def entropy(stream: Stream, log_probs: View, out: View) -> None:
    over_rows(stream, _entropy, log_probs, out)


def _entropy_gradient(log_probs: Any, layout: Any, cotangents: Any, out: Any) -> None:
    row, lane = place(layout[2])
    start, stop, step = span(layout, row, lane, row < layout[0])
    for i in range(start, stop, step):
        factor = ZERO if log_probs[i] == -INF else log_probs[i] + ONE
        out[i] = exp(log_probs[i]) * factor * -cotangents[row]


def entropy_gradient(stream: Stream, log_probs: View, cotangents: View, out: View) -> None:
    over_rows(stream, _entropy_gradient, log_probs, cotangents, out)


@device
def _from_logits(room: Any, x: Any, layout: Any, row: int, lane: int, scale: Any) -> Any:
    """Return a row's entropy, peak and log mass. Scale 0 leaves it unread."""
    cover = span(layout, row, lane, scale != ZERO)
    shift, mass = statistics(room, x, cover, scale)
    return _row_entropy(room, x, cover, shift, scale, log(mass)), shift, log(mass)


def _logit_entropy(x: Any, layout: Any, scales: Any, out: Any) -> None:
    row, lane = place(layout[2])
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    result = _from_logits(room, x, layout, row, lane, scales[row] if row < layout[0] else ZERO)[0]
    if lane == 0 and row < layout[0]:
        out[row] = result


def logit_entropy(stream: Stream, x: View, scales: View, out: View) -> None:
    over_rows(stream, _logit_entropy, x, scales, out)


def _logit_entropy_gradient(x: Any, layout: Any, scales: Any, cotangents: Any, out: Any) -> None:
    row, lane = place(layout[2])
    scale = scales[row] if row < layout[0] else ZERO
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    mean, shift, log_mass = _from_logits(room, x, layout, row, lane, scale)
    if row < layout[0]:
        factor = -cotangents[row] * scale
        start, stop, step = span(layout, row, lane, True)
        for i in range(start, stop, step):
            log_prob = (load(x, i) - shift) * scale - log_mass if scale != ZERO else -INF
            store(out, i, ZERO if log_prob == -INF else exp(log_prob) * (log_prob + mean) * factor)


def logit_entropy_gradient(stream: Stream, x: View, *arrays: View) -> None:
    over_rows(stream, _logit_entropy_gradient, x, *arrays)
