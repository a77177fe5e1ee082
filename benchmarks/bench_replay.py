"""Prioritized replay. A cycle is one sample and one priority update."""

import functools
import logging
import warnings

import cpprb
import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

import by_hand
import rlcore
from harness import faster, megabytes, race, within

CAPACITY, SCAN_LENGTH = 1 << 20, 100
TARGETS = {32: (2, 2), 256: (5, 3), 4096: (3, 3)}  # against the eager peers, and against flashbax
RNG = np.random.default_rng(0)


@functools.cache
def steps():
    def normal(*shape):
        return RNG.standard_normal((CAPACITY, *shape), np.float32)

    ends = RNG.random(CAPACITY) < 0.01
    return {
        "obs": normal(17),
        "action": normal(6),
        "reward": normal(),
        "next_obs": normal(17),
        "terminated": ends,
    }


def errors(count):
    return RNG.random(count, np.float32) + 0.01


def our_buffer(backend, copies=1):
    buffer = rlcore.replay.PrioritizedReplayBuffer(CAPACITY * copies, backend=backend, rng=0)
    for _ in range(copies):
        buffer.extend(**steps(), td_error=errors(CAPACITY))
    return buffer


def our_cycle(buffer, td_errors):
    return lambda: buffer.update_priorities(buffer.sample(len(td_errors)).ids, td_errors)


def one_step():
    """Its `next_obs` equals its `obs`, so that repeating it gives an episode."""
    step = {name: x[0] for name, x in steps().items()}
    return {**step, "next_obs": step["obs"].copy(), "reward": 1.0, "terminated": False}


def adds(plain, peer):
    step, make = one_step(), functools.partial(rlcore.replay.PrioritizedReplayBuffer, CAPACITY)
    for work, ours, our_extra, their_extra, target in (
        ("one add", plain, {}, {}, 3),
        ("one add with td_error", plain, {"td_error": 0.5}, {"priorities": 0.5}, 2),
        ("one add with dedup", make(dedup=True), {}, {}, 2),
        ("one add with same-step autoreset", make(autoreset="same_step"), {}, {}, 2),
    ):
        times = race(
            functools.partial(ours.add, **step, **our_extra),
            functools.partial(peer.add, **step, **their_extra),
        )
        faster(f"{work}, NumPy", times[0], "cpprb", times[1], target)


def beside_a_ring(count=256):
    """`by_hand.Ring` gathers by indexing. NumPy's `take` is less known, and faster."""
    step, ours = one_step(), rlcore.replay.ReplayBuffer(CAPACITY, backend="torch", rng=0)
    ours.extend(**steps())
    ring = by_hand.Ring(CAPACITY, step)
    for table, x in zip(ring.tables, steps().values(), strict=True):
        table[:] = x
    ring.added, batch = CAPACITY, ours.sample(count)
    for name, table in zip(step, ring.tables, strict=True):
        np.testing.assert_array_equal(getattr(batch, name), table[batch.ids])

    def with_take():
        ring.add(*step.values())
        rows = RNG.integers(CAPACITY, size=count)
        return [torch.from_numpy(table.take(rows, 0)) for table in ring.tables]

    times = race(
        lambda: (ours.add(**step), ours.sample(count)),
        lambda: (ring.add(*step.values()), ring.sample(count)),
        with_take,
    )
    work = f"one add and a uniform sample of {count}, Torch"
    faster(work, times[0], "by hand", times[1], 1)
    faster(work, times[0], "by hand, with take", times[2])


def on_numpy():
    layout = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in steps().items()}
    ours, peer = our_buffer("numpy"), cpprb.PrioritizedReplayBuffer(CAPACITY, layout, alpha=0.6)
    peer.add(**steps(), priorities=errors(CAPACITY))
    for count, (target, _) in TARGETS.items():
        td_errors = errors(count)

        def theirs(count=count, td_errors=td_errors):
            peer.update_priorities(peer.sample(count, beta=0.4)["indexes"], td_errors)

        def gather(count=count):
            rows = RNG.integers(CAPACITY, size=count)
            return [x.take(rows, 0) for x in steps().values()]

        times = race(our_cycle(ours, td_errors), theirs, gather)
        faster(f"cycle of {count}, NumPy", times[0], "cpprb", times[1], target)
        within(f"cycle of {count}, NumPy", times[0], "bare gather", times[2])

    step = one_step()
    for count, target in ((32, 2), (256, 4)):
        cycle = our_cycle(ours, td_errors := errors(count))
        times = race(
            lambda cycle=cycle: (ours.add(**step), cycle()),
            lambda count=count, x=td_errors: (peer.add(**step), theirs(count, x)),
        )
        faster(f"one add and a cycle of {count}, NumPy", times[0], "cpprb", times[1], target)
    adds(ours, peer)

    large, small = race(
        our_cycle(our_buffer("numpy", 10), td_errors), our_cycle(our_buffer("numpy"), td_errors)
    )
    within("cycle of 256 at ten times the capacity, NumPy", large, "2**20 steps", small, 2)


