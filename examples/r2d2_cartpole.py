"""R2D2 (Kapturowski et al. 2019) on CartPole without velocities, with and without memory, in Torch.

One observation does not tell which way the pole is moving, so the agent has to remember. Replay
keeps the recurrent state from before each step. The learner starts a window from that state, lets
a burn-in bring it up to date, and writes the newer states back.
"""

import argparse
import copy

import gymnasium
import numpy as np
import torch
from curves import save_curves
from torch import nn
from tqdm import tqdm

import rlcore
from rlcore import losses, returns
from rlcore.distributions import EpsilonGreedy, Greedy

SOLVED, EPISODES = 475, 20
ENVS, WARM_UP, EXPLORATION_STEPS, EVALUATE_EVERY = 16, 1000, 10_000, 1280
BURN_IN, LENGTH, BATCH_SIZE, TARGET_EVERY = 4, 12, 64, 40
STATE_SIZE, N_STEP, GAMMA = 64, 5, 0.99


class WithoutVelocities(gymnasium.Wrapper):
    """Show the cart's position, the pole's angle, and the direction of the last push."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.visible(obs, push=0), info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.visible(obs, push=2 * action - 1), *rest

    def visible(self, obs, push):
        position, _, angle, _ = obs
        return np.float32([position, 20 * angle, push])  # on similar scales


def new_envs(count):
    return gymnasium.make_vec("CartPole-v1", count, "sync", wrappers=[WithoutVelocities])


class QNetwork(nn.Module):
    """A GRU under a duelling head. Without `memory`, its state is reset at each step."""

    def __init__(self, memory):
        super().__init__()
        self.memory, self.gru = memory, nn.GRU(3, STATE_SIZE)
        self.head = nn.Sequential(nn.Linear(STATE_SIZE, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, obs, state):
        """Return the Q values of `(T, B, 3)` observations, and the state after each."""
        if self.memory:
            states, _ = self.gru(obs, state[None])
        else:  # each step is a sequence of its own, from a state of zeros
            states = self.gru(obs.reshape(1, -1, 3))[0].reshape(*obs.shape[:2], STATE_SIZE)
        value, advantages = self.head(states).split([1, 2], dim=-1)
        return value + advantages - advantages.mean(dim=-1, keepdim=True), states

    @torch.no_grad()
    def step(self, obs, state):
        """Like `forward`, for one step and without gradients."""
        q, states = self(torch.as_tensor(obs)[None], state)
        return q[0], states[0]


def unroll(network, windows):
    """Return Q for the `LENGTH + 1` observations past the burn-in, and the state before each."""
    # Near an episode's start, a window opens with padding. Loading the stored state at the first
    # valid step, which may be the one after the burn-in, discards the effect of the padding.
    stored, is_first = windows.extras["state"], windows.is_first[..., None]
    state = stored[0]
    for t in range(BURN_IN):
        _, state = network.step(windows.obs[t], state)
        state = torch.where(is_first[t + 1], stored[t + 1], state)

    # `next_obs` is used, since it includes an episode's last observation and `obs` does not.
    obs = torch.cat([windows.obs[BURN_IN][None], windows.next_obs[BURN_IN:]])
    q, states = network(obs, state)
    return q, torch.cat([state[None], states[:-1]])


def learn(network, target, optimizer, buffer):
    """Take one step of n-step double Q-learning, and refresh the windows' priorities and states."""
    windows = buffer.sample_sequences(BATCH_SIZE, LENGTH, burn_in=BURN_IN)
    action, reward = windows.action[BURN_IN:], windows.reward[BURN_IN:]
    ends = windows.terminated[BURN_IN:], windows.truncated[BURN_IN:]
    valid = windows.valid[BURN_IN:]
    q, states = unroll(network, windows)
    with torch.no_grad():
        # Value rescaling: the networks predict h(Q), so undo h, add the rewards, and apply h again.
        target_q, _ = unroll(target, windows)
        next_values = losses.signed_parabolic(q_of_action(target_q[1:], Greedy(q[1:]).mode()))
        targets = returns.n_step_returns(
            reward, next_values, *ends, n=N_STEP, gamma=GAMMA, valid=valid
        )
    td_errors = losses.signed_hyperbolic(targets) - q_of_action(q[:-1], action)

    optimizer.zero_grad()
    losses.masked_mean(windows.weights * losses.l2_loss(td_errors), valid).backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()

    buffer.update_priorities(windows.ids, rlcore.replay.sequence_errors(td_errors, valid))
    # This writes from the first step after the burn-in on, and skips the padding.
    buffer.update_sequences(windows.ids, state=states[:-1])


def q_of_action(q, action):
    return q.gather(-1, action[..., None]).squeeze(-1)


def evaluate(network, seed):
    """Return the greedy policy's mean return over one episode in each of several environments."""
    envs, state = new_envs(EPISODES), torch.zeros(EPISODES, STATE_SIZE)
    (obs, _), totals, running = envs.reset(seed=seed), np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        q, state = network.step(obs, state)
        obs, rewards, terminated, truncated, _ = envs.step(Greedy(q).mode().numpy())
        totals += rewards * running
        running &= ~(terminated | truncated)
    return totals.mean()


def train(steps, seed, memory):
    """Return a network and its learning curve, once it solves the task or has had its `steps`."""
    torch.manual_seed(seed)
    envs, network, curve = new_envs(ENVS), QNetwork(memory), {}
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2e-3)
    buffer = rlcore.replay.PrioritizedReplayBuffer(
        100_000, num_envs=ENVS, autoreset="next_step", backend="torch", rng=seed
    )
    obs, _ = envs.reset(seed=seed)
    state, resetting = torch.zeros(ENVS, STATE_SIZE), np.zeros(ENVS, bool)
    with tqdm(range(ENVS, steps + ENVS, ENVS), unit="round") as progress:
        for step in progress:
            q, next_state = network.step(obs, state)
            action = EpsilonGreedy(q, max(0.05, 1 - step / EXPLORATION_STEPS)).sample()
            next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            buffer.add(obs, action, reward, next_obs, terminated, truncated, state=state)
            # The step after an episode's end only resets the environment. The buffer leaves it
            # out, and the new episode starts from a state of zeros.
            next_state[resetting] = 0
            obs, state, resetting = next_obs, next_state, terminated | truncated

            if step >= WARM_UP:
                learn(network, target, optimizer, buffer)
            if step % (TARGET_EVERY * ENVS) == 0:
                target.load_state_dict(network.state_dict())
            if step % EVALUATE_EVERY == 0 or step >= steps:
                curve[step] = evaluate(network, seed=step)
                progress.set_postfix(mean_return=curve[step])
                if curve[step] >= 495:  # above SOLVED, so that new episodes pass too
                    break
    return network, curve


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=50_000, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curves")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a small network gains nothing from more

    steps, curves = args.steps, {}
    for name, memory in {"with memory": True, "without memory": False}.items():
        network, curves[name] = train(steps, args.seed, memory)
        steps = max(curves[name])  # the second agent gets as many as the first took
        score = evaluate(network, seed=10**6)
        print(f"mean return {name}, over {EPISODES} new episodes after {steps} steps: {score:.1f}")
    if args.plot:
        save_curves(args.plot, curves, "R2D2 on CartPole without velocities", goal=SOLVED)


if __name__ == "__main__":
    main()
