"""Softmax statistics of the rows of a matrix, from a single read of each."""

from typing import Any

from ..interface import Stream, View
from ..shared import SKIP_ROW
from ._groups import group_bits, largest, load_four, over_rows, place, span, total
from ._jit import THREADS, cuda, device, launch
from ._math import INF, ONE, ZERO, exp, larger, load, log, real, store
from ._random import to_uniform, words


@device
def statistics(room: Any, x: Any, cover: Any, scale: Any) -> Any:
    """Return a row's peak and its sum of ``exp((x - peak) * scale)``, or 0 and 1 if that is 0.

    Each thread rescales its running sum when its own peak rises (Milakov and Gimelshein 2018).
    """
    (i, stop, step), peak, mass = cover, real(x, -INF), real(x, ZERO)
    while i < stop:
        a, b, c, d = load_four(x, i, stop, step)
        new = larger(a, larger(b, larger(c, larger(d, peak))))
        shift = new if new > -INF else ZERO
        if mass > ZERO:
            mass *= exp((peak - shift) * scale)
        first, second = exp((a - shift) * scale), exp((b - shift) * scale)
        mass += (first + second) + (exp((c - shift) * scale) + exp((d - shift) * scale))
        peak, i = new, i + 4 * step
    shift = largest(room, peak, step)
    mass = total(room, mass * exp((peak - shift) * scale) if mass > ZERO else mass, step)
    return shift if mass > ZERO else ZERO, ONE if mass == ZERO else mass


def _log_softmax(x: Any, layout: Any, out: Any) -> None:
    row, lane = place(layout[2])
    start, stop, step = span(layout, row, lane, row < layout[0])
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    shift, mass = statistics(room, x, (start, stop, step), ONE)
    log_mass = log(mass)
    for i in range(start, stop, step):
        store(out, i, load(x, i) - shift - log_mass)


def log_softmax(stream: Stream, x: View, out: View) -> None:
    over_rows(stream, _log_softmax, x, out)


def _log_softmax_gradient(x: Any, layout: Any, cotangents: Any, out: Any) -> None:
    row, lane = place(layout[2])
    start, stop, step = span(layout, row, lane, row < layout[0])
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    shift, mass = statistics(room, x, (start, stop, step), ONE)
    flow = real(x, ZERO)
    for i in range(start, stop, step):
        flow += ZERO if x[i] == -INF else cotangents[i]
    flow = total(room, flow, step) / mass
    for i in range(start, stop, step):
        out[i] = (ZERO if x[i] == -INF else cotangents[i]) - exp(x[i] - shift) * flow


def log_softmax_gradient(stream: Stream, x: View, cotangents: View, out: View) -> None:
    over_rows(stream, _log_softmax_gradient, x, cotangents, out)


def _choose(
    log_probs: Any, layout: Any, source: Any, out: Any, draws: int, tiles: int, is_key: int
) -> None:
    # Each thread sums one stretch of the row, and then makes one draw: it walks along the sums,
    # and then along a single stretch. A row has as many groups as its draws need.
    rows, width, bits = layout
    group, lane = place(bits)
    row, draw = group // tiles, (group % tiles << bits) + lane
    length, first = (width - 1 >> bits) + 1, row * width
    end = first + width if row < rows else 0
    zero = real(log_probs, ZERO)
    sums, mass = cuda.shared.array(THREADS, type(zero)), zero
    for i in range(first + lane * length, min(first + (lane + 1) * length, end)):
        mass += exp(load(log_probs, i))
    sums[cuda.threadIdx.x] = mass
    cuda.syncthreads()
    if row >= rows or draw >= draws:
        return
    base, whole = cuda.threadIdx.x - lane, zero
    for i in range(1 << bits):
        whole += sums[base + i]
    if is_key:
        x, y = words(source, 0, row * draws + draw)
        mass = real(log_probs, to_uniform(x ^ y)) * whole
    else:
        mass = real(log_probs, source[row * draws + draw]) * whole
    stretch, running, before = 0, zero, zero
    for i in range(1 << bits):
        if sums[base + i] > ZERO and running <= mass:
            stretch, before = i, running
        running += sums[base + i]
    found, running, mass = -1, zero, mass - before
    for i in range(stretch * length, min((stretch + 1) * length, width)):
        probability = exp(load(log_probs, first + i))
        if probability > ZERO and running <= mass:
            found = i
        running += probability
    out[row * draws + draw] = found


def choose(stream: Stream, log_probs: View, source: View, out: View, is_key: int = 0) -> None:
    (rows, width), draws = log_probs.shape, out.shape[1]
    bits = group_bits(width)
    tiles = -(-draws >> bits)
    arguments = log_probs, (rows, width, bits), source, out, draws, tiles, is_key
    launch(stream, _choose, rows * tiles << bits, *arguments)


def sample_rows(stream: Stream, log_probs: View, key: View, out: View, *, draws: int) -> None:
    choose(stream, log_probs, key, out, is_key=1)


def _gather_scores(
    x: Any,
    layout: Any,
    classes: Any,
    scale: Any,
    picked: Any,
    fixed: Any,
    shifts: Any,
    masses: Any,
    column: int,
    normalize: int,
) -> None:
    rows, width, bits = layout
    row, lane = place(bits)
    label, factor = classes[row] if row < rows else SKIP_ROW, scale[0]
    shift, mass = real(x, ZERO), real(x, ONE)
    room = cuda.shared.array(THREADS, type(real(x, ZERO)))
    if normalize:
        shift, mass = statistics(room, x, span(layout, row, lane, label != SKIP_ROW), factor)
    if lane == 0 and row < rows:
        first, log_mass = row * width, log(mass)
        at_label = at_column = real(x, ZERO)
        if 0 <= label < width:
            at_label = (load(x, first + label) - shift) * factor - log_mass
        if label != SKIP_ROW:
            at_column = (load(x, first + column) - shift) * factor - log_mass
        picked[row], fixed[row], shifts[row], masses[row] = at_label, at_column, shift, mass


def gather_scores(stream: Stream, x: View, *arrays: View, column: int, normalize: int) -> None:
    over_rows(stream, _gather_scores, x, *arrays, column, normalize, bits=-1 if normalize else 0)


def _scatter_scores(
    x: Any,
    layout: Any,
    classes: Any,
    scale: Any,
    d_picked: Any,
    d_fixed: Any,
    shifts: Any,
    masses: Any,
    out: Any,
    column: int,
    normalize: int,
) -> None:
    rows, width, bits = layout
    row, lane = place(bits)
    if row >= rows:
        return
    i, stop, step = span(layout, row, lane, True)
    label, factor, shift = classes[row], scale[0], shifts[row]
    to_label = d_picked[row] * factor if label >= 0 else ZERO
    to_column = d_fixed[row] * factor if label != SKIP_ROW else ZERO
    share = -(to_label + to_column) / masses[row]
    reads = normalize != 0 and not (to_label == ZERO and to_column == ZERO)
    at_label, at_column = row * width + label, row * width + column
    while i < stop:
        # All four loads come first, since the compiler cannot move one past a store.
        entries = load_four(x, i, stop, step) if reads else (shift, shift, shift, shift)
        for entry in entries:
            if i < stop:
                value = to_label if i == at_label else ZERO
                value += to_column if i == at_column else ZERO
                store(out, i, value + exp((entry - shift) * factor) * share if reads else value)
            i += step


def scatter_scores(stream: Stream, x: View, *arrays: View, column: int, normalize: int) -> None:
    over_rows(stream, _scatter_scores, x, *arrays, column, normalize)
