"""A transducer's label and blank scores from each row of a matrix, and their gradient."""

from typing import Any

from ..interface import Plan, View
from ..shared import SKIP_ROW
from ._groups import Layout, over_rows, place, wait_for_group
from ._jit import WARP, cuda, device
from ._math import ONE, ZERO, load, log, quick_exp, real, store
from ._passes import over_packs, rewrite, span_before, write_zeros
from ._rows import statistics


def _gather_scores(
    x: Any,
    layout: Layout,
    classes: Any,
    class_scores: Any,
    column_scores: Any,
    tails: Any,
    peaks: Any,
    masses: Any,
    options: Any,
) -> None:
    (rows, width, lane_bits), (column, columns, tail, normalize) = layout, options
    row, lane = place(lane_bits)
    label = classes[row] if row < rows else SKIP_ROW
    peak, mass = real(x, ZERO), real(x, ONE)
    is_used, has_label = label != SKIP_ROW, 0 <= label < width - tail
    # These two loads come first, to be in flight together with the row's.
    at_label = load(x, row * width + label) if has_label else peak
    at_column = load(x, row * width + column) if is_used else peak
    exchange = cuda.shared.array(WARP, type(peak))
    if normalize:
        span = span_before((x, x, x), layout, is_used, tail)
        peak, mass, _ = statistics(exchange, x, span, ONE)
    if lane == 0 and row < rows:
        class_scores[row] = at_label - peak - log(mass) if has_label else ZERO
        column_scores[row] = at_column - peak - log(mass) if is_used else ZERO
        peaks[row], masses[row] = peak, mass
    i = lane + 1
    while i < columns and row < rows:
        at_column = load(x, row * width + column - i) if is_used else peak
        column_scores[i * rows + row] = at_column - peak - log(mass) if is_used else ZERO
        i += 1 << lane_bits
    i = lane
    while i < tail and row < rows:
        tails[i * rows + row] = load(x, (row + 1) * width - tail + i) if is_used else ZERO
        i += 1 << lane_bits


def gather_scores(
    plan: Plan, x: View, *arrays: View, column: int, columns: int, tail: int, normalize: int
) -> None:
    options = column, columns, tail, normalize
    if normalize:
        over_packs(plan, _gather_scores, x, *arrays, options)
    else:
        over_rows(plan, _gather_scores, x, 1, *arrays, options)


@device
def _softmax_slope(x: Any, _: Any, constants: Any) -> Any:
    peak, per_weight = constants
    return quick_exp(x - peak) * per_weight


def _scatter_scores(
    x: Any,
    layout: Layout,
    classes: Any,
    d_class_scores: Any,
    d_columns: Any,
    d_tails: Any,
    peaks: Any,
    masses: Any,
    out: Any,
    options: Any,
) -> None:
    (rows, width, lane_bits), (column, columns, tail, normalize) = layout, options
    row, lane = place(lane_bits)
    at = min(row, rows - 1)  # a thread without a row reads the last one, and writes nothing
    label = classes[at]
    is_used = label != SKIP_ROW
    to_label = d_class_scores[at] if label >= 0 else ZERO
    to_column = d_columns[at] if is_used else ZERO
    to_all, is_zero, i = to_label + to_column, to_label == ZERO and to_column == ZERO, 1
    while i < columns and is_used:
        to_other = d_columns[i * rows + at]
        to_all, is_zero, i = to_all + to_other, is_zero and to_other == ZERO, i + 1
    constants = peaks[at], -to_all / masses[at]
    has_softmax_term = normalize != 0 and not is_zero
    has_label, at_label, at_column = 0 <= label < width - tail, to_label, to_column
    span = span_before((x, x, out), layout, True, tail)
    if has_softmax_term:
        at_column += _softmax_slope(load(x, at * width + column), 0, constants)
        at_label += _softmax_slope(load(x, at * width + (label if has_label else 0)), 0, constants)
        rewrite(_softmax_slope, (x, x), out, span, constants)
    else:
        write_zeros(out, span)
    i = lane
    while i < tail and row < rows:
        store(out, (row + 1) * width - tail + i, d_tails[i * rows + row] if is_used else ZERO)
        i += 1 << lane_bits
    # A few entries differ from the rest. Writing them again is cheaper than testing every index.
    wait_for_group(span.lanes)
    if lane == 0 and row < rows:
        if has_label:
            store(out, row * width + label, at_label)
        store(out, row * width + column, at_column + to_label if label == column else at_column)
        i = 1
        while i < columns and is_used:
            entry = row * width + column - i
            value = d_columns[i * rows + row] + (to_label if label == column - i else ZERO)
            if has_softmax_term:
                value += _softmax_slope(load(x, entry), 0, constants)
            store(out, entry, value)
            i += 1


def scatter_scores(plan: Plan, x: View, *arrays: View, column: int, normalize: int) -> None:
    d_columns, d_tails = arrays[2:4]
    options = column, d_columns.shape[0], d_tails.shape[0], normalize
    over_packs(plan, _scatter_scores, x, *arrays, options)
