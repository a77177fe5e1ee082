"""Ape-X on CartPole: two actors fill a sharded buffer on Ray, and a learner trains from it.

    python examples/apex.py --plot curve.png

The actors run on NumPy, and the learner on the backend that RLCORE_BACKEND names.
"""

import argparse
import itertools

import gymnasium
import ray
from curves import save_curve
from dqn_cartpole import EPISODES, SOLVED, Learner, evaluate, forward, new_network
from tqdm import tqdm

import rlcore
from rlcore.distributions import EpsilonGreedy

EPSILONS, ENVS, GAMMA = (0.4, 0.05), 4, 0.99
STEPS, UPDATES = 32, 64  # in one round: steps of each environment, and updates of the learner
EVALUATE_EVERY = 8  # rounds


@ray.remote(num_cpus=0.5)
class Actor:
    """Plays a few environments with an epsilon of its own."""

    def __init__(self, buffer, epsilon, seed):
        self.buffer, self.epsilon, self.rng = buffer, epsilon, rlcore.random.Generator(seed)
        self.envs = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
        self.obs, _ = self.envs.reset(seed=ENVS * seed)

    def play(self, network, steps):
        q = forward(network, self.obs)[-1]
        for _ in range(steps):
            action = EpsilonGreedy(q, self.epsilon).sample(self.rng)
            next_obs, reward, terminated, truncated, _ = self.envs.step(action)
            next_q, discount = forward(network, next_obs)[-1], GAMMA * ~terminated
            # As in Ape-X, a step arrives with a priority from the actor's own values.
            td_error = rlcore.losses.q_learning(q, action, reward, discount, next_q)
            step = self.obs, action, reward, next_obs, terminated, truncated
            self.buffer.add(*step, td_error=td_error)
            self.obs, q = next_obs, next_q
        self.buffer.flush()


def start_round(actors, network, steps):
    """Send the network to the actors, and start them playing without waiting for them."""
    on_host = [{name: rlcore.to_numpy(x) for name, x in layer.items()} for layer in network]
    return [actor.play.remote(on_host, steps) for actor in actors]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=40_000, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()

    rng = rlcore.random.Generator(args.seed)
    buffer = rlcore.distributed.PrioritizedReplayBuffer(
        100_000, n_step=5, gamma=GAMMA, num_envs=ENVS, autoreset="next_step", prefetch=4, rng=rng
    )
    seeds = itertools.count(len(EPSILONS) * args.seed)
    actors = [Actor.remote(buffer, epsilon, next(seeds)) for epsilon in EPSILONS]
    learner, curve = Learner(new_network(rng, (4, 128, 128, 2))), {}
    ray.get(start_round(actors, learner.network, 4 * STEPS))  # warm-up, worth four rounds
    with tqdm(range(1, args.updates // UPDATES + 1), unit="round") as progress:
        for round_number in progress:
            playing = start_round(actors, learner.network, STEPS)
            learner.train(buffer, UPDATES)
            ray.get(playing)  # so that the ratio of steps to updates is the same on any machine
            if round_number % EVALUATE_EVERY == 0:
                steps = (round_number + 4) * STEPS * ENVS * len(actors)
                curve[steps] = evaluate(learner.network, "CartPole-v1", seed=steps)
                progress.set_postfix(mean_return=curve[steps])
                if curve[steps] >= 495:  # above SOLVED, so that new episodes pass too
                    break
    buffer.close()

    score = evaluate(learner.network, "CartPole-v1", seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "Ape-X on CartPole", goal=SOLVED)


if __name__ == "__main__":
    main()
