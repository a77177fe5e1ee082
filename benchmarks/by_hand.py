"""The small calls of a training step, each through rlcore and as a user would write it in Torch.

Each function in `PAIRS` takes a device, and returns the two versions and the tensors that get a
gradient. A version returns its results, of which the first is the loss.
"""

import inspect
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rlcore
from rlcore import losses

BATCH, ACTIONS = 256, 6


class Data:
    """Random tensors with a batch axis."""

    def __init__(self, device):
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(BATCH, *shape, generator=self.generator).to(self.device)

    def variable(self, *shape):
        return self.normal(*shape).requires_grad_()

    def actions(self):
        return torch.randint(ACTIONS, (BATCH,), generator=self.generator).to(self.device)

    def transition(self):
        """Return actions, rewards and discounts."""
        return self.actions(), self.normal(), 0.99 * (self.normal() < 1.5)


class Ring:
    """Uniform replay in NumPy arrays, shaped like those of a first `step`, that gives tensors."""

    def __init__(self, capacity, step):
        arrays = [np.asarray(x, np.float32 if type(x) is float else None) for x in step.values()]
        self.tables = [np.zeros((capacity, *x.shape), x.dtype) for x in arrays]
        self.capacity, self.added, self.rng = capacity, 0, np.random.default_rng(0)

    def add(self, *step):
        for table, x in zip(self.tables, step, strict=True):
            table[self.added % self.capacity] = x
        self.added += 1

    def sample(self, count):
        rows = self.rng.integers(min(self.added, self.capacity), size=count)
        return [torch.from_numpy(table[rows]) for table in self.tables]


def double_q(device):
    data = Data(device)
    q, next_q, selector = data.variable(ACTIONS), data.normal(ACTIONS), data.normal(ACTIONS)
    (action, reward, discount), weights = data.transition(), data.normal().sigmoid()

    def ours():
        errors = losses.double_q_learning(q, action, reward, discount, next_q, selector)
        return ((weights * losses.huber_loss(errors)).mean(),)

    def by_hand():
        best = selector.argmax(1, keepdim=True)
        target = reward + discount * next_q.gather(1, best).squeeze(1)
        taken = q.gather(1, action[:, None]).squeeze(1)
        return ((weights * F.huber_loss(taken, target, reduction="none")).mean(),)

    return ours, by_hand, [q]


def ppo(device):
    data = Data(device)
    logits, action, advantages = data.variable(ACTIONS), data.actions(), data.normal()
    old_log_probs = 0.3 * data.normal() - math.log(ACTIONS)

    def ours():
        policy = rlcore.distributions.Categorical(logits)
        ratios = (policy.log_prob(action) - old_log_probs).exp()
        normalized = losses.normalize_advantages(advantages)
        loss = losses.clipped_surrogate_pg_loss(ratios, normalized, 0.2)
        return (loss - 0.01 * policy.entropy().mean(),)

    def by_hand():
        # Both check their arguments on the CPU, and neither elsewhere.
        policy = torch.distributions.Categorical(logits=logits, validate_args=device == "cpu")
        ratios = (policy.log_prob(action) - old_log_probs).exp()
        normalized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        loss = -torch.min(ratios * normalized, ratios.clamp(0.8, 1.2) * normalized).mean()
        return (loss - 0.01 * policy.entropy().mean(),)

    return ours, by_hand, [logits]


def sac(device, same_noise=False):
    data, key = Data(device), rlcore.random.key(0)
    mean, std = data.variable(ACTIONS), data.normal(ACTIONS).sigmoid().requires_grad_()
    noise = torch.from_numpy(rlcore.random.normal(key, (BATCH, ACTIONS)))

    def ours():
        policy = rlcore.distributions.SquashedGaussian(mean, std)
        action, log_prob = policy.sample_and_log_prob(key if same_noise else None)
        return ((0.2 * log_prob - action.sum(1)).mean(),)

    def by_hand():
        normal = torch.distributions.Normal(mean, std, validate_args=device == "cpu")
        u = mean + std * noise if same_noise else normal.rsample()
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))
        action, log_prob = u.tanh(), (normal.log_prob(u) - log_slope).sum(1)
        return ((0.2 * log_prob - action.sum(1)).mean(),)

    return ours, by_hand, [mean, std]


