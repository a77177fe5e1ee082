"""rlcore's functions behind rlax's signatures, for `test_rlax_suite.py` to put in their place.

An adapter only translates arguments and results. What rlcore does not compute, it does not supply.
"""

from collections import namedtuple
from functools import partial

import jax.numpy as jnp
from rlax import PopArtState

from rlcore import compat, distributions, losses, normalizers, returns, trees

GaussianFunctions = namedtuple("GaussianFunctions", "prob logprob entropy kl kl_to_standard_normal")
VTraceResult = namedtuple("VTraceResult", "errors pg_advantage")


def flags_and_gamma(discount_t):
    return {"terminated": discount_t == 0, "gamma": discount_t}


def with_unused_first_step(x):
    """Turn entries for steps 1 to T - 1 into one for each step."""
    return jnp.pad(x, (1, 0))


# Returns


def lambda_returns(r_t, discount_t, v_t, lambda_=1.0, stop_target_gradients=False):
    return returns.lambda_returns(
        r_t,
        v_t,
        **flags_and_gamma(discount_t),
        lam=lambda_,
        stop_target_gradients=stop_target_gradients,
    )


def n_step_bootstrapped_returns(r_t, discount_t, v_t, n, lambda_t=1.0, stop_target_gradients=False):
    return returns.n_step_returns(
        r_t,
        v_t,
        **flags_and_gamma(discount_t),
        n=n,
        lam=lambda_t,
        stop_target_gradients=stop_target_gradients,
    )


def discounted_returns(r_t, discount_t, v_t, stop_target_gradients=False):
    return returns.discounted_returns(
        r_t,
        **flags_and_gamma(discount_t),
        next_values=jnp.broadcast_to(v_t, r_t.shape),
        stop_target_gradients=stop_target_gradients,
    )


def gae(r_t, discount_t, lambda_, values, stop_target_gradients=False):
    advantages, _ = returns.gae(
        r_t,
        values[:-1],
        values[1:],
        **flags_and_gamma(discount_t),
        lam=lambda_,
        stop_target_gradients=stop_target_gradients,
    )
    return advantages


def off_policy_returns(q_t, v_t, r_t, discount_t, c_t, stop_target_gradients=False):
    return returns.off_policy_returns(
        r_t,
        with_unused_first_step(q_t),
        v_t,
        **flags_and_gamma(discount_t),
        traces=with_unused_first_step(c_t),
        stop_target_gradients=stop_target_gradients,
    )


def retrace_continuous(
    q_tm1, q_t, v_t, r_t, discount_t, log_rhos, lambda_, stop_target_gradients=True
):
    targets = returns.retrace(
        r_t,
        with_unused_first_step(q_t),
        v_t,
        **flags_and_gamma(discount_t),
        log_ratios=with_unused_first_step(log_rhos),
        lam=with_unused_first_step(jnp.broadcast_to(lambda_, log_rhos.shape)),
        stop_target_gradients=stop_target_gradients,
    )
    return targets - q_tm1


def vtrace_td_error_and_advantage(
    v_tm1, v_t, r_t, discount_t, rho_tm1, lambda_=1.0, clip_rho_threshold=1.0
):
    advantages, targets = returns.vtrace(
        r_t,
        v_tm1,
        v_t,
        **flags_and_gamma(discount_t),
        log_ratios=jnp.log(rho_tm1),
        lam=lambda_,
        rho_clip=clip_rho_threshold,
    )
    return VTraceResult(errors=targets - v_tm1, pg_advantage=advantages)


def vtrace(*args, **options):
    return vtrace_td_error_and_advantage(*args, **options).errors


# Distributions


def categorical_sample(key, probs):
    return distributions.Categorical(probs=probs).sample(key)


def categorical_importance_sampling_ratios(pi_logits_t, mu_logits_t, a_t):
    target, behaviour = map(distributions.Categorical, (pi_logits_t, mu_logits_t))
    return jnp.exp(target.log_prob(a_t) - behaviour.log_prob(a_t))


def log_loss(predictions, targets):
    return -distributions.Bernoulli(probs=predictions).log_prob(targets)


def multivariate_normal_kl_divergence(mu_0, sigma_0, mu_1, sigma_1):
    gaussian = distributions.DiagonalGaussian
    return gaussian(mu_0, sigma_0).kl(gaussian(mu_1, sigma_1))


def standard_normal_like(mean):
    return distributions.DiagonalGaussian(jnp.zeros_like(mean), 1.0)


def gaussian_diagonal():
    policy = distributions.DiagonalGaussian
    return GaussianFunctions(
        prob=lambda x, mu, sigma: jnp.exp(policy(mu, sigma).log_prob(x)),
        logprob=lambda x, mu, sigma: policy(mu, sigma).log_prob(x),
        entropy=lambda mu, sigma: policy(mu, sigma).entropy(),
        kl=lambda mu_0, sigma_0, mu_1, sigma_1: policy(mu_0, sigma_0).kl(policy(mu_1, sigma_1)),
        kl_to_standard_normal=lambda mu, sigma: policy(mu, sigma).kl(standard_normal_like(mu)),
    )


