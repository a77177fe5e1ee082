import numpy as np
from scipy import special, stats

from .distributions import softmax
from .row import Row, each

A, ATOMS, TOKENS = 4, 5, 6
SUPPORT = np.array([-2.0, -1.0, -0.25, 1.0, 3.0])


def huber(x, delta):
    return special.huber(delta, x)


def project(z_p, probs, z_q):
    return np.array([np.interp(z_p, z_q, basis) @ probs for basis in np.eye(len(z_q))])


def c51(
    q_atoms_tm1,
    q_logits_tm1,
    a_tm1,
    r_t,
    discount_t,
    q_atoms_t,
    q_logits_t,
    mask,
    q_t_selector=None,
):
    probs = special.softmax(q_logits_t, axis=1)
    best = np.where(
        mask, probs @ q_atoms_t if q_t_selector is None else q_t_selector, -np.inf
    ).argmax()
    target = project(r_t + discount_t * q_atoms_t, probs[best], q_atoms_tm1)
    return -target @ special.log_softmax(q_logits_tm1[a_tm1])


def pinball(dist_src, tau_src, dist_target):
    pairs = [(tau, t - s) for s, tau in zip(dist_src, tau_src, strict=True) for t in dist_target]
    return sum(abs(tau - (error < 0)) * huber(error, 0.7) for tau, error in pairs) / len(
        dist_target
    )


def qr_dqn(dist_q_tm1, tau_q_tm1, a_tm1, r_t, discount_t, dist_q_t_selector, dist_q_t, mask):
    best = np.where(mask, dist_q_t_selector.mean(0), -np.inf).argmax()
    return pinball(dist_q_tm1[:, a_tm1], tau_q_tm1, r_t + discount_t * dist_q_t[:, best])


def hl_gauss(scalar):
    edges = np.linspace(-1.5, 1.5, 7)
    masses = np.diff(stats.norm(np.clip(scalar, -1.5, 1.5), 0.375).cdf(edges))
    return masses / masses.sum()


def hyperbolic(x):
    return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 1e-3 * x


def parabolic(x):
    return np.sign(x) * (((np.sqrt(1 + 4e-3 * (abs(x) + 1.001)) - 1) / 2e-3) ** 2 - 1)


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


def categorical_td(v_logits_tm1, r_t, discount_t, v_atoms_tm1, v_atoms_t, v_logits_t):
    target = project(r_t + discount_t * v_atoms_t, special.softmax(v_logits_t), v_atoms_tm1)
    return -target @ special.log_softmax(v_logits_tm1)


def normalized(advantages, valid):
    kept = advantages[valid]
    return np.where(valid, (advantages - kept.mean()) / (kept.std(ddof=1) + 1e-8), 0)


def _grpo(normalize):
    def oracle(log_probs, old_log_probs, advantages, valid, ref_log_probs, kl_coef):
        x = ref_log_probs - log_probs
        losses = ppo(np.exp(log_probs - old_log_probs), advantages[:, None], 0.2, 0.3) + kl_coef * (
            np.expm1(x) - x
        )
        sequences = np.array([mean(*pair) for pair in zip(losses, valid, strict=True)])
        return {
            "sequence": mean(sequences, valid.any(1)),
            "token": mean(losses, valid),
            "fixed": (losses * valid).mean(),
        }[normalize]

    def make(d):
        logs = {name: -d.unit(TOKENS) for name in ("log_probs", "old_log_probs", "ref_log_probs")}
        return {**logs, "advantages": d.normal(), "valid": d.flags(TOKENS), "kl_coef": 0.125}

    return Row(
        f"losses.grpo_loss[{normalize}]",
        make,
        oracle,
        {"normalize": normalize, "clip": (0.2, 0.3)},
        variables=("log_probs",),
        constants=("old_log_probs", "ref_log_probs", "advantages"),
        shared=("kl_coef",),
        bad={"kl_coef": -1.0},
    )


def _step(d):
    return {"a_tm1": d.integers(A), "r_t": d.normal(), "discount_t": d.unit() * d.flags()}


