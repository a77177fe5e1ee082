"""Distributions over trees of actions."""

import gymnasium
import numpy as np
import pytest

from rlcore import distributions as D
from rlcore import random, trees
from support import assert_close, assert_equal, assert_fits, host

KEY = np.uint32([0, 1])
X = np.array([[0.5, -0.25, 0.0], [1.0, -2, 0.25]])


def policy(x):
    """Its keys are not in sorted order."""
    arm = D.Joint((D.SquashedGaussian(x, 0.5), D.MultiCategorical(x, (1, 2))))
    return D.Joint({"wheel": D.Categorical(x), "lights": D.Bernoulli(x), "arm": arm})


def test_an_action_belongs_to_the_gymnasium_space():
    spaces = gymnasium.spaces
    arm = spaces.Tuple([spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([1, 2])])
    space = spaces.Dict(wheel=spaces.Discrete(3), lights=spaces.MultiBinary(3), arm=arm)
    joint = policy(X[0].astype("f"))
    assert joint.sample(KEY) in space
    assert joint.mode() in space
    space.seed(0)
    action = space.sample()
    assert joint.log_prob(action).shape == ()


def test_log_probs_add_up_over_parts_and_bernoulli_entries(lib):
    joint = policy(lib(X))
    x, log_probs = joint.sample_and_log_prob(lib(KEY), 4)
    assert_equal(x, joint.sample(lib(KEY), 4))
    terms = {name: host(part.log_prob(x[name])) for name, part in joint.parts.items()}
    assert_close(log_probs, terms["wheel"] + terms["arm"] + terms["lights"].sum(-1))
    assert_close(joint.log_prob(x), log_probs)
    assert joint.batch_shape == (2,)


def test_bernoulli_parts_alone_sum_only_the_axes_that_cannot_be_the_batch(lib):
    one, three, bit = D.Bernoulli(lib(np.zeros(2))), D.Bernoulli(lib(X * 0)), np.log(2)
    assert_close(D.Joint([one, one]).entropy(), np.full(2, 2 * bit))
    assert_close(D.Joint([three, one]).entropy(), np.full(2, 4 * bit))
    assert_close(D.Joint([three, three], batch_ndim=1).entropy(), np.full(2, 6 * bit))


@pytest.mark.parametrize("stateful", [False, True])
def test_equal_parts_are_drawn_independently(lib, stateful):
    coin, rng = D.Categorical(lib([0.0, 0.0])), random.Generator(0) if stateful else lib(KEY)
    first, second = host(D.Joint((coin, coin)).sample(rng, 2000))
    assert_fits(2 * first + second, [1, 1, 1, 1])


@pytest.mark.only("torch", "jax")
@pytest.mark.costly
def test_a_compiler_gives_the_same_draws(lib):
    def draw(joint, key):
        return joint.sample_and_log_prob(key)

    arguments = policy(lib(X)), lib(KEY)
    assert_close(lib.compile(draw)(*arguments), draw(*arguments))


@pytest.mark.only("torch", "jax")
def test_draws_without_reparameterisation_give_the_score_function(lib):
    def both(mean):
        joint = D.Joint([D.DiagonalGaussian(mean, 1.0), D.SquashedGaussian(mean + 30, 1.0)])
        x, log_probs = joint.sample_and_log_prob(lib(KEY), reparameterize=False)
        return log_probs + x[0].sum(-1) + joint.sample(lib(KEY), reparameterize=False)[0].sum(-1)

    assert_close(lib.grad(both)(lib(X)), random.normal(random.split(KEY), X.shape).sum(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: D.Joint({}), "parts must hold a distribution"),
        (lambda: D.Joint({"a": X}), r"parts must be distributions, got ndarray at \['a'\]"),
        (lambda: D.Joint([D.Categorical(X), D.Categorical(X[0])]), "one batch_shape"),
        (lambda: D.Joint([D.Categorical(X), D.Bernoulli(X.T)]), "one batch_shape"),
        (lambda: policy(X).log_prob({"wheel": 0}), "x must be a tree like the parts"),
        (lambda: D.Joint([D.Greedy(X[0])] * 2).log_prob([0, [0, 0]]), "results of one shape"),
        (lambda: D.Joint([D.Greedy(X[0])] * 2).log_prob([[0], [0, 0]]), "results of one shape"),
        (lambda: D.Joint([D.Bernoulli(X), D.Bernoulli(X[:, :1])]), "needs batch_ndim"),
        (lambda: D.Joint([D.Bernoulli(X)], batch_ndim=3), "batch_ndim must be at most 2"),
        (lambda: policy(X).kl(D.Categorical(X)), "other must be a Joint"),
        (lambda: policy(X).kl(D.Joint([D.Categorical(X)])), "other's parts must"),
        (lambda: policy(X).sample(0), "rng must be a key"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_same_axes_are_summed_after_stacking_or_indexing(lib):
    joint, total = D.Joint([D.Bernoulli(lib(np.zeros((4, 3))))], batch_ndim=1), 3 * np.log(2)
    assert_close(trees.stack([joint, joint]).entropy(), np.full((2, 4), total))
    assert_close(trees.take(joint, 0).entropy(), total)
