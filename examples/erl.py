"""Evolutionary RL (Khadka and Tumer 2018) on Acrobot, on any backend.

A population of Q-networks acts and evolves. Its episodes fill a replay buffer, from which the DQN
example's learner trains, and in each generation the learner replaces the weakest member.
"""

import argparse
import functools
import os

# Small networks gain nothing from more BLAS threads, and on a busy machine they lose much. NumPy
# and Torch read this when they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium
import numpy as np
from curves import save_curve
from dqn_cartpole import EPISODES, Learner, evaluate, forward, new_network
from tqdm import tqdm

import rlcore
from rlcore import evolution, trees
from rlcore.distributions import EpsilonGreedy

TASK, SOLVED, SIZES, MEMBERS, UPDATES = "Acrobot-v1", -100, (6, 64, 64, 3), 10, 400


def play(population, envs, buffer, epsilon, rng):
    """Play and store one episode of each member. Return their returns, and the steps in all."""
    obs, _ = envs.reset(seed=int(rlcore.random.randint(rng, (), 0, 2**30)))
    observations, steps, finished = [obs], [], np.zeros(MEMBERS, bool)
    while not finished.all():
        q = forward(population, rlcore.asarray(obs[:, None, :]))[-1][:, 0, :]
        actions = rlcore.to_numpy(EpsilonGreedy(q, epsilon).sample(rng))
        obs, rewards, terminated, truncated, _ = envs.step(actions)
        observations.append(obs)
        steps.append((actions, rewards, terminated, terminated | truncated))
        finished |= terminated | truncated

    observations = np.stack(observations)
    actions, rewards, terminated, done = trees.stack(steps)
    lengths = done.argmax(axis=0) + 1  # environments restart, but only the first episode counts
    for i, n in enumerate(lengths):
        buffer.add_episode(
            observations[: n + 1, i],
            actions[:n, i],
            rewards[:n, i],
            terminated=terminated[n - 1, i],
        )
    return [rewards[:n, i].sum() for i, n in enumerate(lengths)], lengths.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--generations", type=int, default=100, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()
    print(f"rlcore runs on {rlcore.describe()}")

    rng, envs = (
        rlcore.random.Generator(args.seed),
        gymnasium.make_vec(TASK, MEMBERS, vectorization_mode="sync"),
    )
    population = evolution.stack(new_network(rng, SIZES) for _ in range(MEMBERS))
    learner = Learner(new_network(rng, SIZES))
    buffer = rlcore.replay.PrioritizedReplayBuffer(200_000, n_step=5, dedup=True, rng=rng)
    crossover = functools.partial(evolution.erl_crossover, unit_axis=-1, swap_prob=0.1)
    curve, steps = {}, 0
    with tqdm(range(args.generations), unit="generation") as progress:
        for _ in progress:
            fitness, new_steps = play(population, envs, buffer, 0.05, rng)
            champion = evolution.get_member(population, evolution.elite_select(fitness, 1)[0])
            steps += new_steps
            curve[steps] = evaluate(champion, TASK, seed=int(steps))
            progress.set_postfix(champion=curve[steps], population=np.mean(fitness))
            if curve[steps] >= SOLVED + 15:  # above SOLVED, so that new episodes pass too
                break
            learner.train(buffer, UPDATES)
            population = evolution.next_generation(
                population, fitness, rng, num_elites=2, crossover=crossover, actor=learner.network
            )

    score = evaluate(champion, TASK, seed=10**6)
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "The champion of each ERL generation on Acrobot", goal=SOLVED)


if __name__ == "__main__":
    main()
