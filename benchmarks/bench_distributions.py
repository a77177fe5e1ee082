"""A categorical from logits: one sample, its log-probability, and the entropy."""

import distrax
import jax
import numpy as np
import torch

import rlcore
from harness import faster, race

TARGETS = {(8, 6): 1, (4096, 18): 3, (256, 32000): 5}


def ours(logits, rng=None):
    policy = rlcore.distributions.Categorical(logits)
    action = policy.sample(rng)
    return action, policy.log_prob(action), policy.entropy()


def torchs(logits):
    policy = torch.distributions.Categorical(logits=logits)
    action = policy.sample()
    return action, policy.log_prob(action), policy.entropy()


def distraxs(logits, key):
    policy = distrax.Categorical(logits)
    action = policy.sample(seed=key)
    return action, policy.log_prob(action), policy.entropy()


def with_backward(function, logits):
    logits = logits.clone().requires_grad_()
    return lambda: torch.autograd.grad(sum(x.sum() for x in function(logits)[1:]), logits)


def jitted(function, *arrays):
    function, arrays = jax.jit(function), jax.device_put(arrays)
    return lambda: jax.block_until_ready(function(*arrays))


def main():
    for shape, target in TARGETS.items():
        logits = np.random.default_rng(0).standard_normal(shape, np.float32)
        tensor, key = torch.from_numpy(logits), jax.random.key(0)
        times = race(lambda x=tensor: ours(x), lambda x=tensor: torchs(x))
        faster(f"{shape}, Torch", times[0], "torch.distributions", times[1], target)
        times = race(with_backward(ours, tensor), with_backward(torchs, tensor))
        faster(f"{shape}, Torch, with backward", times[0], "torch.distributions", times[1])
        times = race(jitted(ours, logits, key), jitted(distraxs, logits, key))
        faster(f"{shape}, jitted JAX", times[0], "distrax", times[1], 1)
