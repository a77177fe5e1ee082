"""Double DQN with prioritized n-step replay on CartPole, on any backend.

    RLCORE_BACKEND=torch python examples/dqn_cartpole.py --plot curve.png

NumPy has no autodiff, so the network spells out its own backward pass.
"""

import argparse
import itertools
import math
import os

# Small networks gain nothing from more BLAS threads, and on a busy machine they lose much. NumPy
# and Torch read this when they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium
import numpy as np
from curves import save_curve
from tqdm import tqdm

import rlcore
from rlcore.distributions import EpsilonGreedy, Greedy

SOLVED, EPISODES = 475, 20
WARM_UP, EXPLORATION_STEPS, EVALUATE_EVERY = 1000, 8000, 2048
TRAIN_EVERY, UPDATES, BATCH_SIZE = 128, 64, 128


def new_network(rng, sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        weight = rlcore.random.uniform(rng, (inputs, outputs), -1.0, 1.0) / math.sqrt(inputs)
        layers.append({"weight": weight, "bias": rlcore.asarray([0.0] * outputs)})
    return layers


def forward(network, x):
    """Return the input of each layer, and then the Q values."""
    xp, values = rlcore.namespace(x), [x]
    for layer in network:
        x = x @ layer["weight"] + layer["bias"][..., None, :]
        values.append(x := x if layer is network[-1] else xp.maximum(x, xp.zeros_like(x)))
    return values


def backward(network, inputs, gradient):
    xp, gradients = rlcore.namespace(gradient), []
    for layer, x in zip(network[::-1], inputs[::-1], strict=True):
        gradients.insert(0, {"weight": x.T @ gradient, "bias": xp.sum(gradient, axis=0)})
        gradient = (gradient @ layer["weight"].T) * xp.astype(x > 0, x.dtype)
    return gradients


class Learner:
    """A Q-network, trained by Adam on the Huber loss of its TD errors."""

    def __init__(self, network, learning_rate=1e-3):
        self.network, self.learning_rate, self.steps = network, learning_rate, 0
        self.moments = [dict.fromkeys(layer, (0.0, 0.0)) for layer in network]

    def train(self, buffer, updates):
        """Take some steps towards targets from the network as it is now."""
        xp, target = rlcore.namespace(), self.network
        for _ in range(updates):
            batch = buffer.sample(BATCH_SIZE)
            *inputs, q = forward(self.network, batch.obs)
            values, selector = (forward(net, batch.next_obs)[-1] for net in (target, self.network))
            td_errors = rlcore.losses.double_q_learning(
                q, batch.action, batch.reward, batch.discount, values, selector
            )
            buffer.update_priorities(batch.ids, td_errors)
            slopes = -xp.clip(td_errors, -1.0, 1.0) * batch.weights / BATCH_SIZE
            taken = batch.action[:, None] == rlcore.asarray(range(q.shape[1]))
            self.adam(backward(self.network, inputs, xp.where(taken, slopes[:, None], 0.0)))

    def adam(self, gradients):
        self.steps += 1
        rate = self.learning_rate * math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        self.network = [dict(layer) for layer in self.network]
        for layer, moments, gradient in zip(self.network, self.moments, gradients, strict=True):
            for name, g in gradient.items():
                mean, square = moments[name]
                moments[name] = mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
                layer[name] = layer[name] - rate * mean / (square**0.5 + 1e-8)


def evaluate(network, task, seed):
    """Return the greedy policy's mean return over one episode in each of several environments."""
    envs = gymnasium.make_vec(task, EPISODES, vectorization_mode="sync")
    (obs, _), returns, running = envs.reset(seed=seed), np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        actions = Greedy(forward(network, rlcore.asarray(obs))[-1]).mode()
        obs, rewards, terminated, truncated, _ = envs.step(rlcore.to_numpy(actions))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80_000, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()
    print(f"rlcore runs on {rlcore.describe()}")

    env, rng = gymnasium.make("CartPole-v1"), rlcore.random.Generator(args.seed)
    learner = Learner(new_network(rng, (4, 128, 128, 2)))
    buffer = rlcore.replay.PrioritizedReplayBuffer(100_000, n_step=5, beta_steps=30_000, rng=rng)
    (obs, _), curve = env.reset(seed=args.seed), {}
    with tqdm(range(1, args.steps + 1), unit="step") as progress:
        for step in progress:
            q = forward(learner.network, rlcore.asarray(obs[None]))[-1]
            epsilon = max(0.05, 1 - step / EXPLORATION_STEPS)
            action = int(EpsilonGreedy(q[0, :], epsilon).sample(rng))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP and step % TRAIN_EVERY == 0:
                learner.train(buffer, UPDATES)
            if step % EVALUATE_EVERY == 0:
                curve[step] = evaluate(learner.network, "CartPole-v1", seed=step)
                progress.set_postfix(mean_return=curve[step])
                if curve[step] >= 495:  # a margin, so that new episodes reach the mark too
                    break

    score = evaluate(learner.network, "CartPole-v1", seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "Double DQN on CartPole", goal=SOLVED)


if __name__ == "__main__":
    main()
