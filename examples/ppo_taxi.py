"""PPO with action masks on Taxi, in Torch, with a next-step autoreset vector environment."""

import argparse

import gymnasium
import numpy as np
import torch
from curves import save_curve
from tqdm import tqdm

from rlcore import losses, returns, trees
from rlcore.distributions import Categorical

TASK = max(name for name in gymnasium.registry if name.startswith("Taxi-"))  # the newest version
ENVS, HORIZON, EPOCHS, BATCH_SIZE = 64, 128, 4, 2048
SOLVED = 7.5  # the best possible policy averages 7.93


class Agent(torch.nn.Module):
    """Taxi has 500 states, so both the policy and the value are tables."""

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(500, 6))
        self.values = torch.nn.Parameter(torch.zeros(500))

    def policy(self, obs, mask):
        return Categorical(self.logits[obs], mask=mask)


@torch.no_grad()
def collect(agent, envs, obs, mask, done):
    """Return a rollout as a dict of `(HORIZON, ENVS, ...)` tensors, and the next call's inputs."""
    steps = []
    for _ in range(HORIZON):
        action, log_prob = agent.policy(obs, mask).sample_and_log_prob()
        next_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        steps.append((obs, mask, action, log_prob, reward / 10, next_obs, terminated, truncated))
        obs, mask = next_obs, info["action_mask"]
    all_obs, all_masks, action, log_prob, reward, next_obs, terminated, truncated = trees.stack(
        steps
    )

    # The step after an episode's end only resets the environment, so it is left out of the loss.
    valid = returns.valid_steps(terminated, truncated, done)
    value, next_value = agent.values[all_obs], agent.values[next_obs]
    advantage, target = returns.gae(
        reward, value, next_value, terminated, truncated, gamma=0.97, lam=0.8, valid=valid
    )
    rollout = {"obs": all_obs, "mask": all_masks, "action": action, "old_log_prob": log_prob}
    rollout |= {"advantage": advantage, "target": target, "valid": valid}
    return rollout, obs, mask, terminated[-1] | truncated[-1]


def loss(agent, obs, mask, action, old_log_prob, advantage, target, valid):
    log_prob = agent.policy(obs, mask).log_prob(action)
    advantage = losses.normalize_advantages(advantage, valid=valid)
    return (
        losses.ppo_loss(log_prob, old_log_prob, advantage, clip=0.2, valid=valid)
        + losses.masked_mean(losses.l2_loss(agent.values[obs], target), valid)
        + 0.05 * losses.entropy_loss(agent.logits[obs], mask=mask, valid=valid)
    )


@torch.no_grad()
def evaluate(agent):
    """Return the greedy policy's exact mean return, by playing from every starting state."""
    taxi = gymnasium.make(TASK).unwrapped
    masks = np.array([taxi.action_mask(state) for state in range(500)])
    actions = agent.policy(torch.arange(500), masks).mode().tolist()
    totals = []
    for state in np.flatnonzero(taxi.initial_state_distrib):
        rewards, finished = [], False
        while not finished and len(rewards) < 200:
            [(_, state, reward, finished)] = taxi.P[state][actions[state]]
            rewards.append(reward)
        totals.append(sum(rewards))
    return np.mean(totals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rollouts", type=int, default=400, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    agent, envs = Agent(), gymnasium.make_vec(TASK, ENVS, vectorization_mode="sync")
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.03)
    obs, info = envs.reset(seed=args.seed)
    env_state, curve = (obs, info["action_mask"], False), {}
    with tqdm(range(1, args.rollouts + 1), unit="rollout") as progress:
        for count in progress:
            rollout, *env_state = collect(agent, envs, *env_state)
            for _ in range(EPOCHS):
                batches = trees.minibatches(rollout, BATCH_SIZE, rng=None, axes=2)
                for i in range(HORIZON * ENVS // BATCH_SIZE):
                    optimizer.zero_grad()
                    loss(agent, **trees.take(batches, i)).backward()
                    optimizer.step()
            curve[count * HORIZON * ENVS] = score = evaluate(agent)
            progress.set_postfix(mean_return=score)
            if score >= SOLVED:
                break

    print(f"mean return over all starting states: {score:.2f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "PPO on Taxi", goal=SOLVED)


if __name__ == "__main__":
    main()
