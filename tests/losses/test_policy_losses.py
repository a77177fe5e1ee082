"""What policy losses, GRPO and KL estimates do at the edges."""

import numpy as np
import pytest

from rlcore import losses
from support import assert_close, assert_equal, host
from table import ROWS

NAN = np.nan
differentiable = pytest.mark.only("torch", "jax")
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
            x[~valid] = {"a_t": -100, "tokens": -100, "support": 10**6}.get(name, NAN)
    results, spoilt = row(lib(spoilt)), lib(spoilt)
    zeros = tuple(np.zeros(x.shape) for x in results)
    assert_close(results, zeros if none_valid else row.expected(arguments))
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


@pytest.mark.parametrize(
    ("call", "message"),
    [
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
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_ppo_clips_a_huge_ratio_without_nan(lib):
    def loss(x):
        return losses.ppo_loss(x, [0.0, -95.0], [1.0, 1.0])

    assert_close(loss(lib([0.0, 0.0])), -1.1)
    if lib.differentiates:
        assert_close(lib.grad(loss)(lib([0.0, 0.0])), np.array([-0.5, 0]))


@pytest.mark.parametrize("advantage", [-1.0, -1e30, 0.0, 1e30])
def test_ppo_never_overflows(lib, advantage):
    def loss(x):
        return losses.ppo_loss(
            x, [-1e4, -np.inf, -79.0, 0.0] * 5000, [advantage] * 20_000, (0.2, np.inf)
        )

    x = lib([0.0, 0.0, 0.0, -np.inf] * 5000)
    assert np.isfinite(host((loss(x), *losses.ratio_statistics(x[:3], [-1e4, -np.inf, 0.0])))).all()
    assert not lib.differentiates or np.isfinite(host(lib.grad(loss)(x))).all()


def test_ppo_is_exact_for_advantages_up_to_its_stated_limit(lib):
    result = losses.ppo_loss(lib([0.0, 0, -5]), [0, 0, 0], [5e34, -5e34, -5e34], reduction="none")
    assert_close(result / 5e34, np.array([-1, 1, 0.8]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ppo_equals_the_loss_of_its_ratios(lib, reduction):
    new, old, advantages = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("f")
    for valid in (None, old > 0):
        options = {"valid": valid, "reduction": reduction}
        expected = losses.clipped_surrogate_pg_loss(
            np.exp(new - old), advantages, (0.1, 0.4), **options
        )
        assert_close(losses.ppo_loss(lib(new), old, advantages, (0.1, 0.4), **options), expected)


@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), ()])
def test_masked_mean_along_any_axes(lib, axis):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = np.ma.array(x, mask=x < 0).mean(axis)
    result = losses.masked_mean(lib(np.where(x < 0, np.nan, x)), lib(x >= 0), axis=axis)
    assert_close(result, np.ma.filled(expected, 0))
    assert_close(losses.masked_mean(lib(x), None, axis=axis), x.mean(axis))
    assert_close(losses.masked_mean(lib(np.full(3, 3e38)), [1, 1, 0]), 3e38)


@pytest.mark.only("torch", "jax")
def test_dpg_moves_actions_up_the_clipped_slope(lib):
    actions, slopes = lib((np.full((4, 2), 1e6), [[3e30, 4e30], [0.3, -0.4], [0, 0], [1e-3, 0]]))
    gradient = lib.grad(lambda x: losses.dpg_loss(x, slopes, 1.0))(actions)
    assert_close(gradient, -np.array([[0.6, 0.8], [0.3, -0.4], [0, 0], [1e-3, 0]]))


@pytest.mark.only("torch", "jax")
def test_clip_gradient_clips_each_leaf_of_a_tree(lib):
    def loss(x):
        clipped = losses.clip_gradient({"a": x, "b": (2 * x,)}, -1.0, 2.0)
        return (clipped["a"] ** 2 + clipped["b"][0] ** 2) / 2

    x, expected = lib([-3.0, 0.25, 5.0]), np.array([-3, 1.25, 6])
    assert_close((lib.grad(loss)(x), lib.grad(lib.compile(loss))(x)), (expected, expected))
    with pytest.raises(ValueError, match="gradient_max must be at least"):
        losses.clip_gradient(np.ones(1), 1.0, -1.0)


def test_clip_gradient_leaves_integers_as_they_are(lib):
    tree = {"weight": lib([1.0]), "step": lib([2**24 + 1])}
    assert losses.clip_gradient(tree, -1.0, 1.0)["step"] is tree["step"]


def test_ppo_loss_caps_its_size_even_where_the_ratio_is_at_its_floor(lib):
    loss = losses.ppo_loss(*lib(([-5.0], [0.0], [-1e36])))
    assert_close(loss, np.exp(80))