def _td(name, bootstrap, extra):
    return Row(
        f"losses.{name}",
        lambda d: {"q_tm1": d.normal(A), **_step(d), **extra(d)},
        each(
            lambda q_tm1, a_tm1, r_t, discount_t, **rest: (
                r_t + discount_t * bootstrap(**rest) - q_tm1[a_tm1]
            )
        ),
        variables=("q_tm1",),
        constants=("r_t", "discount_t", "q_t_value" if "double" in name else "q_t"),
        bad={"a_tm1": A},
    )


def _c51(name, extra):
    supports = {"q_atoms_tm1": SUPPORT, "q_atoms_t": SUPPORT[:4]}
    return Row(
        f"losses.{name}",
        lambda d: {
            "q_logits_tm1": d.normal(A, ATOMS),
            **_step(d),
            **supports,
            "q_logits_t": d.normal(A, 4),
            "mask": d.mask(A),
            **extra(d),
        },
        each(c51, *supports),
        variables=("q_logits_tm1",),
        constants=("q_logits_t", "r_t"),
        shared=tuple(supports),
        bad={"a_tm1": -1},
    )


def _elementwise(name, oracle, **options):
    return Row(f"losses.{name}", lambda d: {"x": d.normal(2)}, oracle, options, variables=("x",))


def _pair(d):
    return {"predictions": d.normal(2), "targets": d.unit(2) + 1 / 128}


def _tokens(d):
    return {
        "logits": d.normal(2, 19),
        "valid": d.flags(2) | (np.arange(2) == 0),
        "temperature": 0.75,
    }


BINS = {"min_value": -1.5, "max_value": 1.5, "num_bins": 6}