def squashed_gaussian(sigma_min, sigma_max):
    def policy(mu, sigma, **bounds):
        """rlax takes a network's raw outputs, and rlcore the Gaussian's mean and deviation."""
        log_std = jnp.interp(jnp.tanh(sigma), jnp.array([-1, 1]), jnp.array([sigma_min, sigma_max]))
        return distributions.SquashedGaussian(jnp.tanh(mu), jnp.exp(log_std), **bounds)

    def logprob(x, mu, sigma, spec):
        low, high = (jnp.broadcast_to(bound, mu.shape) for bound in (spec.minimum, spec.maximum))
        return policy(mu, sigma, low=low, high=high).log_prob(x)

    return GaussianFunctions(
        prob=lambda *args: jnp.exp(logprob(*args)),
        logprob=logprob,
        entropy=lambda mu, sigma: policy(mu, sigma).base.entropy(),
        kl=lambda mu_0, sigma_0, mu_1, sigma_1: policy(mu_0, sigma_0).kl(policy(mu_1, sigma_1)),
        kl_to_standard_normal=lambda mu, sigma: policy(mu, sigma).base.kl(standard_normal_like(mu)),
    )


# PopArt


def to_pop_art(state, **options):
    fresh = normalizers.PopArt.init(state.shift.shape, **options)
    return fresh._replace(mean=state.shift, var=state.scale**2)


def from_pop_art(state):
    return PopArtState(state.mean, jnp.sqrt(state.var), second_moment=None)


def for_every_task(x, state):
    return x[..., None].repeat(len(state.shift), axis=-1)


def of_own_task(x, tasks):
    return x.__array_namespace__().take_along_axis(x, tasks[..., None], axis=-1)[..., 0]


def normalize(state, x, tasks):
    return of_own_task(to_pop_art(state).normalize(for_every_task(x, state)), tasks)


def unnormalize(state, x, tasks):
    return of_own_task(to_pop_art(state).unnormalize(for_every_task(x, state)), tasks)


def popart(num_outputs, step_size, scale_lb, scale_ub):
    def update(layer, state, targets, tasks):
        state, weight, bias = to_pop_art(state, rate=step_size).update(
            for_every_task(targets, state),
            layer["w"],
            layer["b"],
            unit_axis=-1,
            valid=tasks[..., None] == jnp.arange(num_outputs),
        )
        return {"w": weight, "b": bias}, from_pop_art(state)

    return lambda: from_pop_art(normalizers.PopArt.init(num_outputs)), update


def same_names(module, *names):
    return {name: getattr(module, name) for name in names}


#: For each module of `rlax._src`, what replaces its functions.
ADAPTERS = {
    "clipping": same_names(losses, "clip_gradient", "huber_loss"),
    "distributions": {
        **same_names(compat.rlax, "clipped_entropy_softmax", "epsilon_greedy", "greedy", "softmax"),
        "categorical_cross_entropy": losses.categorical_cross_entropy,
        "categorical_importance_sampling_ratios": categorical_importance_sampling_ratios,
        "categorical_kl_divergence": distributions.categorical_kl_divergence,
        "categorical_sample": categorical_sample,
        "gaussian_diagonal": gaussian_diagonal,
        "multivariate_normal_kl_divergence": multivariate_normal_kl_divergence,
        "squashed_gaussian": squashed_gaussian,
    },
    "losses": {**same_names(losses, "expectile_loss", "l2_loss"), "log_loss": log_loss},
    "multistep": {
        "discounted_returns": discounted_returns,
        "general_off_policy_returns_from_q_and_v": off_policy_returns,
        "lambda_returns": lambda_returns,
        "n_step_bootstrapped_returns": n_step_bootstrapped_returns,
        "truncated_generalized_advantage_estimation": gae,
    },
    "policy_gradients": same_names(
        losses, "clipped_surrogate_pg_loss", "dpg_loss", "entropy_loss", "policy_gradient_loss"
    ),
    "pop_art": {"normalize": normalize, "popart": popart, "unnormalize": unnormalize},
    "transforms": {
        **same_names(losses, "signed_expm1", "signed_logp1"),
        **same_names(losses, "signed_hyperbolic", "signed_parabolic"),
        **same_names(losses, "transform_from_2hot", "transform_to_2hot"),
        "transform_from_2hot_nonlinear": losses.transform_from_2hot,
        "transform_to_2hot_nonlinear": losses.transform_to_2hot,
    },
    "tree_util": {
        "tree_fn": lambda f, **options: partial(trees.map, partial(f, **options)),
        "tree_map_zipped": lambda f, forest: trees.map(f, *forest),
    },
    "value_learning": {
        **same_names(
            losses,
            "categorical_double_q_learning",
            "categorical_l2_project",
            "categorical_q_learning",
            "categorical_td_learning",
            "double_q_learning",
            "expected_sarsa",
            "q_learning",
            "quantile_q_learning",
            "quantile_regression_loss",
            "sarsa",
            "td_learning",
        ),
        "retrace_continuous": retrace_continuous,
    },
    "vtrace": {"vtrace": vtrace, "vtrace_td_error_and_advantage": vtrace_td_error_and_advantage},
}
