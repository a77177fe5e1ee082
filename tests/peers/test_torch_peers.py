"""Values and gradients against torch.distributions, TorchRL and torchaudio."""

import pytest
import torch
import torchaudio
from torch import distributions as td
from torchrl.modules import TruncatedNormal
from torchrl.objectives.value import functional

import rlcore
from rlcore import distributions, returns


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def agree(ours, theirs, x):
    def both(function):
        leaf = x.clone().requires_grad_()
        values = function(leaf)
        return values, torch.autograd.grad(sum(y.sin().sum() for y in values), leaf)

    torch.testing.assert_close(both(ours), both(theirs), rtol=1e-4, atol=1e-4)


def test_categorical():
    other, actions = torch.randn(6, 900), torch.arange(6)

    def ours(x):
        policy = distributions.Categorical(x)
        return (
            policy.log_prob(actions),
            policy.entropy(),
            policy.kl(distributions.Categorical(other)),
        )

    def theirs(x):
        policy = td.Categorical(logits=x)
        return (
            policy.log_prob(actions),
            policy.entropy(),
            td.kl_divergence(policy, td.Categorical(logits=other)),
        )

    agree(ours, theirs, torch.randn(6, 900))


def test_squashed_gaussian():
    actions, squash = torch.rand(6, 3) * 3, [td.TanhTransform(), td.AffineTransform(1.0, 3.0)]
    agree(
        lambda x: [
            distributions.SquashedGaussian(x, x.exp(), low=-2.0, high=4.0).log_prob(actions)
        ],
        lambda x: [
            td.TransformedDistribution(td.Normal(x, x.exp()), squash).log_prob(actions).sum(-1)
        ],
        torch.rand(6, 3),
    )


def test_beta():
    actions, (alpha, beta) = torch.rand(6, 3), torch.rand(2, 6, 3) * 4 + 0.2

    def ours(x):
        policy = distributions.Beta(x.exp(), 1 + x**2)
        other = distributions.Beta(alpha, beta)
        return policy.log_prob(actions), policy.entropy(), policy.kl(other), policy.mean

    def theirs(x):
        policy = td.Independent(td.Beta(x.exp(), 1 + x**2), 1)
        kl = td.kl_divergence(policy, td.Independent(td.Beta(alpha, beta), 1))
        return policy.log_prob(actions), policy.entropy(), kl, policy.mean

    agree(ours, theirs, torch.randn(6, 3))


def test_truncated_gaussian():
    actions, bounds = torch.rand(6, 3) * 3 - 1, {"low": -1.0, "high": 2.0}

    def summary(cls):
        def log_prob_and_entropy(x):
            policy = cls(x, x.exp(), **bounds)
            return policy.log_prob(actions), policy.entropy()

        return log_prob_and_entropy

    agree(summary(distributions.TruncatedGaussian), summary(TruncatedNormal), torch.rand(6, 3))


def test_straight_through_gradient():
    """It is the same whichever vectors are drawn, so the draws need not match."""
    logits, weights = torch.randn(6, 5, requires_grad=True), torch.randn(6, 5)
    ours = distributions.OneHotCategorical(logits).sample()
    theirs = td.OneHotCategoricalStraightThrough(logits=logits).rsample()
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, weights) for x in (ours, theirs)))


def test_gae_in_torchrls_layout():
    (rewards, next_values), ended = torch.randn(2, 4, 30, 1), torch.rand(4, 30, 1) < 0.15
    options = {"gamma": 0.9, "lam": 0.8, "stop_target_gradients": False}
    agree(
        lambda v: returns.gae(rewards, v, next_values, ended, axis=-2, **options),
        lambda v: functional.generalized_advantage_estimate(
            0.9, 0.8, v, next_values, rewards, ended
        ),
        torch.randn(4, 30, 1),
    )


def test_gae_and_vtrace_with_truncations():
    (rewards, next_values, log_ratios), (terminated, truncated) = (
        torch.randn(3, 30, 1),
        torch.rand(2, 30, 1) < 0.15,
    )
    rest, keep = (
        (next_values, rewards, terminated | truncated, terminated),
        {"gamma": 0.9, "stop_target_gradients": False},
    )
    agree(
        lambda v: returns.gae(rewards, v, next_values, terminated, truncated, lam=0.8, **keep),
        lambda v: functional.generalized_advantage_estimate(0.9, 0.8, v, *rest),
        torch.randn(30, 1),
    )
    # TorchRL takes a next value within an episode to be the following step's value.
    last = terminated | truncated | (torch.arange(30)[:, None] == 29)

    def ours(v):
        following = torch.where(last, next_values, v.roll(-1, 0))
        return returns.vtrace(
            rewards, v, following, terminated, truncated, log_ratios=log_ratios, **keep
        )

    def theirs(v):
        following = torch.where(last, next_values, v.roll(-1, 0))
        return functional.vtrace_advantage_estimate(
            0.9, log_ratios, 0 * log_ratios, v, following, *rest[1:]
        )

    agree(ours, theirs, torch.randn(30, 1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"blank": 0, "reduction": "none"},
        {"clamp": 0.05},
        {"fused_log_softmax": False, "reduction": "sum"},
    ],
    ids=str,
)
def test_torchaudio_drop_in(options):
    rest = (
        torch.randint(1, 6, (3, 5)).int(),
        torch.tensor([12, 7, 3]).int(),
        torch.tensor([2, 5, 4]).int(),
    )
    prepare = (
        (lambda x: x) if options.get("fused_log_softmax", True) else (lambda x: x.log_softmax(-1))
    )
    ours, theirs = (
        lambda x, m=m: [m.rnnt_loss(prepare(x), *rest, **options)]
        for m in (rlcore.compat.torchaudio, torchaudio.functional)
    )
    agree(ours, theirs, torch.randn(3, 12, 6, 7))
