"""The page on rlax: its recipes as they are written there, and what it says of differences."""

import inspect
import re
from pathlib import Path

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

import rlcore
from rlcore import losses, normalizers

PAGE = (Path(__file__).parents[2] / "docs" / "rlax.md").read_text("utf-8")
STEPS, ACTIONS = 12, 4


def rows(text):
    """Return the cells of each row that starts with code."""
    return [row.split(" | ") for row in re.findall(r"^\| (`.*) \|$", text, re.MULTILINE)]


RECIPES = [
    (section.splitlines()[0], theirs.strip("`"), ours.strip("` |"))
    for section in PAGE.split("\n## ")
    if "| There | Recipe |" in section
    for theirs, ours, *_ in rows(section)
]

#: Results that carry gradient in rlax and none in rlcore, or that rlax cannot differentiate.
VALUES_ONLY = r"returns\(|_returns_from_|advantage|tree_split_leaves"


def sequences(rng):
    values = rng.normal(size=STEPS + 1)
    return {
        "values": values,
        "v_tm1": values[:-1],
        "v_t": values[1:],
        "r_t": rng.normal(size=STEPS),
        "discount_t": rng.uniform(0.5, 1, STEPS) * (np.arange(STEPS) != 4),
        "q_tm1": rng.normal(size=(STEPS, ACTIONS)),
        "q_t": rng.normal(size=(STEPS, ACTIONS)),
        "a_tm1": rng.integers(ACTIONS, size=STEPS),
        "a_t": rng.integers(ACTIONS, size=STEPS),
        "pi_t": rng.dirichlet(np.ones(ACTIONS), STEPS),
        "mu_t": rng.uniform(0.1, 0.5, STEPS),
        "c_t": rng.uniform(size=STEPS),
        "rho_tm1": rng.lognormal(size=STEPS),
        "valid": np.arange(STEPS) % 3 != 0,
    }


def one_step(rng):
    return {name: x[0] for name, x in sequences(rng).items()} | {
        "dist_q_tm1": rng.normal(size=(5, ACTIONS)),
        "dist_q_t": rng.normal(size=(5, ACTIONS)),
        "tau": rng.uniform(size=5),
    }


def policies(rng):
    shape = (STEPS, ACTIONS)
    unbounded = "mu", "mu_1", "pi_logits", "mu_logits"
    fractions = "actions", "sigma", "sigma_1", "probs", "prior"
    return {
        **{name: rng.normal(size=shape) for name in unbounded},
        **{name: rng.uniform(0.1, 0.9, shape) for name in fractions},
        "action": rng.normal(size=ACTIONS),
        "noise_tm1": rng.normal(size=ACTIONS),
        "labels": rng.integers(2, size=shape).astype(float),
        "a_t": rng.integers(ACTIONS, size=STEPS),
        "weights": rng.uniform(size=STEPS),
    }


def two_trees(rng):
    tree, other = ({"a": rng.normal(size=3), "b": rng.normal(size=(3, 2, 4))} for _ in range(2))
    return {"tree": tree, "other": other, "flag": True, "mask": np.array([True, False, True])}


ARRAYS = {
    "Returns": sequences,
    "V-trace": sequences,
    "Errors over sequences": sequences,
    "Errors of one step": one_step,
    "Distributions and noise": policies,
    "Transforms": lambda rng: {"x": 10 * rng.normal(size=STEPS)},
    "Trees": two_trees,
}
SETTINGS = {
    "alpha": 0.3, "clip": 1.7, "damping": 0.15, "fraction": 0.25, "high": 3.0, "i": 1,
    "lambda_": 0.8, "low": -2.0, "n": 5, "stddev": 0.4, "tx": rlax.SIGNED_HYPERBOLIC_PAIR,
}  # fmt: skip

#: The names that the page defines in its text.
SHORTHANDS = {
    "qa_tm1": "pick(q_tm1, a_tm1)",
    "qa_t": "pick(q_t, a_t)",
    "log_rhos": "jnp.log(pick(pi_t, a_t) / mu_t)",
    "steps": "v_tm1, v_t, r_t, discount_t, rho_tm1",
    "leaky_rho": "alpha * jnp.minimum(1, rho_tm1) + (1 - alpha) * rho_tm1",
}


@pytest.fixture(scope="module")
def page_names():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    return names


@pytest.fixture
def _double_precision():
    """In float32, rlax's `signed_parabolic` keeps only about four digits."""
    with jax.enable_x64():
        yield


