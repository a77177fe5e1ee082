"""Arithmetic on tables: arrays ``(..., A)`` that hold the log-probability of every action."""

import math

from rlcore_backends import Array, Backend, Shape
from rlcore_kernels.shared import LOG_OF_ZERO

from .._array_ops import as_rows, clamp, masked, never_negative, optional_arg, shaped
from .._compile import fused
from .._keys import check_draw_count
from .._primitives import softmax
from .._primitives.policy import epsilon_greedy, greedy_logits, with_epsilon

# A logit's distance below the row's largest is limited to this. Otherwise a logit that was masked
# with `finfo.min` would overflow the temperature's gradient.
_WIDEST_GAP = -1e20
_TOP_P_SLACK = 8  # how far a total may fall short of `top_p`, in units of the dtype's epsilon


def entropy(be: Backend, log_probs: Array) -> Array:
    (entropies,) = softmax.entropy(be, as_rows(be, log_probs))
    return shaped(be, entropies, log_probs.shape[:-1])


def _tempered(be: Backend, logits: Array, temperature: Array) -> Array:
    """Return ``(logits - max(logits)) / temperature``, or greedy logits at a temperature of 0."""
    xp = be.xp
    temperature = temperature[..., None]
    is_greedy = temperature == 0
    illegal = logits == -math.inf
    peak = xp.max(be.stop_gradient(logits), axis=-1, keepdims=True)
    # Infinities and zeros are kept out of the division, where they would make the gradient NaN.
    gaps = xp.where(illegal | is_greedy, 0.0, clamp(be, logits - peak, _WIDEST_GAP))
    tempered = gaps / xp.where(is_greedy, 1.0, temperature)
    return xp.where(is_greedy, greedy_logits(be, logits), xp.where(illegal, -math.inf, tempered))


@fused
def from_logits(
    be: Backend, logits: Array, mask: Array, temperature: Array, epsilon: Array, *, greedy: bool
) -> tuple[Array, Array]:
    """Return log-probabilities, and flags for the legal actions.

    For a plain softmax the flags are None, since an action then has -inf only if it is illegal.
    """
    if greedy and epsilon is not None:
        log_probs, legal = epsilon_greedy(
            be, be.stop_gradient(logits), epsilon, *optional_arg(mask)
        )
        return log_probs, legal
    logits = masked(be, logits, mask)
    if not greedy and temperature is None and epsilon is None:
        return softmax.normalized(be, logits), None
    legal = logits != -math.inf
    if greedy:
        logits = greedy_logits(be, logits)
    elif temperature is not None:
        logits = _tempered(be, logits, temperature)
    log_probs = softmax.normalized(be, logits)
    if epsilon is not None:
        log_probs = with_epsilon(be, log_probs, legal, epsilon)
    return log_probs, legal


@fused
def most_likely(
    be: Backend, logits: Array, mask: Array, temperature: Array, top_p: Array, *, top_k: int | None
) -> Array:
    """Flag the `top_k` likeliest legal actions, and of those the fewest that reach `top_p`."""
    xp, logits = be.xp, masked(be, logits, mask)
    ordered = xp.flip(xp.sort(logits, axis=-1, stable=False), axis=-1)
    ordered = ordered[..., : min(top_k or logits.shape[-1], logits.shape[-1])]
    count = be.full((*logits.shape[:-1], 1), ordered.shape[-1], be.index)
    if top_p is not None:
        tempered = ordered if temperature is None else _tempered(be, ordered, temperature)
        # These weights are not normalised, so that those of tied actions add up exactly.
        totals = be.cumsum(xp.exp(tempered - tempered[..., :1]), -1)
        # A total that would be exactly `top_p`, but for rounding, has reached it.
        slack = _TOP_P_SLACK * xp.finfo(totals.dtype).eps
        enough = xp.where(top_p >= 1, math.inf, top_p * (1 - slack))
        falls_short = totals[..., :-1] < enough[..., None] * totals[..., -1:]
        count = 1 + be.sum_last(xp.astype(falls_short, be.index), keepdims=True)
    last = be.take_along(ordered, count - 1, -1)
    is_above, is_tied = logits > last, logits == last
    places_left = count - be.sum_last(xp.astype(is_above, be.index), keepdims=True)
    wins_tie = is_tied & (be.cumsum(xp.astype(is_tied, be.index), -1) <= places_left)
    is_kept = (is_above | wins_tie) & (logits > -math.inf)
    return is_kept | xp.isnan(logits)  # keep NaN, so that the check of the logits sees it


@fused
def logits_of(be: Backend, probs: Array, mask: Array) -> Array:
    """Return ``log(probs)``. Masked actions and zeros give ``-inf``, with gradient 0."""
    zero = probs == 0 if mask is None else (probs == 0) | ~mask
    return be.xp.where(zero, -math.inf, be.xp.log(be.xp.where(zero, 1.0, probs)))


@fused
def sample(be: Backend, key: Array, log_probs: Array, *, shape: Shape) -> Array:
    """Draw `shape` actions from each row. A row with no legal action gives -1."""
    rows, draws = as_rows(be, log_probs), math.prod(shape)
    check_draw_count((rows.shape[0], draws))
    (actions,) = softmax.sample_rows(be, rows, key, draws=draws)
    return be.reshape(actions.T if shape else actions, (*shape, *log_probs.shape[:-1]))


@fused
def mode(be: Backend, log_probs: Array) -> Array:
    xp = be.xp
    return xp.where(xp.max(log_probs, axis=-1) > -math.inf, xp.argmax(log_probs, axis=-1), -1)


@fused
def kl(be: Backend, log_p: Array, log_q: Array) -> Array:
    """Return ``KL(p || q)``, as the sum of ``(q - p) - p * (log_q - log_p)``.

    The textbook terms ``p * (log_p - log_q)`` have both signs, so between close distributions their
    sum is mostly rounding. Adding ``q - p``, which sums to 0, makes each term small and positive.
    """
    xp = be.xp
    p_allows = log_p != -math.inf
    q_allows = log_q != -math.inf
    both_allow = q_allows & ~(log_p < LOG_OF_ZERO)
    log_ratios = xp.where(both_allow, log_q, 0.0) - xp.where(both_allow, log_p, 0.0)
    close = both_allow & (log_ratios < 1)  # for larger ratios, expm1 could overflow
    p = xp.exp(log_p)
    q_minus_p = xp.where(close, p * xp.expm1(xp.where(close, log_ratios, 0.0)), xp.exp(log_q) - p)
    divergence = never_negative(be, be.sum_last(q_minus_p - p * log_ratios))
    divergence = xp.where(xp.any(p_allows & ~q_allows, axis=-1), math.inf, divergence)
    is_padding = ~(xp.any(p_allows, axis=-1) & xp.any(q_allows, axis=-1))
    return xp.where(is_padding, 0.0, divergence)