def c51_by_hand(atoms, logits, action, reward, discount, next_logits, limit):
    """Return each row's loss, for even `atoms` from minus to plus `limit`."""
    rows, last = torch.arange(len(action), device=action.device), len(atoms) - 1
    next_probs = next_logits.softmax(2)
    next_probs = next_probs[rows, (next_probs @ atoms).argmax(1)]
    targets = (reward[:, None] + discount[:, None] * atoms).clamp(-limit, limit)
    position = (targets + limit) * (last / (2 * limit))
    lower = position.floor().clamp(max=last - 1)
    to_upper, lower = next_probs * (position - lower), lower.long()
    projected = torch.zeros_like(next_probs).scatter_add_(1, lower, next_probs - to_upper)
    projected.scatter_add_(1, lower + 1, to_upper)
    return -(projected * logits[rows, action].log_softmax(1)).sum(1)


def c51(device, size=51):
    data, atoms = Data(device), torch.linspace(-10, 10, size, device=device)
    logits, next_logits = data.variable(ACTIONS, size), data.normal(ACTIONS, size)
    transition = data.transition()

    def ours():
        loss = losses.categorical_q_learning(atoms, logits, *transition, atoms, next_logits)
        return (loss.mean(),)

    def by_hand():
        return (c51_by_hand(atoms, logits, *transition, next_logits, 10).mean(),)

    return ours, by_hand, [logits]


def quantile(device, size=64):
    data = Data(device)
    quantiles, next_quantiles = data.variable(size, ACTIONS), data.normal(size, ACTIONS)
    action, reward, discount = data.transition()
    taus, rows = (
        (torch.arange(size, device=device) + 0.5) / size,
        torch.arange(BATCH, device=device),
    )

    def ours():
        loss = losses.quantile_q_learning(
            quantiles, taus, action, reward, discount, next_quantiles, next_quantiles, 1.0
        )
        return (loss.mean(),)

    def by_hand():
        best = next_quantiles.mean(1).argmax(1)
        targets = reward[:, None] + discount[:, None] * next_quantiles[rows, :, best]
        taken, targets = torch.broadcast_tensors(
            quantiles[rows, :, action][:, :, None], targets[:, None, :]
        )
        weights = torch.where(targets < taken, 1 - taus[:, None], taus[:, None])
        return ((weights * F.huber_loss(taken, targets, reduction="none")).mean(2).sum(1).mean(),)

    return ours, by_hand, [quantiles]


def two_hot(device):
    values = 10 * Data(device).normal(4).flatten()

    def ours():
        return (losses.transform_to_2hot(values, -20, 20, 255),)

    def by_hand():
        position = (values.clamp(-20, 20)[:, None] + 20) * (254 / 40)
        lower = position.floor().clamp(max=253)
        share, lower = position - lower, lower.long()
        probs = torch.zeros(len(values), 255, device=device).scatter_(1, lower, 1 - share)
        return (probs.scatter_(1, lower + 1, share),)

    return ours, by_hand, []


def one_action(device, same_noise=False):
    """With `same_noise`, one action is so far ahead, and epsilon so small, that both choose it."""
    q, epsilon = Data(device).normal(ACTIONS)[0], 0.1
    if same_noise:
        q, epsilon = 1e6 * q, 0.0

    def ours():
        return (rlcore.distributions.EpsilonGreedy(q, epsilon).sample(),)

    def by_hand():
        return (torch.distributions.Categorical(logits=q, validate_args=device == "cpu").sample(),)

    return ours, by_hand, []


PAIRS = {
    "double Q, Huber and a weighted mean": double_q,
    "PPO's policy loss and entropy": ppo,
    "SAC's squashed sample and log-prob": sac,
    "C51, 51 atoms": c51,
    "quantile Q, 64 quantiles": quantile,
    "two-hot, 1024 values in 255 bins": two_hot,
    "one epsilon-greedy action": one_action,
}


def with_backward(version, variables):
    """Return a function that gives the results of `version`, and then the gradients."""

    def run():
        results = version()
        return (*results, *torch.autograd.grad(results[0], variables)) if variables else results

    return run


def assert_same_numbers(pair, tolerance=2e-5):
    """Compare a pair's results and gradients. One that draws is given the same noise."""
    options = {"same_noise": True} if "same_noise" in inspect.signature(pair).parameters else {}
    *versions, variables = pair("cpu", **options)
    ours, theirs = (with_backward(version, variables)() for version in versions)
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def count_operations(pair):
    """Count each version's Torch operations other than views, which a GPU would have to launch."""
    *versions, variables = pair("meta")
    counts = []
    for version in versions:
        with _Counter() as counter:
            with_backward(version, variables)()
        counts.append(counter.count)
    return counts
