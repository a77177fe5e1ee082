"""Softmax statistics of the rows of a matrix, from a single read of each."""

from typing import Any

import numpy as np

from .. import shared
from ..interface import Plan, View
from ..shared import SKIP_ROW
from ._groups import Layout, largest, over_rows, place, total, wait_for_group
from ._jit import WARP, cuda, device
from ._math import INF, ONE, ZERO, added, load, log, maximum, quick_exp, real, store
from ._passes import Span, fold, over_packs, rewrite, span_before, span_of, summed, write_zeros
from ._tuples import each, reduced

LOG_OF_ZERO = np.float32(shared.LOG_OF_ZERO)


@device
def _weight(x: Any, _: Any, constants: Any) -> Any:
    shift, scale = constants
    return quick_exp((x - shift) * scale)


@device
def _weighted_exponent(x: Any, weight: Any, constants: Any) -> Any:
    shift, scale = constants
    return weight * maximum((x - shift) * scale, LOG_OF_ZERO)


@device
def _rescaled(sums: Any, shift: Any, scale: Any) -> Any:
    """Return the mass and the moment, once `shift` takes the place of the peak."""
    peak, mass, moment = sums
    drop = maximum((peak - shift) * scale, LOG_OF_ZERO)
    return mass * quick_exp(drop), (moment + drop * mass) * quick_exp(drop)


@device
def _add_entries(sums: Any, xs: Any, _: Any, scale: Any) -> Any:
    peak = maximum(sums[0], reduced(maximum, xs))
    shift = peak if peak > -INF else ZERO
    mass, moment = _rescaled(sums, shift, scale)
    weights = each(_weight, xs, xs, (shift, scale))
    moments = each(_weighted_exponent, xs, weights, (shift, scale))
    return peak, mass + reduced(added, weights), moment + reduced(added, moments)


@device
def raw_statistics(exchange: Any, x: Any, span: Span, scale: Any) -> Any:
    """With ``z = (x - peak) * scale``, return a row's peak and its mass, the sum of ``exp(z)``.

    Also return this thread's part of the moment, the sum of ``z * exp(z)``. A thread rescales its
    sums when its peak rises (Milakov and Gimelshein 2018).
    """
    zero, lanes = real(x, ZERO), span.lanes
    sums = fold(_add_entries, (real(x, -INF), zero, zero), (x, x), span, scale)
    peak = largest(exchange, sums[0], lanes)
    mass, moment = _rescaled(sums, peak, scale)
    return peak, total(exchange, mass, lanes), moment


@device
def statistics(exchange: Any, x: Any, span: Span, scale: Any) -> Any:
    """Like `raw_statistics`, with a peak of 0 and a mass of 1 where the mass would be 0."""
    peak, mass, moment = raw_statistics(exchange, x, span, scale)
    return peak if mass > ZERO else ZERO, ONE if mass == ZERO else mass, moment


@device
def _log_prob(x: Any, _: Any, constants: Any) -> Any:
    peak, log_mass = constants
    return x - peak - log_mass


def _log_softmax(x: Any, layout: Layout, out: Any) -> None:
    span = span_of((x, x, out), layout, True)
    peak, mass, _ = statistics(cuda.shared.array(WARP, type(real(x, ZERO))), x, span, ONE)
    rewrite(_log_prob, (x, x), out, span, (peak, log(mass)))


def log_softmax(plan: Plan, x: View, out: View) -> None:
    over_packs(plan, _log_softmax, x, out)


@device
def _unless_masked(x: Any, cotangent: Any, _: Any) -> Any:
    return ZERO if x == -INF else cotangent


@device
def _logit_slope(x: Any, cotangent: Any, constants: Any) -> Any:
    peak, factor = constants
    return _unless_masked(x, cotangent, 0) - quick_exp(x - peak) * factor


