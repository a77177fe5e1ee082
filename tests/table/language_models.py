"""Token statistics, and the objectives and advantages of language models."""

import numpy as np
from scipy import special, stats

from .policy_losses import TOKENS, mean, ppo
from .row import Row, each

V, H = 19, 4


def token_statistics(logits, tokens, valid, support=None):
    """Return log-probabilities and entropies."""
    if support is not None:
        is_listed = (support[..., None] == np.arange(logits.shape[-1])).any(-2)
        logits = np.where(is_listed, logits, -np.inf)
    log_probs = special.log_softmax(logits, -1)
    picked = np.take_along_axis(log_probs, np.where(valid, tokens, 0)[..., None], -1)[..., 0]
    return np.where(valid, picked, 0), np.where(valid, special.entr(np.exp(log_probs)).sum(-1), 0)


def layer_statistics(
    hidden, weight, tokens, valid, bias=0.0, temperature=1.0, softcap=None, support=None
):
    logits = hidden @ weight.T + bias
    if softcap is not None:
        logits = softcap * np.tanh(logits / softcap)
    return token_statistics(logits / temperature, tokens, valid, support)


def grpo(
    log_probs,
    old_log_probs,
    advantages,
    valid,
    ref_log_probs,
    kl_coef,
    normalize,
    weights=1.0,
    dual_clip=np.inf,
    ratio="token",
):
    log_ratios, advantages = log_probs - old_log_probs, advantages[:, None]
    if ratio == "sequence":
        log_ratios = each(mean)(x=log_ratios, valid=valid)[:, None]
    policy = ppo(np.exp(log_ratios), advantages, 0.2, 0.3)
    policy = np.where(advantages < 0, np.minimum(policy, -dual_clip * advantages), policy)
    x = ref_log_probs - log_probs
    losses = weights * policy + kl_coef * (np.expm1(x) - x)
    return {
        "sequence": mean(each(mean)(x=losses, valid=valid), valid.any(1)),
        "token": mean(losses, valid),
        "fixed": (losses * valid).mean(),
        "none": losses * valid,
    }[normalize]


def _grpo(normalize, ratio="token", corrected=False):
    def make(d):
        logs = {name: -d.unit(TOKENS) for name in ("log_probs", "old_log_probs", "ref_log_probs")}
        extras = {"weights": 2 * d.unit(TOKENS), "dual_clip": 1.5} if corrected else {}
        return {
            **logs,
            "advantages": d.normal(),
            "valid": d.flags(TOKENS) | (corrected & (np.arange(TOKENS) == 0)),
            "kl_coef": 0.125,
            **extras,
        }

    return Row(
        f"losses.grpo_loss[{normalize}{', GSPO' * (ratio == 'sequence')}]",
        make,
        lambda **arguments: grpo(**arguments, normalize=normalize, ratio=ratio),
        {"normalize": normalize, "clip": (0.2, 0.3), "ratio": ratio},
        variables=("log_probs",),
        constants=("old_log_probs", "ref_log_probs", "advantages", *["weights"] * corrected),
        shared=("kl_coef", "dual_clip"),
        bad={"kl_coef": -1.0} | ({"weights": -1.0, "dual_clip": 0.5} if corrected else {}),
    )


def token_gae(rewards, values, valid, gamma, lam):
    advantages, next_value, next_advantage = np.zeros(len(rewards)), 0, 0
    for t in np.flatnonzero(valid)[::-1]:
        advantages[t] = rewards[t] + gamma * (next_value + lam * next_advantage) - values[t]
        next_value, next_advantage = values[t], advantages[t]
    return advantages, np.where(valid, advantages + values, 0)


def leave_one_out(rewards, valid):
    others = valid & ~np.eye(len(rewards), dtype=bool)
    baselines = np.array([mean(rewards, row) for row in others])
    return np.where(valid & others.any(1), rewards - baselines, 0)


def _rollout(level, mode):
    def oracle(old_log_probs, rollout_log_probs, valid):
        ratios = np.where(valid, np.exp(old_log_probs - rollout_log_probs), 1)
        ratios = ratios.prod(-1, keepdims=True) if level == "sequence" else ratios
        clipped = np.clip(ratios, 0.6, 1.5)
        return valid * (clipped if mode == "truncate" else ratios * (clipped == ratios))

    return Row(
        f"losses.rollout_weights[{level}]",
        lambda d: {
            "old_log_probs": -d.unit(TOKENS),
            "rollout_log_probs": -d.unit(TOKENS),
            "valid": d.flags(TOKENS),
        },
        oracle,
        {"level": level, "mode": mode, "bounds": (0.6, 1.5)},
        constants=("old_log_probs", "rollout_log_probs"),
    )


def _dpo(kind, loss):
    def oracle(chosen, rejected, ref_chosen, ref_rejected, beta, label_smoothing):
        margin = chosen - rejected - ref_chosen + ref_rejected
        return (1 - label_smoothing) * loss(margin, beta) + label_smoothing * loss(-margin, beta)

    names = "chosen", "rejected", "ref_chosen", "ref_rejected"
    return Row(
        f"losses.dpo_loss[{kind}]",
        lambda d: {**{x: d.normal() for x in names}, "beta": 0.75, "label_smoothing": 0.125},
        oracle,
        {"kind": kind},
        variables=names[:2],
        constants=names[2:],
        shared=("beta", "label_smoothing"),
        bad={"beta": 0.0, "label_smoothing": 0.75},
    )


