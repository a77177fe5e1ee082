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


def compiled(function):
    """Return `function` under `jit` on JAX, which is slow without it, and unchanged elsewhere."""
    if rlcore.namespace().__name__ != "jax.numpy":
        return function
    import jax

    return jax.jit(function)


def new_network(rng, sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        weight = rlcore.random.uniform(rng, (inputs, outputs), -1.0, 1.0) / math.sqrt(inputs)
        layers.append({"weight": weight, "bias": rlcore.asarray([0.0] * outputs)})
    return layers


@compiled
def forward(network, x):
    """Return the input of each layer, and then the Q values."""
    activations = [x]
    for layer in network:
        x = x @ layer["weight"] + layer["bias"][..., None, :]
        activations.append(x := x if layer is network[-1] else x.clip(0))  # ReLU
    return activations


def backward(network, inputs, gradient):
    """Return the gradients of all weights and biases, in order, as one vector."""
    xp, parts = rlcore.namespace(gradient), []
    for layer, x in zip(network[::-1], inputs[::-1], strict=True):
        parts = [(x.T @ gradient).ravel(), gradient.sum(0), *parts]
        if layer is not network[0]:
            gradient = (gradient @ layer["weight"].T) * xp.astype(x > 0, x.dtype)
    return xp.concat(parts)


def adam(network, moments, gradient, step_size):
    """Return the new network, and the new means of the gradient and of its square."""
    mean = 0.9 * moments[0] + 0.1 * gradient
    square = 0.999 * moments[1] + 0.001 * gradient * gradient
    change = step_size * mean / (rlcore.namespace(square).sqrt(square) + 1e-8)
    layers, end = [{} for _ in network], 0
    for old, new in zip(network, layers, strict=True):
        for name in ("weight", "bias"):
            start, end = end, end + math.prod(old[name].shape)
            new[name] = old[name] - change[start:end].reshape(old[name].shape)
    return layers, (mean, square)


@compiled
def update(network, moments, target, batch, step_size):
    """Take one step on the Huber loss of the TD errors, and return the TD errors too."""
    *inputs, q = forward(network, batch.obs)
    target_next_q, online_next_q = (forward(net, batch.next_obs)[-1] for net in (target, network))
    td_errors = rlcore.losses.double_q_learning(
        q, batch.action, batch.reward, batch.discount, target_next_q, online_next_q
    )
    # The gradient of the mean weighted Huber loss with respect to the Q value of the action taken.
    d_loss_d_q = td_errors.clip(-1, 1) * batch.weights / -BATCH_SIZE
    taken = batch.action[:, None] == rlcore.asarray(range(q.shape[1]))
    gradient = backward(network, inputs, taken * d_loss_d_q[:, None])
    return *adam(network, moments, gradient, step_size), td_errors


@compiled
def explore(network, obs, epsilon, key):
    q = forward(network, rlcore.asarray(obs[None]))[-1]
    return EpsilonGreedy(q[0], epsilon).sample(key)


class Learner:
    """A Q-network, and the state of its optimiser."""

    def __init__(self, network, learning_rate=1e-3):
        self.network, self.learning_rate, self.steps = network, learning_rate, 0
        self.moments = 0.0, 0.0

    def train(self, buffer, updates):
        """Make `updates` updates, with the network as it is now as the target network."""
        target = self.network
        for _ in range(updates):
            self.steps += 1
            # This folds Adam's bias correction into the learning rate.
            step_size = (
                self.learning_rate * math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
            )
            batch = buffer.sample(BATCH_SIZE)
            self.network, self.moments, td_errors = update(
                self.network, self.moments, target, batch, step_size
            )
            buffer.update_priorities(batch.ids, td_errors)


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
            epsilon = max(0.05, 1 - step / EXPLORATION_STEPS)
            action = int(explore(learner.network, obs, epsilon, rng.key()))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP and step % TRAIN_EVERY == 0:
                learner.train(buffer, UPDATES)
            if step % EVALUATE_EVERY == 0:
                curve[step] = evaluate(learner.network, "CartPole-v1", seed=step)
                progress.set_postfix(mean_return=curve[step])
                if curve[step] >= 495:  # above SOLVED, so that new episodes pass too
                    break

    score = evaluate(learner.network, "CartPole-v1", seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "Double DQN on CartPole", goal=SOLVED)


if __name__ == "__main__":
    main()
