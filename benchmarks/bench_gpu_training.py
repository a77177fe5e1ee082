"""Small calls and whole training steps on a GPU, beside plain Torch: eagerly, and as CUDA graphs.

A training step draws a batch, runs the networks, and takes a step of Adam. It has no environment.
"""

import copy

import torch

import bench_training
import by_hand
import on_gpu
import rlcore
from bench_training import BATCH, CAPACITY, GAMMA, descend, mlp
from harness import faster

OBS, ACTIONS = 17, 6
ROLLOUT = 32, 4096  # steps, and environments


def normal(*shape):
    return torch.randn(shape, device=on_gpu.DEVICE)


def stored_steps(continuous):
    action = normal(CAPACITY, ACTIONS)
    action = action if continuous else action.argmax(1)
    return (
        normal(CAPACITY, OBS),
        action,
        normal(CAPACITY),
        normal(CAPACITY, OBS),
        normal(CAPACITY) > 2,
    )


class WithRlcore(bench_training.WithRlcore):
    def __init__(self, steps):
        self.buffer = rlcore.replay.ReplayBuffer(CAPACITY, backend="torch", device=on_gpu.DEVICE)
        self.buffer.extend(*steps)


class ByHand(bench_training.ByHand):
    def __init__(self, steps):
        self.tables = *steps[:4], GAMMA * ~steps[4]

    def sample(self):
        rows = torch.randint(CAPACITY, (BATCH,), device=on_gpu.DEVICE)
        return [table[rows] for table in self.tables]


def network(inputs, outputs):
    return mlp(inputs, 256, 256, outputs).to(on_gpu.DEVICE)


def adam(*networks):
    parameters = [x for each in networks for x in each.parameters()]
    return torch.optim.Adam(parameters, 3e-4, fused=True, capturable=parameters[0].is_cuda)


def dqn(parts_class):
    parts, online = parts_class(stored_steps(continuous=False)), network(OBS, ACTIONS)
    target, optimiser = copy.deepcopy(online).requires_grad_(False), adam(online)

    def step():
        obs, action, reward, next_obs, discount = parts.sample()
        descend(optimiser, parts.dqn_loss(online(obs), action, reward, discount, target(next_obs)))

    return step


def sac(parts_class):
    parts, actor = parts_class(stored_steps(continuous=True)), network(OBS, 2 * ACTIONS)
    critics = [network(OBS + ACTIONS, 1) for _ in range(2)]
    targets, of_actor, of_critics = copy.deepcopy(critics), adam(actor), adam(*critics)

    def policy(obs):
        mean, log_std = actor(obs).chunk(2, -1)
        return parts.squashed(mean, log_std.clamp(-5, 2).exp())

    def values(networks, obs, action):
        return [each(torch.cat([obs, action], 1)).squeeze(1) for each in networks]

    def step():
        obs, action, reward, next_obs, discount = parts.sample()
        with torch.no_grad():
            next_action, log_prob = policy(next_obs)
            later = torch.min(*values(targets, next_obs, next_action)) - 0.2 * log_prob
        qs = values(critics, obs, action)
        descend(of_critics, sum(parts.critic_loss(q, reward, discount, later) for q in qs))
        action, log_prob = policy(obs)
        descend(of_actor, (0.2 * log_prob - torch.min(*values(critics, obs, action))).mean())

    return step


def ppo(parts_class):
    """Advantages of a whole rollout, and an update on a quarter of it."""
    parts = parts_class(stored_steps(continuous=False))
    actor, critic = network(OBS, ACTIONS), network(OBS, 1)
    series = [normal(*ROLLOUT) for _ in range(3)] + [normal(*ROLLOUT) > 2 for _ in range(2)]
    size, optimiser = ROLLOUT[0] * ROLLOUT[1] // 4, adam(actor, critic)
    obs, action, old_log_probs = (
        normal(size, OBS),
        normal(size, ACTIONS).argmax(1),
        normal(size) - 2,
    )

    def step():
        advantages, targets = (x.flatten()[:size] for x in parts.gae(*series))
        value_loss = torch.nn.functional.mse_loss(critic(obs).squeeze(1), targets)
        descend(
            optimiser, parts.ppo_loss(actor(obs), action, old_log_probs, advantages) + value_loss
        )

    return step


def compare(work, ours, theirs):
    times = on_gpu.race(ours, theirs, repeats=5)  # first, since a capture changes a buffer's ways
    times += on_gpu.race(on_gpu.captured(ours), on_gpu.captured(theirs), repeats=5)
    faster(work, times[0], "by hand", times[1], 1)
    faster(f"{work}, in a graph", times[2], "by hand", times[3], 1)


def main():
    torch.distributions.Distribution.set_default_validate_args(False)  # which would wait
    for work, pair in by_hand.PAIRS.items():
        *versions, variables = pair(on_gpu.DEVICE)
        compare(work, *(by_hand.with_backward(version, variables) for version in versions))
    for work, make in (("DQN", dqn), ("SAC", sac), ("PPO", ppo)):
        compare(f"a training step of {work}", make(WithRlcore), make(ByHand))