@pytest.fixture
def _same_noise(monkeypatch):
    """Give rlax the draws that rlcore makes from a key."""

    def dirichlet(key, alpha, shape):
        return rlcore.random.dirichlet(key, alpha, shape)

    monkeypatch.setattr(jax.random, "normal", rlcore.random.normal)
    monkeypatch.setattr(jax.random, "dirichlet", dirichlet)


@pytest.mark.usefixtures("_double_precision", "_same_noise")
@pytest.mark.parametrize(
    ("section", "theirs", "ours"), RECIPES, ids=[re.match(r"\w+", row[1])[0] for row in RECIPES]
)
def test_recipe(page_names, section, theirs, ours):
    arrays = jax.tree.map(jnp.asarray, ARRAYS[section](np.random.default_rng(0)))
    floats = {name: x for name, x in arrays.items() if jax.tree.leaves(x)[0].dtype.kind == "f"}
    floats.pop("labels", None)  # rlax wants them as floats, but they are 0 or 1

    def evaluate(code, library, floats):
        names = {**page_names, **library, **SETTINGS, "key": jax.random.key(0), **arrays, **floats}
        for name, meaning in SHORTHANDS.items():
            if re.search(rf"\b{name}\b", code):
                names[name] = eval(meaning, names)
        return eval(code, names)

    def results(code, library):
        if re.search(VALUES_ONLY, theirs):
            return evaluate(code, library, floats)
        value, pullback = jax.vjp(lambda floats: evaluate(code, library, floats), floats)
        cotangent = jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape), value)
        return value, pullback(cotangent)

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=5e-5, atol=5e-5, strict=True),
        results(ours, {}),
        results(theirs, {**vars(rlax), "distrax": distrax}),
    )


@pytest.mark.parametrize("name", SHORTHANDS)
def test_shorthands_are_the_pages(name):
    assert f"`{name}` is `{SHORTHANDS[name]}`" in PAGE.replace("\n", " ")


def test_each_name_of_rlax_has_a_row():
    # A few names are importable from rlax without being in its `__all__`.
    public = {name for name, x in vars(rlax).items() if name[0] != "_" and not inspect.ismodule(x)}
    listed = {name for row in rows(PAGE) for name in re.findall(r"\w+", row[0])}
    assert not {*rlax.__all__, *public} - listed


def test_pop_arts_rate_is_the_step_size_times_the_targets_of_a_task():
    rng, tasks, step_size = np.random.default_rng(0), jnp.arange(6) % 2, 0.05
    layer = {"w": jnp.asarray(rng.normal(size=(4, 2))), "b": jnp.asarray(rng.normal(size=2))}
    init, update = rlax.popart(2, step_size, scale_lb=1e-4, scale_ub=1e4)
    theirs, ours = init(), normalizers.PopArt.init(2, rate=3 * step_size)
    weight, bias, is_own_task = layer["w"], layer["b"], tasks[:, None] == jnp.arange(2)
    for targets in jnp.asarray(rng.normal(3, 2, size=(5, 6))):
        layer, theirs = update(layer, theirs, targets, tasks)
        ours, weight, bias = ours.update(
            jnp.stack([targets, targets], axis=1), weight, bias, unit_axis=-1, valid=is_own_task
        )
    np.testing.assert_allclose(ours.mean, theirs.shift, rtol=1e-5)
    np.testing.assert_allclose(ours.var, theirs.scale**2, rtol=1e-5)
    np.testing.assert_allclose(weight, layer["w"], rtol=1e-5)
    np.testing.assert_allclose(bias, layer["b"], rtol=1e-5)


def test_only_rlax_lets_gradient_reach_quantile_targets():
    def slope(module):
        loss = jax.grad(module.quantile_regression_loss, argnums=2)
        return loss(jnp.zeros(1), jnp.full(1, 0.25), jnp.ones(1)).item()

    assert (slope(losses), slope(rlax)) == (0, 0.25)


@pytest.mark.parametrize(
    "name", ["signed_logp1", "signed_expm1", "signed_hyperbolic", "signed_parabolic"]
)
def test_only_rlaxs_slopes_jump_at_zero(name):
    ours, theirs = (jax.grad(getattr(module, name)) for module in (losses, rlax))
    np.testing.assert_allclose(ours(0.0), theirs(1e-6), rtol=1e-3)
    assert theirs(0.0) < 0.01