def on_torch():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    storage = LazyTensorStorage(CAPACITY)
    ours, peer = (
        our_buffer("torch"),
        TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage),
    )
    tensors = {
        name: torch.from_numpy(x) for name, x in {**steps(), "td_error": errors(CAPACITY)}.items()
    }
    peer.extend(TensorDict(tensors, [CAPACITY]))
    for count, (target, _) in TARGETS.items():
        td_errors = torch.from_numpy(errors(count))

        def theirs(count=count, td_errors=td_errors):
            peer.update_priority(peer.sample(count)["index"], td_errors)

        times = race(our_cycle(ours, td_errors), theirs)
        faster(f"cycle of {count}, Torch", times[0], "TorchRL", times[1], target)


def scanned(cycle, state):
    """Return a function that runs many cycles on a donated state.

    The loop carries each batch, so that XLA must gather all of it.
    """

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, keys):
        batch = jax.tree.map(jnp.zeros_like, jax.eval_shape(cycle, state, keys[0])[1])
        return jax.lax.scan(lambda carry, key: (cycle(carry[0], key), None), (state, batch), keys)[
            0
        ]

    keys = jax.random.split(jax.random.key(0), SCAN_LENGTH)

    def call():
        nonlocal state
        state, _ = jax.block_until_ready(run(state, keys))

    return call


def in_scan(count):
    """The errors depend on the weights: otherwise XLA would copy flashbax's tree in every cycle."""
    arrays, td_errors = jax.device_put(steps()), errors(count)
    first = {name: x[0] for name, x in arrays.items()}
    ours = rlcore.replay.pure.make(CAPACITY, prioritized=True)
    with warnings.catch_warnings(action="ignore"):
        peer = flashbax.make_prioritised_item_buffer(
            CAPACITY, 1, count, add_batches=True, priority_exponent=0.6, device="cpu"
        )

    def our_step(state, key):
        batch = ours.sample(state, key, count)
        return ours.update_priorities(state, batch.ids, td_errors * batch.weights), batch

    def peer_step(state, key):
        batch = peer.sample(state, key)
        weights = (batch.probabilities.min() / batch.probabilities) ** 0.4
        return peer.set_priorities(state, batch.indices, td_errors * weights), batch

    times = race(
        scanned(our_step, ours.extend(ours.init(first), **arrays)),
        scanned(peer_step, jax.jit(peer.add)(peer.init(first), arrays)),
    )
    ours, theirs = (seconds / SCAN_LENGTH for seconds in times)
    faster(f"cycle of {count}, in lax.scan", ours, "flashbax", theirs, TARGETS[count][1])


def atari(capacity=1 << 17):
    """The peer stores stacks with its own compression, which leaves out the overlapping frames."""
    frames = RNG.integers(256, size=(1028, 84, 84), dtype=np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    ours = rlcore.replay.PrioritizedReplayBuffer(capacity, frame_stack=4, backend="numpy", rng=0)
    layout = {
        "obs": {"shape": (84, 84, 4), "dtype": np.uint8},
        "action": {},
        "reward": {},
        "terminated": {},
    }
    peer = cpprb.PrioritizedReplayBuffer(capacity, layout, next_of="obs", stack_compress="obs")
    zeros, last = np.zeros(1024, np.float32), np.moveaxis(stacks, 1, -1)
    for _ in range(capacity // 1024):
        ours.add_episode(stacks, zeros, zeros, terminated=True)
        peer.add(obs=last[:-1], next_obs=last[1:], action=zeros, reward=zeros, terminated=zeros)
        peer.on_episode_end()
    td_errors, pool = errors(32), np.resize(frames, (capacity, 84, 84))
    times = race(
        our_cycle(ours, td_errors),
        lambda: peer.update_priorities(peer.sample(32)["indexes"], td_errors),
        lambda: pool.take(RNG.integers(capacity - 5, size=(32, 1)) + np.r_[0:4, 1:5], 0),
    )
    faster("cycle of 32 stacks of 4x84x84, NumPy", times[0], "cpprb", times[1])
    within("cycle of 32 stacks of 4x84x84, NumPy", times[0], "bare gather", times[2])
    stored = sum(x.nbytes for x in jax.tree.leaves(ours._store.state)) / capacity * 1e6
    within("a million such frames", stored, "budget", 7.5e9, 1, megabytes)


def main():
    on_numpy()
    beside_a_ring()
    on_torch()
    for count in TARGETS:
        in_scan(count)
    atari()
