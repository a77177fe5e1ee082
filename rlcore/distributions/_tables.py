"""Arithmetic on tables of log-probabilities, with actions on the last axis."""

import math

from rlcore_backends import Array, Backend, Shape
from rlcore_kernels.shared import UNIFORM

from .._array_ops import as_rows, clamp, never_negative, shaped
from .._compile import fused
from .._keys import draw
from .._primitives import softmax
from .._reduce import count_valid

_WIDEST_GAP = -1e20  # a mask such as `finfo.min` would overflow the temperature's gradient


def masked(be: Backend, logits: Array, mask: Array) -> Array:
    return logits if mask is None else be.xp.where(mask, logits, -math.inf)


def entropy(be: Backend, log_probs: Array) -> Array:
    (entropies,) = softmax.entropy(be, as_rows(be, log_probs))
    return shaped(be, entropies, log_probs.shape[:-1])


def _greedy_scores(be: Backend, scores: Array) -> Array:
    xp, scores = be.xp, be.stop_gradient(scores)
    best = xp.max(scores, axis=-1, keepdims=True)
    ties = xp.where((scores == best) & (best > -math.inf), xp.zeros_like(scores), -math.inf)
    return xp.where(xp.isnan(best), best, ties)


def _tempered(be: Backend, scores: Array, temperature: Array) -> Array:
    # Dividing differences from the peak cannot overflow, and no infinity meets a gradient.
    xp, temperature = be.xp, temperature[..., None]
    cold, illegal = temperature == 0, scores == -math.inf
    peak = xp.max(be.stop_gradient(scores), axis=-1, keepdims=True)
    gaps = xp.where(illegal | cold, 0.0, clamp(be, scores - peak, _WIDEST_GAP)) / xp.where(
        cold, 1.0, temperature
    )
    return xp.where(cold, _greedy_scores(be, scores), xp.where(illegal, -math.inf, gaps))


def _with_epsilon(be: Backend, log_probs: Array, legal: Array, epsilon: Array) -> Array:
    xp, epsilon = be.xp, epsilon[..., None]
    share = epsilon / count_valid(be, legal, log_probs, -1)[..., None]
    mixed = legal & (share != 0)
    probs = (1 - epsilon) * xp.exp(log_probs) + share
    return xp.where(mixed, xp.log(xp.where(mixed, probs, 1.0)), log_probs)


@fused
def from_logits(
    be: Backend, logits: Array, mask: Array, temperature: Array, epsilon: Array, *, greedy: bool
) -> tuple[Array, Array]:
    """Return log-probabilities, and the legal actions unless the former show which they are."""
    scores = masked(be, logits, mask)
    if not greedy and temperature is None and epsilon is None:
        return softmax.normalized(be, scores), None
    legal = scores != -math.inf
    if greedy:
        scores = _greedy_scores(be, scores)
    elif temperature is not None:
        scores = _tempered(be, scores, temperature)
    log_probs = softmax.normalized(be, scores)
    return log_probs if epsilon is None else _with_epsilon(be, log_probs, legal, epsilon), legal


@fused
def logits_of(be: Backend, probs: Array, mask: Array) -> Array:
    zero = probs == 0 if mask is None else (probs == 0) | ~mask
    return be.xp.where(zero, -math.inf, be.xp.log(be.xp.where(zero, 1.0, probs)))


@fused
def sample(be: Backend, key: Array, log_probs: Array, *, shape: Shape) -> Array:
    xp, rows = be.xp, as_rows(be, log_probs)
    uniforms = draw(be, key, shape=(rows.shape[0], math.prod(shape)), form=UNIFORM)
    (actions,) = softmax.choose(be, rows, uniforms)
    return xp.reshape(actions.T if shape else actions, (*shape, *log_probs.shape[:-1]))


@fused
def mode(be: Backend, log_probs: Array) -> Array:
    xp = be.xp
    return xp.where(xp.max(log_probs, axis=-1) > -math.inf, xp.argmax(log_probs, axis=-1), -1)


@fused
def kl(be: Backend, p: Array, q: Array) -> Array:
    """Return ``KL(P || Q)``, given the log-probabilities `p` and `q`.

    The textbook terms ``P * (p - q)`` have both signs, and between close distributions their sum is
    mostly rounding. With the surplus ``Q - P``, which sums to 0, each term is small and positive.
    """
    xp, in_p, in_q = be.xp, p != -math.inf, q != -math.inf
    counted = in_q & ~(p < softmax.VANISHING)
    gaps = xp.where(counted, q, 0.0) - xp.where(counted, p, 0.0)
    close, probs = counted & (gaps < 1), xp.exp(p)  # for larger gaps, expm1 could overflow
    surplus = xp.where(close, probs * xp.expm1(xp.where(close, gaps, 0.0)), xp.exp(q) - probs)
    divergence = never_negative(be, be.sum_last(surplus - probs * gaps))
    divergence = xp.where(xp.any(in_p & ~in_q, axis=-1), math.inf, divergence)
    padding = ~(xp.any(in_p, axis=-1) & xp.any(in_q, axis=-1))
    return xp.where(padding, 0.0, divergence)
