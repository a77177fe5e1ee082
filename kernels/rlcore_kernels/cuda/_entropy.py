"""Entropies and means of the rows of a matrix."""

from typing import Any

from ..interface import Plan, View
from ._groups import Layout, place, share, total
from ._jit import WARP, cuda, device
from ._math import ONE, ZERO, exp, log, maximum, quick_exp, real
from ._passes import over_packs, rewrite, span_of, summed, write_zeros
from ._rows import LOG_OF_ZERO, statistics


def _softmax_mean(x: Any, layout: Layout, values: Any, out: Any) -> None:
    rows, width, lane_bits = layout
    row, lane = place(lane_bits)
    exchange = cuda.shared.array(WARP, type(real(x, ZERO)))
    peak, mass, _ = statistics(exchange, x, span_of((x, x, x), layout, True), ONE)
    weighted_sum = real(x, ZERO)
    for i in share(0, width if row < rows else 0, lane_bits):
        weighted_sum += exp(x[row * width + i] - peak) * values[i]
    weighted_sum = total(exchange, weighted_sum, 1 << lane_bits)
    if lane == 0 and row < rows:
        out[row] = weighted_sum / mass


def softmax_mean(plan: Plan, x: View, values: View, out: View) -> None:
    over_packs(plan, _softmax_mean, x, values, out)


@device
def _p_log_p(log_prob: Any, _: Any, __: Any) -> Any:
    return quick_exp(log_prob) * maximum(log_prob, LOG_OF_ZERO)


def _entropy(log_probs: Any, layout: Layout, out: Any) -> None:
    row, lane = place(layout.lane_bits)
    span = span_of((log_probs, log_probs, log_probs), layout, True)
    exchange = cuda.shared.array(WARP, type(real(log_probs, ZERO)))
    result = ZERO - total(exchange, summed(_p_log_p, (log_probs, log_probs), span), span.lanes)
    if lane == 0 and row < layout.rows:
        out[row] = result


def entropy(plan: Plan, log_probs: View, out: View) -> None:
    over_packs(plan, _entropy, log_probs, out)


@device
def _entropy_slope(x: Any, _: Any, constants: Any) -> Any:
    """Return ``p * (log(p) + offset) * factor``."""
    peak, scale, log_mass, offset, factor = constants
    log_prob = (x - peak) * scale - log_mass
    return quick_exp(log_prob) * (maximum(log_prob, LOG_OF_ZERO) + offset) * factor


def _entropy_gradient(log_probs: Any, layout: Layout, cotangents: Any, out: Any) -> None:
    row, _ = place(layout.lane_bits)
    if row < layout.rows:
        span = span_of((log_probs, log_probs, out), layout, True)
        constants = ZERO, ONE, ZERO, ONE, -cotangents[row]
        rewrite(_entropy_slope, (log_probs, log_probs), out, span, constants)


def entropy_gradient(plan: Plan, log_probs: View, cotangents: View, out: View) -> None:
    over_packs(plan, _entropy_gradient, log_probs, cotangents, out)


@device
def _from_logits(exchange: Any, x: Any, layout: Layout, scale: Any) -> Any:
    """Return a row's entropy, peak and log mass. Scale 0 leaves it unread."""
    span = span_of((x, x, x), layout, scale != ZERO)
    peak, mass, moment = statistics(exchange, x, span, scale)
    return log(mass) - total(exchange, moment, span.lanes) / mass, peak, log(mass)


def _logit_entropy(x: Any, layout: Layout, scales: Any, out: Any) -> None:
    row, lane = place(layout.lane_bits)
    exchange = cuda.shared.array(WARP, type(real(x, ZERO)))
    result = _from_logits(exchange, x, layout, scales[row] if row < layout.rows else ZERO)[0]
    if lane == 0 and row < layout.rows:
        out[row] = result


def logit_entropy(plan: Plan, x: View, scales: View, out: View) -> None:
    over_packs(plan, _logit_entropy, x, scales, out)


def _logit_entropy_gradient(x: Any, layout: Layout, scales: Any, cotangents: Any, out: Any) -> None:
    row, _ = place(layout.lane_bits)
    scale = scales[row] if row < layout.rows else ZERO
    exchange = cuda.shared.array(WARP, type(real(x, ZERO)))
    result, peak, log_mass = _from_logits(exchange, x, layout, scale)
    span = span_of((x, x, out), layout, True)
    if scale == ZERO:
        write_zeros(out, span)
    else:
        constants = peak, scale, log_mass, result, -cotangents[row] * scale
        rewrite(_entropy_slope, (x, x), out, span, constants)


def logit_entropy_gradient(plan: Plan, x: View, *arrays: View) -> None:
    over_packs(plan, _logit_entropy_gradient, x, *arrays)
