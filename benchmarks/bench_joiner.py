"""One training step of a tanh and linear joiner: plain, tiled and pruned."""

import concurrent.futures
import multiprocessing

import jax
import numpy as np
import torch

import rlcore
from harness import faster, leaner, megabytes, peak_memory, race, within
from rlcore import losses

N, T, L, H, V, BAND = 8, 400, 100, 256, 500, 5


def join(weights, a, b):
    return rlcore.namespace(a).tanh(a + b) @ weights[0] + weights[1]


def plain(encoded, predicted, weights, *targets):
    logits = join(weights, encoded[:, :, None], predicted[:, None])
    return losses.rnnt_loss(logits, *targets, reduction="sum", from_logits=True)


def tiled(encoded, predicted, weights, *targets):
    return losses.tiled_transducer_loss(
        lambda a, b: join(weights, a, b), encoded, predicted, *targets, reduction="sum"
    )


def pruned(encoded, predicted, weights, *targets):
    sides = encoded @ weights[2], predicted @ weights[3]
    simple, occupancy = losses.simple_transducer_loss(
        *sides, *targets, reduction="sum", lm_only_scale=0.25
    )
    band = losses.transducer_band(occupancy, *targets[1:], BAND)
    logits = join(weights, *losses.gather_band(encoded, predicted, band))
    return 0.5 * simple + losses.pruned_transducer_loss(logits, band, *targets, reduction="sum")


def step(library, loss, batch=N, frames=T):
    rng = np.random.default_rng(0)
    shapes = (batch, frames, H), (batch, L + 1, H), (H, V), (V,), (H, V), (H, V)
    arrays = [rng.standard_normal(s, np.float32) / (1 if len(s) == 3 else H**0.5) for s in shapes]
    targets = rng.integers(1, V, (batch, L)), np.full(batch, frames), np.full(batch, L)
    if library == "Torch":
        arrays, targets = (
            [torch.tensor(x, requires_grad=True) for x in arrays],
            map(torch.tensor, targets),
        )
        arguments = *arrays[:2], arrays[2:], *targets
        return lambda: torch.autograd.grad(loss(*arguments), arrays, allow_unused=True)
    arguments = jax.device_put((*arrays[:2], arrays[2:], *targets))
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def first_step_memory(library, loss, frames):
    step(library, loss, 2, 80)()  # loads the kernels, and leaves little behind in the heap
    return peak_memory(step(library, loss, frames=frames))


def memory(library, loss, frames=T):
    """Measure in a new process, since a heap that is already large would hide small tiles."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_step_memory, library, loss, frames).result()


def main():
    for library in ("Torch", "jitted JAX"):
        times = race(*(step(library, loss) for loss in (plain, tiled, pruned)), rounds=7)
        faster(f"tiled, {library}", times[1], "the whole joiner", times[0], 1 / 1.5)
        faster(f"pruned, {library}", times[2], "the whole joiner", times[0], 6)
        sizes = [memory(library, loss) for loss in (plain, tiled, pruned)]
        leaner(f"tiled, {library}", sizes[1], "the whole joiner", sizes[0], 8)
        leaner(f"pruned, {library}", sizes[2], "the whole joiner", sizes[0], 8)
        growth, lattice = memory(library, tiled, 4 * T) - sizes[1], 4 * N * 3 * T * (L + 1)
        work = f"tiled, {library}, more memory at {4 * T} frames"
        within(work, growth, "one (N, T, U) array", lattice, show=megabytes)
