"""Beta and truncated Gaussian distributions at their extremes, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from rlcore import distributions as D
from rlcore import random
from support import assert_close, assert_fits, assert_follows, dtype_name, host
from table.distributions import beta_kl, truncated_normal
from tolerances import SIGNIFICANCE

KEY, INF = np.uint32([0, 1]), np.inf
differentiable = pytest.mark.only("torch", "jax")
#: Far in either tail, on a bound, much narrower than the interval, and much wider.
MEANS_AND_STDS = [(0.3, 0.5), (-40.0, 1.0), (9.0, 0.125), (1.0, 2.0), (0.5, 2**-10), (7.0, 3000.0)]


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, 0.75), (0.1, 5), (2, 7), (4e4, 1e4)])
def test_beta_draws(lib, alpha, beta):
    draws = D.Beta(lib([float(alpha)]), beta, high=4.0).sample(lib(KEY), 20_000)
    assert_follows(draws, stats.beta(alpha, beta, 0, 4))


@pytest.mark.only("numpy", kernels=True)
@pytest.mark.at_scale
def test_beta_draws_reach_far_into_both_tails(lib):
    draws = host(D.Beta(lib([1.5]), 8.0).sample(lib(KEY), 4_000_000))
    edges = stats.beta(1.5, 8).ppf([1e-5, 1e-4, 1e-3, 1 - 1e-3, 1 - 1e-4, 1 - 1e-5])
    assert_fits(np.searchsorted(edges, draws), [1, 9, 90, 99_800, 90, 9, 1])


def test_beta_on_and_beyond_its_bounds(lib):
    alpha, beta, x = lib(
        tuple(
            np.array([[1.0, 5, 2, 0.5, 1, 1], [3, 1, 2, 2, 1, 1], [0, 1, 0, 0, -0.1, 1.1]])[
                ..., None
            ]
        )
    )
    assert_close(
        D.Beta(alpha, beta).log_prob(x), np.array([1.098612, 1.609438, -INF, INF, -INF, -INF])
    )
    if lib.differentiates:
        gradient = lib.grad(lambda alpha: D.Beta(alpha, beta).log_prob(x)[:2])(alpha)
        assert np.isfinite(host(gradient)).all()


def test_beta_modes(lib):
    alpha, beta = lib(([3.0, 1, 1, 2, 0.5, 0.75, 0.5], [2.0, 1, 2, 1, 0.75, 0.5, 3]))
    assert_close(D.Beta(alpha, beta, high=3.0).mode(), np.array([2, 1.5, 0, 3, 0, 3, 0]))


def test_beta_keeps_its_digits_at_large_parameters(lib):
    alpha, beta, x = (
        np.array([[3e4], [1e5], [2.0]]),
        np.array([[1e4], [2.0], [1e5]]),
        np.float32([[0.7525], [0.99997], [1e-5]]),
    )
    ours, scipys = D.Beta(*lib((alpha, beta))), stats.beta(alpha[:, 0], beta[:, 0])
    assert_close(ours.log_prob(lib(x)), scipys.logpdf(x[:, 0].astype(float)))
    assert_close(ours.entropy(), scipys.entropy())
    other = alpha + np.sqrt(alpha).round()
    assert_close(ours.kl(D.Beta(*lib((other, beta)))), beta_kl(alpha, beta, other, beta)[:, 0])


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-2.0, 0.0), (100.0, 108.0)])
def test_beta_draws_that_crowd_a_bound_have_finite_log_densities(lib, bounds):
    for dtype in ("float32", *lib.halves):
        policy = D.Beta(
            lib([2.0**-9, 200], dtype), lib([2.0**-9, 0.5], dtype), low=bounds[0], high=bounds[1]
        )
        x, log_probs = policy.sample_and_log_prob(lib(KEY), 200)
        assert dtype_name(x) == dtype
        assert bounds[0] < host(x).min() < host(x).max() < bounds[1]
        assert np.isfinite(host(log_probs)).all()


@differentiable
@pytest.mark.parametrize("alpha", [0.3, 4.0])
def test_the_gradient_of_beta_draws_is_unbiased(lib, alpha):
    alphas = lib(np.full(50_000, alpha))
    slopes = host(lib.grad(lambda x: D.Beta(x, 2.0).sample(lib(KEY)) ** 2)(alphas))
    exact = np.diff([stats.beta(alpha + h, 2).moment(2) for h in (-1e-5, 1e-5)])[0] / 2e-5
    assert stats.ttest_1samp(slopes, exact).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("mean", "std"), MEANS_AND_STDS)
def test_truncated_draws_are_the_quantiles_of_the_keys_uniforms(lib, mean, std):
    """The second key has the least uniform among these, and the third the greatest."""
    policy, scipys = D.TruncatedGaussian(lib([mean]), std), truncated_normal(mean, std)
    for key in np.uint32([[0, 1], [0, 43692], [0, 7779]]):
        expected = scipys.ppf(random.uniform(key, (256, 1)).astype(float) + 2.0**-24)
        x, log_probs = policy.sample_and_log_prob(lib(key), 256)
        assert_close(x, expected)
        assert_close(log_probs, scipys.logpdf(expected)[:, 0])


@differentiable
@pytest.mark.parametrize(("mean", "std"), MEANS_AND_STDS[:5])
def test_the_gradient_of_truncated_draws_is_that_of_the_quantile(lib, mean, std):
    uniforms, point = (
        random.uniform(KEY, 64).astype(float) + 2.0**-24,
        np.full((2, 64), [[mean], [std]]),
    )
    gradient = lib.grad(lambda x: D.TruncatedGaussian(x[0], x[1]).sample(lib(KEY)))(lib(point))
    for i, step in enumerate(np.eye(2)[..., None] * 1e-4 * std):
        above, below = (truncated_normal(*point + sign * step).ppf(uniforms) for sign in (1, -1))
        assert_close(gradient[i], (above - below) / (2e-4 * std))


def test_a_truncated_gaussian_tends_to_uniform_and_to_exponential(lib):
    policy = D.TruncatedGaussian(lib([[0.0], [-1001.0]]), lib([[1e12], [0.5]]))
    assert_close(policy.entropy(), np.array([np.log(2), 1 - np.log(4000)]))
    assert_close(policy.log_prob(lib([[0.3], [-1.0]])), np.log([0.5, 4000]))
    assert_close(policy.log_prob(lib([[1.5], [-INF]])), np.full(2, -INF))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: D.Beta([1.0], 1.0, low=1.0), "high must be finite and above low"),
        (lambda: D.Beta([1.0], [1.0, 2.0]), "beta must have shape"),
        (lambda: D.Beta([1.0], 1.0).kl(D.Beta([1.0], 1.0, high=2.0)), "same low and high"),
        (lambda: D.TruncatedGaussian([0.0], 1.0, high=INF), "high must be finite"),
        (lambda: D.TruncatedGaussian([0.0], 1.0).kl(D.SquashedGaussian([0.0], 1.0)), "other must"),
        (lambda: D.SquashedGaussian([0.0], 1.0).kl(D.TruncatedGaussian([0.0], 1.0)), "other must"),
        (lambda: D.Beta([1.0], 1.0).sample(KEY, reparameterize="no"), "reparameterize must"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@differentiable
def test_draws_that_all_round_to_a_bound_still_estimate_the_entropy(lib):
    """The tail is exponential, with a rate of ``(mean - 1) / std**2``."""

    def estimate(mean):
        return -D.TruncatedGaussian(mean, 1e-4).sample_and_log_prob(lib(KEY), 4096)[1].mean()

    assert float(estimate(lib([3.0]))) == pytest.approx(1 - np.log(2e8), abs=4 / 4096**0.5)
    assert_close(lib.grad(estimate)(lib([3.0])), np.array([-0.5]))


def test_beta_refuses_bounds_whose_distance_overflows():
    with pytest.raises(ValueError, match="high - low to be finite"):
        D.Beta([2.0], 2.0, low=-3e38, high=3e38)
