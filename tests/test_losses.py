"""What returns and losses do at the edges. Their ordinary values are checked through the table."""

import numpy as np
import pytest

from rlcore import losses, returns
from support import assert_close, assert_equal, host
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


VALUE_LOSSES = [row for row in ROWS if "discount_t" in row.arguments()]


@pytest.mark.parametrize("row", VALUE_LOSSES, ids=lambda row: row.name)
def test_a_discount_of_zero_ignores_the_next_values(lib, row):
    arguments = {**row.arguments(), "discount_t": np.zeros(3)}
    later = (
        "v_t",
        "q_t",
        "q_t_value",
        "q_t_selector",
        "q_logits_t",
        "dist_q_t",
        "dist_q_t_selector",
    )
    spoilt = {name: x * NAN if name in later else x for name, x in arguments.items()}
    assert_close(row(lib(spoilt)), row.expected(arguments))


def test_next_states_without_a_legal_action_are_worth_zero(lib):
    errors = losses.q_learning(
        lib(np.zeros((3, 2))),
        [0, 0, 0],
        1.0,
        0.5,
        lib([[4, NAN], [4, 4], [4, NAN]]),
        mask=[[1, 0], [0, 0], [1, 1]],
    )
    assert_close(errors, np.array([3, 1, NAN]))
    assert_close(
        losses.expected_sarsa(lib([0.0, 0]), 0, 0.0, 1.0, lib([2, -INF]), lib([1.0, 0])), 2.0
    )


WITH_VALID = [row for row in ROWS if "valid" in row.arguments()]


@pytest.mark.parametrize("row", WITH_VALID, ids=lambda row: row.name)
@pytest.mark.parametrize("none_valid", [False, True])
def test_steps_that_are_not_valid_may_hold_anything(lib, row, none_valid):
    arguments = row.arguments(seed=3)
    valid = arguments["valid"] = arguments["valid"] & (not none_valid)
    valid.flat[-1] = False
    spoilt = {name: x.copy() for name, x in arguments.items()}
    for name, x in spoilt.items():
        if x.shape[: valid.ndim] == valid.shape and x.dtype != bool:
            x[~valid] = -100 if name in ("a_t", "tokens") else NAN
    (result,), spoilt = row(lib(spoilt)), lib(spoilt)
    assert_close(result, np.zeros(result.shape) if none_valid else row.expected(arguments)[0])
    if lib.differentiates and row.variables:
        name = row.variables[0]
        gradient = host(lib.grad(lambda x: row({**spoilt, name: x})[0])(spoilt[name]))
        assert np.isfinite(gradient).all()
        assert not gradient[~valid].any()


@differentiable
def test_policy_losses_with_a_row_that_has_no_action(lib):
    def loss(x):
        mask = [[1, 1], [0, 0]]
        return losses.policy_gradient_loss(x, [0, 0], [1, 1], mask=mask) + losses.entropy_loss(
            x, mask=mask
        )

    assert_close(loss(lib(np.zeros((2, 2)))), 0.0)
    assert_close(lib.grad(loss)(lib(np.zeros((2, 2)))), np.array([[-0.25, 0.25], [0, 0]]))


def test_constant_advantages_are_exactly_zero(lib):
    assert_equal(losses.group_advantages(lib(np.full((1, 8), 0.7)), eps=0), np.zeros((1, 8)))
    assert_equal(losses.group_advantages(lib([[0.7]])), np.zeros((1, 1)))
    assert_equal(losses.normalize_advantages(lib([0.7])), np.zeros(1))


def test_group_advantages_by_each_scale(lib):
    rewards, centred = lib([[1.0, 0], [10, 0]]), np.array([[0.5, -0.5], [5, -5]])
    by_group, by_batch = np.sign(centred) / np.sqrt(2), centred / np.std([1, 0, 10, 0], ddof=1)
    scales = {"none": centred, False: centred, "group": by_group, True: by_group, "batch": by_batch}
    for scale, expected in scales.items():
        assert_close(losses.group_advantages(rewards, scale=scale, eps=0), expected)


@pytest.mark.on_host
def test_a_missing_reward_is_refused_unless_it_is_left_out(lib):
    rewards = lib([[1, NAN, 0, 0.5]])
    for function in (losses.group_advantages, losses.normalize_advantages):
        with pytest.raises(ValueError, match="valid="):
            function(rewards)
    advantages = losses.group_advantages(rewards, scale=False, valid=[[1, 0, 1, 1]])
    assert_close(advantages, np.array([[0.5, 0, -0.5, 0]]))


