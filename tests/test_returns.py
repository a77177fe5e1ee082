"""What returns do at the edges. Their ordinary values are checked through the table."""

import numpy as np
import pytest

from rlcore import returns
from support import assert_close, host
from table import ROWS
from table.returns import gae, n_step_returns

NAN, INF = np.nan, np.inf
differentiable = pytest.mark.only("torch", "jax")


def test_a_truncation_cuts_the_trace_but_bootstraps(lib):
    data = lib(([1.0, 1, 1], [1.0, 2, 10], [2.0, 4, 20], [0, 0, 0], [0, 1, 0]))
    assert_close(returns.gae(*data, gamma=0.5, lam=0.5)[0], np.array([1.25, 1, 1]))
    on_policy = returns.vtrace(*data, log_ratios=lib(np.zeros(3)), gamma=0.5)
    assert_close(on_policy, (np.array([1.5, 1, 1]), np.array([2.5, 3, 11])))


def test_a_lambda_of_zero_reads_nothing_of_later_steps(lib):
    data = lib(([1.0, INF, 1, NAN], [0.0] * 4, [2.0] * 4, [0] * 4))
    assert_close(returns.gae(*data, gamma=0.5, lam=0.0)[0], np.array([2, INF, 2, NAN]))


def test_a_log_ratio_of_nan_is_not_taken_for_one_to_clip(lib):
    data = lib(([1.0, 1, 1], [0.0, 0, 0], [0.0, 0, 0], [0, 0, 0]))
    options = {"log_ratios": lib([0, NAN, INF]), "gamma": 1.0}
    assert_close(returns.vtrace(*data, **options)[1], np.array([NAN, NAN, 1]))
    assert_close(returns.retrace(*data, **options), np.array([NAN, 2, 1]))


RETURNS = [row for row in ROWS if row.name.startswith("returns") and row.variables]


@pytest.mark.parametrize("row", RETURNS, ids=lambda row: row.name)
def test_nan_does_not_cross_an_episodes_end(lib, row):
    arguments = row.arguments()
    arguments["terminated"][2] = True
    if "valid" in arguments:
        arguments["valid"][2] = True
    expected = row.expected(arguments)
    arguments["next_values"][2] = arguments["rewards"][3] = NAN
    assert_close(tuple(x[:3, ...] for x in row(lib(arguments))), tuple(x[:3] for x in expected))


@pytest.mark.parametrize("row", RETURNS, ids=lambda row: row.name)
@pytest.mark.parametrize("steps", [0, 1])
def test_shortest_trajectories(lib, row, steps):
    arguments = {name: x[:steps] if x.ndim else x for name, x in row.arguments().items()}
    results = row(lib(arguments))
    assert_close(
        results, row.expected(arguments) if steps else tuple(np.zeros((0, 3)) for _ in results)
    )


@pytest.mark.parametrize("row", RETURNS, ids=lambda row: row.name)
@differentiable
def test_returns_carry_no_gradient_by_default(lib, row):
    arguments, options = (
        lib(row.arguments()),
        {k: v for k, v in row.options.items() if "stop" not in k},
    )

    def total(x):
        result = row.function(**{**arguments, "rewards": x, "next_values": x}, **options)
        return sum(result) + 0 * x

    assert not host(lib.grad(total)(arguments["rewards"])).any()


def test_a_long_trajectory_keeps_its_accuracy(lib):
    series = np.random.default_rng(0).normal(size=(3, 300)).astype("f")
    never = np.zeros(300, bool)
    assert_close(
        returns.gae(*lib((*series, never)), gamma=0.999, lam=0.99),
        gae(*series.astype(float), never, never, 0.999, 0.99),
        1e-4,
    )


def test_infinite_ratios_are_clipped(lib):
    data = lib(([1.0, 1], [0.0, 0], [0.0, 0], [0, 0]))
    assert_close(returns.vtrace(*data, log_ratios=lib([INF, -INF]), gamma=1.0)[1], np.array([1, 0]))
    assert_close(returns.retrace(*data, log_ratios=lib([0, INF]), gamma=1.0), np.array([2, 1]))


