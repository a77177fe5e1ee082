"""Values and gradients against TRL's trainers, whose loss methods run here without a model."""

import collections
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from trl import DPOTrainer, GRPOTrainer
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

from rlcore import losses

BATCH, LENGTH = 6, 9
VALID = torch.arange(LENGTH) < torch.tensor([9, 1, 4, 7, 2, 9])[:, None]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def agree(ours, theirs, *variables):
    def both(function):
        leaves = [x.clone().requires_grad_() for x in variables]
        values = function(*leaves)
        return values, torch.autograd.grad(values.sin().sum(), leaves)

    torch.testing.assert_close(both(ours), both(theirs), rtol=1e-5, atol=1e-5)


def trainer(**settings):
    """Return what a loss method needs of its trainer, in a single process."""
    accelerator = mock.Mock(num_processes=1, device="cpu")
    accelerator.gather = accelerator.gather_for_metrics = accelerator.reduce = lambda x, **_: x
    return SimpleNamespace(
        model=SimpleNamespace(training=False),
        accelerator=accelerator,
        aux_loss_enabled=False,
        _metrics={"eval": collections.defaultdict(list)},
        **settings,
    )


def trl_grpo(log_probs, inputs, loss_type, level="token", delta=None, correction=None, high=0.28):
    self = trainer(
        _get_per_token_logps_and_entropies=lambda *_, **__: (log_probs, log_probs.detach(), None),
        _entropy_bonus_enabled=False,
        args=SimpleNamespace(delta=delta, use_bias_correction_kl=False),
        beta=0.04,
        epsilon_low=0.2,
        epsilon_high=high,
        importance_sampling_level=level,
        loss_type=loss_type,
        max_completion_length=LENGTH + 3,
        off_policy_mask_threshold=None,
        top_entropy_quantile=1.0,
        use_vllm=correction is not None,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode=correction,
        vllm_importance_sampling_clip_min=0.5,
        vllm_importance_sampling_clip_max=1.5,
    )
    ids = VALID.long()
    fixed = {"prompt_ids": ids, "prompt_mask": ids, "completion_ids": ids, "completion_mask": ids}
    return GRPOTrainer._compute_loss(self, None, inputs | fixed | {"num_items_in_batch": ids.sum()})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "grpo"}, {"normalize": "sequence"}),
        ({"loss_type": "dapo"}, {"normalize": "token"}),
        ({"loss_type": "bnpo", "delta": 1.5}, {"normalize": "token", "dual_clip": 1.5}),
        ({"loss_type": "dr_grpo"}, {"normalize": "fixed", "denominator": BATCH * (LENGTH + 3)}),
        (
            {"loss_type": "grpo", "level": "sequence"},
            {"normalize": "sequence", "ratio": "sequence"},
        ),
        (
            {"loss_type": "cispo", "high": 1.5},
            {"normalize": "token", "objective": "cispo", "clip": (1.0, 0.5)},
        ),
    ],
)
@pytest.mark.parametrize(
    "correction", [None, "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
)
def test_grpo_and_its_successors(theirs, ours, correction):
    log_probs, old, reference, sampled = 0.3 * torch.randn(4, BATCH, LENGTH) - 2
    sampled[0, 0], advantages, weights = torch.nan, torch.randn(BATCH), None
    inputs = {
        "advantages": advantages,
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "sampling_per_token_logps": sampled,
    }
    if correction:
        level, mode = correction.split("_")
        weights = losses.rollout_weights(
            old, sampled, VALID, level=level, mode=mode, bounds=(0.5, 1.5)
        )
    options = {"clip": (0.2, 0.28), "ref_log_probs": reference, "kl_coef": 0.04} | ours
    agree(
        lambda x: losses.grpo_loss(x, old, advantages, VALID, weights=weights, **options),
        lambda x: trl_grpo(x, inputs, correction=correction, **theirs),
        log_probs,
    )


def trl_dpo(log_probs, reference, loss_type, label_smoothing):
    constants = log_probs.detach()
    outputs = SimpleNamespace(
        log_probs=log_probs, entropy=constants, mean_logits=constants, is_top1=VALID
    )
    self = trainer(
        beta=0.3,
        f_divergence_type="reverse_kl",
        label_smoothing=label_smoothing,
        ld_alpha=None,
        loss_types=[loss_type],
        loss_weights=[1.0],
        precompute_ref_logps=True,
        use_weighting=False,
        _total_train_tokens=0,
    )
    mask = torch.nn.functional.pad(VALID.long(), (1, 0))  # the prompt is one token
    inputs = {"input_ids": mask, "completion_mask": mask}
    inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = reference.chunk(2)
    return DPOTrainer._compute_loss(self, lambda **_: outputs, inputs, False)


@pytest.mark.parametrize("kind", ["sigmoid", "ipo", "hinge"])
def test_dpo(kind):
    log_probs, reference = -3 * torch.rand(2, BATCH, LENGTH)
    reference, lengths = (reference * VALID).sum(1), VALID.sum(1) if kind == "ipo" else 1

    def ours(x):
        sums = *((x * VALID).sum(1) / lengths).chunk(2), *(reference / lengths).chunk(2)
        return losses.dpo_loss(*sums, beta=0.3, kind=kind).mean()

    agree(ours, lambda x: trl_dpo(x * VALID, reference, kind, 0.0), log_probs)


def test_log_probs_and_entropy_from_hidden_states():
    hidden, weight = torch.randn(BATCH, LENGTH, 8), torch.randn(700, 8) / 4
    tokens = torch.randint(700, (BATCH, LENGTH))

    def theirs(hidden, weight):
        logits = hidden @ weight.T / 0.7
        return torch.stack([selective_log_softmax(logits, tokens), entropy_from_logits(logits)])

    def ours(*arrays):
        return torch.stack(
            losses.linear_token_log_probs(*arrays, tokens, temperature=0.7, entropy=True)
        )

    agree(ours, theirs, hidden, weight)
