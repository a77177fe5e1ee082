"""Values near the ends of a dtype, and sums long enough to drift."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from rlcore import distributions as D
from rlcore import evolution, losses, random, returns
from support import assert_close, assert_equal, host

KEY = np.uint32([0, 1])
LARGEST = float(np.finfo(np.float32).max)


def assert_relative(actual, expected, limit=2e-5):
    np.testing.assert_allclose(host(actual), expected, rtol=limit)


@pytest.mark.parametrize("unit", [1e-25, 1e19, 5e37])
def test_advantages_of_any_size_are_normalised(lib, unit):
    x, expected = lib(np.array([1, 2, 6]) * unit), np.array([-2, -1, 3]) / np.sqrt(7)
    assert_close(losses.normalize_advantages(x, eps=0), expected)
    for scale in ("group", "batch"):
        assert_close(losses.group_advantages(x, scale=scale, eps=0), expected)


def test_rewards_that_span_the_dtype_are_centred(lib):
    x = lib([-LARGEST, LARGEST])
    assert_close(losses.normalize_advantages(x, ddof=0), np.array([-1, 1]))
    assert_relative(losses.group_advantages(x, scale=False), [-LARGEST, LARGEST])


def test_a_mean_does_not_overflow_where_its_sum_would(lib):
    zeros, large = lib(np.zeros((2, 4))), lib(np.full((2, 4), 2e38))
    assert_relative(losses.kl_estimate(large, zeros, "k1"), 2e38)
    assert_relative(losses.clipped_surrogate_pg_loss(zeros + 1, large, 0.2), -2e38)
    assert_relative(losses.quantile_regression_loss(zeros[0, :1], [0.5], large[0, :]), 1e38)
    assert float(losses.kl_estimate(lib(np.ones(1000)), np.zeros(1000), "k1")) == 1
    for normalize in ("sequence", "token", "fixed"):
        loss = losses.grpo_loss(zeros, zeros, large, np.ones((2, 4), bool), normalize=normalize)
        assert_relative(loss, -2e38)


def test_k3_is_capped_where_it_would_overflow(lib):
    def loss(x):
        options = {"normalize": "token", "ref_log_probs": [[-2.0, -2.0]], "kl_coef": 0.04}
        return losses.grpo_loss(x, x, [0.0], [[1, 1]], **options)

    x = lib([[-100.0, -3.0]])
    assert_relative(loss(x), 0.02 * np.exp(80))
    assert_relative(losses.kl_estimate(x[0, :1], [-2.0]), np.exp(80))
    if lib.differentiates:
        assert_close(lib.grad(loss)(x), np.array([[0, 0.02 * (1 - np.e)]]))
    with lib.with_float64():
        assert_relative(losses.kl_estimate(lib([-100.0], "float64"), [-2.0]), np.exp(98))


def test_kl_between_close_distributions_is_positive_and_accurate(lib):
    rng = np.random.default_rng(0)
    p = rng.normal(size=(500, 18)).astype("f")
    q = p + 1e-4 * rng.standard_normal(p.shape, "f")
    exact = scipy.stats.entropy(*scipy.special.softmax(np.array([p, q], float), -1), axis=-1)
    assert_relative(D.categorical_kl_divergence(*lib((p, q))), exact, 0.02)

    std, other = np.exp(p), np.exp(q)
    ratios = (std.astype(float) / other) ** 2
    kl = D.DiagonalGaussian(*lib((p, std))).kl(D.DiagonalGaussian(*lib((p, other))))
    assert_relative(kl, 0.5 * (ratios - 1 - np.log(ratios)).sum(-1), 0.02)
    assert (host(D.Bernoulli(lib(p)).kl(D.Bernoulli(lib(q)))) >= 0).all()


@pytest.mark.parametrize("temperature", [0.7, 1e-30, 1e-42, np.inf])
@pytest.mark.parametrize("logit", [-LARGEST, LARGEST])
def test_equal_logits_of_any_size_are_uniform(lib, logit, temperature):
    logits = lib(np.full((1, 4), logit))
    assert_close(losses.token_entropy(logits, temperature=temperature), np.log([4]))
    assert_close(losses.token_log_probs(logits, [2], temperature=temperature), -np.log([4]))
    assert_close(D.Categorical(logits, temperature=temperature).entropy(), np.log([4]))


@pytest.mark.parametrize("gamma", [1.0, 1 - 300 * 2.0**-24])
@pytest.mark.only("numpy", "torch", "jax")
def test_a_million_rewards_add_up(lib, gamma):
    steps = 10**6
    rewards, zeros = lib((np.full(steps, 0.1), np.zeros(steps)))
    never, exact = zeros > 0, 0.1 * np.sum(gamma ** np.arange(steps))
    assert_relative(returns.discounted_returns(rewards, never, gamma=gamma)[0], exact)
    advantages, _ = returns.gae(rewards, zeros, zeros, never, gamma=gamma, lam=1.0)
    assert_relative(advantages[0], exact)
    n_step = returns.n_step_returns(rewards, zeros, never, n=steps, gamma=gamma)
    assert_relative(n_step[0], exact)


def test_long_sums_of_many_environments_add_up(lib):
    rewards = lib(np.full((20_000, 40), 0.1))
    total = returns.discounted_returns(rewards, rewards < 0, gamma=1.0)[0, :]
    assert_relative(total, np.full(40, 2000))


def test_long_sums_along_a_strided_axis_add_up(lib):
    size = 150_000
    columns = np.zeros((size, 4))
    columns[0] = 17
    logits, exact = lib(columns).T, scipy.special.log_softmax(columns[:, 0])
    assert_close(losses.token_log_probs(logits, [0] * 4), np.full(4, exact[0]))
    assert_close(losses.token_entropy(logits), np.full(4, scipy.stats.entropy(np.exp(exact))))
    gaussian = D.DiagonalGaussian(logits, lib(np.full((size, 4), 0.7)).T)
    assert_relative(gaussian.entropy(), np.full(4, size * scipy.stats.norm(0, 0.7).entropy()))
    assert_relative(losses.group_advantages(logits, scale=False)[:, 0], np.full(4, 17 - 17 / size))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint32", "uint64"])
@pytest.mark.parametrize("as_host_data", [False, True])
def test_integer_fitness_keeps_its_order_at_both_ends(lib, dtype, as_host_data):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    fitness = np.array([least, most - 1, most, 3, least + 1], dtype)
    with lib.with_float64():
        key, fitness = lib(KEY), fitness if as_host_data else lib(fitness)
        assert_equal(evolution.elite_select(fitness, 5), np.array([2, 1, 3, 4, 0]))
        winners = evolution.tournament_select(fitness, key, 4, tournament_size=200)
        assert_equal(winners, np.full(4, 2))


def test_uniform_never_reaches_its_upper_bound(lib):
    draws = host(random.uniform(lib(KEY), 10**5, 1000.0, 1001.0))
    assert (draws.min(), draws.max()) == (1000, np.nextafter(np.float32(1001), np.float32(0)))
    tiny = np.float32([1e-32, 1.00001e-32])  # a last step that XLA would flush to 0
    assert host(random.uniform(lib(KEY), 10**5, *tiny.tolist())).max() < tiny[1]


@pytest.mark.parametrize(("seed", "extreme"), [(43692, 0), (7779, 1 - 2.0**-23)])
def test_gumbel_draws_are_finite_at_the_least_and_the_greatest_uniform(lib, seed, extreme):
    key = lib(np.uint32([0, seed]))
    assert extreme in host(random.uniform(key, 256))
    assert np.isfinite(host(random.gumbel(key, 256))).all()


def test_bounds_may_span_the_dtype(lib):
    unit = host(random.uniform(lib(KEY), 50, -1.0, 1.0))
    assert_close(random.uniform(lib(KEY), 50, -LARGEST, LARGEST) / 1e30, unit * LARGEST / 1e30)
    squashed = D.SquashedGaussian(lib([0.5]), 1.0, low=-3e38, high=3e38)
    assert_relative(squashed.mode(), [3e38 * np.tanh(0.5)])
    with pytest.raises(ValueError, match="high must be finite"):
        random.uniform(KEY, 1, 0.0, np.inf)
