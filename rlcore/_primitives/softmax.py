"""Softmax, entropy and sampling over the rows of a matrix, in which -inf marks what is masked."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import LOG_OF_ZERO, UNIFORM

from .._array_ops import as_rows, boundaries, cast_to, padded, select, shaped, widened
from .outputs import like_first
from .threefry import threefry

_BLOCK = 256  # longer float32 running totals would swallow small probabilities


def _one_per_row(be: Backend, x: Array, *others: Array) -> Any:
    return [(x.shape[:1], widened(be, x.dtype))]


def row_statistics(be: Backend, x: Array, scale: Array = None) -> tuple[Array, Array, Array]:
    """Return each row's peak, ``z = (x - peak) * scale``, and its mass, the sum of ``exp(z)``.

    A row that is all -inf has peak 0 and mass 1. Scaling comes second, since a mask such as
    `finfo.min` would overflow.
    """
    xp = be.xp
    peak = xp.max(be.stop_gradient(x), axis=-1, keepdims=True)
    peak = xp.where(peak == -math.inf, 0.0, peak)
    z = x - peak if scale is None else (x - peak) * scale
    mass = be.sum_last(xp.exp(z), keepdims=True)
    return peak, z, xp.where(mass == 0, 1.0, mass)


def finite_logs(be: Backend, log_probs: Array) -> Array:
    """Put 0 where the probability is 0, so that ``p * log(p)`` and its gradient stay finite."""
    return be.xp.where(log_probs < LOG_OF_ZERO, 0.0, log_probs)


def _log_softmax(be: Backend, x: Array, scale: Array = None) -> Array:
    _, z, mass = row_statistics(be, x, scale)
    log_probs = z - be.xp.log(mass)
    return be.xp.where(x == -math.inf, be.stop_gradient(log_probs), log_probs)


@primitive(like_first, differentiable=True, eager_only=True)
def log_softmax_gradient(be: Backend, x: Array, cotangents: Array) -> tuple[Array]:
    """Return the gradient of `log_softmax` with respect to `x`."""
    cotangents = be.xp.where(x == -math.inf, 0.0, cotangents)
    probs = be.xp.exp(_log_softmax(be, x))
    return (cotangents - probs * be.sum_last(cotangents, keepdims=True),)


@primitive(like_first, differentiable=True, gradient=log_softmax_gradient, fusible=True)
def log_softmax(be: Backend, x: Array) -> tuple[Array]:
    """Normalise each row. One that is all -inf stays so; NaN or +inf makes a whole row NaN."""
    return (_log_softmax(be, x),)


def normalized(be: Backend, scores: Array) -> Array:
    """Return the `log_softmax` along the last of any number of axes."""
    return shaped(be, log_softmax(be, as_rows(be, scores))[0], scores.shape)


@primitive(_one_per_row, eager_only=True)
def softmax_mean(be: Backend, x: Array, values: Array) -> tuple[Array]:
    """Return the mean of the vector `values` under the softmax of each row."""
    _, z, mass = row_statistics(be, x)
    return (be.sum_last(be.xp.exp(z) * values) / mass[:, 0],)


@primitive(like_first, differentiable=True, eager_only=True)
def entropy_gradient(be: Backend, log_probs: Array, cotangents: Array) -> tuple[Array]:
    """Return the gradient of `entropy` with respect to `log_probs`."""
    return (be.xp.exp(log_probs) * (finite_logs(be, log_probs) + 1) * -cotangents[:, None],)


@primitive(_one_per_row, differentiable=True, gradient=entropy_gradient, fusible=True)
def entropy(be: Backend, log_probs: Array) -> tuple[Array]:
    """Return the entropy of each normalised row."""
    return (0 - be.sum_last(be.xp.exp(log_probs) * finite_logs(be, log_probs)),)


def _scaled_log_probs(be: Backend, x: Array, scales: Array) -> Array:
    scales = be.stop_gradient(scales)[:, None]
    x = be.xp.where(scales == 0, -math.inf, cast_to(be, x, scales.dtype))
    return _log_softmax(be, x, be.xp.where(scales == 0, 1.0, scales))


@primitive(like_first, differentiable=True)
def logit_entropy_gradient(be: Backend, x: Array, scales: Array, cotangents: Array) -> tuple[Array]:
    """Return the gradient of `logit_entropy` with respect to `x`."""
    xp = be.xp
    log_probs = _scaled_log_probs(be, x, scales)
    log_probs_plus_entropy = (
        finite_logs(be, log_probs) + entropy.portable(be, log_probs)[0][:, None]
    )
    weights = xp.where(scales == 0, 0.0, -cotangents) * be.stop_gradient(scales)
    gradient = xp.exp(log_probs) * log_probs_plus_entropy * weights[:, None]
    return (cast_to(be, gradient, x.dtype),)


@primitive(_one_per_row, differentiable=True, gradient=logit_entropy_gradient, fusible=True)
def logit_entropy(be: Backend, x: Array, scales: Array) -> tuple[Array, ...]:
    """Return the entropy of the softmax of each row times its scale. Scale 0 skips a row."""
    return entropy.portable(be, _scaled_log_probs(be, x, scales))


def _inverse_cdf(be: Backend, weights: Array, target: Array) -> tuple[Array, Array]:
    """Return the index at which the running total passes `target`, and what is left of it there.

    Only positive weights are chosen. If rounding leaves `target` beyond the total, that is the last
    positive one. Without any, the index is 0.
    """
    xp = be.xp
    size = weights.shape[-1]
    totals = boundaries(be, weights)
    indices = be.arange(size, xp.int32)
    passes = (totals[..., 1:] > target[..., None]) & (weights > 0)
    first = xp.min(xp.where(passes, indices, size), axis=-1)
    last_positive = xp.max(xp.where(weights > 0, indices, 0), axis=-1)
    found = cast_to(be, xp.minimum(first, last_positive), be.index)
    return found, target - select(be, totals, found)


@primitive(lambda be, log_probs, uniforms: [(uniforms.shape, be.index)], fusible=True)
def choose(be: Backend, log_probs: Array, uniforms: Array) -> tuple[Array]:
    """Return a draw for each of `(rows, draws)` uniforms. A row that is empty or NaN gives -1."""
    xp = be.xp
    rows, width = log_probs.shape
    probs = xp.exp(log_probs)
    total = be.sum_last(probs, keepdims=True)
    target = cast_to(be, uniforms, probs.dtype) * total
    if width <= _BLOCK:
        found, _ = _inverse_cdf(be, probs[:, None, :], target)
    else:  # choose a block, and then an entry within it
        blocks = -(-width // _BLOCK)
        probs = xp.reshape(padded(be, probs, 1, blocks * _BLOCK), (rows, blocks, _BLOCK))
        block, target = _inverse_cdf(be, be.sum_last(probs)[:, None, :], target)
        probs = xp.reshape(probs, (rows * blocks, _BLOCK))
        block_probs = be.take(probs, be.arange(rows)[:, None] * blocks + block)
        found, _ = _inverse_cdf(be, block_probs, target)
        found = block * _BLOCK + found
    return (xp.where(total > 0, found, -1),)


def _draws_per_row(be: Backend, log_probs: Array, key: Array, *, draws: int) -> Any:
    return [((log_probs.shape[0], draws), be.index)]


@primitive(_draws_per_row, eager_only=True)
def sample_rows(be: Backend, log_probs: Array, key: Array, *, draws: int) -> tuple[Array, ...]:
    """Like `choose`, with the uniforms from a key."""
    rows, first = log_probs.shape[0], be.full((1,), 0, be.xp.int32)
    (uniforms,) = threefry(be, key[None, :], first, count=rows * draws, form=UNIFORM)
    return choose(be, log_probs, be.reshape(uniforms, (rows, draws)))
