"""The reverse linear recurrence behind returns, and its truncation to `n` steps.

Both take the parts of a TD error, such as rewards and values, separately. Adding them up beforehand
in array code would take several times as long as the kernel that solves the recurrence.

Arrays have shape ``(T, B)``. One value that serves all steps has shape ``(1, 1)``. A step that is
not `valid` is as if cut out: it may hold anything, and its result is 0.
"""

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import ADVANTAGE, LAMBDA_RETURN, OFF_POLICY

from .._array_ops import advanced, clamp, count_true, weighted
from .._reduce import zero_invalid
from .outputs import like_first, two_like_first

# Each squaring of a factor near 1 doubles its rounding error. Beyond this many steps that would
# show, so a factor near 1 is computed from its shortfall ``1 - factor``, which stays precise.
_LONG_SEQUENCE = 1024


def _solve(be: Backend, y: Array, factors: Array) -> Array:
    """Add ``factors[t] * y[t + 1]`` to each ``y[t]``, from the last step to the first."""
    xp, span = be.xp, 1
    shortfalls = 1 - factors if y.shape[0] > _LONG_SEQUENCE else None
    while span < y.shape[0]:  # each pass doubles the steps that an entry covers
        near = factors[:-span, ...]
        y = xp.concat([y[:-span, ...] + weighted(be, near, y[span:, ...]), y[-span:, ...]])
        factors = xp.concat([weighted(be, near, factors[span:, ...]), factors[-span:, ...]])
        if shortfalls is not None:  # 1 - a * b = (1 - a) + a * (1 - b)
            joined = shortfalls[:-span, ...] + weighted(be, near, shortfalls[span:, ...])
            shortfalls = xp.concat([joined, shortfalls[-span:, ...]])
            factors = xp.where(xp.abs(shortfalls) < 0.5, 1 - shortfalls, factors)
        span *= 2
    return y


def _is_last(be: Backend, like: Array, valid: Array) -> Array:
    """Flag the last valid step of each column, and the steps after it."""
    if valid is None:
        return advanced(be, be.xp.zeros_like(like), True)
    return be.cumsum(be.xp.astype(valid, be.xp.int32), 0) == count_true(be, valid, 0)


def _at_next_valid(be: Backend, x: Array, valid: Array) -> Array:
    """Return, for each step, `x` at the next valid step, or 0 if there is none."""
    if valid is not None:
        x = _solve(be, zero_invalid(be, valid, x), be.xp.astype(~valid, x.dtype))
    return advanced(be, x, 0)


def _all_zero_if_invalid(be: Backend, valid: Array, *arrays: Array) -> list[Array]:
    return [x if valid is None else be.xp.where(valid, x, 0.0) for x in arrays]


@primitive(two_like_first, differentiable=True)
def recurrence(
    be: Backend,
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    decay: Array,
    valid: Array = None,
    *,
    form: int,
) -> tuple[Array, Array]:
    """Return `y` and ``y + values``. With ``delta = rewards + gamma * next_values - values``::

        ADVANTAGE      y[t] = delta[t] + gamma[t] * decay[t] * y[t + 1]
        OFF_POLICY     y[t] = delta[t] + gamma[t] * decay[t + 1] * y[t + 1]
        LAMBDA_RETURN  y[t] = delta[t] + gamma[t] * decay[t] * (y[t + 1] - next_values[t])

    A termination drops the next value and the last term. A truncation, like the last step or a
    factor of 0, drops only the last term. What is dropped may be NaN.
    """
    xp = be.xp
    rewards, values, next_values, gamma, decay = _all_zero_if_invalid(
        be, valid, rewards, values, next_values, gamma, decay
    )
    ends = terminated | truncated
    if form == LAMBDA_RETURN or valid is not None:
        ends = ends | _is_last(be, ends, valid)
    bootstraps = xp.where(terminated, 0.0, next_values)
    if form == LAMBDA_RETURN:
        bootstraps = weighted(be, xp.where(ends, 1.0, 1 - decay), bootstraps)
    if form == OFF_POLICY:
        decay = _at_next_valid(be, xp.broadcast_to(decay, rewards.shape), valid)
    factors = weighted(be, gamma, xp.where(ends, 0.0, decay))
    if valid is not None:  # an invalid step adds nothing, and passes the later sum through
        factors = xp.where(valid, factors, 1.0)
    y = zero_invalid(be, valid, _solve(be, rewards + gamma * bootstraps - values, factors))
    return y, y + values


def discounted_sums(be: Backend, terms: Array, factors: Array, ends: Array) -> Array:
    """Return ``y[t] = terms[t] + factors[t] * y[t + 1]``, without the last term where `ends`."""
    zero, one = be.full((1, 1), 0, terms.dtype), be.full((1, 1), 1, terms.dtype)
    return recurrence(be, terms, zero, zero, ends, ends, one, factors, form=ADVANTAGE)[0]


def _by_spans(
    be: Backend, n: int, one_step: Array, terms: Array, factors: Array, ends: Array
) -> Array:
    """Start from one-step returns, and prepend the other ``n - 1`` steps in spans of 1, 2, 4...

    Unlike adding one step at a time, that takes log(n) passes and keeps a long sum accurate.
    """
    xp = be.xp

    def joined(first: Array, factors: Array, ends: Array, later: Array, span: int) -> Array:
        return first + weighted(be, factors, xp.where(ends, 0.0, advanced(be, later, 0, span)))

    # `span_returns[t]` covers the `span` steps from `t` on. It includes a whole bootstrap only if
    # the episode or the arrays end within those steps, which `ends[t]` says.
    returns, span_returns, span_factors = one_step, xp.where(ends, one_step, terms), factors
    span, spans_left = 1, min(n, terms.shape[0]) - 1
    while spans_left > 0:
        if spans_left % 2:
            returns = joined(span_returns, span_factors, ends, returns, span)
        if spans_left > 1:
            span_returns = joined(span_returns, span_factors, ends, span_returns, span)
            if factors.shape[0] == 1:
                # In JAX a large int exponent loses digits, since it is applied by squaring, and a
                # small float exponent makes higher derivatives NaN at a factor of 0.
                span_factors = factors ** (2 * span if span < 8 else 2.0 * span)
            else:
                span_factors = span_factors * advanced(be, span_factors, 0, span)
            ends = ends | advanced(be, ends, True, span)
        span *= 2
        spans_left //= 2
    return returns


@primitive(like_first, differentiable=True)
def n_step_sums(
    be: Backend,
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    decay: Array,
    valid: Array = None,
    *,
    n: int,
) -> tuple[Array]:
    """Return the `LAMBDA_RETURN` of each step, as if its episode were truncated `n` steps on."""
    xp = be.xp
    rewards, next_values, gamma, decay = _all_zero_if_invalid(
        be, valid, rewards, next_values, gamma, decay
    )
    ends = terminated | truncated | _is_last(be, terminated, valid)
    bootstraps = gamma * xp.where(terminated, 0.0, next_values)
    steps = [
        rewards + bootstraps,
        rewards + weighted(be, 1 - decay, bootstraps),
        gamma * decay,
        ends,
    ]
    if valid is None:
        return (_by_spans(be, n, *steps),)
    valid_first = xp.argsort(xp.astype(~valid, xp.int8), axis=0, stable=True)
    returns = _by_spans(be, n, *[be.take_along(x, valid_first, 0) for x in steps])
    places = clamp(be, be.cumsum(xp.astype(valid, be.index), 0) - 1, low=0)
    return (zero_invalid(be, valid, be.take_along(returns, places, 0)),)
