"""Softmax, entropy and sampling over the rows of a matrix, in which -inf marks what is masked."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive

from .._array_ops import as_rows, boundaries, cast_to, padded, select, shaped, widened

VANISHING = -1e4  # a log-probability whose exp is 0, and whose multiples do not yet overflow
_BLOCK = 256  # longer float32 running totals would swallow small probabilities


def _like_first(be: Backend, x: Array, *others: Array) -> Any:
    return [(x.shape, x.dtype)]


def _one_per_row(be: Backend, x: Array, *others: Array) -> Any:
    return [(x.shape[:1], widened(be, x.dtype))]


def row_statistics(be: Backend, x: Array, scale: Array = None) -> tuple[Array, Array, Array]:
    """Return each row's peak, ``z = (x - peak) * scale``, and the sum of ``exp(z)``.

    A row that is all -inf has peak 0 and sum 1. Scaling comes second, since a mask such as
    `finfo.min` would overflow.
    """
    xp = be.xp
    peak = xp.max(be.stop_gradient(x), axis=-1, keepdims=True)
    peak = xp.where(peak == -math.inf, 0.0, peak)
    z = x - peak if scale is None else (x - peak) * scale
    mass = be.sum_last(xp.exp(z), keepdims=True)
    return peak, z, xp.where(mass == 0, 1.0, mass)


def finite_logs(be: Backend, log_probs: Array) -> Array:
    """Replace by 0 where the probability is 0, so that their product has a finite gradient."""
    return be.xp.where(log_probs < VANISHING, 0.0, log_probs)


def _log_softmax(be: Backend, x: Array, scale: Array = None) -> Array:
    _, z, mass = row_statistics(be, x, scale)
    log_probs = z - be.xp.log(mass)
    return be.xp.where(x == -math.inf, be.stop_gradient(log_probs), log_probs)


def _log_softmax_gradient(be: Backend, cotangent: Array, x: Array) -> Array:
    (log_probs,) = log_softmax(be, x)
    cotangent = be.xp.where(x == -math.inf, 0.0, cotangent)
    return cotangent - be.xp.exp(log_probs) * be.sum_last(cotangent, keepdims=True)


@primitive(_like_first, differentiable=True, gradient=_log_softmax_gradient, fusible=True)
def log_softmax(be: Backend, x: Array) -> tuple[Array]:
    """Normalise each row. One that is all -inf stays so; NaN or +inf makes a whole row NaN."""
    return (_log_softmax(be, x),)


def normalized(be: Backend, scores: Array) -> Array:
    """Return the `log_softmax` along the last of any number of axes."""
    return shaped(be, log_softmax(be, as_rows(be, scores))[0], scores.shape)


def _entropy_gradient(be: Backend, cotangent: Array, log_probs: Array) -> Array:
    return be.xp.exp(log_probs) * (finite_logs(be, log_probs) + 1) * -cotangent[:, None]


@primitive(_one_per_row, differentiable=True, gradient=_entropy_gradient, fusible=True)
def entropy(be: Backend, log_probs: Array) -> tuple[Array]:
    """Return the entropy of each normalised row."""
    return (0 - be.sum_last(be.xp.exp(log_probs) * finite_logs(be, log_probs)),)


def _scaled_log_probs(be: Backend, x: Array, scales: Array) -> Array:
    scales = be.stop_gradient(scales)[:, None]
    x = be.xp.where(scales == 0, -math.inf, cast_to(be, x, scales.dtype))
    return _log_softmax(be, x, be.xp.where(scales == 0, 1.0, scales))


@primitive(_like_first, differentiable=True)
def logit_entropy_gradient(be: Backend, x: Array, scales: Array, cotangents: Array) -> tuple[Array]:
    """Return the gradient of `logit_entropy` with respect to `x`."""
    xp, log_probs = be.xp, _scaled_log_probs(be, x, scales)
    surprise = finite_logs(be, log_probs) + entropy.portable(be, log_probs)[0][:, None]
    weights = xp.where(scales == 0, 0.0, -cotangents) * be.stop_gradient(scales)
    return (cast_to(be, xp.exp(log_probs) * surprise * weights[:, None], x.dtype),)


@primitive(
    _one_per_row,
    differentiable=True,
    gradient=lambda be, cotangent, x, scales: logit_entropy_gradient(be, x, scales, cotangent)[0],
    fusible=True,
)
def logit_entropy(be: Backend, x: Array, scales: Array) -> tuple[Array, ...]:
    """Return the entropy of the softmax of each row times its scale. Scale 0 skips a row."""
    return entropy.portable(be, _scaled_log_probs(be, x, scales))


def _locate(be: Backend, weights: Array, ends: Array, mass: Array) -> Array:
    """Return the positive weight whose interval holds `mass`, or else the last positive one.

    `ends` are the running totals of `weights` on the last axis. Without a positive weight, 0.
    """
    xp, size = be.xp, weights.shape[-1]
    places = be.arange(size, xp.int32)
    first = xp.min(xp.where((ends > mass[..., None]) & (weights > 0), places, size), axis=-1)
    last = xp.max(xp.where(weights > 0, places, 0), axis=-1)
    return cast_to(be, xp.minimum(first, last), be.index)


def _invert(be: Backend, weights: Array, mass: Array) -> tuple[Array, Array]:
    """Return the entry at which `mass` is used up, and what is left of it there."""
    ends = boundaries(be, weights)
    found = _locate(be, weights, ends[..., 1:], mass)
    return found, mass - select(be, ends, found)


@primitive(lambda be, log_probs, uniforms: [(uniforms.shape, be.index)], fusible=True)
def choose(be: Backend, log_probs: Array, uniforms: Array) -> tuple[Array]:
    """Invert each row's distribution at `(R, S)` uniforms. A row that is empty or NaN gives -1."""
    xp, (rows, width) = be.xp, log_probs.shape
    probs = xp.exp(log_probs)
    total = be.sum_last(probs, keepdims=True)
    mass = cast_to(be, uniforms, probs.dtype) * total
    if width <= _BLOCK:
        found, _ = _invert(be, probs[:, None, :], mass)
    else:
        blocks = -(-width // _BLOCK)
        probs = xp.reshape(padded(be, probs, 1, blocks * _BLOCK), (rows, blocks, _BLOCK))
        block, mass = _invert(be, be.sum_last(probs)[:, None, :], mass)
        probs = xp.reshape(probs, (rows * blocks, _BLOCK))
        found, _ = _invert(be, be.take(probs, be.arange(rows)[:, None] * blocks + block), mass)
        found = block * _BLOCK + found
    return (xp.where(total > 0, found, -1),)
