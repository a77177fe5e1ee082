"""The objectives of language models, against the lines that a user would write in Torch."""

import torch

from harness import faster, race, use_one_thread
from rlcore import losses

SHAPE = (64, 1024)
torch.manual_seed(0)
LOG_PROBS, OLD, REFERENCE, VALUES = 0.1 * torch.randn(4, *SHAPE) - 2
ADVANTAGES, REWARDS = torch.randn(SHAPE[0]), torch.rand(SHAPE)
VALID = torch.arange(SHAPE[1]) < SHAPE[1] * (0.5 + 0.5 * torch.rand(SHAPE[0], 1))  # then padding


def plain_grpo(log_probs, normalize, ratio="token", objective="clip"):
    log_ratios, advantages, lengths = log_probs - OLD, ADVANTAGES[:, None], VALID.sum(1, True)
    if ratio == "sequence":
        log_ratios = (log_ratios * VALID).sum(1, True) / lengths
    ratios = log_ratios.exp()
    if objective == "cispo":
        terms = -ratios.clamp(0.8, 1.2).detach() * advantages * log_probs
    else:
        terms = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    terms = (terms + 0.04 * ((gap := REFERENCE - log_probs).exp() - gap - 1)) * VALID
    return terms.sum() / lengths.sum() if normalize == "token" else (terms / lengths).sum(1).mean()


def our_grpo(log_probs, **options):
    return losses.grpo_loss(
        log_probs, OLD, ADVANTAGES, VALID, ref_log_probs=REFERENCE, kl_coef=0.04, **options
    )


def plain_gae():
    advantages, next_value, advantage = torch.zeros(SHAPE), 0.0, torch.zeros(SHAPE[0])
    for t in reversed(range(SHAPE[1])):
        own = REWARDS[:, t] + next_value - VALUES[:, t] + 0.95 * advantage
        advantages[:, t] = advantage = own.where(VALID[:, t], advantage)
        next_value = VALUES[:, t].where(VALID[:, t], next_value)
    return advantages * VALID, (advantages + VALUES) * VALID


def plain_dpo(chosen, rejected, ref_chosen, ref_rejected):
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - ref_chosen - rejected + ref_rejected))


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    return lambda: (loss := function(x), torch.autograd.grad(loss, x))


def rivals():
    for name, options in {
        "GRPO": {"normalize": "sequence"},
        "GSPO": {"normalize": "sequence", "ratio": "sequence"},
        "CISPO": {"normalize": "token", "objective": "cispo"},
    }.items():
        scores = [lambda x, f=f, o=options: f(x, **o) for f in (our_grpo, plain_grpo)]
        yield f"{name} with a KL, {SHAPE}", *(with_gradient(f, LOG_PROBS) for f in scores)
    yield (
        f"token_gae, {SHAPE}",
        lambda: losses.token_gae(REWARDS, VALUES, VALID, lam=0.95),
        plain_gae,
    )
    yield (
        f"rollout_weights, {SHAPE}",
        lambda: losses.rollout_weights(OLD, REFERENCE, VALID),
        lambda: (OLD - REFERENCE).exp().clamp(max=2) * VALID,
    )
    chosen, *others = torch.randn(4, SHAPE[0])
    scores = [lambda x, f=f: f(x, *others).mean() for f in (losses.dpo_loss, plain_dpo)]
    yield f"dpo_loss, {SHAPE[0]} pairs", *(with_gradient(f, chosen) for f in scores)


def main():
    use_one_thread()
    for work, ours, by_hand in rivals():
        torch.testing.assert_close(ours(), by_hand(), rtol=1e-4, atol=1e-4)
        times = race(ours, by_hand)
        faster(f"{work}, Torch", times[0], "by hand", times[1], 1)
