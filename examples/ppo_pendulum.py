"""PPO with continuous actions and normalised observations and rewards on Pendulum, in Torch."""

import argparse

import gymnasium
import numpy as np
import torch
from curves import save_curve
from torch import nn
from tqdm import tqdm

from rlcore import losses, returns, trees
from rlcore.distributions import SquashedGaussian
from rlcore.normalizers import ReturnScale, RunningMoments

SOLVED, EPISODES, EVALUATE_EVERY = -200, 50, 4
ENVS, HORIZON, EPOCHS, BATCH_SIZE, GAMMA = 16, 128, 10, 256, 0.95


def network():
    return nn.Sequential(
        nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_std = network(), network(), nn.Parameter(torch.zeros(1))
        self.obs_moments = RunningMoments.init(torch.zeros(3))
        # A tensor as gamma makes the state hold tensors too.
        self.reward_scale = ReturnScale.init(ENVS, gamma=torch.tensor(GAMMA))

    def policy(self, obs):
        mean = self.actor(self.obs_moments.normalize(obs))
        return SquashedGaussian(mean, self.log_std.exp(), low=-2.0, high=2.0)

    def value(self, obs):
        return self.critic(self.obs_moments.normalize(obs)).squeeze(-1)


@torch.no_grad()
def collect(agent, envs, obs, done):
    """Return a rollout as a dict of `(HORIZON, ENVS, ...)` tensors, and the next call's inputs."""
    steps = []
    for _ in range(HORIZON):
        # PPO learns from the Gaussian draw before the tanh: tanh's Jacobian cancels in the ratio.
        policy = agent.policy(obs)
        draw, log_prob = policy.base.sample_and_log_prob()
        next_obs, reward, terminated, truncated, _ = envs.step(policy.squash(draw).numpy())
        steps.append((obs, draw, log_prob, reward, next_obs, terminated, truncated))
        obs = next_obs
    all_obs, draw, log_prob, reward, next_obs, terminated, truncated = trees.stack(steps)

    # The step after an episode's end only resets the environment, so it is left out of the loss.
    valid = returns.valid_steps(terminated, truncated, done)
    agent.reward_scale = agent.reward_scale.update(reward, terminated, truncated, valid=valid)
    reward = agent.reward_scale.normalize(reward)
    value, next_value = agent.value(all_obs), agent.value(next_obs)
    advantage, target = returns.gae(
        reward, value, next_value, terminated, truncated, gamma=GAMMA, lam=0.9, valid=valid
    )
    rollout = {"obs": all_obs, "draw": draw, "old_log_prob": log_prob}
    rollout |= {"advantage": advantage, "target": target, "valid": valid}
    return rollout, obs, terminated[-1] | truncated[-1]


def loss(agent, obs, draw, old_log_prob, advantage, target, valid):
    log_prob = agent.policy(obs).base.log_prob(draw)
    advantage = losses.normalize_advantages(advantage, valid=valid)
    policy_loss = losses.ppo_loss(log_prob, old_log_prob, advantage, clip=0.2, valid=valid)
    return policy_loss + losses.masked_mean(losses.l2_loss(agent.value(obs), target), valid)


def learn(agent, optimizer, rollout):
    for _ in range(EPOCHS):
        batches = trees.minibatches(rollout, BATCH_SIZE, rng=None, axes=2)
        for i in range(HORIZON * ENVS // BATCH_SIZE):
            optimizer.zero_grad()
            loss(agent, **trees.take(batches, i)).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    # This comes last, so that the epochs see each observation as the acting policy saw it.
    agent.obs_moments = agent.obs_moments.update(rollout["obs"], valid=rollout["valid"])


@torch.no_grad()
def evaluate(agent, seed):
    envs = gymnasium.make_vec("Pendulum-v1", EPISODES, vectorization_mode="sync")
    (obs, _), totals = envs.reset(seed=seed), np.zeros(EPISODES)
    for _ in range(200):
        obs, rewards, *_ = envs.step(agent.policy(obs).mode().numpy())
        totals += rewards
    return totals.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rollouts", type=int, default=200, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a small network gains nothing from more

    torch.manual_seed(args.seed)
    agent, envs = Agent(), gymnasium.make_vec("Pendulum-v1", ENVS, vectorization_mode="sync")
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    (obs, _), done, curve = envs.reset(seed=args.seed), False, {}
    with tqdm(range(1, args.rollouts + 1), unit="rollout") as progress:
        for count in progress:
            rollout, obs, done = collect(agent, envs, obs, done)
            learn(agent, optimizer, rollout)
            if count % EVALUATE_EVERY == 0:
                step = count * HORIZON * ENVS
                curve[step] = evaluate(agent, seed=step)
                progress.set_postfix(mean_return=curve[step])
                if curve[step] >= SOLVED + 40:  # above SOLVED, so that new episodes pass too
                    break

    score = evaluate(agent, seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "PPO on Pendulum", goal=SOLVED)


if __name__ == "__main__":
    main()
