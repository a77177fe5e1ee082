"""The calls of one training step: in Torch beside hand-written code, and jitted beside rlax."""

import functools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import rlax

import by_hand
import rlcore
from bench_distributions import jitted
from by_hand import ACTIONS, BATCH
from harness import cheaper, extra_memory, faster, leaner, race, use_one_thread, within
from rlcore import distributions, losses

TARGETS = dict(zip(by_hand.PAIRS, (0.9, 1.2, 1.2, 1.2, 5, 0.8, 2), strict=True))
RNG = np.random.default_rng(0)


def runners(pair, **options):
    *versions, variables = pair("cpu", **options)
    return [by_hand.with_backward(version, variables) for version in versions]


def rival(pair):
    return "torch.distributions" if pair is by_hand.one_action else "by hand"


def on_torch():
    for work, pair in by_hand.PAIRS.items():
        by_hand.assert_same_numbers(pair)
        ours, theirs = race(*runners(pair))
        faster(f"{work}, Torch", ours, rival(pair), theirs, TARGETS[work])
    for work, pair in by_hand.PAIRS.items():
        ours, theirs = by_hand.count_operations(pair)
        cheaper("operations", f"{work}, Torch", ours, rival(pair), theirs, 1)
    many, few = race(*(runners(by_hand.c51, size=size)[0] for size in (804, 201)))
    within("C51, 804 atoms", many, "201 atoms", few, 8)  # linear time gives 4, and quadratic 16
    ours, theirs = map(extra_memory, runners(by_hand.quantile, size=400))
    leaner("quantile Q, 400 quantiles, Torch", max(ours, 1e6), "by hand", theirs, 20)


def normal(*shape):
    return RNG.standard_normal((BATCH, *shape), np.float32)


def transition():
    discount = np.float32(0.99) * (normal() < 1.5)
    return RNG.integers(ACTIONS, size=BATCH, dtype=np.int32), normal(), discount


def double_q():
    def loss(q_learning, huber, q, weights, *rest):
        return (weights * huber(q_learning(q, *rest))).mean()

    ours = functools.partial(loss, losses.double_q_learning, losses.huber_loss)
    theirs = functools.partial(loss, jax.vmap(rlax.double_q_learning), rlax.huber_loss)
    return ours, theirs, normal(ACTIONS), normal(), *transition(), normal(ACTIONS), normal(ACTIONS)


def ppo():
    def loss(categorical, normalize, surrogate, logits, action, old_log_probs, advantages):
        policy = categorical(logits)
        ratios = jnp.exp(policy.log_prob(action) - old_log_probs)
        return surrogate(ratios, normalize(advantages), 0.2) - 0.01 * policy.entropy().mean()

    def normalize(x):
        return (x - x.mean()) / (x.std(ddof=1) + 1e-8)

    ours = distributions.Categorical, losses.normalize_advantages, losses.clipped_surrogate_pg_loss
    theirs = distrax.Categorical, normalize, rlax.clipped_surrogate_pg_loss
    versions = [functools.partial(loss, *parts) for parts in (ours, theirs)]
    return *versions, normal(ACTIONS), transition()[0], 0.3 * normal() - 1.8, normal()


def sac():
    def loss(action, log_prob):
        return (0.2 * log_prob - action.sum(1)).mean()

    def ours(parameters, key):
        return loss(*distributions.SquashedGaussian(*parameters).sample_and_log_prob(key))

    def theirs(parameters, key):
        gaussian, tanh = distrax.MultivariateNormalDiag(*parameters), distrax.Tanh()
        policy = distrax.Transformed(gaussian, distrax.Block(tanh, 1))
        return loss(*policy.sample_and_log_prob(seed=key))

    return ours, theirs, (normal(ACTIONS), jax.nn.sigmoid(normal(ACTIONS))), jax.random.key(0)


def c51():
    def loss(function, logits, atoms, action, reward, discount, next_logits):
        return function(atoms, logits, action, reward, discount, atoms, next_logits).mean()

    theirs = jax.vmap(rlax.categorical_q_learning, (None, 0, 0, 0, 0, None, 0))
    versions = [functools.partial(loss, f) for f in (losses.categorical_q_learning, theirs)]
    atoms = np.linspace(-10, 10, 51, dtype=np.float32)
    return *versions, normal(ACTIONS, 51), atoms, *transition(), normal(ACTIONS, 51)


def quantile():
    def loss(function, quantiles, taus, action, reward, discount, target):
        return function(quantiles, taus, action, reward, discount, target, target).mean()

    ours = functools.partial(losses.quantile_q_learning, huber_param=1.0)
    theirs = functools.partial(rlax.quantile_q_learning, huber_param=1.0)
    theirs = jax.vmap(theirs, (0, None, 0, 0, 0, 0, 0))
    versions = [functools.partial(loss, f) for f in (ours, theirs)]
    taus = (np.arange(64, dtype=np.float32) + 0.5) / 64
    return *versions, normal(64, ACTIONS), taus, *transition(), normal(64, ACTIONS)


def compare(work, peer, ours, theirs, *arguments, tolerance=1e-4):
    """Race two functions under `jit`. Their results must agree, unless `tolerance` is None."""
    rivals = [jitted(function, *arguments) for function in (ours, theirs)]
    for a, b in zip(*(jax.tree.leaves(rival()) for rival in rivals), strict=True):
        assert a.shape == b.shape
        if tolerance is not None:
            np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max())
    times = race(*rivals)
    faster(f"{work}, jitted JAX", times[0], peer, times[1], 1)


def under_jit():
    *of_losses, of_two_hot, _ = by_hand.PAIRS
    for work, make in zip(of_losses, (double_q, ppo, sac, c51, quantile), strict=True):
        ours, theirs, *arguments = make()
        peer = "distrax" if make is sac else "rlax"
        compare(work, peer, jax.value_and_grad(ours), jax.value_and_grad(theirs), *arguments)
    bins = {"min_value": -20.0, "max_value": 20.0, "num_bins": 255}
    ours, theirs = (functools.partial(x.transform_to_2hot, **bins) for x in (rlcore.losses, rlax))
    # rlax adds 1e-5 to the width of a bin.
    compare(of_two_hot, "rlax", ours, theirs, 5 * normal(4).ravel(), tolerance=1e-3)


def main():
    use_one_thread()
    on_torch()
    under_jit()
