import functools

import numpy as np
from scipy import special, stats

from rlcore import distributions as D
from rlcore import losses

from .row import Row, each

ACTIONS = 5
SIZES = (2, 3)


def softmax(logits, mask=True):
    return special.softmax(np.where(mask, logits, -np.inf))


def greedy(preferences, mask):
    best = mask & (preferences == preferences[mask].max())
    return best / best.sum()


def mix(probs, epsilon, mask):
    return (1 - epsilon) * probs + epsilon * mask / mask.sum()


def _summary(distribution, other):
    kl = distribution.kl(D.Categorical(other))
    return (
        distribution.probs,
        distribution.entropy(),
        kl,
        distribution.log_prob(distribution.mode()),
    )


def _expected(probs, other):
    return probs, stats.entropy(probs), stats.entropy(probs, softmax(other)), np.log(probs.max())


def _discrete(name, scores, oracle, *settings, variables=(), bad=None):
    def make(d):
        arrays = {scores: d.unit(ACTIONS) if scores == "probs" else d.normal(ACTIONS)}
        return {
            **arrays,
            "logits_": d.normal(ACTIONS),
            "mask": d.mask(ACTIONS),
            **{s: d.unit() for s in settings},
        }

    cls = getattr(D, name.partition("[")[0])
    return Row(
        f"distributions.{name}",
        make,
        each(lambda logits_, **arguments: _expected(oracle(**arguments), logits_)),
        call=lambda logits_, **arguments: _summary(cls(**arguments), logits_),
        variables=(*variables, *settings, "logits_"),
        constants=() if variables else (scores,),
        follows=(0,),
        bad=bad or {},
    )


def _multi(logits, mask, x):
    distribution = D.MultiCategorical(logits, SIZES, mask=mask)
    zeros = losses.l2_loss(logits, logits)  # unlike ``logits * 0``, on any of CuPy's devices
    uniform = D.MultiCategorical(zeros, SIZES)
    return (
        distribution.probs,
        distribution.log_prob(x),
        distribution.entropy(),
        distribution.kl(uniform),
    )


def _multi_oracle(logits, mask, x):
    first, second = softmax(logits[:2], mask[:2]), softmax(logits[2:], mask[2:])
    joint = np.outer(first, second)
    entropy = stats.entropy(joint.ravel())
    return np.concatenate([first, second]), np.log(joint[tuple(x)]), entropy, np.log(6) - entropy


def _bernoulli(logits, x):
    distribution = D.Bernoulli(logits)
    return distribution.probs, distribution.log_prob(x), distribution.entropy(), distribution.mode()


def _bernoulli_oracle(logits, x):
    log_probs = special.log_expit(np.stack([-logits, logits]))
    entropy = -(np.exp(log_probs) * log_probs).sum(0)
    return special.expit(logits), np.where(x, log_probs[1], log_probs[0]), entropy, logits > 0


def _gaussian(mean, std, x):
    distribution = D.DiagonalGaussian(mean, std)
    kl = distribution.kl(D.DiagonalGaussian(distribution.mode(), 2.0))
    return distribution.mode(), distribution.log_prob(x), distribution.entropy(), kl


def _gaussian_oracle(mean, std, x):
    normal = stats.norm(mean, std)
    kl = np.log(2 / std) + std**2 / 8 - 0.5
    return mean, normal.logpdf(x).sum(-1), normal.entropy().sum(-1), kl.sum(-1)


def _squashed(mean, std, x):
    distribution = D.SquashedGaussian(mean, std, low=-1.0, high=3.0)
    return distribution.mode(), distribution.log_prob(x)


def _squashed_oracle(mean, std, x):
    y = (x - 1) / 2
    density = stats.norm(mean, std).logpdf(np.arctanh(y)) - np.log(2 * (1 - y**2))
    return 1 + 2 * np.tanh(mean), density.sum(-1)


def _continuous(d):
    return {"mean": d.normal(2), "std": d.unit(2), "x": d.unit(2)}


def _top(logits, mask, top_p, temperature):
    kept = [i for i in np.argsort(-logits, kind="stable") if mask[i]][:3]
    totals = np.cumsum(special.softmax(logits[kept] / temperature))
    return softmax(logits / temperature, np.isin(range(ACTIONS), kept[: 1 + sum(totals < top_p)]))


def _one_hot(logits, mask, unimix, x):
    distribution = D.OneHotCategorical(logits, mask=mask, unimix=unimix)
    return distribution.probs, distribution.log_prob(x), distribution.entropy()


