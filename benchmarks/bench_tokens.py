"""Token log-probabilities and entropies with their gradient, on Torch."""

import torch

import rlcore
from harness import extra_memory, faster, megabytes, race, within

SHAPE = (4, 256, 32000)


def plain_entropy(logits):
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def main():
    logits = torch.randn(SHAPE, requires_grad=True)
    tokens = torch.randint(SHAPE[-1], SHAPE[:-1])
    rivals = {
        "log-probs": (
            lambda x: rlcore.losses.token_log_probs(x, tokens),
            lambda x: x.log_softmax(-1).gather(-1, tokens[..., None]),
        ),
        "entropy": (rlcore.losses.token_entropy, plain_entropy),
    }
    for name, functions in rivals.items():
        steps = [lambda f=f: torch.autograd.grad(f(logits).sum(), logits) for f in functions]
        times, sizes = race(*steps), [extra_memory(step) for step in steps]
        faster(f"{name}, {SHAPE}", times[0], "log_softmax", times[1], 2)
        within(f"{name}, {SHAPE}, extra memory", sizes[0], "log_softmax", sizes[1], 0.5, megabytes)
