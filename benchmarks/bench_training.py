"""Whole training loops in the style of CleanRL, on one thread: with rlcore, and in plain Torch.

Each algorithm is one loop, which takes its policy, replay and losses from either of two classes.
"""

import copy
import functools
import itertools
import math
import random

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn

import by_hand
import rlcore
from harness import faster, race, use_one_thread
from rlcore import distributions, losses

GAMMA, LAMBDA, EPSILON, CAPACITY, BATCH, LIMIT = 0.99, 0.95, 0.05, 100_000, 256, 100
ATOMS = torch.linspace(-LIMIT, LIMIT, 51)


class WithRlcore:
    def __init__(self, step):
        self.buffer = rlcore.replay.ReplayBuffer(CAPACITY, gamma=GAMMA, backend="torch", rng=0)

    def add(self, obs, action, reward, next_obs, terminated, truncated):
        self.buffer.add(obs, action, reward, next_obs, terminated, truncated)

    def sample(self):
        return self.buffer.sample(BATCH)[:5]

    def explore(self, q):
        return int(distributions.EpsilonGreedy(q, EPSILON).sample())

    def dqn_loss(self, q, action, reward, discount, next_q):
        return losses.huber_loss(losses.q_learning(q, action, reward, discount, next_q)).mean()

    def c51_loss(self, logits, action, reward, discount, next_logits):
        transition = action, reward, discount
        return losses.categorical_q_learning(ATOMS, logits, *transition, ATOMS, next_logits).mean()

    def squashed(self, mean, std):
        return distributions.SquashedGaussian(mean, std, low=-2.0, high=2.0).sample_and_log_prob()

    def critic_loss(self, q, reward, discount, next_value):
        return losses.td_learning(q, reward, discount, next_value).square().mean()

    def choose(self, logits):
        return distributions.Categorical(logits).sample_and_log_prob()

    def gae(self, rewards, values, next_values, terminated, truncated):
        steps = rewards, values, next_values, terminated, truncated
        return rlcore.returns.gae(*steps, gamma=GAMMA, lam=LAMBDA)

    def ppo_loss(self, logits, action, old_log_probs, advantages):
        policy = distributions.Categorical(logits)
        ratios = (policy.log_prob(action) - old_log_probs).exp()
        normalized = losses.normalize_advantages(advantages)
        loss = losses.clipped_surrogate_pg_loss(ratios, normalized, 0.2)
        return loss - 0.01 * policy.entropy().mean()


class ByHand:
    def __init__(self, step):
        self.ring = by_hand.Ring(CAPACITY, step)

    def add(self, obs, action, reward, next_obs, terminated, truncated):
        self.ring.add(obs, action, reward, next_obs, 0.0 if terminated else GAMMA)

    def sample(self):
        return self.ring.sample(BATCH)

    def explore(self, q):
        return random.randrange(len(q)) if random.random() < EPSILON else int(q.argmax())

    def dqn_loss(self, q, action, reward, discount, next_q):
        taken = q.gather(1, action[:, None]).squeeze(1)
        return F.huber_loss(taken, reward + discount * next_q.amax(1))

    def c51_loss(self, logits, action, reward, discount, next_logits):
        transition = action, reward, discount
        return by_hand.c51_by_hand(ATOMS, logits, *transition, next_logits, LIMIT).mean()

    def squashed(self, mean, std):
        normal = torch.distributions.Normal(mean, std)
        u = normal.rsample()
        log_slope = 3 * math.log(2) - 2 * (u + F.softplus(-2 * u))
        return 2 * u.tanh(), (normal.log_prob(u) - log_slope).sum(-1)

    def critic_loss(self, q, reward, discount, next_value):
        return F.mse_loss(q, reward + discount * next_value)

    def choose(self, logits):
        policy = torch.distributions.Categorical(logits=logits)
        return (action := policy.sample()), policy.log_prob(action)

    def gae(self, rewards, values, next_values, terminated, truncated):
        deltas = rewards + GAMMA * next_values * ~terminated - values
        decays, advantages = GAMMA * LAMBDA * ~(terminated | truncated), torch.empty_like(rewards)
        later = 0
        for t in reversed(range(len(rewards))):
            advantages[t] = later = deltas[t] + decays[t] * later
        return advantages, advantages + values

    def ppo_loss(self, logits, action, old_log_probs, advantages):
        policy = torch.distributions.Categorical(logits=logits)
        ratios = (policy.log_prob(action) - old_log_probs).exp()
        normalized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        loss = -torch.min(ratios * normalized, ratios.clamp(0.8, 1.2) * normalized).mean()
        return loss - 0.01 * policy.entropy().mean()


class ExploringByHand(WithRlcore):
    explore = ByHand.explore


def assert_same_numbers():
    """The two classes draw different noise, so only their losses and returns can be compared."""
    data, ours, theirs = by_hand.Data("cpu"), WithRlcore(None), ByHand({})
    (action, reward, discount), actions = data.transition(), by_hand.ACTIONS
    series = [data.normal(4) for _ in range(3)] + [data.normal(4) > 2 for _ in range(2)]
    for name, *arguments in (
        ("dqn_loss", data.normal(actions), action, reward, discount, data.normal(actions)),
        ("c51_loss", data.normal(actions, 51), action, reward, discount, data.normal(actions, 51)),
        ("critic_loss", data.normal(), reward, discount, data.normal()),
        ("ppo_loss", data.normal(actions), action, data.normal() - 2, data.normal()),
        ("gae", *series),
    ):
        torch.testing.assert_close(*(getattr(x, name)(*arguments) for x in (ours, theirs)))