def _log_softmax_gradient(x: Any, layout: Layout, cotangents: Any, out: Any) -> None:
    span = span_of((x, cotangents, out), layout, True)
    exchange = cuda.shared.array(WARP, type(real(x, ZERO)))
    peak, mass, _ = statistics(exchange, x, span, ONE)
    cotangent_sum = total(exchange, summed(_unless_masked, (x, cotangents), span), span.lanes)
    rewrite(_logit_slope, (x, cotangents), out, span, (peak, cotangent_sum / mass))


def log_softmax_gradient(plan: Plan, x: View, cotangents: View, out: View) -> None:
    over_packs(plan, _log_softmax_gradient, x, cotangents, out)


def _gather_scores(
    x: Any,
    layout: Layout,
    classes: Any,
    scale: Any,
    picked: Any,
    fixed: Any,
    tails: Any,
    peaks: Any,
    masses: Any,
    options: Any,
) -> None:
    (rows, width, lane_bits), (column, columns, tail, normalize) = layout, options
    row, lane = place(lane_bits)
    label, factor = classes[row] if row < rows else SKIP_ROW, scale[0]
    peak, mass = real(x, ZERO), real(x, ONE)
    is_used, has_label = label != SKIP_ROW, 0 <= label < width - tail
    # These two loads come first, to be in flight together with the row's.
    at_label = load(x, row * width + label) if has_label else peak
    at_column = load(x, row * width + column) if is_used else peak
    exchange = cuda.shared.array(WARP, type(peak))
    if normalize:
        span = span_before((x, x, x), layout, is_used, tail)
        peak, mass, _ = statistics(exchange, x, span, factor)
    if lane == 0 and row < rows:
        picked[row] = (at_label - peak) * factor - log(mass) if has_label else ZERO
        fixed[row] = (at_column - peak) * factor - log(mass) if is_used else ZERO
        peaks[row], masses[row] = peak, mass
    i = lane + 1
    while i < columns and row < rows:
        at_column = load(x, row * width + column - i) if is_used else peak
        fixed[i * rows + row] = (at_column - peak) * factor - log(mass) if is_used else ZERO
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
    peak, scale, factor = constants
    return quick_exp((x - peak) * scale) * factor


def _scatter_scores(
    x: Any,
    layout: Layout,
    classes: Any,
    scale: Any,
    d_picked: Any,
    d_fixed: Any,
    d_tails: Any,
    peaks: Any,
    masses: Any,
    out: Any,
    options: Any,
) -> None:
    (rows, width, lane_bits), (column, columns, tail, normalize) = layout, options
    row, lane = place(lane_bits)
    at = min(row, rows - 1)  # a thread without a row reads the last one, and writes nothing
    label, factor = classes[at], scale[0]
    is_used = label != SKIP_ROW
    to_label = d_picked[at] * factor if label >= 0 else ZERO
    to_column = d_fixed[at] * factor if is_used else ZERO
    to_all, is_zero, i = to_label + to_column, to_label == ZERO and to_column == ZERO, 1
    while i < columns and is_used:
        to_other = d_fixed[i * rows + at] * factor
        to_all, is_zero, i = to_all + to_other, is_zero and to_other == ZERO, i + 1
    constants = peaks[at], factor, -to_all / masses[at]
    reads = normalize != 0 and not is_zero
    has_label, at_label, at_column = 0 <= label < width - tail, to_label, to_column
    span = span_before((x, x, out), layout, True, tail)
    if reads:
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
            value = d_fixed[i * rows + row] * factor + (to_label if label == column - i else ZERO)
            store(
                out, entry, value + _softmax_slope(load(x, entry), 0, constants) if reads else value
            )
            i += 1


def scatter_scores(plan: Plan, x: View, *arrays: View, column: int, normalize: int) -> None:
    d_fixed, d_tails = arrays[3:5]
    options = column, d_fixed.shape[0], d_tails.shape[0], normalize
    over_packs(plan, _scatter_scores, x, *arrays, options)
