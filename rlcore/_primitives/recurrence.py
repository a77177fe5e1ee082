"""The reverse linear recurrence behind every kind of return.

It takes the parts of a TD error, such as rewards and values, separately. Adding them up beforehand
in array code would take several times as long as the kernel that solves the recurrence.
"""

from rlcore_backends import Array, Backend, primitive

from .._array_ops import weighted

# Each squaring of a factor near 1 doubles its rounding error. Beyond this many steps that would
# show, so such factors are formed from their shortfalls from 1, which keep their precision.
_LONG = 1024


@primitive(lambda be, terms, *others: [(terms.shape, terms.dtype)] * 2, differentiable=True)
def recurrence(
    be: Backend,
    terms: Array,
    baseline: Array,
    addends: Array,
    stops: Array,
    cuts: Array,
    scale: Array,
    factors: Array,
) -> tuple[Array, Array]:
    """Return `y` and ``y + baseline``, where ``y[T] = 0`` and, for arrays of shape `(T, B)`::

        y[t] = terms[t] + scale * addends[t] - baseline[t] + factors[t] * y[t + 1]

    For GAE these are the rewards, gamma, the next values, the values and ``gamma * lambda``.
    `scale` has shape `(1, 1)`, as `factors` may. A flag in `stops` (termination) drops the addend
    and ``y[t + 1]``. A flag in `cuts` (truncation), like a factor of 0, drops only ``y[t + 1]``.
    What is dropped may be NaN.
    """
    xp = be.xp
    span = 1
    y = terms + scale * xp.where(stops, 0.0, addends) - baseline
    factors = xp.where(stops | cuts, 0.0, factors)
    shortfalls = 1 - factors if y.shape[0] > _LONG else None
    while span < y.shape[0]:  # each pass doubles the steps that an entry covers
        near = factors[:-span, ...]
        y = xp.concat([y[:-span, ...] + weighted(be, near, y[span:, ...]), y[-span:, ...]])
        factors = xp.concat([weighted(be, near, factors[span:, ...]), factors[-span:, ...]])
        if shortfalls is not None:  # 1 - a * b = (1 - a) + a * (1 - b)
            joined = shortfalls[:-span, ...] + weighted(be, near, shortfalls[span:, ...])
            shortfalls = xp.concat([joined, shortfalls[-span:, ...]])
            factors = xp.where(xp.abs(shortfalls) < 0.5, 1 - shortfalls, factors)
        span *= 2
    return y, y + baseline
