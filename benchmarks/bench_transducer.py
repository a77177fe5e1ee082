"""RNN-T and TDT from logits, forward and backward."""

import concurrent.futures
import os
import warnings
from unittest import mock

import jax
import numpy as np
import torch
import torchaudio
from transformers.loss import loss_tdt

import rlcore
from harness import extra_memory, faster, megabytes, race, within
from rlcore_kernels.threads import thread_count

SHAPES = ((16, 150, 40, 28), (4, 1500, 300, 50), (8, 250, 60, 500), (8, 150, 20, 5000))
DURATIONS, SIGMA = (0, 1, 2, 3, 4), 0.05


def batch(n, t, length, v):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((n, t, length + 1, v), np.float32)
    labels = rng.integers(1, v, (n, length), np.int32)
    return logits, labels, np.full(n, t, np.int32), np.full(n, length, np.int32)


def on_numpy(*arrays, topology="rnnt"):
    options = {"topology": topology, "reduction": "sum", "from_logits": True}
    return lambda: rlcore.losses.rnnt_loss_and_grad(*arrays, **options)


def on_torch(loss, arrays):
    logits, *rest = map(torch.from_numpy, arrays)
    logits.requires_grad_()

    def step():
        loss(logits, *rest).backward()
        logits.grad = None

    return step


def on_jax(loss, arrays):
    step, arrays = jax.jit(jax.value_and_grad(loss)), jax.device_put(arrays)
    return lambda: jax.block_until_ready(step(*arrays))


def ours(*arrays):
    return rlcore.losses.rnnt_loss(*arrays, reduction="sum", from_logits=True)


def torchaudios(*arrays):
    return torchaudio.functional.rnnt_loss(*arrays, blank=0, reduction="sum")


def our_tdt(*arrays):
    return rlcore.losses.tdt_loss(*arrays, durations=DURATIONS, sigma=SIGMA, reduction="sum")


def transformers_tdt(logits, *rest):
    heads = logits.split([logits.shape[-1] - len(DURATIONS), len(DURATIONS)], dim=-1)
    return loss_tdt.tdt_loss(*heads, *rest, 0, list(DURATIONS), SIGMA, "sum")


def floor(logits):
    """One sum and one multiplication into a fresh array, on as many threads as the kernels use."""
    threads = thread_count()
    pool, parts = concurrent.futures.ThreadPoolExecutor(threads), np.array_split(logits, threads)

    def passes():
        list(pool.map(np.sum, parts))
        out = np.array_split(np.empty_like(logits), threads)
        list(pool.map(lambda x, y: np.multiply(x, 2, out=y), parts, out))

    return passes


def single_threaded(function):
    return mock.patch.dict(os.environ, RLCORE_NUM_THREADS="1")(function)


def against_torchaudio(shape):
    arrays, large = batch(*shape), shape[-1] >= 500
    steps = {
        "NumPy": on_numpy(*arrays),
        "Torch": on_torch(ours, arrays),
        "jitted JAX": on_jax(ours, arrays),
    }
    (peer,) = race(on_torch(torchaudios, arrays), rounds=3)
    *times, alone, least = race(
        *steps.values(), single_threaded(on_torch(ours, arrays)), floor(arrays[0])
    )
    for name, seconds in zip(steps, times, strict=True):
        faster(f"RNN-T, {shape}, {name}", seconds, "torchaudio", peer, 30 if large else 20)
    faster(f"RNN-T, {shape}, Torch, one thread", alone, "torchaudio", peer)
    if large:
        for (name, step), seconds in zip(steps.items(), times, strict=True):
            within(f"{shape}, {name}", seconds, "floor", least, 1.5)
            within(
                f"{shape}, {name}, extra memory",
                extra_memory(step),
                "logits",
                arrays[0].nbytes,
                1.1,
                megabytes,
            )


def tdt_batch(shape):
    """Return a batch whose last logits serve as durations, so that both losses can take it."""
    logits, labels, *lengths = batch(*shape[:3], shape[3] + len(DURATIONS))
    return logits, np.minimum(labels, shape[3] - 1), *lengths


def tdt_against_rnnt(shape):
    arrays, large = tdt_batch(shape), shape[-1] >= 500
    topology = rlcore.losses.TDT(DURATIONS, SIGMA)
    pairs = {
        "NumPy": (on_numpy(*arrays, topology=topology), on_numpy(*arrays)),
        "Torch": (on_torch(our_tdt, arrays), on_torch(ours, arrays)),
        "jitted JAX": (on_jax(our_tdt, arrays), on_jax(ours, arrays)),
    }
    for name, steps in pairs.items():
        work, (tdt, rnnt) = f"TDT, {shape}, {name}", race(*steps)
        within(work, tdt, "our RNN-T", rnnt, 1.5 if large else None)
        if large:
            memory = extra_memory(steps[0])
            within(f"{work}, extra memory", memory, "logits", arrays[0].nbytes, 1.1, megabytes)


def tdt_against_transformers(shape):
    arrays = tdt_batch(shape)
    (seconds,) = race(on_torch(our_tdt, arrays))
    (peer,) = race(on_torch(transformers_tdt, arrays), rounds=3)
    faster(f"TDT, {shape}, Torch", seconds, "transformers", peer, 20)


def against_warprnnt_numba():
    """Its CPU path is a Python loop, so only a corner of the smallest shape is bearable."""
    with warnings.catch_warnings(action="ignore"):
        from warprnnt_numba import RNNTLossNumba

    arrays = batch(*(shape := (2, 150, 40, 28)))
    peer = on_torch(RNNTLossNumba(blank=0, reduction="sum"), arrays)
    times = race(on_torch(ours, arrays), peer, rounds=3)
    faster(f"RNN-T, {shape}, Torch", times[0], "warprnnt_numba", times[1])


def main():
    for shape in SHAPES:
        against_torchaudio(shape)
    against_warprnnt_numba()
    for shape in SHAPES[0], *SHAPES[2:]:
        tdt_against_rnnt(shape)
        tdt_against_transformers(shape)

    logits, labels, frames, lengths = batch(*(shape := SHAPES[2]))
    shares = np.linspace(0.36, 1, len(frames))  # of both lengths, which leaves half of the cells
    short = [(shares * full).astype(np.int32) for full in (frames, lengths)]
    padding = 1 - (short[0] * (short[1] + 1)).sum() / np.prod(logits.shape[:3])
    makers = {
        "NumPy": on_numpy,
        "Torch": lambda *x: on_torch(ours, x),
        "jitted JAX": lambda *x: on_jax(ours, x),
    }
    for name, make in makers.items():
        padded, full = race(make(logits, labels, *short), make(logits, labels, frames, lengths))
        within(f"{shape}, {padding:.0%} padding, {name}", padded, "no padding", full, 0.75)

    step = on_numpy(*batch(*(shape := (1, 1500, 300, 50))))
    both, alone = race(step, single_threaded(step))
    within(f"{shape}, one long sample", both, "one thread", alone)
