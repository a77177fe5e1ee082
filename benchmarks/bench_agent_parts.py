"""Parts of PPO, SAC and Dreamer: beside hand-written Torch, rlax, distrax and Stable-Baselines3."""

import functools

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import rlax
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import agent_parts
import by_hand
from agent_parts import FEATURES, HORIZON, LATENTS
from bench_small_calls import compare, normal, runners, transition
from by_hand import ACTIONS, BATCH
from harness import faster, race, use_one_thread
from rlcore import distributions, losses, normalizers, random, returns


def on_torch():
    for work, pair in (agent_parts.PAIRS | agent_parts.DRAWING).items():
        rivals = runners(pair)
        if work in agent_parts.PAIRS:
            by_hand.assert_same_numbers(pair)
        assert [x.shape for x in rivals[0]()] == [x.shape for x in rivals[1]()]
        ours, theirs = race(*rivals)
        faster(f"{work}, Torch", ours, "by hand", theirs, 1)


class StandIn(gymnasium.Env):
    """`VecNormalize` needs an environment, of which it reads only the spaces here."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (FEATURES,))


def on_numpy():
    x, theirs = normal(FEATURES)[:8], VecNormalize(DummyVecEnv([StandIn]))
    ours, moments = normalizers.RunningMoments.init(x[0]).update(x), theirs.obs_rms
    moments.update(x)

    def by_hand():
        return ((x - ours.mean) / np.sqrt(ours.var + 1e-8)).clip(-10, 10)

    np.testing.assert_allclose(ours.normalize(x, clip=10.0), theirs.normalize_obs(x), atol=1e-3)
    times = race(lambda: ours.normalize(x, clip=10.0), lambda: theirs.normalize_obs(x), by_hand)
    faster("RunningMoments.normalize, (8, 17), NumPy", times[0], "Stable-Baselines3", times[1], 1)
    faster("RunningMoments.normalize, (8, 17), NumPy", times[0], "by hand", times[2])
    times = race(lambda: ours.update(x), lambda: moments.update(x))
    faster("RunningMoments.update, (8, 17), NumPy", times[0], "Stable-Baselines3", times[1], 1)


def compare_losses(work, peer, ours, theirs, *arguments, **options):
    """Race the means of two losses, with their gradients in the first argument."""
    rivals = [jax.value_and_grad(lambda *x, f=f: f(*x).mean()) for f in (ours, theirs)]
    compare(work, peer, *rivals, *arguments, **options)


def losses_under_jit():
    def surrogate(new, old, advantages):
        return rlax.clipped_surrogate_pg_loss(jnp.exp(new - old), advantages, 0.2)

    def categorical_td(function, logits, atoms, reward, discount, next_logits):
        return function(atoms, logits, reward, discount, atoms, next_logits)

    compare_losses("ppo_loss", "rlax", losses.ppo_loss, surrogate, normal(), normal(), normal())
    theirs = jax.vmap(rlax.categorical_td_learning, (None, 0, 0, 0, None, 0))
    rivals = [
        functools.partial(categorical_td, f) for f in (losses.categorical_td_learning, theirs)
    ]
    arguments = normal(51), np.linspace(-10, 10, 51, dtype="f"), *transition()[1:], normal(51)
    compare_losses("categorical_td_learning", "rlax", *rivals, *arguments)
    compare_losses(
        "categorical_cross_entropy",
        "rlax",
        lambda logits, labels: losses.categorical_cross_entropy(labels, logits),
        lambda logits, labels: jax.vmap(rlax.categorical_cross_entropy)(labels, logits),
        normal(255),
        jax.nn.softmax(normal(255)),
    )
    ours, theirs = (functools.partial(x.dpg_loss, dqda_clipping=1.0) for x in (losses, rlax))
    compare_losses("dpg_loss", "rlax", ours, jax.vmap(theirs), normal(ACTIONS), normal(ACTIONS))
    rivals = [lambda x, f=f: f.clip_gradient(x, -1e-3, 1e-3) ** 2 for f in (losses, rlax)]
    compare_losses("clip_gradient", "rlax", *rivals, normal())


def returns_under_jit():
    rewards, q, next_values, noise = (normal(HORIZON).T.copy() for _ in range(4))
    steps = rewards, q, next_values, noise > 1.5, jax.nn.sigmoid(noise)

    def our_off_policy(rewards, q, next_values, terminated, traces):
        return returns.off_policy_returns(rewards, q, next_values, terminated, traces=traces)

    def their_off_policy(rewards, q, next_values, terminated, traces):
        function = jax.vmap(rlax.general_off_policy_returns_from_q_and_v, 1, 1)
        return function(q[1:], next_values, rewards, 0.99 * ~terminated, traces[1:])

    def our_n_step(rewards, _, next_values, terminated, lam):
        return returns.n_step_returns(rewards, next_values, terminated, n=5, lam=lam)

    def their_n_step(rewards, _, next_values, terminated, lam):
        function = jax.vmap(rlax.n_step_bootstrapped_returns, (1, 1, 1, None, 1), 1)
        return function(rewards, 0.99 * ~terminated, next_values, 5, lam)

    compare("off_policy_returns", "rlax", our_off_policy, their_off_policy, *steps)
    compare("n_step_returns, with lam", "rlax", our_n_step, their_n_step, *steps)


def pop_art_under_jit():
    # rlax's step size is that of each target, and our rate that of a batch.
    init, update = rlax.popart(1, step_size=3e-4 / BATCH, scale_lb=1e-4, scale_ub=1e6)

    def ours(states, targets, weight, bias):
        state, *layer = states[0].update(targets, weight, bias, unit_axis=-1)
        return *layer, state.normalize(targets)

    def theirs(states, targets, weight, bias):
        tasks = jnp.zeros(len(targets), int)
        layer, state = update({"w": weight, "b": bias}, states[1], targets, tasks)
        return layer["w"], layer["b"], rlax.normalize(state, targets, tasks)

    states = normalizers.PopArt.init(), init()
    compare(
        "PopArt: update and normalise",
        "rlax",
        ours,
        theirs,
        states,
        normal(),
        normal(1),
        normal()[:1],
    )


def distributions_under_jit():
    key = jax.random.key(0)
    parameters, old = (tuple(1 + np.exp(normal(ACTIONS)) for _ in range(2)) for _ in range(2))

    def our_scores(parameters, old, x):
        policy = distributions.Beta(*parameters)
        return policy.log_prob(x) + policy.entropy() + distributions.Beta(*old).kl(policy)

    def their_scores(parameters, old, x):
        policy = distrax.Beta(*parameters)
        kl = distrax.Beta(*old).kl_divergence(policy)
        return (policy.log_prob(x) + policy.entropy() + kl).sum(1)

    def our_draw(parameters, key):
        action, log_prob = distributions.Beta(*parameters).sample_and_log_prob(key)
        return 0.2 * log_prob - action.sum(1)

    def their_draw(parameters, key):
        action, log_prob = distrax.Beta(*parameters).sample_and_log_prob(seed=key)
        return (0.2 * log_prob - action).sum(1)

    def our_latents(logits, weights, key):
        return weights * distributions.OneHotCategorical(logits, unimix=0.01).sample(key)

    def their_latents(logits, weights, key):
        probs = 0.99 * jax.nn.softmax(logits) + 0.01 / LATENTS
        one_hot = distrax.straight_through_wrapper(distrax.OneHotCategorical)
        return weights * one_hot(probs=probs).sample(seed=key)

    def our_joint(outputs, action):
        parts = distributions.Categorical(outputs[0]), distributions.DiagonalGaussian(*outputs[1:])
        policy = distributions.Joint(parts)
        return policy.log_prob(action) + policy.entropy()

    def their_joint(outputs, action):
        parts = distrax.Categorical(outputs[0]), distrax.MultivariateNormalDiag(*outputs[1:])
        policy = distrax.Joint(parts)
        return policy.log_prob(action) + policy.entropy()

    x = jax.nn.sigmoid(normal(ACTIONS))
    work = "Beta: log-prob, entropy and KL"
    compare_losses(work, "distrax", our_scores, their_scores, parameters, old, x)
    outputs = normal(ACTIONS), normal(2), np.exp(normal(2))
    work, action = "Joint: log-prob and entropy", (transition()[0], normal(2))
    compare_losses(work, "distrax", our_joint, their_joint, outputs, action)
    work = "Beta: draw and log-prob"
    compare_losses(work, "distrax", our_draw, their_draw, parameters, key, tolerance=None)
    work, latents = "OneHotCategorical: draw", [normal(LATENTS, LATENTS) for _ in range(2)]
    compare_losses(work, "distrax", our_latents, their_latents, *latents, key, tolerance=None)
    alpha = np.full_like(x, 0.3)
    compare(
        "dirichlet",
        "jax.random",
        random.dirichlet,
        jax.random.dirichlet,
        key,
        alpha,
        tolerance=None,
    )


def main():
    use_one_thread()
    on_numpy()
    on_torch()
    losses_under_jit()
    returns_under_jit()
    pop_art_under_jit()
    distributions_under_jit()