def _one_hot_oracle(logits, mask, unimix, x):
    probs = mix(softmax(logits, mask), unimix, mask)
    return probs, np.log(probs @ x), stats.entropy(probs)


def _beta(alpha, beta, x):
    distribution = D.Beta(alpha, beta, low=-1.0, high=3.0)
    kl = distribution.kl(D.Beta(beta, 2.0, low=-1.0, high=3.0))
    return distribution.mean, distribution.log_prob(x), distribution.entropy(), kl


def beta_kl(a, b, c, d):
    logs = special.betaln(c, d) - special.betaln(a, b)
    digammas = special.digamma([a, b]) - special.digamma(a + b)
    return logs + (a - c) * digammas[0] + (b - d) * digammas[1]


def _beta_oracle(alpha, beta, x):
    scipys = stats.beta(alpha, beta, -1, 4)
    kl = beta_kl(alpha, beta, beta, 2)
    return scipys.mean(), scipys.logpdf(x).sum(-1), scipys.entropy().sum(-1), kl.sum(-1)


def _truncated(mean, std, x):
    distribution = D.TruncatedGaussian(mean, std)
    kl = distribution.kl(D.TruncatedGaussian(std, 2.0))
    return distribution.mode(), distribution.log_prob(x), distribution.entropy(), kl


def truncated_normal(mean, std, low=-1, high=1):
    return stats.truncnorm((low - mean) / std, (high - mean) / std, mean, std)


def _truncated_oracle(mean, std, x):
    """SciPy's own entropy fails far in the tails, so its density is integrated instead."""
    points, weights = special.roots_legendre(400)
    log_p, log_q = (
        truncated_normal(m[..., None], s[..., None]).logpdf(points)
        for m, s in ((mean, std), (std, np.full_like(std, 2)))
    )
    entropy, kl = ((np.exp(log_p) * logs @ weights).sum(-1) for logs in (-log_p, log_p - log_q))
    return np.clip(mean, -1, 1), truncated_normal(mean, std).logpdf(x).sum(-1), entropy, kl


def _joint(logits, x):
    """One part's log-probabilities serve as the other's mean, so that both have one batch."""
    gear = D.Categorical(logits)
    distribution, other = (
        D.Joint({"gear": gear, "rest": (D.DiagonalGaussian(gear.logits, std),)}) for std in (4, 8)
    )
    actions = {"rest": (x,), "gear": distribution.mode()["gear"]}
    return distribution.log_prob(actions), distribution.entropy(), distribution.kl(other)


def _joint_oracle(logits, x):
    probs, normal = softmax(logits), stats.norm(special.log_softmax(logits), 4)
    log_prob = np.log(probs.max()) + normal.logpdf(x).sum()
    return log_prob, stats.entropy(probs) + normal.entropy().sum(), ACTIONS * (np.log(2) - 3 / 8)


