"""The Huber and quantile losses, with their slopes."""

from typing import Any

from ._helpers import clear
from ._platform import (
    HALF,
    LANES,
    NAN,
    ONE,
    ZERO,
    absolute,
    helper,
    inside,
    items,
    load,
    loop,
    over_items,
    packs,
    real,
    repeated,
    store,
    total,
    where,
)


@helper
def _huber_and_slope(x: Any, delta: Any) -> Any:
    quadratic_part = where(absolute(x) <= delta, absolute(x), delta)
    loss = quadratic_part * (absolute(x) - HALF * quadratic_part)
    return loss, where(x < ZERO, ZERO - quadratic_part, quadratic_part)


@loop
def _huber(start: int, stop: int, x: Any, delta: Any, losses: Any, slopes: Any) -> None:
    for i in packs(start, stop):
        loss, slope = _huber_and_slope(load(x, i, stop, ZERO), delta[0])
        store(losses, i, stop, loss)
        store(slopes, i, stop, slope)


def huber(plan: Any, *arrays: Any) -> None:
    over_items(plan, _huber, arrays[0].size, 1, arrays)


@helper
def _against_targets(
    quantile: Any, tau: Any, kappa: Any, targets: Any, row: int, count: int
) -> Any:
    """Return one quantile's loss against the `count` targets of its row, and its slope."""
    above, below = repeated(targets, tau / real(targets, count)), (ONE - tau) / real(targets, count)
    loss = slope = zeros = repeated(targets, ZERO)
    end = (row + 1) * count
    for i in range(row * count, end, LANES):
        error = where(inside(i, end), load(targets, i, end, ZERO) - quantile, ZERO)
        penalty, derivative = _huber_and_slope(error, kappa)
        if kappa == ZERO:
            penalty = absolute(error)
            derivative = where(error < ZERO, -ONE, where(error > ZERO, ONE, zeros))
        weight = where(error < ZERO, below, above)
        loss += weight * penalty
        slope -= weight * derivative
    return total(loss), total(slope)


@loop
def _quantile_losses(
    start: int,
    stop: int,
    dist: Any,
    taken: Any,
    taus: Any,
    targets: Any,
    kappa: Any,
    losses: Any,
    slopes: Any,
    quantiles: int,
    actions: int,
    num_targets: int,
    num_taus: int,
) -> None:
    for i in items(start, stop):
        row = i // quantiles
        clear(slopes, i * actions, (i + 1) * actions)
        losses[i] = NAN
        if 0 <= taken[row] < actions:
            at, tau = i * actions + taken[row], taus[i if i < num_taus else i - row * quantiles]
            losses[i], slopes[at] = _against_targets(
                dist[at], tau, kappa[0], targets, row, num_targets
            )


def quantile_losses(plan: Any, *arrays: Any) -> None:
    dist, _, taus, targets, _, losses, _ = arrays
    sizes = *dist.shape[-2:], targets.shape[-1], taus.size
    over_items(plan, _quantile_losses, losses.size, 10 + targets.shape[-1] / 4, arrays, *sizes)
