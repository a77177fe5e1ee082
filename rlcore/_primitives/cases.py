"""Awkward inputs for each primitive, on which its kernel is compared with its definition.

A case takes a NumPy generator and a size, and returns inputs and options. Its float64 arrays stand
for whichever precision is being checked.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, Primitive
from rlcore_kernels.shared import NOISE_RUN, tree_levels

from .._array_ops import widened
from . import (
    beta,
    bounded_cases,
    cells,
    lattice,
    loss_cases,
    moments,
    noise,
    perturb,
    policy,
    policy_losses,
    projection,
    ranks,
    recurrence,
    regression,
    replay,
    scores,
    softmax,
    standardize,
    take,
    targets,
    threefry,
    tokens,
    transducer_cases,
    tree,
    truncated,
    windows,
)  # fmt: skip
from .loss_cases import Arguments

FULL, HALF = ("float32", "float64"), ("float16", "bfloat16")
_TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}

_PORTABLE = HOST.on(None, kernels=False)
_ROWS = 19


@dataclasses.dataclass(frozen=True)
class Case:
    """`dtypes` are those that the first input may have. `exact` results match bit for bit.

    A primitive that `has_noise` draws normals. Those are float32 in any precision, so its results
    are held to float32's tolerance at best.
    """

    primitive: Primitive
    make: Callable[[Any, int], Arguments]
    dtypes: tuple[str, ...] = FULL[:1]
    exact: bool = False
    has_noise: bool = False

    def arguments(self, be: Backend, seed: int, size: int, dtype: str) -> Arguments:
        inputs, options = self.make(np.random.default_rng(seed), size)
        dtypes = [be.dtype(dtype)] + [widened(be, be.dtype(dtype))] * (len(inputs) - 1)
        pairs = zip(inputs, dtypes, strict=True)
        return tuple(be.asarray(x, d if x.dtype == float else None) for x, d in pairs), options

    def compare(
        self,
        be: Backend,
        seed: int,
        size: int,
        dtype: str,
        tolerances: Mapping[str, float] = _TOLERANCES,
    ) -> None:
        """Raise an AssertionError unless `be` gives what the definition gives on NumPy.

        It must also leave its inputs as they were, unless it is meant to overwrite the first.
        """
        inputs, options = self.arguments(be, seed, size, dtype)
        copies = [be.to_host(x).copy() for x in inputs]
        expected = _PORTABLE.run(self.primitive.portable, copies, options)
        results = dataclasses.replace(self.primitive, fusible=False)(be, *inputs, **options)
        for result, wanted in zip(results, expected, strict=True):
            limit = 0 if self.exact else tolerances.get(be.dtype_name(result.dtype), 0)
            if self.has_noise:
                limit = max(limit, tolerances["float32"])
            result, wanted = be.to_host(result).astype(float), wanted.astype(float)
            np.testing.assert_allclose(result, wanted, limit, limit, strict=True)
        overwrites_first = self.primitive.outputs is None
        for i in range(1 if overwrites_first else 0, len(inputs)):
            np.testing.assert_array_equal(be.to_host(inputs[i]), copies[i], f"input {i} changed")


def _switches(rng: Any, *names: str) -> dict[str, int]:
    return {name: int(rng.integers(2)) for name in names}


def _words(rng: Any, *shape: int) -> Array:
    return rng.integers(1 << 32, size=shape, dtype=np.uint32)


def _logits(rng: Any, width: int) -> Array:
    """Return rows with masked entries, of which the first three are empty, NaN and infinite."""
    x = np.round(rng.normal(0, 3, (_ROWS, width)) * 8) / 8  # exact in half precision
    x[rng.random(x.shape) < 0.2] = -np.inf
    x[0], x[1, -1], x[2, 0] = -np.inf, np.nan, np.inf
    return x


def _log_probs(rng: Any, width: int) -> Array:
    return _PORTABLE.run(softmax.log_softmax.portable, (_logits(rng, width),), {})[0]


def _with_vector(make: Callable[[Any, int], Array], axis: int) -> Callable[[Any, int], Arguments]:
    """Return a case of a matrix, and of a vector along one of its axes."""
    return lambda rng, width: ((x := make(rng, width), rng.normal(size=x.shape[axis])), {})


def _log_softmax_gradient(rng: Any, width: int) -> Arguments:
    return (_logits(rng, width), rng.normal(size=(_ROWS, width)) / width), {}


def _choose(rng: Any, width: int) -> Arguments:
    """Aim at 0 and at the middle of likely entries, where rounding cannot change the choice."""
    log_probs = _log_probs(rng, width)
    probs = np.nan_to_num(np.exp(log_probs))
    aims = np.argmax(rng.random((9, *probs.shape)) * (probs > 1e-4), axis=-1).T
    uniforms = np.take_along_axis(np.cumsum(probs, axis=1) - probs / 2, aims, axis=1)
    return (log_probs, (uniforms * (np.arange(9) > 0)).astype(np.float32)), {}


def _sample_rows(rng: Any, width: int) -> Arguments:
    """Few actions are legal, so that a draw hardly ever lies where rounding could change it."""
    logits = np.where(rng.random((_ROWS, width)) < 3 / width, _logits(rng, width), -np.inf)
    (log_probs,) = _PORTABLE.run(softmax.log_softmax.portable, (logits,), {})
    return (log_probs, _words(rng, 2)), {"draws": int(rng.integers(1, 4))}


def _scaled_logits(rng: Any, width: int) -> Arguments:
    return (_logits(rng, width), rng.choice([0, 0.5, 2], _ROWS)), {}


def _logit_entropy_gradient(rng: Any, width: int) -> Arguments:
    (x, scales), _ = _scaled_logits(rng, width)
    return (x[3:], scales[3:], rng.random(_ROWS - 3)), {}


def _token_statistics(rng: Any, width: int) -> Arguments:
    inputs = _logits(rng, width), rng.integers(-2, width, _ROWS, np.int32), np.array([0.75])
    if rng.random() < 0.5:
        return inputs, {}
    rows = rng.permutation(_ROWS)[:-4]
    return (inputs[0], inputs[1][rows], inputs[2], rows), {}


def _token_gradient(rng: Any, width: int) -> Arguments:
    inputs, _ = _token_statistics(rng, width)
    _, *statistics = _PORTABLE.run(tokens.token_statistics.portable, inputs, {})
    shape = (2, len(inputs[1]))
    cotangents = rng.normal(size=shape) * (rng.random(shape) < 0.7) * ~np.isnan(statistics[0])
    return (*inputs[:3], *cotangents, *statistics, *inputs[3:]), {}


def _gather(rng: Any, width: int) -> Arguments:
    inputs = _logits(rng, width), rng.integers(-2, width, _ROWS, np.int32)
    tail = min(int(rng.choice([0, 0, 5, 20])), width - 1)
    column = int(rng.integers(width - tail))
    columns = min(int(rng.choice([1, 3])), column + 1)
    options = {"column": column, "columns": columns, "tail": tail}
    return inputs, options | _switches(rng, "normalize")


def _scatter(rng: Any, width: int) -> Arguments:
    inputs, options = _gather(rng, width)
    *gathered, peaks, masses = _PORTABLE.run(scores.gather_scores.portable, inputs, options)
    cotangents = [rng.normal(size=x.shape) * (np.arange(_ROWS) > 2) for x in gathered]
    del options["columns"], options["tail"]
    return (*inputs, *cotangents, peaks, masses), options


def _recurrence(rng: Any, size: int) -> Arguments:
    """The next value of a termination is NaN, and so is everything at a step that is not valid."""
    shape = rng.permutation([19, size])
    series, flags = rng.normal(size=(3, *shape)), rng.random((2, *shape)) < 0.1
    valid = [(), (rng.random(shape) < rng.choice([0.1, 0.8]),)][rng.integers(2)]
    factors = rng.choice([0, 0.5, 0.75, 0.875, 1, 1], (2, *shape))
    series[2][flags[0]] = np.nan
    for counts in valid:
        series[:, ~counts] = factors[:, ~counts] = np.nan
    values, gamma, decay = (
        x if rng.integers(2) else np.array([[0.9]]) for x in (series[1], *factors)
    )
    inputs = series[0], values, series[2], *flags, gamma, decay, *valid
    return inputs, {"form": int(rng.integers(3))}


def _n_step_sums(rng: Any, size: int) -> Arguments:
    (rewards, _, *others), _ = _recurrence(rng, size)
    return (rewards, *others), {"n": int(rng.integers(1, 9))}


def _updated_moments(rng: Any, width: int) -> Arguments:
    """The state may be empty, and so may the batch. Samples may have no features."""
    width = width if rng.integers(6) else 0
    count, x = rng.choice([0.0, 3, 1e9]), rng.normal(3, 2, (rng.choice([0, 1, _ROWS, 150]), width))
    valid = [(), (rng.random(len(x)) < 0.5,)][rng.integers(2)]
    for counts in valid:
        x[~counts] = np.nan
    mean, var = rng.random((2, width)) if count else (np.zeros(width), np.ones(width))
    residuals = np.zeros(width), np.zeros(width), np.zeros(())
    return (x, mean, var, np.array(count), *residuals, *valid), {}


def _normalized_by(rng: Any, width: int) -> Arguments:
    x, (mean, var) = rng.normal(size=(_ROWS, width)), rng.integers(4, size=(2, width)) / 2
    x[0, -1] = np.nan
    return (x, mean, var, *[(), (np.array(1.5),)][rng.integers(2)]), {}


def _take(rng: Any, width: int) -> Arguments:
    tables = rng.random((9, width)), rng.random(9) < 0.5, np.zeros((9, 0)), *rng.random((6, 9))
    return (rng.integers(9, size=30), *tables), {}


def _tree(rng: Any, capacity: int, least: int = 0) -> Array:
    empty = np.zeros(tree_levels(capacity)[-1], np.float32)
    values = (rng.lognormal(0, 3, capacity) * (rng.random(capacity) < 0.6)).astype(np.float32)
    options = {"capacity": capacity, "least": least}
    return tree.tree_write(_PORTABLE, empty, np.arange(capacity), values, **options)[0]


def _write(rng: Any, size: int) -> Arguments:
    options, count = {"capacity": size, **_switches(rng, "least")}, rng.choice([20, size])
    writes = rng.integers(-2, 2 * size, count, np.int32), rng.random(count) * 1e3
    return (_tree(rng, size, options["least"]), *writes), options


def _update(rng: Any, size: int) -> Arguments:
    inputs, options = _write(rng, size)
    stamps = np.arange(size) + size * rng.integers(2, size=size)
    return (*inputs, stamps.astype(np.int32)), options


def _find(rng: Any, size: int) -> Arguments:
    sums = _tree(rng, size)
    masses = np.append(rng.random(size) * sums[0], [0, sums[0], np.inf, np.nan])
    return (sums, masses), {"capacity": size}


def _draw(rng: Any, size: int) -> Arguments:
    options = {"capacity": size, "count": size + 1, **_switches(rng, "stratified", "overall")}
    return (_tree(rng, size), _words(rng, 2), _tree(rng, size, 1)), options


def _discounts(rng: Any, size: int) -> Arguments:
    return (rng.random(size), rng.random(size) < 0.3), {"gamma": rng.random()}


def _checked_priorities(rng: Any, size: int) -> Arguments:
    td_errors = rng.choice([1, 1, 1, 0, 1e3, np.inf, np.nan], size) * rng.normal(size=size)
    inputs = rng.integers(-1, 1 << 31, size, np.int32), td_errors, np.array(7, np.int32)
    formula = {"floor": rng.choice([0, 1.0]), "epsilon": 0.01, "alpha": rng.choice([0, 0.6, 1])}
    return inputs, {**{name: float(x) for name, x in formula.items()}, "limit": 500.0}


def _stored_ids(rng: Any, slots: int) -> Any:
    """A ring buffer that has wrapped round once, with some empty slots."""
    ids = np.arange(slots + 1, dtype=np.int32) + slots * (np.arange(slots + 1) < slots // 2)
    return np.where(rng.random(slots + 1) < 0.1, -1, ids).astype(np.int32)


def _valid_in_windows(rng: Any, size: int) -> Arguments:
    ids = (rng.integers(-3, 60, size) + np.arange(7)[:, None]).astype(np.int32)
    flags = rng.random(size) < 0.3, _stored_ids(rng, 40), *(rng.random((2, 41)) < 0.1)
    return (ids, *flags), {"before": int(rng.integers(4))}


def _zero_invalid(rng: Any, size: int) -> Arguments:
    return (rng.choice([1, np.nan], (3, size, 2)), rng.random((3, size)) < 0.7), {}


def _rows_to_write(rng: Any, size: int) -> Arguments:
    return (rng.integers(-2, 60, size, np.int32), _stored_ids(rng, 40)), {}


def _draw_goals(rng: Any, size: int) -> Arguments:
    ids, oldest = rng.integers(60, size=size, dtype=np.int32), np.array([20, 21], np.int32)
    index = (
        rng.integers(40, size=41, dtype=np.int32),
        *rng.integers(-1, 60, size=(2, 41), dtype=np.int32),
    )
    inputs = ids, _words(rng, 2), _stored_ids(rng, 40), oldest, *index
    return inputs, {"strategy": int(rng.integers(3)), "ratio": rng.random(), "period": 80}


def _threefry(rng: Any, count: int) -> Arguments:
    inputs = _words(rng, 3, 2), _words(rng, 3).view(np.int32)
    return inputs, {"count": count, "form": int(rng.integers(4))}


def _sort_words(rng: Any, size: int) -> Arguments:
    """One row has ties in its first words, and one in both."""
    pairs = _words(rng, 3, size, 2)
    pairs[1, :, 0] &= 0xC000_0000
    pairs[2] &= 0xC000_0000
    return (pairs,), {}


def _uniform_draw(rng: Any, count: int) -> Arguments:
    sizes = np.full(rng.choice([1, 3]), rng.choice([0, 5, 1 << 27]), np.int32)
    return (_words(rng, 2), sizes), {"count": count}


def _fitness(rng: Any, size: int) -> Arguments:
    floats = [np.nan, -np.inf, np.inf, -0.0, 0.0, *range(size // 4)]
    integers = np.array([-(1 << 31), (1 << 30) + 1, 1 << 30], np.int32)
    return (rng.choice(floats if rng.random() < 0.7 else integers, (2, min(size, 70))),), {}


def _noisy_copies(rng: Any, size: int) -> Arguments:
    draws, scales = rng.integers(1 << 31, size=3, dtype=np.int32), rng.normal(size=(3, 2))
    scales[0, 0] = np.nan
    inputs = rng.normal(size=size), _words(rng, 2), draws, scales[:, : rng.integers(1, 3)].copy()
    return (*inputs, *[rng.random(size)] * rng.integers(2)), {}


def _weighted_noise(rng: Any, size: int) -> Arguments:
    weights = rng.normal(size=(rng.integers(1, 3), 5)) * [1, 0, 1, 1, 1]
    offset = rng.integers(1 << 20, size=1, dtype=np.int32) * 2 * NOISE_RUN
    return (weights, _words(rng, 2), offset), {"size": size, **_switches(rng, "squares")}


def _perturb(rng: Any, size: int) -> Arguments:
    x = np.round(rng.normal(size=(3, size)) * 32) / 32
    settings = rng.random((3, len(perturb.SETTINGS))) * [2, 4, 0.5, 0.5, 9, 1, 1]
    return (x, _words(rng, 3, 2), settings), {"count": int(rng.integers(size + 1))}


CASES = {
    case.primitive.name: case
    for case in (
        Case(threefry.threefry, _threefry),
        Case(threefry.scale_words, lambda r, n: ((_words(r, n, 2), _words(r, n).view("i")), {})),
        Case(threefry.sort_words, _sort_words, exact=True),
        Case(threefry.uniform_draw, _uniform_draw, exact=True),
        Case(softmax.log_softmax, lambda r, n: ((_logits(r, n),), {}), FULL),
        Case(softmax.entropy, lambda r, n: ((_log_probs(r, n),), {}), FULL),
        Case(softmax.log_softmax_gradient, _log_softmax_gradient, FULL),
        Case(softmax.entropy_gradient, _with_vector(_log_probs, 0), FULL),
        Case(softmax.softmax_mean, _with_vector(_logits, 1), FULL),
        Case(softmax.logit_entropy, _scaled_logits, FULL + HALF),
        Case(softmax.logit_entropy_gradient, _logit_entropy_gradient, FULL + HALF),
        Case(softmax.choose, _choose, FULL),
        Case(softmax.sample_rows, _sample_rows, FULL),
        Case(tokens.token_statistics, _token_statistics, FULL + HALF),
        Case(tokens.token_gradient, _token_gradient, FULL + HALF),
        Case(scores.gather_scores, _gather, FULL + HALF),
        Case(scores.scatter_scores, _scatter, FULL + HALF),
        Case(cells.padded_cells, transducer_cases.padded_cells, exact=True),
        Case(lattice.lattice, transducer_cases.lattice, FULL),
        Case(recurrence.recurrence, _recurrence, FULL),
        Case(recurrence.n_step_sums, _n_step_sums, FULL),
        Case(moments.updated_moments, _updated_moments, FULL),
        Case(moments.normalized_by, _normalized_by, FULL),
        Case(take.take_rows, _take, exact=True),
        Case(replay.discounts, _discounts, FULL, exact=True),
        Case(replay.checked_priorities, _checked_priorities),
        Case(windows.valid_in_windows, _valid_in_windows, exact=True),
        Case(windows.zero_invalid, _zero_invalid, FULL + HALF, exact=True),
        Case(windows.rows_to_write, _rows_to_write, exact=True),
        Case(windows.draw_goals, _draw_goals, exact=True),
        Case(tree.tree_write, _write, exact=True),
        Case(tree.tree_update, _update, exact=True),
        Case(tree.tree_find, _find, exact=True),
        Case(tree.tree_draw, _draw, exact=True),
        Case(perturb.perturb, _perturb, FULL + HALF, has_noise=True),
        Case(ranks.rank_counts, _fitness, FULL, exact=True),
        Case(noise.noisy_copies, _noisy_copies, FULL + HALF, has_noise=True),
        Case(noise.weighted_noise, _weighted_noise, FULL, has_noise=True),
        Case(targets.q_error, loss_cases.q_error, FULL),
        Case(targets.greedy_targets, loss_cases.greedy_targets, FULL),
        Case(regression.huber, loss_cases.huber, FULL),
        Case(regression.quantile_losses, loss_cases.quantile_losses, FULL),
        Case(projection.projected_cross_entropy, loss_cases.projected_cross_entropy, FULL),
        Case(projection.two_hot, loss_cases.two_hot, FULL),
        Case(projection.two_hot_on_bins, loss_cases.two_hot_on_bins, FULL),
        Case(projection.soft_cross_entropy, loss_cases.soft_cross_entropy, FULL),
        Case(projection.mean_of_bins, loss_cases.mean_of_bins, FULL),
        Case(policy_losses.ratio_means, loss_cases.ratio_means, FULL),
        Case(policy_losses.dpg_losses, loss_cases.dpg_losses, FULL),
        Case(policy_losses.token_losses, loss_cases.token_losses, FULL),
        Case(policy_losses.ppo_losses, loss_cases.ppo_losses, FULL),
        Case(policy.epsilon_greedy, loss_cases.epsilon_greedy, FULL),
        Case(policy_losses.surrogate, loss_cases.surrogate, FULL),
        Case(policy.squashed_sample, loss_cases.squashed_sample, FULL),
        Case(beta.beta_log_density, bounded_cases.beta_log_density, FULL),
        Case(beta.beta_entropy, bounded_cases.beta_entropy, FULL),
        Case(beta.beta_kl, bounded_cases.beta_kl, FULL),
        Case(beta.log_gamma_draws, bounded_cases.log_gamma_draws, FULL),
        Case(beta.beta_sample, bounded_cases.beta_sample, FULL),
        Case(truncated.truncated_log_density, bounded_cases.truncated_log_density, FULL),
        Case(truncated.truncated_entropy, bounded_cases.truncated_entropy, FULL),
        Case(truncated.truncated_sample, bounded_cases.truncated_sample, FULL),
        Case(standardize.standardize, loss_cases.standardize, FULL),
    )
}
