"""The targets of Q-learning: the best legal action, and its discounted value."""

from typing import Any

from ._helpers import clear, is_allowed, mask_and_stride, stride, weighted
from ._platform import INF, NAN, ONE, ZERO, helper, items, loop, over_items, real


@helper
def greedy_action(
    selector: Any, mask: Any, mask_stride: int, row: int, samples: int, actions: int
) -> Any:
    """Return the legal action with the highest mean over its samples, and `has_action`.

    `has_action` is 1 normally, 0 if no action is legal, and NaN if a legal Q value is NaN.
    """
    best, best_action, has_nan = real(selector, -INF), 0, False
    for action in range(actions):
        if is_allowed(mask, mask_stride, row, action):
            mean = selector[row * samples * actions + action]
            for sample in range(1, samples):
                mean += selector[(row * samples + sample) * actions + action]
            if samples > 1:
                mean /= real(selector, samples)
            has_nan |= mean != mean
            if mean > best:
                best, best_action = mean, action
    return best_action, real(selector, NAN if has_nan else ONE if best > -INF else ZERO)


@loop
def _q_error(
    start: int,
    stop: int,
    q_tm1: Any,
    a_tm1: Any,
    r_t: Any,
    discount_t: Any,
    q_t: Any,
    selector: Any,
    mask: Any,
    errors: Any,
    slopes: Any,
    actions: int,
    reward_stride: int,
    discount_stride: int,
    mask_stride: int,
) -> None:
    for row in items(start, stop):
        first = row * actions
        a_t, has_action = greedy_action(selector, mask, mask_stride, row, 1, actions)
        v_t = weighted(has_action, q_t[first + a_t])
        target = r_t[row * reward_stride] + weighted(discount_t[row * discount_stride], v_t)
        clear(slopes, first, first + actions)
        errors[row] = NAN
        if 0 <= a_tm1[row] < actions:
            errors[row], slopes[first + a_tm1[row]] = target - q_tm1[first + a_tm1[row]], -ONE


def q_error(plan: Any, *arrays: Any) -> None:
    q_tm1, a_tm1, r_t, discount_t, q_t, selector, *masks, errors, slopes = arrays
    actions = q_tm1.shape[-1]
    mask, mask_stride = mask_and_stride(masks, a_tm1, actions)
    arrays = q_tm1, a_tm1, r_t, discount_t, q_t, selector, mask, errors, slopes
    sizes = actions, stride(r_t), stride(discount_t), mask_stride
    over_items(plan, _q_error, errors.size, 4 * actions, arrays, *sizes)


@loop
def _greedy_targets(
    start: int,
    stop: int,
    r_t: Any,
    discount_t: Any,
    dist_t: Any,
    selector: Any,
    mask: Any,
    targets: Any,
    count: int,
    samples: int,
    actions: int,
    reward_stride: int,
    discount_stride: int,
    mask_stride: int,
) -> None:
    for row in items(start, stop):
        a_t, has_action = greedy_action(selector, mask, mask_stride, row, samples, actions)
        discount = weighted(discount_t[row * discount_stride], has_action)
        for i in range(row * count, (row + 1) * count):
            targets[i] = r_t[row * reward_stride] + weighted(discount, dist_t[i * actions + a_t])


def greedy_targets(plan: Any, *arrays: Any) -> None:
    r_t, discount_t, dist_t, selector, *masks, targets = arrays
    count, (samples, actions) = dist_t.shape[-2], selector.shape[-2:]
    mask, mask_stride = mask_and_stride(masks, selector, actions)
    arrays = r_t, discount_t, dist_t, selector, mask, targets
    sizes = count, samples, actions, stride(r_t), stride(discount_t), mask_stride
    rows, nanoseconds = targets.size // count, count + samples * actions
    over_items(plan, _greedy_targets, rows, nanoseconds, arrays, *sizes)
