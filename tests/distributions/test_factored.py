"""Distributions over several independent choices."""

import numpy as np
import pytest
import scipy.stats

from rlcore import distributions as D
from support import assert_close, assert_fits, host
from table.distributions import softmax

INF, N = np.inf, 20_000
KEY = np.uint32([0, 1])


def test_factored_draws_are_independent(lib):
    logits = np.array([0, 1, 0, -INF, 2.0])
    actions = host(D.MultiCategorical(lib(logits), np.array([2, 3])).sample(KEY, N))
    assert_fits(actions @ [3, 1], np.outer(softmax(logits[:2]), softmax(logits[2:])).ravel())
    bits = host(D.Bernoulli(probs=lib([0.2, 0.7, 0.0, 1.0])).sample(KEY, N))
    assert_fits(bits[:, :2] @ [2, 1], np.outer([0.8, 0.2], [0.3, 0.7]).ravel())
    assert (bits[:, 2:] == [0, 1]).all()


def test_factored_entropy_clip_and_kl_to_other_kinds(lib):
    assert_close(
        D.MultiCategorical(lib([0, 0, 0, -INF, 0]), (2, 3)).entropy(clip=0.5), np.log(4) / 2
    )
    assert_close(
        D.Bernoulli(probs=lib(0.25)).kl(D.Categorical(lib([0.0, 0]))),
        scipy.stats.entropy([3, 1], [1, 1]),
    )
    assert_close(D.Bernoulli(lib([-200.0, 200])).log_prob(lib([True, True])), np.array([-200, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: D.Bernoulli(0.0, probs=0.5), "got both"),
        (lambda: D.Bernoulli(probs=[1.5]), r"probs must be in \[0, 1\]"),
        (lambda: D.MultiCategorical([0, 0, 0], (2, 2)), "the sum of sizes"),
        (lambda: D.MultiCategorical([0, 0], (2, 0)), "sizes must be one or more positive"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_negative_action_is_told_both_limits():
    with pytest.raises(ValueError, match=r"x must be at least 0 and below \(1, 2\), got -1"):
        D.MultiCategorical([0.0, 1, 2], (1, 2)).log_prob([-1, 0])