def mlp(*sizes):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def off_policy(parts_class, task, act, learn, train_every):
    """Yield after each ten steps of the environment. The first thousand only fill the buffer."""
    env = gymnasium.make(task)
    (obs, _), action = env.reset(seed=0), env.action_space.sample()
    parts = parts_class(dict(enumerate((obs, action, 0.0, obs, 0.0))))
    for step in itertools.count(-1000):
        with torch.no_grad():
            action = act(parts, torch.from_numpy(obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        parts.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= 0 and step % train_every == 0:
            learn(parts, step, *parts.sample())
        if step >= 0 and step % 10 == 0:
            yield


def q_learning(parts_class, train_every, atoms=False):
    network = mlp(4, 120, 84, 2 * len(ATOMS) if atoms else 2)
    if atoms:
        network.append(nn.Unflatten(-1, (2, len(ATOMS))))
    target, optimiser = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2.5e-4)

    def act(parts, obs):
        return parts.explore(network(obs).softmax(-1) @ ATOMS if atoms else network(obs))

    def learn(parts, step, obs, action, reward, next_obs, discount):
        with torch.no_grad():
            next_output = target(next_obs)
        loss = parts.c51_loss if atoms else parts.dqn_loss
        descend(optimiser, loss(network(obs), action, reward, discount, next_output))
        if step % 500 == 0:
            target.load_state_dict(network.state_dict())

    return off_policy(parts_class, "CartPole-v1", act, learn, train_every)


def sac(parts_class):
    actor, critics = mlp(3, 256, 256, 2), nn.ModuleList(mlp(4, 256, 256, 1) for _ in range(2))
    targets = copy.deepcopy(critics)
    of_actor, of_critics = (torch.optim.Adam(x.parameters(), 3e-4) for x in (actor, critics))

    def policy(parts, obs):
        mean, log_std = actor(obs).chunk(2, -1)
        return parts.squashed(mean, log_std.clamp(-5, 2).exp())

    def values(networks, obs, action):
        return [network(torch.cat([obs, action], 1)).squeeze(1) for network in networks]

    def learn(parts, step, obs, action, reward, next_obs, discount):
        with torch.no_grad():
            next_action, log_prob = policy(parts, next_obs)
            later = torch.min(*values(targets, next_obs, next_action)) - 0.2 * log_prob
        qs = values(critics, obs, action)
        descend(of_critics, sum(parts.critic_loss(q, reward, discount, later) for q in qs))
        action, log_prob = policy(parts, obs)
        descend(of_actor, (0.2 * log_prob - torch.min(*values(critics, obs, action))).mean())
        with torch.no_grad():
            for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
                old.lerp_(new, 0.005)

    return off_policy(parts_class, "Pendulum-v1", lambda *x: policy(*x)[0].numpy(), learn, 1)


def ppo(parts_class, length=128, num_envs=8):
    """Yield after each rollout and its four epochs."""
    autoreset = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec("CartPole-v1", num_envs, "sync", autoreset)
    parts, actor, critic = parts_class({}), mlp(4, 64, 64, 2), mlp(4, 64, 64, 1)
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 2.5e-4)
    obs = torch.from_numpy(envs.reset(seed=0)[0])
    while True:
        with torch.no_grad():
            steps = []
            for _ in range(length):
                action, log_prob = parts.choose(actor(obs))
                next_obs, *outcome = map(torch.from_numpy, envs.step(action.numpy())[:4])
                steps.append((obs, action, log_prob, *outcome))
                obs = next_obs
            *data, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
            values = critic(torch.cat([data[0], obs[None]])).squeeze(-1)
            data += parts.gae(rewards.float(), values[:-1], values[1:], terminated, truncated)
        data = [x.flatten(0, 1) for x in data]
        for _ in range(4):
            for rows in torch.randperm(length * num_envs).split(BATCH):
                seen, *of_policy, targets = (x[rows] for x in data)
                value_loss = F.mse_loss(critic(seen).squeeze(1), targets)
                descend(optimiser, parts.ppo_loss(actor(seen), *of_policy) + 0.5 * value_loss)
        yield


def main():
    use_one_thread()
    assert_same_numbers()
    dqn, c51 = q_learning, functools.partial(q_learning, atoms=True)
    for work, loop, steps, target in (
        ("DQN, an update each step", functools.partial(dqn, train_every=1), 10, 0.95),
        ("DQN, an update each 10 steps", functools.partial(dqn, train_every=10), 10, 0.95),
        ("C51, an update each step", functools.partial(c51, train_every=1), 10, 1),
        ("C51, an update each 10 steps", functools.partial(c51, train_every=10), 10, 1),
        ("SAC, an update each step", sac, 10, 1),
        ("PPO, 8 environments", ppo, 1024, 1),
    ):
        classes = [WithRlcore, ByHand] + ([] if loop in (sac, ppo) else [ExploringByHand])
        rivals = []
        for parts_class in classes:
            torch.manual_seed(0)
            rivals.append(loop(parts_class).__next__)
        ours, theirs, *mixed = (time / steps for time in race(*rivals, seconds=12, rounds=41))
        faster(work, ours, "by hand", theirs, target)
        for time in mixed:
            faster(f"{work}, exploring by hand", time, "by hand", theirs)
