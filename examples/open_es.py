"""Evolution strategies (Salimans et al. 2017) on CartPole, in worker processes.

Every process holds its own copy of the state. A worker makes its members from that copy, and sends
back their fitness. Each process then applies the same update to its own copy. So no weights and no
noise ever travel, and the result is the same for any number of workers.
"""

import argparse
import multiprocessing
import os
import zlib

# Small networks gain nothing from more BLAS threads. NumPy reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium
import numpy as np
from curves import save_curves
from tqdm import tqdm

import rlcore

TASK, SOLVED, HIDDEN, EPISODES = "CartPole-v1", 475, 32, 20
ES = rlcore.evolution.OpenES(32, std=0.05, learning_rate=0.01)


def first_state(seed):
    rng = np.random.default_rng(seed)
    network = {
        "hidden": rng.normal(0, 4**-0.5, (4, HIDDEN)),
        "output": rng.normal(0, HIDDEN**-0.5, (HIDDEN, 2)),
    }
    return ES.init(network, rng)


def play(env, network, seed):
    """Return the total reward of one episode."""
    (obs, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        action = np.argmax(np.tanh(obs @ network["hidden"]) @ network["output"])
        obs, reward, terminated, truncated, _ = env.step(action)
        total, done = total + reward, terminated or truncated
    return total


def evaluate(network):
    """Return the mean total reward from starting states that training never uses."""
    env = gymnasium.make(TASK)
    return np.mean([play(env, network, seed=10**9 + i) for i in range(EPISODES)])


def work(connection, members, seed, generations):
    """In each generation, send the fitness of `members`, and receive the whole population's."""
    env, state = gymnasium.make(TASK), first_state(seed)
    for generation in range(generations):
        # All members of a generation get the same seed, so that their ranks are fair.
        connection.send([play(env, ES.member(state, i), seed=generation) for i in members])
        state = ES.tell(state, connection.recv())


def start_workers(count, *settings):
    """Start `count` processes that share the population, and return a connection to each."""
    context, connections = multiprocessing.get_context("spawn"), []
    for members in np.array_split(range(ES.population_size), count):
        parent_end, worker_end = context.Pipe()
        context.Process(target=work, args=(worker_end, members, *settings), daemon=True).start()
        connections.append(parent_end)
    return connections


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--generations", type=int, default=60)
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()

    state = first_state(args.seed)
    workers = start_workers(args.workers, args.seed, args.generations)
    curve = {0: evaluate(state.mean)}
    with tqdm(range(1, args.generations + 1), unit="generation") as progress:
        for generation in progress:
            fitness = np.concatenate([worker.recv() for worker in workers])
            for worker in workers:
                worker.send(fitness)
            state = ES.tell(state, fitness)
            curve[generation] = evaluate(state.mean)
            progress.set_postfix(mean=curve[generation], population=fitness.mean())

    score = curve[args.generations]
    checksum = zlib.crc32(b"".join(x.tobytes() for x in state.mean.values()))
    print(f"checksum of the weights after {state.generation} generations: {checksum:08x}")
    print(f"mean return over {EPISODES} new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        title = "The mean of OpenES on CartPole"
        save_curves(args.plot, {None: curve}, title, goal=SOLVED, unit="generations")


if __name__ == "__main__":
    main()
