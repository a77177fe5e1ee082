"""From hidden states to a policy gradient, at the size of SmolLM2-135M's output layer."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

from harness import faster, leaner, megabytes, peak_memory, race, report, within
from rlcore import losses

SEQUENCES, LENGTH, WIDTH, VOCABULARY, TOP_K = 8, 256, 576, 49_152, 50
SPARE_BYTES = 64e6
RNG = np.random.default_rng(0)


def make_batch(sequences=SEQUENCES):
    """Return hidden states, the weight, tokens and advantages."""
    return (
        RNG.standard_normal((sequences, LENGTH, WIDTH), np.float32),
        RNG.standard_normal((VOCABULARY, WIDTH), np.float32) / 10,
        RNG.integers(VOCABULARY, size=(sequences, LENGTH)),
        RNG.standard_normal(sequences, np.float32),
    )


def torch_step(score, batch):
    """Return a function that runs `score` forward and backward."""
    hidden, weight, tokens, advantages = map(torch.as_tensor, batch)
    variables = hidden.requires_grad_(), weight.requires_grad_()
    return lambda: torch.autograd.grad(
        -(score(hidden, weight, tokens) * advantages[:, None]).mean(), variables
    )


def jax_step(score, batch):
    def loss(hidden, weight, tokens, advantages):
        return -(score(hidden, weight, tokens) * advantages[:, None]).mean()

    gradient, arrays = jax.jit(jax.grad(loss, (0, 1))), tuple(map(jnp.asarray, batch))
    return lambda: jax.block_until_ready(gradient(*arrays))


def plain_torch(hidden, weight, tokens):
    return (hidden @ weight.T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def plain_jax(hidden, weight, tokens):
    log_probs = jax.nn.log_softmax(hidden @ weight.T)
    return jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]


def ours(**options):
    return lambda *arrays: losses.linear_token_log_probs(*arrays, **options)


def check_same(*steps):
    for a, b in zip(*(step() for step in steps), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * float(abs(b).max()))


def memory(step):
    step()
    ctypes.CDLL(None).malloc_trim(0)  # or the heap would hide the tiles that it has kept
    return peak_memory(step)


def against_plain_code(name, step_of, plain):
    batch, first_halves = make_batch(), np.tile(np.arange(LENGTH) < LENGTH // 2, (SEQUENCES, 1))
    steps = [step_of(score, batch) for score in (ours(), plain, ours(valid=first_halves))]
    check_same(*steps[:2])
    whole, by_hand, half = race(*steps, rounds=5)
    faster(f"log-probs, {name}", whole, "by hand", by_hand, 1 / 1.4)
    within(f"{name}, half not valid", half, "all valid", whole, 0.6 if name == "Torch" else None)
    sizes = memory(steps[0]), memory(steps[1])
    leaner(f"log-probs, {name}", sizes[0], "by hand", sizes[1])
    for sequences in (SEQUENCES, 4 * SEQUENCES):
        batch = make_batch(sequences)
        gradients, used = batch[0].nbytes + batch[1].nbytes, memory(step_of(ours(), batch))
        report(
            f"{name}, {sequences * LENGTH:,} tokens, extra memory",
            megabytes(used),
            "the gradients",
            megabytes(gradients),
            "+" + megabytes(used - gradients),
            f"limit +{megabytes(SPARE_BYTES)}",
            used - gradients <= SPARE_BYTES,
        )


def against_liger():
    """Both sides compute the whole GRPO loss, as Liger offers nothing less."""
    hidden, weight, tokens, advantages = map(torch.as_tensor, make_batch())
    variables, valid = (hidden.requires_grad_(), weight.requires_grad_()), tokens >= 0
    liger = LigerFusedLinearGRPOLoss(0.0, compiled=False, use_ref_model=False, loss_type="bnpo")

    def with_rlcore():
        log_probs = losses.linear_token_log_probs(hidden, weight, tokens, valid=valid)
        loss = losses.grpo_loss(log_probs, log_probs, advantages, valid, normalize="token")
        return torch.autograd.grad(loss, variables)

    def with_liger():
        loss, _ = liger(hidden, weight, tokens, valid.float(), advantages)
        return torch.autograd.grad(loss, variables)

    check_same(with_rlcore, with_liger)
    times = race(with_rlcore, with_liger, rounds=7)
    faster("log-probs and the GRPO loss, Torch", times[0], "Liger, eager", times[1], 1)


def against_a_plain_gather():
    batch = make_batch()
    support = torch.as_tensor(batch[2][..., None] + 97 * np.arange(TOP_K)) % VOCABULARY

    def by_hand(hidden, weight, tokens):
        rows = torch.nn.functional.embedding(support, weight)
        return (rows @ hidden[..., None])[..., 0].log_softmax(-1)[..., 0]

    steps = torch_step(ours(support=support), batch), torch_step(by_hand, batch)
    check_same(*steps)
    times = race(*steps, rounds=7)
    faster(f"log-probs over a support of {TOP_K}, Torch", times[0], "by hand", times[1], 1)


def main():
    against_plain_code("Torch", torch_step, plain_torch)
    against_liger()
    against_a_plain_gather()
    against_plain_code("jitted JAX", jax_step, plain_jax)
