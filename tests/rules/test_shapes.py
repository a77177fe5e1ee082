"""Where an axis of length 1 broadcasts, and where it is a mistake."""

import numpy as np
import pytest

from rlcore import distributions as D
from rlcore import losses, returns
from support import assert_close

RNG = np.random.default_rng(0)


def test_one_flag_ends_the_episode_for_every_reward(lib):
    rewards, terminated = np.ones((3, 1, 2)) * [1, 10], np.array([0, 1, 0]).reshape(3, 1, 1) > 0
    result = returns.discounted_returns(lib(rewards), lib(terminated), gamma=0.5)
    assert_close(result, np.array([[[1.5, 15]], [[1, 10]], [[1, 10]]]))


@pytest.mark.only("torch", "jax")
def test_one_target_serves_an_ensemble_and_gets_the_sum_of_its_gradients(lib):
    values, target = lib(np.array([[1.0, 2.0], [3.0, 5.0]])), lib(np.array([[0.0, 1.0]]))
    assert_close(losses.l2_loss(values, target), np.array([[0.5, 0.5], [4.5, 8]]))
    assert_close(lib.grad(lambda x: losses.l2_loss(values, x))(target), np.array([[-4.0, -5.0]]))


def test_one_advantage_serves_every_token_and_valid_counts_them_all(lib):
    ratios, advantages, valid = lib((np.ones((2, 3)), np.array([[1.0], [5.0]]), [[True], [False]]))
    assert_close(losses.clipped_surrogate_pg_loss(ratios, advantages, 0.2), np.array(-3.0))
    loss = losses.clipped_surrogate_pg_loss(ratios, advantages, 0.2, valid=valid)
    assert_close(loss, np.array(-1.0))


@pytest.mark.parametrize(
    "make",
    [
        D.Categorical,
        D.Bernoulli,
        lambda x: D.MultiCategorical(x, (1, 3)),
        lambda x: D.DiagonalGaussian(x, x * x + 1),
        lambda x: D.SquashedGaussian(x, x * x + 1),
    ],
)
def test_kl_broadcasts_both_sides(lib, make):
    p, q = RNG.normal(size=(2, 1, 4)), RNG.normal(size=(1, 3, 4))
    full_p, full_q = lib(tuple(np.broadcast_arrays(p, q)))
    assert_close(make(lib(p)).kl(make(lib(q))), make(full_p).kl(make(full_q)))


ONES, ACTIONS = np.ones((3, 4)), np.zeros(3, int)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("targets", lambda: losses.l2_loss(np.ones(3), np.ones((3, 1)))),
        ("targets", lambda: losses.l2_loss(np.ones((3, 1)), np.ones(3))),
        ("targets", lambda: losses.l2_loss(np.ones((1, 4)), ONES)),  # the first sets the shape
        ("x", lambda: D.Categorical(ONES).log_prob(ACTIONS[:, None])),
        ("x", lambda: D.DiagonalGaussian(ONES, 1.0).log_prob(ONES[:, :1])),
        ("x", lambda: D.MultiCategorical(ONES, (2, 2)).log_prob(ACTIONS[:, None])),
        ("mask", lambda: D.Categorical(ONES, mask=ONES[:, :1])),
        ("q_t", lambda: losses.q_learning(ONES, ACTIONS, 0.0, 1.0, ONES[:, :1])),
        ("other's", lambda: D.DiagonalGaussian(ONES[:, :1], 1.0).kl(D.DiagonalGaussian(ONES, 1.0))),
        ("other's", lambda: D.Categorical(ONES).kl(D.Categorical(ONES[0]))),
    ],
)
def test_other_ranks_and_single_classes_are_refused(name, call):
    with pytest.raises(ValueError, match=f"^{name} .*shape"):
        call()
