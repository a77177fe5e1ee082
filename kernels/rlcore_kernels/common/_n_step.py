"""N-step returns. Each entry walks forward in time by itself, so the work grows with `n`."""

from typing import Any

from ._helpers import stride
from ._platform import (
    ONE,
    ZERO,
    helper,
    inside,
    largest,
    load,
    loop,
    over_items,
    packs,
    repeated,
    store,
    where,
)


@helper
def _per_step(x: Any, is_per_step: int, at: int, stop: int) -> Any:
    return load(x, at, stop, ZERO) if is_per_step else repeated(x, x[0])


@loop
def _n_step_sums(
    start: int,
    stop: int,
    rewards: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gammas: Any,
    decays: Any,
    valid: Any,
    returns: Any,
    size: int,
    width: int,
    n: int,
    gamma_stride: int,
    decay_stride: int,
    has_valid: int,
) -> None:
    zeros, ones = repeated(rewards, ZERO), repeated(rewards, ONE)
    for i in packs(start, stop):
        # `bootstrap` is the discounted next value of the latest step. If another step follows, only
        # the share `kept` of it stays in the total.
        total, bootstrap, kept, weight, at = zeros, zeros, zeros, ones, i
        steps_left = repeated(rewards, n)
        if has_valid:
            steps_left = where(load(valid, i, stop, 0) != 0, steps_left, ZERO)
        while at < size and largest(steps_left) > ZERO:
            counts = (steps_left > ZERO) & inside(at, size)
            if has_valid:
                counts = counts & (load(valid, at, size, 0) != 0)
            gamma = _per_step(gammas, gamma_stride, at, size)
            decay = _per_step(decays, decay_stride, at, size)
            stopped = load(terminated, at, size, 0) != 0
            ends = stopped | (load(truncated, at, size, 0) != 0) | (gamma * decay == ZERO)

            term = weight * load(rewards, at, size, ZERO)
            total += where(counts, term + where(kept == ZERO, ZERO, kept * bootstrap), ZERO)
            next_value = where(stopped, ZERO, load(next_values, at, size, ZERO))
            bootstrap = where(counts, weight * gamma * next_value, bootstrap)
            kept = where(counts, ONE - decay, kept)
            weight = where(counts, weight * gamma * decay, weight)
            steps_left = where(counts, where(ends, ZERO, steps_left - ONE), steps_left)
            at += width
        store(returns, i, stop, total + bootstrap)


def n_step_sums(plan: Any, *arrays: Any, n: int) -> None:
    inputs, (*valid, returns) = arrays[:6], arrays[6:]
    arrays = *inputs, valid[0] if valid else inputs[2], returns
    sizes = returns.size, returns.shape[1], n, stride(inputs[4]), stride(inputs[5]), len(valid)
    over_items(plan, _n_step_sums, returns.size, n / 2, arrays, *sizes)