ROWS = [
    _discrete("Categorical", "logits", softmax, variables=("logits",), bad={"logits": np.nan}),
    _discrete(
        "Categorical[probs]",
        "probs",
        lambda probs, mask: probs * mask / probs[mask].sum(),
        variables=("probs",),
        bad={"probs": -0.5},
    ),
    Row(
        "distributions.Categorical[top]",
        lambda d: {"logits": d.normal(ACTIONS), "mask": d.mask(ACTIONS), "top_p": d.unit()},
        each(functools.partial(_top, temperature=4.0)),
        call=lambda **given: D.Categorical(**given, top_k=3, temperature=4.0).probs,
        variables=("logits",),
        follows=(0,),
        bad={"top_p": 0.0, "logits": np.nan},
    ),
    Row(
        "distributions.OneHotCategorical",
        lambda d: {
            "logits": d.normal(ACTIONS),
            "mask": d.mask(ACTIONS),
            "unimix": d.unit(),
            "x": np.eye(ACTIONS)[d.integers(1)],
        },
        each(_one_hot_oracle),
        call=_one_hot,
        variables=("logits", "unimix"),
        constants=("x",),
        follows=(0,),
        bad={"unimix": 1.5, "x": 0.5},
    ),
    _discrete(
        "EpsilonSoftmax",
        "logits",
        lambda logits, mask, epsilon, temperature: mix(
            softmax(logits / temperature, mask), epsilon, mask
        ),
        "epsilon",
        "temperature",
        variables=("logits",),
        bad={"epsilon": 1.5, "temperature": -1.0, "logits": np.inf},
    ),
    _discrete(
        "EpsilonGreedy",
        "preferences",
        lambda preferences, mask, epsilon: mix(greedy(preferences, mask), epsilon, mask),
        "epsilon",
        bad={"epsilon": -0.1},
    ),
    _discrete("Greedy", "preferences", greedy, bad={"preferences": np.nan}),
    Row(
        "distributions.Categorical[sample]",
        lambda d: {"logits": d.normal(ACTIONS), "rng": d.key()},
        call=lambda logits, rng: D.Categorical(logits).sample_and_log_prob(rng),
        shared=("rng",),
    ),
    Row(
        "distributions.Categorical[log_prob]",
        lambda d: {"logits": d.normal(ACTIONS), "x": d.integers(ACTIONS)},
        each(lambda logits, x: special.log_softmax(logits)[x]),
        call=lambda logits, x: D.Categorical(logits).log_prob(x),
        variables=("logits",),
        bad={"x": ACTIONS},
    ),
    Row(
        "distributions.categorical_kl_divergence",
        lambda d: {"p_logits": d.normal(ACTIONS), "q_logits": d.normal(ACTIONS)},
        each(
            lambda p_logits, q_logits: stats.entropy(softmax(p_logits / 2), softmax(q_logits / 2))
        ),
        {"temperature": 2.0},
        variables=("p_logits", "q_logits"),
    ),
    Row(
        "distributions.MultiCategorical",
        lambda d: {
            "logits": d.normal(5),
            "mask": d.flags(5) | (np.arange(5) < 4),
            "x": d.integers(2, 2),
        },
        each(_multi_oracle),
        call=_multi,
        variables=("logits",),
        follows=(0,),
        bad={"x": 2},
    ),
    Row(
        "distributions.Bernoulli",
        lambda d: {"logits": d.normal(2), "x": d.integers(2, 2)},
        _bernoulli_oracle,
        call=_bernoulli,
        variables=("logits",),
        follows=(0,),
        bad={"x": 2},
    ),
    Row(
        "distributions.DiagonalGaussian",
        _continuous,
        _gaussian_oracle,
        call=_gaussian,
        variables=("mean", "std", "x"),
        follows=(0,),
        bad={"std": 0.0},
    ),
    Row(
        "distributions.SquashedGaussian",
        _continuous,
        _squashed_oracle,
        call=_squashed,
        variables=("mean", "std", "x"),
        follows=(0,),
        bad={"std": -1.0},
    ),
    Row(
        "distributions.SquashedGaussian[sample]",
        lambda d: {"mean": d.normal(2), "std": d.unit(2), "rng": d.key()},
        call=lambda mean, std, rng: D.SquashedGaussian(mean, std).sample_and_log_prob(rng),
        variables=("mean", "std"),
        shared=("rng",),
        follows=(0,),
    ),
    Row(
        "distributions.Beta",
        lambda d: {"alpha": 8 * d.unit(2), "beta": 4 * d.unit(2), "x": d.unit(2)},
        _beta_oracle,
        call=_beta,
        variables=("alpha", "beta", "x"),
        follows=(0,),
        bad={"alpha": 0.0, "beta": -1.0},
    ),
    Row(
        "distributions.Beta[sample]",
        lambda d: {"alpha": 8 * d.unit(2), "beta": 1 + d.unit(2), "rng": d.key()},
        call=lambda alpha, beta, rng: D.Beta(alpha, beta).sample(rng),
        variables=("alpha", "beta"),
        shared=("rng",),
        follows=(0,),
    ),
    Row(
        "distributions.TruncatedGaussian",
        _continuous,
        _truncated_oracle,
        call=_truncated,
        variables=("mean", "std", "x"),
        follows=(0,),
        bad={"std": 0.0},
    ),
    Row(
        "distributions.TruncatedGaussian[sample]",
        lambda d: {"mean": d.normal(2), "std": d.unit(2), "rng": d.key()},
        call=lambda mean, std, rng: D.TruncatedGaussian(mean, std).sample(rng),
        variables=("mean", "std"),
        shared=("rng",),
        follows=(0,),
    ),
    Row(
        "distributions.Joint",
        lambda d: {"logits": d.normal(ACTIONS), "x": d.normal(ACTIONS)},
        each(_joint_oracle),
        call=_joint,
        variables=("logits", "x"),
    ),
]
