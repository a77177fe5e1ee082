"""Hindsight, windows that are written back to, epochs and writers, on a million steps."""

import functools
import logging
import types

import gymnasium
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from harness import faster, race, within
from rlcore import replay

STEPS, BATCH = 10**6, 256
GOAL_SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}  # as in FetchPush
WINDOWS, LENGTH, STATE_SIZE = 16, 64, 32
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def ends_every(horizon, steps=STEPS):
    return np.arange(steps) % horizon == horizon - 1


def goal_reward(achieved, goal, _):
    """In NumPy, as an environment's own function is."""
    return (np.linalg.norm(np.asarray(achieved) - np.asarray(goal), axis=-1) < 0.05) - 1.0


@functools.cache
def goal_steps():
    seen = {key: normal(STEPS + 1, size) for key, size in GOAL_SIZES.items()}
    return {
        "obs": {key: x[:-1] for key, x in seen.items()},
        "action": normal(STEPS, 4),
        "reward": normal(STEPS),
        "next_obs": {key: x[1:] for key, x in seen.items()},
    }


def our_goal_buffer(horizon, backend):
    buffer = replay.ReplayBuffer(STEPS, backend=backend, rng=0)
    buffer.extend(**goal_steps(), terminated=False, truncated=ends_every(horizon))
    return buffer


def their_goal_buffer(horizon):
    """Its arrays are filled at once, as a million calls of its `add` would leave them."""

    def box(size):
        return gymnasium.spaces.Box(-np.inf, np.inf, (size,))

    space = gymnasium.spaces.Dict({key: box(size) for key, size in GOAL_SIZES.items()})
    env = types.SimpleNamespace(env_method=lambda _, *arguments, indices: [goal_reward(*arguments)])
    peer, steps = HerReplayBuffer(STEPS, space, box(4), env, device="cpu"), goal_steps()
    for key in GOAL_SIZES:
        peer.observations[key][:, 0] = steps["obs"][key]
        peer.next_observations[key][:, 0] = steps["next_obs"][key]
    peer.actions[:, 0], peer.rewards[:, 0] = steps["action"], steps["reward"]
    peer.dones[:, 0] = peer.timeouts[:, 0] = ends_every(horizon)
    peer.ep_start[:, 0], peer.ep_length[:] = np.arange(STEPS) // horizon * horizon, horizon
    peer.full = True
    return peer


def hindsight_by_hand(horizon):
    """This needs episodes of one length that never wrap round the ring."""
    steps, terminated = goal_steps(), np.zeros(STEPS, bool)

    def sample():
        rows = RNG.integers(STEPS, size=BATCH)
        obs, next_obs = ({k: x[rows] for k, x in steps[n].items()} for n in ("obs", "next_obs"))
        chosen = RNG.random(BATCH) < 0.8
        later = rows + RNG.integers(horizon - rows % horizon)
        goal = obs["desired_goal"]
        goal[chosen] = steps["next_obs"]["achieved_goal"][later[chosen]]
        next_obs["desired_goal"] = goal
        reward = goal_reward(next_obs["achieved_goal"], goal, {})
        reward = np.where(chosen, reward, steps["reward"][rows])
        return obs, steps["action"][rows], reward, next_obs, terminated[rows]

    return sample


def hindsight():
    settings = replay.Hindsight(goal_reward)
    short, long, on_numpy = (
        functools.partial(our_goal_buffer(*case).sample, BATCH, hindsight=settings)
        for case in ((50, "torch"), (1000, "torch"), (50, "numpy"))
    )
    peer = functools.partial(their_goal_buffer(50).sample, BATCH)
    times = race(short, peer, long, on_numpy, hindsight_by_hand(50), seconds=10)
    work = f"hindsight sample of {BATCH}"
    faster(f"{work}, Torch", times[0], "Stable-Baselines3", times[1], 10)
    within(f"{work} at a horizon of 1000, Torch", times[2], "horizon of 50", times[0], 1.1)
    faster(f"{work}, NumPy", times[3], "by hand", times[4])


@functools.cache
def plain_steps():
    seen = normal(STEPS + 1, 17)
    return {
        "obs": seen[:-1],
        "action": normal(STEPS, 6),
        "reward": normal(STEPS),
        "next_obs": seen[1:],
        "terminated": ends_every(500),
    }


