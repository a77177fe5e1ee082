"""Generalised advantage estimation, with advantages and targets, each library in its own layout."""

import jax
import numpy as np
import rlax
import torch
from torchrl.objectives.value import functional

import rlcore
from bench_distributions import jitted
from harness import faster, race, within


def rlaxs(rewards, values, terminated):
    def column(r, discount, v):
        return rlax.truncated_generalized_advantage_estimation(r, discount, 0.95, v)

    advantages = jax.vmap(column, 1, 1)(rewards, 0.99 * ~terminated, values)
    return advantages, advantages + values[:-1]


def ours(rewards, values, terminated):
    return rlcore.returns.gae(rewards, values[:-1], values[1:], terminated)


def with_gaps(rewards, values, terminated, valid, gamma):
    return rlcore.returns.gae(
        rewards, values[:-1], values[1:], terminated, gamma=gamma, valid=valid
    )


def cost_of_gaps(steps, *options):
    """Time GAE with `valid` and a discount for each step, against GAE without."""
    tensors = [torch.from_numpy(x) for x in (*steps, *options)]
    rivals = {
        "Torch": (lambda: with_gaps(*tensors), lambda: ours(*tensors[: len(steps)])),
        "jitted JAX": (jitted(with_gaps, *steps, *options), jitted(ours, *steps)),
    }
    for library, pair in rivals.items():
        times = race(*pair)
        within(
            f"{steps[0].shape}, valid and discounts, {library}", times[0], "without", times[1], 1.5
        )


def main():
    rng = np.random.default_rng(0)
    for steps, envs in ((2048, 8), (128, 1024)):
        rewards, values = (rng.standard_normal((n, envs), np.float32) for n in (steps, steps + 1))
        terminated, truncated = rng.random((2, steps, envs)) < 0.005
        tensors = [
            torch.from_numpy(x) for x in (rewards, values[:-1], values[1:], terminated, truncated)
        ]
        r, v, next_v, ended, cut = (x.T.contiguous()[..., None] for x in tensors)
        arguments = (0.99, 0.95, v, next_v, r, ended | cut, ended)
        times = race(
            lambda x=tensors: rlcore.returns.gae(*x),
            lambda x=arguments: functional.generalized_advantage_estimate(*x),
            lambda x=arguments: functional.vec_generalized_advantage_estimate(*x),
        )
        faster(f"{(steps, envs)}, Torch", times[0], "TorchRL's faster", min(times[1:]), 10)
        times = race(*(jitted(function, rewards, values, terminated) for function in (ours, rlaxs)))
        within(f"{(steps, envs)}, jitted JAX", times[0], "rlax", times[1], 1.2)
        valid, gamma = rng.random((steps, envs)) < 0.9, rng.random((steps, envs), np.float32)
        cost_of_gaps((rewards, values, terminated), valid, gamma)
