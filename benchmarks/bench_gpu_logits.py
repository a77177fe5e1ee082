"""Transducer losses and token log-probabilities on a GPU. The targets are for an H100."""

import cupy
import jax
import torch
import torchaudio

import on_gpu
import rlcore
from bench_tokens import rivals_over
from harness import faster, within

# Each shape's limit against three passes, which is also TDT's against RNN-T, and its target against
# torchaudio.
SHAPES = {(32, 440, 100, 500): (1.5, 3), (32, 150, 20, 5000): (1.5, 3), (16, 1500, 300, 50): (0, 2)}
DURATIONS = 0, 1, 2, 3, 4
TOKENS = (4, 1024, 151936)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def three_passes(logits):
    """Return a copy of the logits, whose time times 1.5 is that of two reads and a write."""
    spare = torch.empty_like(logits)
    return lambda: spare.copy_(logits.detach())


def batch_of(shape, dtype, duration_logits=0):
    (batch, frames, length, classes), place = shape, {"device": on_gpu.DEVICE}
    outputs = classes + duration_logits
    return (
        torch.randn(batch, frames, length + 1, outputs, dtype=DTYPES[dtype], **place),
        torch.randint(1, classes, (batch, length), dtype=torch.int32, **place),
        *(torch.full((batch,), size, dtype=torch.int32, **place) for size in (frames, length)),
    )


def transducer(shape, dtype, limit, target):
    logits, *rest = batch_of(shape, dtype)
    options, variable = {"reduction": "sum", "blank": 0}, logits.detach().requires_grad_()

    def ours(*arrays):
        return rlcore.losses.rnnt_loss(*arrays, from_logits=True, **options)

    def theirs():
        # It has no bfloat16, so its users cast.
        loss = torchaudio.functional.rnnt_loss(variable.float(), *rest, **options)
        return torch.autograd.grad(loss, variable)

    on_jax = [jax.numpy.from_dlpack(x) for x in (logits, *rest)]
    jitted = jax.jit(jax.value_and_grad(ours))
    steps = {
        "Torch": lambda: torch.autograd.grad(ours(variable, *rest), variable),
        "jitted JAX": lambda: jax.block_until_ready(jitted(*on_jax)),
    }
    if dtype == "float32":
        on_cupy = [cupy.from_dlpack(x) for x in (logits, *rest)]
        steps["CuPy"] = lambda: rlcore.losses.rnnt_loss_and_grad(
            *on_cupy, from_logits=True, **options
        )
    *times, peer, copy = on_gpu.race(*steps.values(), theirs, three_passes(logits))
    for name, seconds in zip(steps, times, strict=True):
        faster(f"{shape}, {dtype}, {name}", seconds, "torchaudio", peer, target)
        within(f"{shape}, {dtype}, {name}", seconds, "three passes", 1.5 * copy, limit)


def tdt(shape, dtype, limit):
    logits, *rest = batch_of(shape, dtype, len(DURATIONS))
    logits.requires_grad_()

    def step(loss, **options):
        return lambda: torch.autograd.grad(loss(logits, *rest, reduction="sum", **options), logits)

    ours, rnnt = on_gpu.race(
        step(rlcore.losses.tdt_loss, durations=DURATIONS, sigma=0.05),
        step(rlcore.losses.rnnt_loss, from_logits=True),
    )
    within(f"TDT, {shape}, {dtype}, Torch", ours, "our RNN-T", rnnt, limit)


def tokens(dtype):
    logits = torch.randn(TOKENS, dtype=DTYPES[dtype], device=on_gpu.DEVICE, requires_grad=True)
    for name, steps in rivals_over(logits).items():
        ours, theirs, copy = on_gpu.race(*steps, three_passes(logits))
        faster(f"{name}, {TOKENS}, {dtype}", ours, "log_softmax", theirs, 1)
        within(f"{name}, {TOKENS}, {dtype}", ours, "three passes", 1.5 * copy, 1.5)


def main():
    print(torch.cuda.get_device_name())
    for dtype in DTYPES:
        for shape, targets in SHAPES.items():
            transducer(shape, dtype, *targets)
            on_gpu.free_memory()
            tdt(shape, dtype, targets[0])
            on_gpu.free_memory()
        tokens(dtype)
        on_gpu.free_memory()
