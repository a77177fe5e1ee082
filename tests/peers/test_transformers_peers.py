"""Values and gradients against transformers' TDT loss."""

import pytest
import torch
from transformers.loss import loss_tdt

import rlcore

TOKENS = 9
#: Their name for each of our reductions.
REDUCTIONS = {"none": "none", "sum": "sum", "mean": "mean_batch", "mean_volume": "mean_volume"}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("durations", "sigma"), [([0, 1, 2, 3, 4], 0.05), ([0, 1], 0.0), ([4, 1, 0, 8], 0.02)]
)
def test_tdt_loss(durations, sigma, kernels, reduction):
    torch.manual_seed(0)
    logits = torch.randn(4, 40, 13, TOKENS + len(durations), requires_grad=True)
    labels = torch.randint(TOKENS - 1, (4, 12))
    targets = labels, torch.tensor([40, 23, 5, 1]), torch.tensor([12, 0, 9, 2])
    with rlcore.use_kernels(kernels):
        ours = rlcore.losses.tdt_loss(
            logits, *targets, durations=durations, blank=-1, sigma=sigma, reduction=reduction
        )
    heads = logits[..., :TOKENS], logits[..., TOKENS:]
    theirs = loss_tdt.tdt_loss(
        *heads, *targets, TOKENS - 1, durations, sigma, REDUCTIONS[reduction]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_tdt_costs_where_labels_take_time():
    """Some cells then have no path to them, at which their gradient is NaN."""
    torch.manual_seed(0)
    logits, durations = torch.randn(3, 20, 7, TOKENS + 3), [1, 2, 4]
    targets = torch.randint(1, TOKENS, (3, 6)), torch.tensor([20, 7, 6]), torch.tensor([6, 6, 6])
    heads = logits[..., :TOKENS], logits[..., TOKENS:]
    theirs = loss_tdt.tdt_loss(*heads, *targets, 0, durations, reduction="none")
    assert theirs.isinf().tolist() == [False, False, True]
    torch.testing.assert_close(
        rlcore.losses.tdt_loss(logits, *targets, durations=durations), theirs
    )
