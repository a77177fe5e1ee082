"""Policy losses and their advantages."""

import numpy as np
from scipy import stats

from .distributions import softmax
from .row import Row, each

A, TOKENS = 4, 6


def ppo(ratios, advantages, lower, upper):
    return -np.minimum(ratios * advantages, np.clip(ratios, 1 - lower, 1 + upper) * advantages)


def mean(x, valid):
    return np.where(valid, x, 0).sum() / max(valid.sum(), 1)


def _log_probs(d):
    logs = {name: -d.unit(TOKENS) for name in ("log_probs", "old_log_probs")}
    return {**logs, "valid": d.mask(TOKENS)}


def dual_clipped_ppo(log_probs, old_log_probs, valid, advantages, clip, dual_clip):
    losses = ppo(np.exp(log_probs - old_log_probs), advantages, clip, clip)
    return mean(
        np.where(advantages < 0, np.minimum(losses, -dual_clip * advantages), losses), valid
    )


def ratio_statistics(log_probs, old_log_probs, valid, clip):
    ratios = np.exp(log_probs - old_log_probs)
    return mean(ratios - 1 - np.log(ratios), valid), mean(abs(ratios - 1) > clip, valid)


def normalized(advantages, valid):
    kept = advantages[valid]
    return np.where(valid, (advantages - kept.mean()) / (kept.std(ddof=1) + 1e-8), 0)


ROWS = [
    Row(
        "losses.policy_gradient_loss",
        lambda d: {
            "logits_t": d.normal(A),
            "a_t": d.integers(2),
            "adv_t": d.normal(),
            "w_t": d.unit(),
            "mask": d.flags(A) | (np.arange(A) < 2),
            "valid": d.flags() | (np.arange(d.batch) == 0),
        },
        each(
            lambda logits_t, a_t, adv_t, w_t, mask, valid: (
                -np.log(softmax(logits_t, mask)[a_t]) * adv_t * w_t * valid
            )
        ),
        {"reduction": "none"},
        variables=("logits_t",),
        constants=("adv_t",),
        bad={"a_t": A},
    ),
    Row(
        "losses.entropy_loss",
        lambda d: {"logits_t": d.normal(A), "mask": d.mask(A), "valid": d.flags()},
        lambda logits_t, mask, valid: mean(
            np.array([-stats.entropy(softmax(*row)) for row in zip(logits_t, mask, strict=True)]),
            valid,
        ),
        variables=("logits_t",),
    ),
    Row(
        "losses.clipped_surrogate_pg_loss",
        lambda d: {
            "prob_ratios_t": 2 * d.unit(4),
            "adv_t": d.normal(4),
            "valid": d.flags(4),
            "epsilon": 0.25,
        },
        lambda prob_ratios_t, adv_t, valid, epsilon: mean(
            ppo(prob_ratios_t, adv_t, epsilon, epsilon), valid
        ),
        variables=("prob_ratios_t", "epsilon"),
        constants=("adv_t",),
        shared=("epsilon",),
        bad={"epsilon": -0.1},
    ),
    Row(
        "losses.clipped_value_loss",
        lambda d: {
            "values": d.normal(4),
            "old_values": d.normal(4),
            "targets": d.normal(4),
            "valid": d.flags(4),
        },
        lambda values, old_values, targets, valid: mean(
            np.maximum(
                (values - targets) ** 2,
                (np.clip(values, old_values - 0.3, old_values + 0.3) - targets) ** 2,
            )
            / 2,
            valid,
        ),
        {"epsilon": 0.3},
        variables=("values",),
        constants=("old_values", "targets"),
    ),
    Row(
        "losses.normalize_advantages",
        lambda d: {"advantages": d.normal(4), "valid": d.flags(4) | (np.arange(4) < 2)},
        normalized,
        constants=("advantages",),
        batch_axis=None,
    ),
    Row(
        "losses.ppo_loss",
        lambda d: {**_log_probs(d), "advantages": d.normal(TOKENS), "clip": 0.25, "dual_clip": 1.5},
        dual_clipped_ppo,
        variables=("log_probs", "clip", "dual_clip"),
        constants=("old_log_probs", "advantages"),
        shared=("clip", "dual_clip"),
        bad={"clip": -0.1, "dual_clip": 0.5},
    ),
    Row(
        "losses.ratio_statistics",
        lambda d: {**_log_probs(d), "clip": 0.25},
        ratio_statistics,
        constants=("log_probs", "old_log_probs"),
        shared=("clip",),
        bad={"clip": -0.1},
    ),
    Row(
        "losses.masked_mean",
        lambda d: {"x": d.normal(TOKENS), "valid": d.flags(TOKENS)},
        each(mean),
        {"axis": -1},
        variables=("x",),
    ),
    Row(  # its gradient in `a_t` is not that of its value, and has a test of its own
        "losses.dpg_loss",
        lambda d: {"a_t": d.normal(2), "dqda_t": d.normal(2), "dqda_clipping": 1.5},
        each(
            lambda a_t, dqda_t, dqda_clipping: (
                (dqda_t * min(1, dqda_clipping / np.linalg.norm(dqda_t))) ** 2 / 2
            ),
            "dqda_clipping",
        ),
        {"use_stop_gradient": False},
        variables=("dqda_t",),
        constants=("a_t",),
        shared=("dqda_clipping",),
        bad={"dqda_clipping": -1.0},
    ),
]
