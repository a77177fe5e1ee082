"""From hidden states to a policy gradient on a GPU, at the size of Qwen3-1.7B's output layer."""

import jax
import torch

import on_gpu
from harness import within
from rlcore import losses

TOKENS, WIDTH, VOCABULARY = 8192, 2048, 151_936


def plain(hidden, weight, tokens):
    return (hidden @ weight.T).float().log_softmax(-1).gather(-1, tokens[:, None])


def compare(dtype):
    place = {"dtype": dtype, "device": on_gpu.DEVICE}
    hidden, weight = (
        torch.randn(TOKENS, WIDTH, **place),
        torch.randn(VOCABULARY, WIDTH, **place) / 30,
    )
    tokens = torch.randint(VOCABULARY, (TOKENS,), device=on_gpu.DEVICE)
    on_jax = [jax.numpy.from_dlpack(x) for x in (hidden, weight, tokens.int())]
    variables = hidden.requires_grad_(), weight.requires_grad_()
    jitted = jax.jit(jax.grad(lambda *x: losses.linear_token_log_probs(*x).sum(), (0, 1)))

    def step(score):
        return lambda: torch.autograd.grad(score(*variables, tokens).sum(), variables)

    *times, by_hand = on_gpu.race(
        step(losses.linear_token_log_probs),
        lambda: jax.block_until_ready(jitted(*on_jax)),
        step(plain),
    )
    for name, seconds in zip(("Torch", "jitted JAX"), times, strict=True):
        within(f"{TOKENS:,} tokens, {dtype}, {name}", seconds, "log_softmax, Torch", by_hand, 1.4)


def main():
    for dtype in (torch.float32, torch.bfloat16):
        compare(dtype)
        on_gpu.free_memory()