def our_window_cycle(backend, copies=1, **options):
    buffer, stored = (
        replay.ReplayBuffer(STEPS * copies, backend=backend, rng=0),
        normal(STEPS, STATE_SIZE),
    )
    for _ in range(copies):
        buffer.extend(**plain_steps(), state=stored)
    new = normal(LENGTH, WINDOWS, STATE_SIZE)
    new = torch.from_numpy(new) if backend == "torch" else new

    def cycle():
        buffer.update_sequences(buffer.sample_sequences(WINDOWS, LENGTH, **options).ids, state=new)

    return cycle


def their_window_cycle(cache_values):
    """With `cache_values` it finds the episodes once, and must do so again after each `extend`."""
    sampler = SliceSampler(num_slices=WINDOWS, end_key="terminated", cache_values=cache_values)
    peer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(STEPS), sampler=sampler, batch_size=WINDOWS * LENGTH
    )
    arrays = {**plain_steps(), "state": normal(STEPS, STATE_SIZE)}
    peer.extend(TensorDict({name: torch.from_numpy(x) for name, x in arrays.items()}, [STEPS]))
    new, states = torch.from_numpy(normal(WINDOWS * LENGTH, STATE_SIZE)), peer[:]["state"]

    def cycle():
        states[peer.sample()["index"].view(-1)] = new

    return cycle


def windows_by_hand():
    """These run across episodes, and over the place where the ring is being written."""
    tables = [*plain_steps().values(), normal(STEPS, STATE_SIZE)]
    new = normal(LENGTH, WINDOWS, STATE_SIZE)

    def cycle():
        rows = RNG.integers(STEPS - LENGTH, size=WINDOWS) + np.arange(LENGTH)[:, None]
        windows = [table[rows] for table in tables]
        tables[-1][rows] = new
        return windows

    return cycle


def windows():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    work, ours = f"{WINDOWS} windows of {LENGTH} and their write", our_window_cycle("torch")
    times = race(ours, their_window_cycle(False), their_window_cycle(True), seconds=6)
    faster(f"{work}, Torch", times[0], "TorchRL", times[1], 3)
    faster(f"{work}, Torch", times[0], "TorchRL, cached", times[2])
    times = race(our_window_cycle("numpy", cross_episodes=True), windows_by_hand())
    faster(f"{work}, across episodes, NumPy", times[0], "by hand", times[1])
    times = race(our_window_cycle("torch", 10), ours)
    within("the same at ten times the capacity, Torch", times[0], "10**6 steps", times[1], 1.5)


def epochs():
    buffer, tables = replay.ReplayBuffer(STEPS, backend="numpy", rng=0), plain_steps().values()
    buffer.extend(**plain_steps())
    tables = [x.copy() for x in tables]

    def gather(size):
        order = RNG.permutation(STEPS)
        for start in range(0, STEPS, size):
            rows = order[start : start + size]
            yield [x.take(rows, 0) for x in tables]

    for size in (32, 256, 4096):
        times = race(
            lambda size=size: sum(1 for _ in buffer.epoch(size)),
            lambda size=size: sum(1 for _ in gather(size)),
            rounds=7,
        )
        work = f"an epoch in batches of {size}, NumPy"
        faster(work, times[0], "by hand, with take", times[1], 1 / 1.5)


def writers():
    step = {name: x[0] for name, x in plain_steps().items()} | {"reward": 1.0, "terminated": False}
    for horizon in (20, 1000):

        def episode(add, horizon=horizon):
            for _ in range(horizon - 1):
                add(**step)
            add(**step, truncated=True)

        shared, own = (replay.ReplayBuffer(STEPS, backend="numpy") for _ in range(2))
        adds = [functools.partial(episode, x.add) for x in (shared.writer(), own)]
        through_writer, plain = (seconds / horizon for seconds in race(*adds))
        within(f"add through a writer, in episodes of {horizon}", through_writer, "add", plain, 1.5)


def main():
    hindsight()
    goal_steps.cache_clear()
    windows()
    epochs()
    writers()
