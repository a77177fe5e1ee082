"""GAE beside its peers, each in its own layout, and what skipped steps and discounts cost."""

import functools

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


#: Each estimator, with the arguments that it takes beside the rewards and terminations.
ESTIMATORS = {
    rlcore.returns.gae: ("values", "next_values"),
    rlcore.returns.lambda_returns: ("next_values",),
    rlcore.returns.discounted_returns: ("next_values",),
    functools.partial(rlcore.returns.n_step_returns, n=5): ("next_values",),
    rlcore.returns.vtrace: ("values", "next_values", "log_ratios"),
    rlcore.returns.retrace: ("q_values", "next_values", "log_ratios"),
    rlcore.returns.off_policy_returns: ("q_values", "next_values", "traces"),
}


def cost_of_gaps(rng, terminated):
    """Time each estimator with `valid` and a discount for each step, against itself without."""
    shape = terminated.shape
    gaps = {"valid": rng.random(shape) < 0.9, "gamma": rng.random(shape, np.float32)}
    for estimator, names in ESTIMATORS.items():

        def call(arguments, estimator=estimator):
            return estimator(**arguments)

        steps = {name: rng.random(shape, np.float32) for name in ("rewards", *names)}
        steps["terminated"] = terminated
        both = steps | gaps, steps
        rivals = {
            "Torch": [functools.partial(call, rlcore.trees.map(torch.from_numpy, x)) for x in both],
            "jitted JAX": [jitted(call, x) for x in both],
        }
        name = getattr(estimator, "func", estimator).__name__
        for library, pair in rivals.items():
            times = race(*pair)
            within(f"{shape}, {name} with gaps, {library}", times[0], "without", times[1], 1.5)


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
        faster(f"GAE, {(steps, envs)}, Torch", times[0], "TorchRL", min(times[1:]), 10)
        times = race(*(jitted(function, rewards, values, terminated) for function in (ours, rlaxs)))
        faster(f"GAE, {(steps, envs)}, jitted JAX", times[0], "rlax", times[1], 1 / 1.2)
        cost_of_gaps(rng, terminated)