ROWS = [
    Row(
        "losses.td_learning",
        lambda d: {
            "v_tm1": d.normal(),
            "r_t": d.normal(),
            "discount_t": d.unit(),
            "v_t": d.normal(),
        },
        lambda v_tm1, r_t, discount_t, v_t: r_t + discount_t * v_t - v_tm1,
        {"stop_target_gradients": False},
        variables=("v_tm1", "r_t", "discount_t", "v_t"),
    ),
    _td("sarsa", lambda q_t, a_t: q_t[a_t], lambda d: {"q_t": d.normal(A), "a_t": d.integers(A)}),
    _td(
        "expected_sarsa",
        lambda q_t, probs_a_t: q_t @ probs_a_t,
        lambda d: {"q_t": d.normal(A), "probs_a_t": d.unit(A)},
    ),
    _td(
        "q_learning",
        lambda q_t, mask: q_t[mask].max(),
        lambda d: {"q_t": d.normal(A), "mask": d.mask(A)},
    ),
    _td(
        "double_q_learning",
        lambda q_t_value, q_t_selector: q_t_value[q_t_selector.argmax()],
        lambda d: {"q_t_value": d.normal(A), "q_t_selector": d.normal(A)},
    ),
    Row(
        "losses.categorical_l2_project",
        lambda d: {"probs": d.unit(3), "z_p": d.normal(3), "z_q": SUPPORT},
        each(project, "z_q"),
        variables=("probs", "z_p"),
        shared=("z_q",),
        follows=(0,),
        bad={"z_q": 9.0},
    ),
    _c51("categorical_q_learning", lambda d: {}),
    _c51("categorical_double_q_learning", lambda d: {"q_t_selector": d.normal(A)}),
    Row(
        "losses.quantile_regression_loss",
        lambda d: {
            "dist_src": d.normal(2),
            "tau_src": d.unit(2),
            "dist_target": d.unit(5) + 1 / 128,
        },
        each(pinball),
        {"huber_param": 0.7},
        variables=("dist_src",),
        constants=("dist_target",),
        bad={"tau_src": 1.5},
    ),
    Row(
        "losses.quantile_q_learning",
        lambda d: {
            "dist_q_tm1": d.normal(2, A),
            "tau_q_tm1": d.unit(2),
            **_step(d),
            "dist_q_t_selector": d.normal(1, A),
            "dist_q_t": d.normal(5, A),
            "mask": d.mask(A),
        },
        each(qr_dqn),
        {"huber_param": 0.7},
        variables=("dist_q_tm1",),
        constants=("dist_q_t", "r_t"),
        bad={"a_tm1": A},
    ),
    _elementwise("huber_loss", lambda x: huber(x, 0.75), delta=0.75),
    Row(
        "losses.l2_loss",
        _pair,
        lambda predictions, targets: (predictions - targets) ** 2 / 2,
        variables=("predictions", "targets"),
    ),
    Row(
        "losses.expectile_loss",
        _pair,
        lambda predictions, targets: (
            abs(0.8 - (targets < predictions)) * (targets - predictions) ** 2
        ),
        {"expectile": 0.8},
        variables=("predictions", "targets"),
    ),
    Row(
        "losses.transform_to_2hot",
        lambda d: {"scalar": d.normal()},
        each(lambda scalar: project([scalar], [1], np.linspace(-1.5, 1.5, 6))),
        BINS,
        variables=("scalar",),
        follows=(0,),
    ),
    Row(
        "losses.transform_from_2hot",
        lambda d: {"probs": d.unit(6)},
        lambda probs: probs @ np.linspace(-1.5, 1.5, 6),
        BINS,
        variables=("probs",),
    ),
    Row(
        "losses.transform_to_hl_gauss",
        lambda d: {"scalar": d.normal()},
        each(hl_gauss),
        BINS,
        variables=("scalar",),
        follows=(0,),
    ),
    Row(
        "losses.transform_from_hl_gauss",
        lambda d: {"probs": d.unit(6)},
        lambda probs: probs @ np.linspace(-1.25, 1.25, 6),
        BINS,
        variables=("probs",),
    ),
    _elementwise("signed_logp1", lambda x: np.sign(x) * np.log1p(abs(x))),
    _elementwise("signed_expm1", lambda x: np.sign(x) * np.expm1(abs(x))),
    _elementwise("signed_hyperbolic", hyperbolic),
    _elementwise("signed_parabolic", parabolic),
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
    Row(
        "losses.categorical_cross_entropy",
        lambda d: {"logits": d.normal(ATOMS), "labels": d.unit(ATOMS)},
        each(lambda logits, labels: -labels @ special.log_softmax(logits) / labels.sum()),
        variables=("logits", "labels"),
        bad={"labels": -0.5},
    ),
    Row(
        "losses.categorical_td_learning",
        lambda d: {
            "v_logits_tm1": d.normal(ATOMS),
            "r_t": d.normal(),
            "discount_t": d.unit() * d.flags(),
            "v_atoms_tm1": SUPPORT,
            "v_atoms_t": SUPPORT[:4],
            "v_logits_t": d.normal(4),
        },
        each(categorical_td, "v_atoms_tm1", "v_atoms_t"),
        variables=("v_logits_tm1",),
        constants=("r_t", "discount_t", "v_logits_t"),
        shared=("v_atoms_tm1", "v_atoms_t"),
    ),
    Row(
        "losses.transform_to_2hot[bins]",
        lambda d: {"scalar": d.normal(), "bins": SUPPORT},
        each(lambda scalar, bins: project([scalar], [1], bins), "bins"),
        variables=("scalar",),
        constants=("bins",),
        shared=("bins",),
        follows=(0,),
    ),
    Row(
        "losses.transform_from_2hot[bins]",
        lambda d: {"probs": d.unit(ATOMS), "bins": SUPPORT},
        lambda probs, bins: probs @ bins,
        variables=("probs",),
        constants=("bins",),
        shared=("bins",),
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
    Row(
        "losses.clip_gradient",
        lambda d: {"x": d.normal(2), "gradient_min": -2.0, "gradient_max": 2.0},
        lambda x, gradient_min, gradient_max: x,
        variables=("x",),
        shared=("gradient_min", "gradient_max"),
        follows=(0,),
        first_order=True,
    ),
    *map(_grpo, ("sequence", "token", "fixed")),
]
