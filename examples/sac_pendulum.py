"""Soft actor-critic with prioritized n-step replay on Pendulum, in Torch."""

import argparse
import copy

import gymnasium
import numpy as np
import torch
from curves import save_curve
from torch import nn
from tqdm import tqdm

import rlcore
from rlcore import losses

SOLVED, EPISODES, WARM_UP, BATCH_SIZE, EVALUATE_EVERY = -200, 50, 500, 128, 1000


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


class Agent:
    def __init__(self):
        self.actor, self.critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.tensor(-1.0, requires_grad=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 1e-3)
        self.actor_optimizer = torch.optim.Adam(
            [*self.actor.parameters(), self.log_temperature], 1e-3
        )

    def policy(self, obs):
        mean, log_std = self.actor(torch.as_tensor(obs)).chunk(2, dim=-1)
        return rlcore.distributions.SquashedGaussian(
            mean, log_std.clamp(-5, 2).exp(), low=-2.0, high=2.0
        )

    def soft_value(self, critics, obs):
        """Return ``min(Q) - temperature * log_prob`` of a newly drawn action, and its log_prob."""
        action, log_prob = self.policy(obs).sample_and_log_prob()
        q = torch.minimum(*q_values(critics, obs, action))
        return q - self.log_temperature.exp().detach() * log_prob, log_prob

    def train(self, buffer):
        batch = buffer.sample(BATCH_SIZE)
        with torch.no_grad():
            next_value, _ = self.soft_value(self.targets, batch.next_obs)
        td_errors = torch.stack(
            [
                losses.td_learning(q, batch.reward, batch.discount, next_value)
                for q in q_values(self.critics, batch.obs, batch.action)
            ]
        )
        buffer.update_priorities(batch.ids, td_errors.abs().mean(dim=0))
        gradient_step(self.critic_optimizer, (batch.weights * losses.l2_loss(td_errors)).mean())

        value, log_prob = self.soft_value(self.critics, batch.obs)
        excess_entropy = (1 - log_prob).detach()  # the entropy, minus its target of -1
        gradient_step(self.actor_optimizer, (self.log_temperature * excess_entropy - value).mean())
        with torch.no_grad():
            for target, critic in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                target.lerp_(critic, 0.01)


def q_values(critics, obs, action):
    return [critic(torch.cat([obs, action], dim=-1)).squeeze(-1) for critic in critics]


def gradient_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def evaluate(agent, seed):
    envs = gymnasium.make_vec("Pendulum-v1", EPISODES, vectorization_mode="sync")
    (obs, _), returns = envs.reset(seed=seed), np.zeros(EPISODES)
    for _ in range(200):
        obs, rewards, *_ = envs.step(agent.policy(obs).mode().numpy())
        returns += rewards
    return returns.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    env, agent = gymnasium.make("Pendulum-v1"), Agent()
    buffer = rlcore.replay.PrioritizedReplayBuffer(
        args.steps + 3, n_step=3, gamma=0.98, backend="torch", rng=args.seed
    )
    (obs, _), curve = env.reset(seed=args.seed), {}
    with tqdm(range(1, args.steps + 1), unit="step") as progress:
        for step in progress:
            with torch.no_grad():
                action = agent.policy(obs).sample()
            next_obs, reward, terminated, truncated, _ = env.step(action.numpy())
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP:
                agent.train(buffer)
            if step % EVALUATE_EVERY == 0:
                curve[step] = evaluate(agent, seed=step)
                progress.set_postfix(mean_return=curve[step])
                if curve[step] >= SOLVED + 40:  # above SOLVED, so that new episodes pass too
                    break

    score = evaluate(agent, seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "SAC on Pendulum", goal=SOLVED)


if __name__ == "__main__":
    main()