def _with_support(d):
    """The last class is padding. Some of the others repeat."""
    tokens, others = d.integers(V, 2), d.integers(V, 2, 5)
    support = np.concatenate([others, tokens[..., None], np.full((d.batch, 2, 1), -1)], -1)
    return {"tokens": tokens, "support": support}


def _layer(d):
    return {
        "hidden": d.normal(2, H),
        "weight": d.rng.integers(-64, 64, (V, H)) / 128,
        "tokens": d.integers(V, 2),
        "bias": d.rng.integers(-64, 64, V) / 64,
        "valid": d.flags(2) | (np.arange(2) == 0),
        "temperature": 0.75,
        "softcap": 3.0,
    }


def _tokens(d):
    return {
        "logits": d.normal(2, 19),
        "valid": d.flags(2) | (np.arange(2) == 0),
        "temperature": 0.75,
    }


ROWS = [
    *(
        Row(
            f"losses.linear_token_log_probs{note}",
            make,
            layer_statistics,
            {"entropy": True, "tile_size": tile_size},
            variables=("hidden", "weight", "bias"),
            shared=("weight", "bias", "temperature", "softcap"),
            first_order=True,
            bad={"tokens": V, "temperature": 0.0, "softcap": -1.0} | bad,
        )
        for note, make, tile_size, bad in (
            ("", _layer, 8, {}),
            ("[support]", lambda d: _layer(d) | _with_support(d), 28, {"support": V}),
        )
    ),
    Row(
        "losses.token_log_probs[support]",
        lambda d: _tokens(d) | _with_support(d),
        lambda logits, temperature, **others: token_statistics(logits / temperature, **others)[0],
        variables=("logits",),
        shared=("temperature",),
        first_order=True,
        bad={"support": V},
    ),
    Row(
        "losses.token_log_probs",
        lambda d: {**_tokens(d), "tokens": d.integers(19, 2)},
        lambda logits, valid, temperature, tokens: (
            valid
            * np.take_along_axis(
                special.log_softmax(logits / temperature, -1), tokens[..., None], -1
            )[..., 0]
        ),
        variables=("logits",),
        shared=("temperature",),
        first_order=True,
        bad={"tokens": 19, "temperature": 0.0},
    ),
    Row(
        "losses.token_entropy",
        _tokens,
        lambda logits, valid, temperature: (
            valid * stats.entropy(special.softmax(logits / temperature, -1), axis=-1)
        ),
        variables=("logits",),
        shared=("temperature",),
        bad={"temperature": -1.0},
    ),
    Row(
        "losses.group_advantages",
        lambda d: {"rewards": d.normal(4)},
        each(lambda rewards: (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)),
        constants=("rewards",),
        bad={"rewards": np.nan},
    ),
    Row(
        "losses.group_advantages[batch]",
        lambda d: {"rewards": d.normal(4), "valid": d.flags(4) | (np.arange(4) < 2)},
        lambda rewards, valid: (
            valid
            * (rewards - rewards.mean(-1, keepdims=True, where=valid))
            / (rewards[valid].std(ddof=1) + 1e-4)
        ),
        {"scale": "batch"},
        constants=("rewards",),
    ),
    *(
        Row(
            f"losses.kl_estimate[{name}]",
            lambda d: {
                "log_probs": -d.unit(TOKENS),
                "ref_log_probs": -d.unit(TOKENS),
                "valid": d.flags(TOKENS),
            },
            lambda log_probs, ref_log_probs, valid, k=k: mean(k(ref_log_probs - log_probs), valid),
            {"estimator": name},
            variables=("log_probs", "ref_log_probs"),
        )
        for name, k in {
            "k1": lambda x: -x,
            "k2": lambda x: x**2 / 2,
            "k3": lambda x: np.expm1(x) - x,
        }.items()
    ),
    Row(
        "losses.group_advantages[leave one out]",
        lambda d: {"rewards": d.normal(4), "valid": d.flags(4)},
        each(leave_one_out),
        {"scale": False, "baseline": "leave_one_out"},
        constants=("rewards",),
    ),
    Row(
        "losses.token_gae",
        lambda d: {
            "rewards": d.normal(TOKENS),
            "values": d.normal(TOKENS),
            "valid": d.flags(TOKENS) | (np.arange(TOKENS) < 1) | (np.arange(TOKENS) == 4),
            "gamma": 0.75,
            "lam": 0.5,
        },
        each(token_gae, "gamma", "lam"),
        constants=("rewards", "values"),
        shared=("gamma", "lam"),
        bad={"gamma": 1.5, "lam": -0.5},
    ),
    *map(_grpo, ("sequence", "token", "fixed")),
    _grpo("none", corrected=True),
    _grpo("sequence", "sequence", corrected=True),
    _rollout("token", "truncate"),
    _rollout("sequence", "mask"),
    _dpo("sigmoid", lambda margin, beta: -special.log_expit(beta * margin)),
    _dpo("ipo", lambda margin, beta: (margin - 0.5 / beta) ** 2),
    _dpo("hinge", lambda margin, beta: np.maximum(0, 1 - beta * margin)),
]
