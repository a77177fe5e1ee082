"""Value losses, and transforms of values."""

import numpy as np
from scipy import special, stats

from .row import Row, each

A, ATOMS = 4, 5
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


def categorical_td(v_logits_tm1, r_t, discount_t, v_atoms_tm1, v_atoms_t, v_logits_t):
    target = project(r_t + discount_t * v_atoms_t, special.softmax(v_logits_t), v_atoms_tm1)
    return -target @ special.log_softmax(v_logits_tm1)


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
    Row(
        "losses.clip_gradient",
        lambda d: {"x": d.normal(2), "gradient_min": -2.0, "gradient_max": 2.0},
        lambda x, gradient_min, gradient_max: x,
        variables=("x",),
        shared=("gradient_min", "gradient_max"),
        follows=(0,),
        first_order=True,
    ),
]
