"""Stacking, indexing and shuffling a rollout, beside the lines that a user would write."""

import numpy as np
import torch

from harness import faster, race, use_one_thread
from rlcore import random, trees

STEPS, ENVS, BATCH = 128, 64, 256
SHAPES = {"obs": (17,), "action": (6,), "log_prob": (), "advantage": (), "target": ()}


def rivals(xp, shuffled):
    steps = [{k: xp.ones((ENVS, *shape)) for k, shape in SHAPES.items()} for _ in range(STEPS)]
    rollout, rng = trees.stack(steps), random.Generator(0)
    flat = {k: x.reshape(STEPS * ENVS, *x.shape[2:]) for k, x in rollout.items()}
    rows = shuffled(STEPS * ENVS)[:BATCH]

    def epoch():
        batches = trees.minibatches(rollout, BATCH, rng, axes=2)
        return [trees.take(batches, i) for i in range(STEPS * ENVS // BATCH)]

    def epoch_by_hand():
        order = shuffled(STEPS * ENVS).reshape(-1, BATCH)
        return [{k: x[rows] for k, x in flat.items()} for rows in order]

    return {
        f"stack {STEPS} steps": (
            lambda: trees.stack(steps),
            lambda: {k: xp.stack([step[k] for step in steps]) for k in SHAPES},
        ),
        f"take {BATCH} rows": (
            lambda: trees.take(flat, rows),
            lambda: {k: x[rows] for k, x in flat.items()},
        ),
        f"an epoch in minibatches of {BATCH}": (epoch, epoch_by_hand),
    }


def main():
    use_one_thread()
    libraries = (
        ("NumPy", np, np.random.default_rng(0).permutation),
        ("Torch", torch, torch.randperm),
    )
    for name, xp, shuffled in libraries:
        for work, pair in rivals(xp, shuffled).items():
            ours, theirs = race(*pair)
            faster(f"{work}, {name}", ours, "by hand", theirs, 1)
    key = random.key(0)
    ours, theirs = race(lambda: random.permutation(key, 10**6), lambda: torch.randperm(10**6))
    faster("a permutation of a million, NumPy", ours, "torch.randperm", theirs)
