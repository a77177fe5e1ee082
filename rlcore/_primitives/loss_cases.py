"""The inputs of the `cases` for losses and policies. Values are exact in float32, and often tie."""

from typing import Any

import numpy as np

from rlcore_backends import Array

Arguments = tuple[tuple[Array, ...], dict[str, Any]]

_ROWS, _ACTIONS = 11, 3
_MOST_ATOMS = 70  # more would be slow, and would reach no other code in the kernels


def _values(rng: Any, *shape: int) -> Array:
    return np.round(rng.normal(0, 2, shape) * 4) / 4


def _scores(rng: Any, *shape: int) -> Array:
    """Return rows with masked entries, of which the first is empty and the second has a NaN."""
    x = np.where(rng.random((_ROWS, *shape)) < 0.1, -np.inf, _values(rng, _ROWS, *shape))
    x[0], x[1, ..., -1] = -np.inf, np.nan
    return x


def _per_row_or_scalar(rng: Any, choices: list[float]) -> Array:
    return np.asarray(rng.choice(choices, _ROWS if rng.integers(3) else ()), float)


def _reward_and_discount(rng: Any) -> tuple[Array, Array]:
    return _per_row_or_scalar(rng, [-3, 0, 0.25, 40]), _per_row_or_scalar(rng, [0, 0.5, 1, -1])


def _actions(rng: Any, actions: int) -> Array:
    """The last two are out of range."""
    return np.append(rng.integers(actions, size=_ROWS - 2), [-1, actions]).astype(np.int32)


def _maybe_mask(rng: Any, actions: int) -> tuple[Array, ...]:
    mask = rng.random((_ROWS, actions)) < 0.7
    return [(), (mask,), (mask[0],)][rng.integers(3)]


def q_error(rng: Any, actions: int) -> Arguments:
    first = _values(rng, _ROWS, actions), _actions(rng, actions), *_reward_and_discount(rng)
    return (*first, _scores(rng, actions), _scores(rng, actions), *_maybe_mask(rng, actions)), {}


def greedy_targets(rng: Any, samples: int) -> Arguments:
    selector = _values(rng, _ROWS, 2 ** rng.integers(4), _ACTIONS)
    selector[0], selector[1, -1, -1] = -np.inf, np.nan
    next_step = _scores(rng, samples, _ACTIONS), selector, *_maybe_mask(rng, _ACTIONS)
    return (*_reward_and_discount(rng), *next_step), {}


def huber(rng: Any, size: int) -> Arguments:
    return (_values(rng, 3, size), np.array(rng.choice([0, 1, np.inf]))), {}


def quantile_losses(rng: Any, size: int) -> Arguments:
    size, taus = min(size, _MOST_ATOMS), rng.random((_ROWS, min(size, _MOST_ATOMS)))
    first = _values(rng, _ROWS, size, _ACTIONS), _actions(rng, _ACTIONS)
    targets, kappa = _values(rng, _ROWS, rng.choice([1, size + 3])), rng.choice([0.0, 0.5])
    return (*first, taus if rng.integers(2) else taus[0], targets, np.array(kappa)), {}


def projected_cross_entropy(rng: Any, size: int) -> Arguments:
    sizes = min(size, _MOST_ATOMS), rng.choice([1, 2, min(size, _MOST_ATOMS) + 3])
    atoms_tm1, atoms_t = (np.cumsum(rng.integers(1, 4, n)) / 4 - n / 4 for n in sizes)
    first = _values(rng, _ROWS, _ACTIONS, sizes[0]), atoms_tm1, _actions(rng, _ACTIONS)
    logits_t = np.roll(_scores(rng, _ACTIONS, sizes[1]), 2, axis=0)
    next_step = atoms_t, logits_t, _scores(rng, _ACTIONS)
    return (*first, *_reward_and_discount(rng), *next_step, *_maybe_mask(rng, _ACTIONS)), {}


def two_hot(rng: Any, size: int) -> Arguments:
    x = np.append(_values(rng, _ROWS), [np.nan, np.inf, -np.inf])
    return (x, np.array(-2.0), np.array(size / 4)), {"bins": size + 1}


def two_hot_on_bins(rng: Any, size: int) -> Arguments:
    """In one case of five, the bins do not increase."""
    bins = np.cumsum(rng.integers(1, 4, size + 1)) / 4 - size / 4
    bins[-1] = bins[-1] if rng.integers(5) else bins[-2]
    return (np.append(_values(rng, _ROWS), [np.nan, np.inf, -np.inf]), bins), {}


