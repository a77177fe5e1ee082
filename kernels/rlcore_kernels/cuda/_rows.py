"""Softmax statistics of the rows of a matrix, from a single read of each."""

from typing import Any

import numpy as np

from .. import shared
from ..interface import Plan, View
from ._groups import Layout, largest, total
from ._jit import WARP, cuda, device
from ._math import INF, ONE, ZERO, added, log, maximum, quick_exp, real
from ._passes import Span, fold, over_packs, rewrite, span_of, summed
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
