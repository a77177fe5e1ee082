"""Token log-probabilities and entropies with their gradient, on Torch."""

import torch

import rlcore
from harness import extra_memory, faster, leaner, race

SHAPE = (4, 256, 32000)


def plain_entropy(logits):
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def rivals_over(logits):
    """Return, for each quantity, functions for its gradient: through rlcore, and by hand."""
    tokens = torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)
    rivals = {
        "token_log_probs": (
            lambda x: rlcore.losses.token_log_probs(x, tokens),
            lambda x: x.log_softmax(-1).gather(-1, tokens[..., None]),
        ),
        "token_entropy": (rlcore.losses.token_entropy, plain_entropy),
    }
    return {
        name: [lambda f=f: torch.autograd.grad(f(logits).sum(), logits) for f in functions]
        for name, functions in rivals.items()
    }


def main():
    for name, steps in rivals_over(torch.randn(SHAPE, requires_grad=True)).items():
        times, sizes = race(*steps), [extra_memory(step) for step in steps]
        faster(f"{name}, Torch", times[0], "by hand", times[1], 2)
        leaner(f"{name}, Torch", sizes[0], "by hand", sizes[1], 2)
