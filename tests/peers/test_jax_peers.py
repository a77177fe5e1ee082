"""Values and gradients against rlax and distrax, where those are right."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

import rlcore
from rlcore import distributions, losses, returns
from table import ROWS

TABLE = {row.name: row for row in ROWS}


def agree(ours, theirs, *arrays):
    """Compare two functions' values, and their gradients in the first argument."""

    def both(function):
        value, pullback = jax.vjp(lambda x: function(x, *arrays[1:]), jnp.asarray(arrays[0]))
        return value, pullback(
            jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape), value)
        )

    for a, b in zip(*(jax.tree.leaves(both(f)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, rtol=5e-5, atol=5e-5)


def normal(count, *shape):
    return jax.random.normal(jax.random.key(count), (count, *shape))


SAME_SIGNATURE = [
    "td_learning", "sarsa", "expected_sarsa", "q_learning", "double_q_learning",
    "categorical_l2_project", "categorical_q_learning", "categorical_double_q_learning",
    "quantile_regression_loss", "quantile_q_learning", "huber_loss", "l2_loss", "expectile_loss",
    "signed_logp1", "signed_expm1", "signed_hyperbolic", "transform_to_2hot", "transform_from_2hot",
]  # fmt: skip


@pytest.mark.parametrize("name", SAME_SIGNATURE)
def test_losses_that_keep_rlaxs_signature(name):
    row = TABLE[f"losses.{name}"]
    arguments = {k: jnp.asarray(x) for k, x in row.arguments(batch=16).items() if k != "mask"}
    first, axes = row.variables[0], {k: None if k in row.shared else 0 for k in arguments}
    theirs = jax.vmap(lambda named: getattr(rlax, name)(**named, **row.options), (axes,))
    if "2hot" in name:  # these take batches, and misshape a single example

        def theirs(named):
            return getattr(rlax, name)(**named, **row.options)

    agree(
        lambda x: row({**arguments, first: x})[0],
        lambda x: theirs({**arguments, first: x}),
        arguments[first],
    )


def test_policy_losses():
    logits, (advantages, weights, log_ratios), actions = (
        normal(9, 4),
        normal(3, 9),
        jnp.arange(9) % 4,
    )
    agree(
        losses.policy_gradient_loss, rlax.policy_gradient_loss, logits, actions, advantages, weights
    )
    agree(losses.entropy_loss, rlax.entropy_loss, logits, weights)
    agree(
        losses.clipped_surrogate_pg_loss,
        rlax.clipped_surrogate_pg_loss,
        jnp.exp(log_ratios),
        advantages,
        0.2,
    )


def test_returns():
    (rewards, log_ratios, q), values, ended = normal(3, 20), normal(21), jnp.arange(20) % 7 == 5
    discounts, keep = 0.9 * ~ended, {"gamma": 0.9, "stop_target_gradients": False}
    agree(
        lambda v: returns.gae(rewards, v[:-1], v[1:], ended, lam=0.8, **keep)[0],
        lambda v: rlax.truncated_generalized_advantage_estimation(rewards, discounts, 0.8, v),
        values,
    )
    agree(
        lambda v: returns.lambda_returns(rewards, v, ended, lam=0.8, **keep),
        lambda v: rlax.lambda_returns(rewards, discounts, v, 0.8),
        values[1:],
    )
    agree(
        lambda v: returns.n_step_returns(rewards, v, ended, n=4, **keep),
        lambda v: rlax.n_step_bootstrapped_returns(rewards, discounts, v, 4),
        values[1:],
    )
    agree(
        lambda v: returns.discounted_returns(rewards, ended, next_values=v, **keep),
        lambda v: rlax.discounted_returns(rewards, discounts, v),
        values[1:],
    )

    def vtrace(v):
        out = rlax.vtrace_td_error_and_advantage(
            v[:-1], v[1:], rewards, discounts, jnp.exp(log_ratios), 0.8, stop_target_gradients=False
        )
        return out.pg_advantage, out.errors + v[:-1]

    agree(
        lambda v: returns.vtrace(
            rewards, v[:-1], v[1:], ended, log_ratios=log_ratios, lam=0.8, **keep
        ),
        vtrace,
        values,
    )
    traces = 0.8 * jnp.minimum(1, jnp.exp(log_ratios[1:]))
    agree(
        lambda v: returns.retrace(rewards, q, v, ended, log_ratios=log_ratios, lam=0.8, **keep),
        lambda v: rlax.general_off_policy_returns_from_q_and_v(
            q[1:], v, rewards, discounts, traces
        ),
        values[1:],
    )


def summary(make, x, other):
    return lambda p: (
        make(p).log_prob(x),
        make(p).entropy(),
        (getattr(make(p), "kl", None) or make(p).kl_divergence)(make(other)),
    )


def test_distributions():
    (logits, other), actions = normal(2, 6, 5), jnp.arange(6) % 4
    masked = logits.at[:, 4].set(-jnp.inf)
    agree(
        summary(distributions.Categorical, actions, other),
        summary(distrax.Categorical, actions, other),
        masked,
    )
    agree(
        summary(lambda x: distributions.EpsilonGreedy(x, 0.3), actions, other),
        summary(lambda x: distrax.EpsilonGreedy(jax.lax.stop_gradient(x), 0.3), actions, other),
        logits,
    )
    agree(
        summary(distributions.Bernoulli, other > 0, other),
        summary(distrax.Bernoulli, other > 0, other),
        logits,
    )
    agree(
        *(
            summary(lambda x, cls=cls: cls(x, jnp.exp(x / 3)), other / 2, other)
            for cls in (distributions.DiagonalGaussian, distrax.MultivariateNormalDiag)
        ),
        logits,
    )


def test_beta():
    (log_alpha, other), x = normal(2, 6, 3), jax.nn.sigmoid(normal(6, 3))
    agree(
        summary(lambda p: distributions.Beta(jnp.exp(p), 1 + p**2), x, other),
        summary(lambda p: distrax.Independent(distrax.Beta(jnp.exp(p), 1 + p**2), 1), x, other),
        log_alpha,
    )


def test_one_hot_categorical():
    (logits, other), x = normal(2, 6, 5), jax.nn.one_hot(jnp.arange(6) % 5, 5)
    agree(
        summary(distributions.OneHotCategorical, x, other),
        summary(distrax.OneHotCategorical, x, other),
        logits,
    )


def test_joint():
    (parameters, other), x = normal(2, 6, 5), {"gear": jnp.arange(6) % 5, "steer": normal(6, 5)}

    def of_parts(joint, discrete, gaussian):
        return lambda p: joint({"gear": discrete(p), "steer": gaussian(p, jnp.exp(p / 3))})

    ours = of_parts(distributions.Joint, distributions.Categorical, distributions.DiagonalGaussian)
    theirs = of_parts(distrax.Joint, distrax.Categorical, distrax.MultivariateNormalDiag)
    agree(summary(ours, x, other), summary(theirs, x, other), parameters)


@pytest.mark.parametrize(
    ("name", "options"), [("softmax", (2.0,)), ("greedy", ()), ("epsilon_greedy", (0.3,))]
)
def test_bundles(name, options):
    ours, theirs = (getattr(module, name)(*options) for module in (rlcore.compat.rlax, rlax))
    logits = normal(6, 5)
    best = logits.argmax(axis=1)
    agree(
        *(lambda x, b=b: (b.probs(x), b.logprob(best, x), b.entropy(x)) for b in (ours, theirs)),
        logits,
    )
