"""Distributions over vectors of real actions."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch

import rlcore
from rlcore import distributions as D
from support import assert_close, assert_equal, assert_follows, host

INF, N = np.inf, 20_000
KEY = np.uint32([0, 1])


def test_gaussian_draws(lib):
    policy = D.DiagonalGaussian(lib([1.0, -2]), lib([0.5, 3.0]))
    actions, log_probs = policy.sample_and_log_prob(KEY, N)
    assert_follows(host(actions)[:, 1], scipy.stats.norm(-2, 3))
    assert abs(np.corrcoef(host(actions).T)[0, 1]) < 4 / N**0.5
    assert_close(log_probs, policy.log_prob(actions))


def test_squashed_density_integrates_to_the_draws(lib):
    policy = D.SquashedGaussian(lib([0.3]), 0.6, low=-2.0, high=5.0)
    grid = np.linspace(-2, 5, 4001)
    cdf = scipy.integrate.cumulative_trapezoid(
        np.exp(host(policy.log_prob(lib(grid[:, None])))), grid, initial=0
    )
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    assert_follows(np.interp(host(policy.sample(KEY, N)), grid, cdf), scipy.stats.uniform)
    other = D.SquashedGaussian(lib([0.9]), 0.6, low=-2.0, high=5.0)
    assert_close(policy.kl(other), 0.5)


def test_squashed_log_prob_is_exact_at_saturation(lib):
    z = host(rlcore.random.normal(KEY, 1))
    policy = D.SquashedGaussian(lib(10 - z), 1.0)
    assert_close(policy.sample_and_log_prob(KEY)[1], 17.69477 - z[0] ** 2 / 2)
    assert np.isfinite(host(policy.log_prob(lib([[1.0], [-1.0]])))).all()
    for dtype in ("float32", *lib.halves):
        low, high = np.float32([-0.3, 0.1]), np.float32([0.3, 0.7])
        actions = host(
            D.SquashedGaussian(lib([0.0, 0], dtype), 50.0, low=low, high=high).sample(KEY, 100)
        )
        assert ((low <= actions) & (actions <= high)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: D.SquashedGaussian([0], 1).entropy(), "sample_and_log_prob"),
        (lambda: D.SquashedGaussian([0], 1, high=INF), "high must be finite"),
        (lambda: D.SquashedGaussian([0], 1, low=1), "above low"),
        (
            lambda: D.SquashedGaussian([0], 1).kl(D.SquashedGaussian([0], 1, low=0)),
            "same low and high",
        ),
        (lambda: D.SquashedGaussian([0], 1).kl(D.DiagonalGaussian([0], 1)), "over samples instead"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_results_may_be_changed_in_place():
    x = torch.tensor([[0.0, 1.0]], requires_grad=True)
    policy = D.DiagonalGaussian(x, torch.ones(1, 2))
    policy.mode().add_(1)
    assert_equal(policy.mode(), x)
    D.Categorical(x).entropy().mul_(2).backward()
    assert_close(x.grad, 2 * np.array([[0.196612, -0.196612]]))


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    "cls", [D.DiagonalGaussian, D.SquashedGaussian, D.TruncatedGaussian, D.Beta]
)
def test_without_reparameterisation_a_draws_log_prob_has_the_score_function(lib, cls):
    point, key = lib([[0.5, 0.25], [0.5, 0.75]]), lib(np.uint32([0, 1]))
    x = cls(*point).sample(key)

    def in_one_call(point):
        draw, log_prob = cls(point[0], point[1]).sample_and_log_prob(key, reparameterize=False)
        return log_prob + draw.sum()

    def in_two_calls(point):
        policy = cls(point[0], point[1])
        return policy.log_prob(policy.sample(key, reparameterize=False))

    score = lib.grad(lambda point: cls(point[0], point[1]).log_prob(x))(point)
    assert np.abs(host(score)).min() > 0.01
    assert_close((lib.grad(in_one_call)(point), lib.grad(in_two_calls)(point)), (score, score))
    assert_close(cls(*point).sample_and_log_prob(key, reparameterize=False)[0], x)


def test_a_squashed_gaussian_rescored_through_its_base_has_a_ratio_of_exactly_one(lib):
    policy, key = D.SquashedGaussian(lib([5.0, 25.0]), 2.0, high=3.0), lib(np.uint32([0, 1]))
    u, log_probs = policy.base.sample_and_log_prob(key, 500)
    assert_equal(policy.base.log_prob(u), log_probs)
    assert_close(policy.squash(u), policy.sample(key, 500))
    assert host(policy.squash(u)).max() == 3
