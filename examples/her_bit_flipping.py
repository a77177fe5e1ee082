"""DQN with and without hindsight replay on bit flipping (Andrychowicz et al. 2017), in Torch.

The agent must turn one random string of bits into another, and is rewarded only while they match.
By chance that almost never happens. Hindsight replays a step as if the goal had been a string that
its episode did reach, so that failures teach too.
"""

import argparse
import copy

import numpy as np
import torch
from curves import save_curves
from torch import nn
from tqdm import tqdm

import rlcore
from rlcore import losses
from rlcore.distributions import EpsilonGreedy, Greedy

SOLVED, EPISODES = 0.95, 1000
ENVS, EPSILON, GAMMA = 32, 0.2, 0.9
UPDATES, BATCH_SIZE, EVALUATE_EVERY = 40, 256, 5


def compute_reward(achieved, goal, extras=None):
    """Return 0 where all bits match and -1 elsewhere, for the task and for hindsight alike."""
    return (achieved == goal).all(dim=-1).float() - 1


class BitFlipping:
    """A batch of episodes. Action `i` flips bit `i`, and one more action flips nothing.

    Hindsight changes goals and rewards, but not `terminated`, so an episode's end must not depend
    on its goal. Each is truncated after one step per bit, and the agent learns to wait at the goal.
    """

    def __init__(self, bits, episodes, seed):
        self.bits, self.episodes, self.rng = bits, episodes, np.random.default_rng(seed)
        self.flips = torch.eye(bits + 1, bits, dtype=torch.bool)

    def reset(self):
        start, goal = torch.as_tensor(self.rng.random((2, self.episodes, self.bits)) < 0.5)
        self.obs, self.steps = {"achieved_goal": start, "desired_goal": goal}, 0
        return self.obs

    def step(self, action):
        """Return the next observations, the rewards, and whether time is up."""
        achieved, goal = self.obs["achieved_goal"] ^ self.flips[action], self.obs["desired_goal"]
        self.obs, self.steps = {"achieved_goal": achieved, "desired_goal": goal}, self.steps + 1
        return self.obs, compute_reward(achieved, goal), self.steps == self.bits


class QNetwork(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits + 1))

    def forward(self, obs):
        both = torch.cat([obs["achieved_goal"], obs["desired_goal"]], dim=-1)
        return self.layers(2.0 * both - 1)


@torch.no_grad()
def collect(network, envs, buffer):
    """Store one episode of each environment."""
    obs, truncated = envs.reset(), False
    while not truncated:
        action = EpsilonGreedy(network(obs), EPSILON).sample()
        next_obs, reward, truncated = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated=False, truncated=truncated)
        obs = next_obs


def learn(network, optimizer, buffer, hindsight):
    """Make some double Q-learning updates, with a copy of the network as the target network."""
    target = copy.deepcopy(network)
    for _ in range(UPDATES):
        batch = buffer.sample(BATCH_SIZE, hindsight=hindsight)
        with torch.no_grad():
            # Rewards are -1 or 0, so every return lies within these bounds.
            target_next_q = target(batch.next_obs).clamp(-1 / (1 - GAMMA), 0)
            online_next_q = network(batch.next_obs)
        td_errors = losses.double_q_learning(
            network(batch.obs),
            batch.action,
            batch.reward,
            batch.discount,
            target_next_q,
            online_next_q,
        )
        optimizer.zero_grad()
        losses.l2_loss(td_errors).mean().backward()
        optimizer.step()


@torch.no_grad()
def evaluate(network, bits, seed):
    """Return the share of the greedy policy's episodes that end at their goal."""
    envs = BitFlipping(bits, EPISODES, seed)
    obs, truncated = envs.reset(), False
    while not truncated:
        obs, reward, truncated = envs.step(Greedy(network(obs)).mode())
    return (reward == 0).float().mean().item()


def train(bits, steps, seed, hindsight):
    """Return a network and its learning curve, once it solves the task or has had its `steps`."""
    torch.manual_seed(seed)
    envs, network, curve = BitFlipping(bits, ENVS, seed), QNetwork(bits), {}
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    buffer = rlcore.replay.ReplayBuffer(
        200_000, gamma=GAMMA, num_envs=ENVS, autoreset="disabled", backend="torch", rng=seed
    )
    steps_per_round = ENVS * bits
    with tqdm(
        range(steps_per_round, steps + steps_per_round, steps_per_round), unit="round"
    ) as progress:
        for step in progress:
            collect(network, envs, buffer)
            learn(network, optimizer, buffer, hindsight)
            if step % (EVALUATE_EVERY * steps_per_round) == 0 or step >= steps:
                curve[step] = evaluate(network, bits, seed=step)
                progress.set_postfix(success_rate=curve[step])
                if curve[step] >= 0.99:  # above SOLVED, so that new episodes pass too
                    break
    return network, curve


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=200_000, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curves")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a small network gains nothing from more

    agents = {
        "with hindsight": rlcore.replay.Hindsight(compute_reward, ratio=0.8, strategy="future"),
        "without hindsight": None,
    }
    steps, curves = args.steps, {}
    for name, hindsight in agents.items():
        network, curves[name] = train(args.bits, steps, args.seed, hindsight)
        steps = max(curves[name])  # the second agent gets as many as the first took
        score = evaluate(network, args.bits, seed=10**9)
        print(f"success rate {name}, over {EPISODES} new episodes after {steps} steps: {score:.3f}")
    if args.plot:
        title = f"DQN on flipping {args.bits} bits"
        save_curves(args.plot, curves, title, goal=SOLVED, measure="success rate")


if __name__ == "__main__":
    main()