def soft_cross_entropy(rng: Any, size: int) -> Arguments:
    logits = _scores(rng, size)
    labels = rng.integers(3, size=logits.shape) / 4
    labels[:-1][logits[:-1] == -np.inf], labels[1] = 0, 1
    labels[2, -1] = -0.25
    return (logits, labels), {}


def ppo_losses(rng: Any, size: int) -> Arguments:
    log_probs = rng.choice([-np.inf, -2, -0.125, 0, 0.25, 0.5, 2, 900, np.nan], (3, size))
    advantages = _values(rng, 3, size) * rng.choice([1, 2**20], (3, size))
    settings = 0.25, rng.choice([0.5, np.inf]), rng.choice([3, np.inf]), rng.choice([1.0, 3])
    valid = [(), (rng.random((3, size)) < 0.7,)][rng.integers(2)]
    return (log_probs, np.zeros((3, size)), advantages, *map(np.array, settings), *valid), {}


def token_losses(rng: Any, size: int) -> Arguments:
    logs = rng.choice([-np.inf, -2, -0.125, 0, 0.01, 0.25, 0.5, 2, 900, np.nan], (3, 3, size))
    advantages, weights = _values(rng, 3, size), rng.choice([0, 0.5, 1], (3, size))
    settings = 0.25, rng.choice([0.5, np.inf]), rng.choice([3, np.inf]), rng.choice([0, 0.125])
    inputs = *logs, advantages, weights, rng.random((3, size)) < 0.7, *map(np.array, settings)
    has_reference = settings[-1] != 0 or rng.integers(2)
    return inputs, {"cispo": int(rng.integers(2)), "has_reference": int(has_reference)}


def ratio_means(rng: Any, size: int) -> Arguments:
    log_probs = rng.choice([-200, -2, -0.125, 0, 2.0**-10, 0.25, 0.5, 2], (3, size))
    log_probs[0, 0] = rng.choice([0, 0, 0, 900, -np.inf, np.nan])
    clips = np.array(0.25), np.array(rng.choice([0.5, np.inf, np.nan]))
    valid = [(), (rng.random((3, size)) < 0.7,)][rng.integers(2)]
    return (log_probs, np.zeros((3, size)), *clips, *valid), {}


def dpg_losses(rng: Any, size: int) -> Arguments:
    gradients = _values(rng, 4, size) * [[0], [1], [1], [1]]
    gradients[1, -1] = np.nan
    limit = [(), (np.array(rng.choice([0, 1.5, np.inf])),)][rng.integers(2)]
    return (_values(rng, 4, size), gradients, *limit), {}


def mean_of_bins(rng: Any, size: int) -> Arguments:
    """Half the time, each bin has its opposite."""
    bins = np.cumsum(rng.integers(1, 4, size)) / 4
    bins = (bins - bins[::-1] if rng.integers(2) else bins - 1) / size
    return (rng.integers(5, size=(3, size)) / 4 / size, bins), {}


def epsilon_greedy(rng: Any, actions: int) -> Arguments:
    epsilon = _per_row_or_scalar(rng, [0, 0.25, 1])
    return (_scores(rng, actions), epsilon, *_maybe_mask(rng, actions)), {}


def surrogate(rng: Any, size: int) -> Arguments:
    ratios = rng.choice([0, 0.75, 1, 1.25, 1.5, 9, np.nan], (3, size))
    clips = np.array(0.25), np.array(rng.choice([0.5, np.inf]))
    return (ratios, _values(rng, 3, size), *clips), {"divisor": int(rng.choice([1, 3]))}


def squashed_sample(rng: Any, size: int) -> Arguments:
    (mean, noise, low), std = _values(rng, 3, 3, size), rng.choice([1 / 64, 1, 64], (3, size))
    high = low + rng.choice([0.25, 3], (3, size))
    return (mean, std, noise, low, high, np.tanh(mean + std * noise)), {}


def standardize(rng: Any, size: int) -> Arguments:
    x = _values(rng, 4, size) * [[0], [1], [2.0**100], [1]] + [[7], [0], [0], [64]]
    valid = [(), (rng.random(x.shape) < 0.7,)][rng.integers(2)]
    return (x, np.array(rng.choice([0, 0.125])), *valid), {"ddof": int(rng.integers(2))}
