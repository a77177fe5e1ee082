"""ERL's mutation of a population of 17-256-256-6 networks, against plain NumPy and a copy."""

import itertools

import jax
import numpy as np
import torch

import rlcore
from bench_distributions import jitted
from harness import extra_memory, faster, megabytes, race, within


def population(members):
    rng, tree = np.random.default_rng(0), {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise((17, 256, 256, 6))):
        tree[f"{i}.weight"] = rng.standard_normal((members, outputs, inputs), np.float32)
        tree[f"{i}.bias"] = rng.standard_normal((members, outputs), np.float32)
    return tree


def by_hand(tree, rng):
    """Mutate a tenth of the entries, on average, of three in four of the matrices."""
    child = {name: x.copy() if x.ndim == 3 else x for name, x in tree.items()}
    for x in (x for x in child.values() if x.ndim == 3):
        rows = x.reshape(len(x), -1)
        for member in np.flatnonzero(rng.random(len(x)) < 0.75):
            (chosen,) = (rng.random(rows.shape[1], np.float32) < 0.1).nonzero()
            w, kind = rows[member, chosen], rng.random(len(chosen), np.float32)
            z, strength = rng.standard_normal(len(w), np.float32), np.where(kind < 0.05, 10, 0.1)
            rows[member, chosen] = np.where(kind > 0.95, z, w + z * abs(w) * strength)
        x.clip(-1e6, 1e6, out=x)
    return child


def rivals(tree):
    mutation, key = rlcore.mutation.ERLMutation(), rlcore.random.key(0)
    tensors = jax.tree.map(torch.from_numpy, tree)
    return {
        "NumPy": lambda: mutation(tree, key),
        "Torch": lambda: mutation(tensors, key),
        "jitted JAX": jitted(lambda *arrays: mutation(*arrays), tree, key),
    }


def main():
    tree, large = population(64), population(640)
    small_steps, large_steps = rivals(tree), rivals(large)
    rng = np.random.default_rng(0)
    *times, copy, theirs = race(
        *small_steps.values(), lambda: jax.tree.map(np.copy, tree), lambda: by_hand(tree, rng)
    )
    *large_times, large_copy = race(*large_steps.values(), lambda: jax.tree.map(np.copy, large))
    size = sum(x.nbytes for x in large.values())
    for name, seconds, large_seconds in zip(small_steps, times, large_times, strict=True):
        faster(f"64 members, {name}", seconds, "by hand", theirs)
        within(f"64 members, {name}", seconds, "NumPy copy", copy, 4)
        within(f"640 members, {name}", large_seconds, "NumPy copy", large_copy, 4)
        within(
            f"640 members, {name}, extra memory",
            extra_memory(large_steps[name]),
            "result",
            size,
            1.1,
            megabytes,
        )
