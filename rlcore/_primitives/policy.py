"""Epsilon-greedy and squashed Gaussian policies."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive

from .._array_ops import clamp, magnitude, masked
from .._reduce import count_valid
from .outputs import two_like_first
from .softmax import normalized

LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def greedy_logits(be: Backend, logits: Array) -> Array:
    """Return 0 for the best legal actions and -inf for the rest. A row with a NaN becomes NaN."""
    xp = be.xp
    logits = be.stop_gradient(logits)
    best = xp.max(logits, axis=-1, keepdims=True)
    greedy = xp.where((logits == best) & (best > -math.inf), xp.zeros_like(logits), -math.inf)
    return xp.where(xp.isnan(best), best, greedy)


def with_epsilon(be: Backend, log_probs: Array, legal: Array, epsilon: Array) -> Array:
    """Return the log of ``(1 - epsilon) * probs + epsilon * uniform``, over the legal actions."""
    xp = be.xp
    epsilon = epsilon[..., None]
    uniform_share = epsilon / count_valid(be, legal, log_probs, -1)[..., None]
    mixed = legal & (uniform_share != 0)
    probs = (1 - epsilon) * xp.exp(log_probs) + uniform_share
    return xp.where(mixed, xp.log(xp.where(mixed, probs, 1.0)), log_probs)


def _table_and_flags(be: Backend, scores: Array, *others: Array) -> Any:
    return [(scores.shape, scores.dtype), (scores.shape, be.xp.bool)]


@primitive(_table_and_flags, differentiable=True, eager_only=True)
def epsilon_greedy(
    be: Backend, scores: Array, epsilon: Array, mask: Array = None
) -> tuple[Array, Array]:
    """Return log-probabilities, and flags for the legal actions. `epsilon` may be one per row."""
    scores = masked(be, scores, mask)
    legal = scores != -math.inf
    return with_epsilon(be, normalized(be, greedy_logits(be, scores)), legal, epsilon), legal


def centre_and_radius(low: Array, high: Array) -> tuple[Array, Array]:
    # Halving comes first, as the sum or the difference of two bounds may overflow.
    return high / 2 + low / 2, high / 2 - low / 2


def into_bounds(be: Backend, x: Array, low: Array, high: Array) -> Array:
    """Map ``[-1, 1]`` to ``[low, high]``."""
    centre, radius = centre_and_radius(low, high)
    # This is `centre + radius * x`. In that plain form XLA fuses the multiply and the add
    # differently, which would change the last bit of a seed's draws.
    return clamp(be, 2 * (centre / 2 + radius / 2 * x), low, high)


def gaussian_log_densities(be: Backend, noise: Array, std: Array) -> Array:
    """Return each dimension's log-density at ``mean + std * noise``."""
    return -0.5 * noise * noise - be.xp.log(std) - LOG_SQRT_TAU


def squashed_log_densities(
    be: Backend, u: Array, std: Array, noise: Array, low: Array, high: Array
) -> Array:
    """Return each dimension's log-density at the action ``into_bounds(tanh(u))``.

    `u` is ``mean + std * noise``. The result is exact even where tanh has rounded to 1.
    """
    xp = be.xp
    abs_u = magnitude(be, u)
    log_tanh_slope = 2 * (math.log(2) - abs_u - xp.log1p(xp.exp(-2 * abs_u)))
    _, radius = centre_and_radius(low, high)
    return gaussian_log_densities(be, noise, std) - xp.log(radius) - log_tanh_slope


@primitive(two_like_first, differentiable=True, slopes=2, num_outputs=2, eager_only=True)
def squashed_sample(
    be: Backend, mean: Array, std: Array, noise: Array, low: Array, high: Array, tanh_u: Array
) -> tuple[Array, Array]:
    """Return the actions that `noise` gives, and each dimension's log-density.

    All arrays have one shape. Only the kernel reads `tanh_u`, which is ``tanh(mean + std * noise)``
    as the library rounds it, so that a seed gives the same draws with and without the kernel.
    """
    u = mean + std * noise
    log_densities = squashed_log_densities(be, u, std, noise, low, high)
    return into_bounds(be, be.xp.tanh(u), low, high), log_densities