@pytest.mark.parametrize("n", range(1, 13))
def test_n_step_returns_of_every_span(lib, n):
    rng = np.random.default_rng(n)
    names = ("rewards", "next_values", "terminated", "truncated")
    data = dict(zip(names, (*rng.normal(size=(2, 40)), *(rng.random((2, 40)) < 0.06)), strict=True))
    assert_close(
        returns.n_step_returns(**lib(data), n=n, gamma=0.9), n_step_returns(n, **data, gamma=0.9)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: returns.gae(1.0, 1.0, 1.0, False), "leading time axis"),
        (lambda: returns.gae([1], [1], [1], [0.99]), "terminated must be boolean"),
        (lambda: returns.n_step_returns([1], [1], [0], n=0), "n must be at least 1"),
        (lambda: returns.gae([1], [1], [1], [0], axis=1), "axis must be below 1"),
        (lambda: returns.discounted_returns([[1, 1]], [[0, 0]], gamma=[1, 1]), "gamma must have"),
        (lambda: returns.discounted_returns([1, 1], [0, 0], gamma=[1, NAN]), r"gamma .* at \[1\]"),
        (lambda: returns.discounted_returns(*np.zeros((2, 9999)), gamma=np.arange(9999)), "gamma"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@differentiable
@pytest.mark.parametrize("lam", [0.0, 1.0])
def test_gradient_in_lambda_at_its_ends(lib, lam):
    row = next(row for row in RETURNS if row.name == "returns.lambda_returns")
    arguments = row.arguments()
    below, above = (
        row.expected({**arguments, "lam": np.array(lam + h)})[0].sum() for h in (-1e-6, 1e-6)
    )
    gradient = lib.grad(lambda x: row({**lib(arguments), "lam": x})[0])(lib(lam))
    assert_close(gradient, (above - below) / 2e-6)


def test_steps_that_are_left_out_take_no_discount(lib):
    rewards, valid = lib(([0.0, 0, 0, 4], [1, 0, 0, 1]))
    result = returns.discounted_returns(rewards, [0] * 4, gamma=0.5, valid=valid)
    assert_close(result, np.array([2, 0, 0, 4]))


WITH_VALID = pytest.mark.parametrize(
    "row", [row for row in RETURNS if "valid" in row.name], ids=lambda row: row.name
)


@WITH_VALID
def test_steps_that_are_left_out_may_hold_anything(lib, row):
    """One column has no valid step, and one ends in padding."""
    clean = row.arguments()
    clean["valid"][:, 0] = clean["valid"][4:, 1] = False
    dirty = {k: x if k == "valid" else np.where(clean["valid"], x, NAN) for k, x in clean.items()}
    for stop in (True, False):
        options = row.options | {"stop_target_gradients": stop}
        results = row.function(**lib(dirty), **options)
        assert_close(results if isinstance(results, tuple) else (results,), row.expected(clean))
    for name in row.variables if lib.differentiates else ():
        gradients = [
            lib.grad(lambda x, data=data, name=name: sum(row(data | {name: x})))(data[name])
            for data in map(lib, (dirty, clean))
        ]
        assert_close(*gradients)


@WITH_VALID
@pytest.mark.parametrize("axis", [1, -1])
def test_time_may_lie_on_any_axis(lib, row, axis):
    def moved(x):
        return np.moveaxis(x.reshape(len(x), 2, 3), 0, axis)

    arguments = row.arguments(batch=6)
    results = row(lib({name: moved(x) for name, x in arguments.items()}) | {"axis": axis})
    assert_close(results, tuple(map(moved, row.expected(arguments))))
    assert all(x.flags.c_contiguous for x in host(results))


def test_valid_steps_of_batch_first_flags(lib):
    done, previous = lib(([[0, 1, 0], [0, 0, 0]], [False, True]))
    expected = np.array([[1, 1, 0], [0, 1, 1]])
    assert_close(returns.valid_steps(done, None, previous, axis=1), expected)


@pytest.mark.parametrize("n", [5, 70])
def test_long_n_step_returns_with_every_option(lib, n):
    rng = np.random.default_rng(0)
    data = dict(zip(("rewards", "next_values"), rng.normal(size=(2, 99)), strict=True))
    data |= dict(zip(("gamma", "lam"), rng.uniform(0.9, 1, (2, 99)), strict=True))
    data |= {"terminated": np.arange(99) == 90, "truncated": np.arange(99) == 3}
    valid = rng.random(99) < 0.9
    result = host(returns.n_step_returns(**lib(data), valid=valid, n=n))
    assert_close(result[valid], n_step_returns(n, **{name: x[valid] for name, x in data.items()}))


def test_each_reward_may_have_its_own_discount(lib):
    rewards, never, gamma = lib((np.ones((2, 1, 2)), np.zeros((2, 1, 1)), [[[0.5, 1.0]]]))
    result = returns.discounted_returns(rewards, never, gamma=gamma)
    assert_close(result, np.array([[[1.5, 2]], [[1, 1]]]))


def test_vtrace_may_clip_the_ratios_of_its_advantages_separately(lib):
    steps = lib(([1.0, 1], [0.0, 0], [0.0, 0], [0, 0]))
    options = {"log_ratios": np.log([4, 2]), "gamma": 0.5}
    assert_close(returns.vtrace(*steps, **options), ([1.5, 1], [1.5, 1]))
    assert_close(returns.vtrace(*steps, **options, pg_rho_clip=3.0), ([4.5, 2], [1.5, 1]))


@pytest.mark.only("torch", "jax")
def test_the_unused_trace_of_each_episodes_first_step_keeps_nan_out_of_gradients(lib):
    steps, log_ratios = lib(([1.0] * 4, [0.0] * 4, [0.0] * 4, [0, 1, 0, 0])), lib([NAN, 0, NAN, 0])
    options = {"log_ratios": log_ratios, "gamma": 1.0, "stop_target_gradients": False}
    assert_close(lib.grad(lambda lam: returns.retrace(*steps, lam=lam, **options))(lib(0.5)), 2.0)
