"""The bundles of functions with rlax's signatures."""

import numpy as np
import pytest
import scipy.stats

from rlcore.compat import rlax
from support import assert_close, assert_equal, assert_fits
from table.distributions import softmax

INF = np.inf
KEY = np.uint32([0, 1])


@pytest.mark.parametrize(
    ("bundle", "expected", "clip"),
    [
        (rlax.softmax(2.0), lambda x: softmax(x / 2), INF),
        (rlax.clipped_entropy_softmax(2.0, 0.5), lambda x: softmax(x / 2), 0.5),
        (rlax.epsilon_softmax(0.3, 2.0), lambda x: 0.7 * softmax(x / 2) + 0.1, INF),
        (rlax.epsilon_greedy(0.3), lambda x: 0.7 * (x == x.max()) + 0.1, INF),
        (rlax.greedy(), lambda x: 1.0 * (x == x.max()), INF),
    ],
)
def test_rlax_bundles(lib, bundle, expected, clip):
    x, y = np.array([0.0, 2, 1]), np.array([1.0, 3, 0])
    assert_close(bundle.probs(lib(x)), expected(x))
    assert_close(bundle.logprob(lib(1), lib(x)), np.log(expected(x)[1]))
    assert_close(bundle.entropy(lib(x)), min(scipy.stats.entropy(expected(x)), clip * np.log(3)))
    assert_close(bundle.kl(lib(x), lib(y)), scipy.stats.entropy(expected(x), expected(y)))
    assert_fits(bundle.sample(KEY, lib(np.tile(x, (2000, 1)))), expected(x))


def test_rlax_trailing_arguments():
    clipped, x = rlax.clipped_entropy_softmax(), np.array([0.0, 1])
    for name, arguments in {
        "sample": (KEY, x),
        "probs": (x,),
        "logprob": (0, x),
        "entropy": (x,),
        "kl": (x, -x),
    }.items():
        assert_equal(getattr(clipped, name)(*arguments, "spec"), getattr(clipped, name)(*arguments))
        assert_equal(
            getattr(rlax.epsilon_greedy(), name)(*arguments, 0.4),
            getattr(rlax.epsilon_greedy(0.4), name)(*arguments),
        )