@pytest.mark.parametrize("n", range(1, 13))
def test_n_step_returns_of_every_span(lib, n):
    rng = np.random.default_rng(n)
    names = ("rewards", "next_values", "terminated", "truncated")
    data = dict(zip(names, (*rng.normal(size=(2, 40)), *(rng.random((2, 40)) < 0.06)), strict=True))
    assert_close(
        returns.n_step_returns(**lib(data), n=n, gamma=0.9), n_step_returns(n, **data, gamma=0.9)
    )


def test_k3_is_accurate_near_zero(lib):
    x = np.float32([1e-4, -1e-4, 0.019, 0.021, 1e-10])
    exact = np.array(
        [sum(float(v) ** n / np.prod(range(1, n + 1)) for n in range(2, 9)) for v in x]
    )
    assert_close(
        losses.kl_estimate(lib(np.zeros(5)), lib(x), reduction="none") / lib(exact), np.ones(5)
    )


@differentiable
def test_grpo_on_fresh_samples_is_the_policy_gradient(lib):
    valid = np.array([[1, 1], [1, 0]])

    def loss(x, **options):
        return losses.grpo_loss(x, x, [1.0, -2.0], valid, clip=0.0, **options)

    x = lib(-np.ones((2, 2)))
    assert_close(
        lib.grad(lambda x: loss(x, normalize="token"))(x), np.array([[-1, -1], [2, 0]]) / 3
    )
    assert_close(
        lib.grad(lambda x: loss(x, normalize="sequence", denominator=10))(x),
        np.array([[-0.05, -0.05], [0.2, 0]]),
    )


@differentiable
def test_grpo_clips_a_huge_ratio_without_nan(lib):
    gradient = lib.grad(lambda x: losses.grpo_loss(x, [[-200.0]], [1.0], [[1]], normalize="token"))
    assert_equal(gradient(lib([[0.0]])), np.zeros((1, 1)))


@differentiable
def test_slopes_at_zero(lib):
    slopes = {
        losses.signed_logp1: 1,
        losses.signed_expm1: 1,
        losses.signed_hyperbolic: 0.501,
        losses.signed_parabolic: 1 / 0.501,
        losses.huber_loss: 0,
    }
    for function, slope in slopes.items():
        assert_close(lib.grad(function)(lib([0.0])), np.array([slope]))
    assert_close(lib.transforms.grad(lib.transforms.grad(losses.huber_loss))(lib(0.0)), 1.0)


def test_transforms_invert(lib):
    x = lib([-1e4, -3.3, -1e-6, 1e-3, 7.0])
    assert_close(losses.signed_parabolic(losses.signed_hyperbolic(x)) / x, np.ones(5))
    assert_close(losses.signed_expm1(losses.signed_logp1(x)) / x, np.ones(5))
    y = lib([-10.0, -3.3, 0, 7, 10])
    assert_close(
        losses.transform_from_2hot(losses.transform_to_2hot(y, -10, 10, 21), -10, 10, 21), y
    )
    assert_close(
        losses.transform_from_hl_gauss(losses.transform_to_hl_gauss(y, -16, 16, 64), -16, 16, 64), y
    )
    assert_equal(
        losses.transform_to_2hot(lib([-INF, INF, NAN]), 0, 1, 2),
        np.array([[1, 0], [0, 1], [NAN, NAN]]),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: returns.gae(1.0, 1.0, 1.0, False), "leading time axis"),
        (lambda: returns.gae([1], [1], [1], [0.99]), "terminated must be boolean"),
        (lambda: returns.n_step_returns([1], [1], [0], n=0), "n must be at least 1"),
        (lambda: losses.huber_loss([1], -1), "delta must be at least 0"),
        (lambda: losses.entropy_loss([[0]], reduction="max"), "reduction must be one of"),
        (lambda: losses.kl_estimate([0], [0], "k4"), "estimator must be one of"),
        (lambda: losses.clipped_surrogate_pg_loss([1], [1], (1, 2, 3)), r"\(lower, upper\) pair"),
        (
            lambda: losses.grpo_loss([[0]], [[0]], [1], [[1]], normalize="mean"),
            "normalize must be one of",
        ),
        (
            lambda: losses.grpo_loss([[0]], [[0]], [1], [[1]], normalize="token", kl_coef=0.1),
            "ref_log_probs must be given",
        ),
        (lambda: losses.transform_to_2hot(0, 1, 1, 5), "above min_value"),
        (lambda: losses.transform_from_2hot([1, 0], 0, 1, 3), "num_bins"),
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
