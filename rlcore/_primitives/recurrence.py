"""The reverse linear recurrence behind every kind of return."""

from rlcore_backends import Array, Backend, primitive


@primitive(lambda be, terms, factors: [(terms.shape, terms.dtype)], differentiable=True)
def recurrence(be: Backend, terms: Array, factors: Array) -> tuple[Array]:
    """Solve ``y[t] = terms[t] + factors[t] * y[t + 1]`` for `(T, B)` arrays, with ``y[T] = 0``.

    A factor of 0 cuts off what follows, even NaN. Each pass doubles the steps that an entry covers.
    """
    xp, span = be.xp, 1
    while span < terms.shape[0]:
        near = factors[:-span, ...]
        cut = near == 0
        carried = terms[:-span, ...] + near * xp.where(cut, 0.0, terms[span:, ...])
        terms = xp.concat([carried, terms[-span:, ...]])
        factors = xp.concat([near * xp.where(cut, 0.0, factors[span:, ...]), factors[-span:, ...]])
        span *= 2
    return (terms,)
