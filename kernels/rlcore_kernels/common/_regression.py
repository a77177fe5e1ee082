"""The Huber and quantile losses, with their slopes."""

from typing import Any

from ._scalar import (
    HALF,
    NAN,
    ONE,
    ZERO,
    entries,
    helper,
    items,
    loop,
    over_items,
    real,
    span,
    summing_helper,
)
from ._targets import clear


@helper
def _huber_and_slope(x: Any, delta: Any) -> Any:
    quadratic_part = abs(x) if abs(x) <= delta else delta
    loss = quadratic_part * (abs(x) - HALF * quadratic_part)
    return loss, -quadratic_part if x < ZERO else quadratic_part


@loop
def _huber(start: int, stop: int, x: Any, delta: Any, losses: Any, slopes: Any) -> None:
    limit = delta[0]
    for i in entries(start, stop):
        losses[i], slopes[i] = _huber_and_slope(x[i], limit)


def huber(stream: Any, *arrays: Any) -> None:
    over_items(stream, _huber, arrays[0].size, 1, arrays)


@summing_helper
def _against_targets(
    quantile: Any, tau: Any, kappa: Any, targets: Any, row: int, count: int
) -> Any:
    """Return one quantile's loss against the `count` targets of its row, and its slope."""
    above, below = tau / real(targets, count), (ONE - tau) / real(targets, count)
    loss = slope = real(targets, ZERO)
    for i in span(row * count, (row + 1) * count):
        error = targets[i] - quantile
        penalty, derivative = _huber_and_slope(error, kappa)
        if kappa == ZERO:
            penalty, derivative = (
                abs(error),
                -ONE if error < ZERO else ONE if error > ZERO else ZERO,
            )
        weight = below if error < ZERO else above
        loss += weight * penalty
        slope -= weight * derivative
    return loss, slope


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


def quantile_losses(stream: Any, *arrays: Any) -> None:
    dist, _, taus, targets, _, losses, _ = arrays
    sizes = *dist.shape[-2:], targets.shape[-1], taus.size
    over_items(stream, _quantile_losses, losses.size, 10 + targets.shape[-1] / 4, arrays, *sizes)
