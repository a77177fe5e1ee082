"""Distributions over one of several actions."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rlcore
from rlcore import distributions as D
from rlcore._primitives.softmax import choose
from rlcore_backends import current
from support import assert_close, assert_equal, assert_fits, host
from table.distributions import greedy, mix, softmax

INF, N = np.inf, 20_000
KEY = np.uint32([0, 1])
differentiable = pytest.mark.only("torch", "jax")
DISCRETE = {
    "Categorical": (
        lambda x, mask: D.Categorical(x, mask=mask, temperature=0.5),
        lambda x, mask: softmax(2 * x, mask),
    ),
    "EpsilonSoftmax": (
        lambda x, mask: D.EpsilonSoftmax(x, 0.3, mask=mask),
        lambda x, mask: mix(softmax(x, mask), 0.3, mask),
    ),
    "EpsilonGreedy": (
        lambda x, mask: D.EpsilonGreedy(x, 0.3, mask=mask),
        lambda x, mask: mix(greedy(x, mask), 0.3, mask),
    ),
    "Greedy": (lambda x, mask: D.Greedy(x, mask=mask), greedy),
}
every_discrete = pytest.mark.parametrize(("make", "oracle"), DISCRETE.values(), ids=DISCRETE)


def test_a_logit_of_zero_masks_nothing_but_a_probability_of_zero_does(lib):
    values = lib([0.5, 0.5, 0.5, 0, 0, 0])
    assert host(D.Categorical(values).probs)[3:].sum() == pytest.approx(0.377541, abs=1e-6)
    for policy in (D.Categorical(values, mask=values > 0), D.Categorical(probs=values)):
        assert not host(policy.probs)[3:].any()
        assert_close(policy.probs, np.array([1, 1, 1, 0, 0, 0]) / 3)


def test_values_at_the_edges(lib):
    assert_close(D.Categorical(lib([0, 1, -INF])).entropy(), 0.582203)
    assert_close(D.categorical_kl_divergence(lib([0.0, 0]), lib([0.0, -200])), 99.30685)
    assert_close(
        D.categorical_kl_divergence(lib([[0.0, -200], [0, -INF]]), lib([[0.0, -INF]] * 2)),
        np.array([INF, 0]),
    )
    assert_close(D.EpsilonSoftmax(lib([0, 0, -INF]), 0.3).probs, np.array([0.5, 0.5, 0]))
    assert_close(D.EpsilonSoftmax(lib([0, -300.0]), 0.0).log_probs, np.array([0, -300]))
    assert_close(D.Categorical(lib([0, 0, -INF, -INF])).entropy(clip=0.5), 0.346574)
    assert_close(D.EpsilonGreedy(lib([0, INF, 1, INF]), 0.0).entropy(clip=0.25), 0.346574)
    assert_close(
        D.Categorical(lib([[3e38, -3e38, 3e38]] * 2), temperature=lib([1e-30, 0.0])).probs,
        np.array([[0.5, 0, 0.5]] * 2),
    )


def test_kl_is_zero_where_either_row_is_padding(lib):
    padding, row = [-INF, -INF], [0.0, 1.0]
    kl = D.categorical_kl_divergence(lib([padding, row, padding]), lib([row, padding, padding]))
    assert_equal(kl, np.zeros(3))


@differentiable
@every_discrete
def test_a_nan_logit_spoils_only_its_row_when_compiled(lib, make, oracle):
    logits, mask = np.array([[0, np.nan], [0, 1]]), np.ones((2, 2), bool)
    probs = lib.compile(lambda *arrays: make(*arrays).probs)(*lib((logits, mask)))
    assert_close(probs, np.stack([np.full(2, np.nan), oracle(logits[1], mask[1])]))


@differentiable
def test_entropy_gradient_beside_a_masked_action(lib):
    gradient = lib.grad(lambda x: 2 * D.Categorical(x).entropy())(lib([0, 1, -INF]))
    assert_close(gradient, 2 * np.array([0.196612, -0.196612, 0]))


@pytest.mark.parametrize("width", [3, 1000])
def test_extreme_uniforms_never_draw_a_masked_action(lib, width):
    log_probs = np.where(np.arange(width) == 1, 0, -INF)[None]
    (actions,) = choose(current(), lib(log_probs), lib([[0.0, 1 - 2.0**-23]]))
    assert_equal(actions, np.array([[1, 1]]))


@every_discrete
@given(
    logits=arrays(
        "f",
        (3, 4),
        elements=st.sampled_from([0.0, 1.0, -INF])
        | st.floats(-30, 30, width=32, allow_subnormal=False),
    ),
    mask=arrays(bool, (3, 4)),
    junk=st.sampled_from([np.nan, INF, -INF, 3e38]),
)
def test_masked_logits_may_hold_anything(lib, make, oracle, logits, mask, junk):
    legal = mask & (logits > -INF)
    expected = np.array(
        [
            oracle(x.astype(float), m) if m.any() else np.zeros(4)
            for x, m in zip(logits, legal, strict=True)
        ]
    )
    spoilt, mask = lib(np.where(mask, logits, junk)), lib(mask)
    policy = make(spoilt, mask)
    assert_close(policy.probs, expected)
    assert not host(policy.probs)[~legal].any()
    empty = ~legal.any(axis=1)
    assert not host(policy.entropy())[empty].any()
    assert_close(policy.kl(policy), np.zeros(3))

    def total(x):
        policy = make(x, mask)
        return (
            policy.entropy()
            + policy.kl(D.Categorical(x, mask=mask))
            + policy.probs[:, 0]
            + policy.log_prob([1, 1, 1])
        )

    if lib.differentiates:
        gradient = host(lib.grad(total)(spoilt))
        assert np.isfinite(gradient).all()
        assert not gradient[~legal].any()


@every_discrete
def test_draws_follow_the_probabilities(lib, make, oracle):
    logits, mask = (
        np.array([[1, 0.5, 9, 1, -1], [0, 0, 0, 2, 2]]),
        np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]], bool),
    )
    policy = make(lib(logits), lib(mask))
    actions, log_probs = policy.sample_and_log_prob(KEY, (N // 2, 2))
    assert tuple(actions.shape) == (N // 2, 2, 2)
    assert_equal(log_probs, policy.log_prob(actions))
    for row in range(2):
        assert_fits(host(actions)[..., row], oracle(logits[row], mask[row]))


def test_draws_from_a_large_vocabulary(lib):
    logits = np.where(np.arange(3000) % 7 == 0, np.cos(np.arange(3000)), -INF)
    assert_fits(D.Categorical(lib(logits)).sample(KEY, N), softmax(logits))


@pytest.mark.on_host
def test_choosing_from_a_row_without_actions_raises(lib):
    policy = D.Categorical(lib(np.zeros((2, 2))), mask=[[1, 0], [0, 0]])
    for choice in (lambda: policy.sample(KEY, 3), policy.mode):
        with pytest.raises(ValueError, match=r"got none in row \[1\]"):
            choice()


@differentiable
def test_choosing_from_a_row_without_actions_gives_minus_one_when_compiled(lib):
    def choices(logits, key):
        return D.Categorical(logits).sample(key), D.Categorical(logits).mode()

    assert_equal(
        lib.compile(choices)(lib([[-INF, 0], [-INF, -INF]]), lib(KEY)), (np.array([1, -1]),) * 2
    )


@differentiable
def test_hessian_vector_product_of_a_large_kl_is_the_fisher(lib):
    logits, vector = np.random.default_rng(0).normal(size=(2, 3, 4000))
    old, v = D.Categorical(lib(logits)), lib(vector)

    def kl(x):
        return old.kl(D.Categorical(x)).sum()

    if lib.name == "jax":
        product = jax.jit(jax.grad(lambda x: (jax.grad(kl)(x) * v).sum()))(lib(logits))
    else:
        product = torch.autograd.functional.vhp(kl, lib(logits), v)[1]
    p = np.array([softmax(row) for row in logits])
    assert_close(product * 4000, 4000 * p * (vector - (p * vector).sum(1, keepdims=True)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (D.Categorical, "exactly one of logits and probs must be given, got neither"),
        (lambda: D.Categorical(1.0), "logits must have a last axis"),
        (lambda: D.Categorical([[0, 0], [0]]), "logits must be a rectangular array"),
        (lambda: D.Categorical(np.zeros(2, complex)), "logits must hold real numbers"),
        (lambda: D.Categorical([0, 0], mask=[0, -INF]), "mask must be boolean, or 0 and 1"),
        (lambda: D.Categorical([0, 0]).log_prob(0.0), "x must hold integers"),
        (lambda: D.Categorical([0, 0]).entropy(clip=-1), "clip must be at least 0"),
        (lambda: D.Categorical([0, 0]).sample(np.stack([KEY, KEY])), "rng must be a single key"),
        (lambda: D.Categorical([0, 0]).kl(D.Categorical([0, 0, 0])), "same actions"),
        (lambda: D.Categorical([0, 0]).kl(D.DiagonalGaussian([0], 1)), "other must be a discrete"),
        (lambda: D.EpsilonGreedy([0, 0], None), "epsilon must be a number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@differentiable
def test_masking_with_the_least_float_leaves_gradients_finite(lib):
    def total(x, temperature=0.5):
        policy = D.Categorical(x, temperature=temperature)
        others = rlcore.losses.token_entropy(x) + D.Categorical(x).kl(D.Categorical([0, 0, 0]))
        return 2 * (policy.entropy() + others)

    least, masked = lib([0, 1, np.finfo("f").min]), lib([0, 1, -INF])
    assert_close(lib.grad(total)(least), lib.grad(total)(masked))
    assert_close(*(lib.grad(lambda t, x=x: total(x, t))(lib(0.5)) for x in (least, masked)))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0.75}, [1, 3]),
        ({"top_p": 0.7501}, [0, 1, 3]),
        ({"top_p": 1e-9}, [1]),
        ({"top_p": 1.0}, [0, 1, 2, 3]),
        ({"top_k": 3}, [0, 1, 3]),
        ({"top_k": 9}, [0, 1, 2, 3]),
        ({"top_k": 2, "top_p": 0.6}, [1]),
        ({"top_k": 2, "mask": [1, 0, 1, 1]}, [0, 3]),
        ({"top_k": 3, "mask": [1, 0, 0, 0]}, [0]),
        ({"top_p": 0.5, "mask": [0, 0, 0, 0]}, []),
        ({"top_p": 0.7, "temperature": 0.5}, [1]),
        ({"top_p": 0.5, "temperature": np.inf}, [1, 3]),
        ({"top_p": 0.9, "temperature": 0.0}, [1]),
    ],
)
def test_top_k_and_top_p(lib, options, kept):
    probs = D.Categorical(probs=lib([0.125, 0.5, 0.125, 0.25]), **options).probs
    assert np.flatnonzero(host(probs)).tolist() == kept


@pytest.mark.parametrize("width", [10, 1000])
def test_top_p_of_tied_and_of_vanishing_actions(lib, width):
    kept = host(D.Categorical(lib(np.zeros(width)), top_p=0.3).probs) > 0
    assert np.flatnonzero(kept).tolist() == list(range(3 * width // 10))
    logits = lib(-50.0 * np.arange(width))
    assert_close(D.Categorical(logits, top_p=1.0).log_probs, logits)


def test_one_hot_draws_are_exact_and_follow_the_mixture(lib):
    logits, key = lib([[0.0, 3.0, -np.inf, 1.0]]), lib(np.uint32([0, 1]))
    policy, plain = D.OneHotCategorical(logits, unimix=0.3), D.EpsilonSoftmax(logits, 0.3)
    (x, log_probs), (actions, expected) = (d.sample_and_log_prob(key, 99) for d in (policy, plain))
    assert_equal((x, policy.sample(key, 99)), (np.eye(4)[host(actions)],) * 2)
    assert_equal(
        (log_probs, policy.log_prob(x), policy.mode()), (expected, expected, [[0, 1, 0, 0]])
    )


@pytest.mark.only("torch", "jax")
def test_one_hot_gradients_pass_straight_through(lib):
    logits, weights, key = lib(([0.0, 3.0, -np.inf, 1.0], [1.0, -2, 3, 5], np.uint32([0, 1])))

    def gradient(read):
        return lib.grad(lambda x: read(D.OneHotCategorical(x, unimix=0.1)))(logits)

    expected = gradient(lambda policy: weights * policy.probs)
    assert_close(gradient(lambda policy: weights * policy.sample(key)), expected)
    assert_close(gradient(lambda policy: weights * policy.mode()), expected)
    frozen = gradient(lambda d: weights * (d.sample(key, reparameterize=False) + d.probs))
    assert_close(frozen, expected)
    action = int(D.EpsilonSoftmax(logits, 0.1).sample(key))
    score = gradient(lambda policy: policy.log_probs[action])
    assert_close(gradient(lambda policy: policy.log_prob(policy.sample(key))), score)
