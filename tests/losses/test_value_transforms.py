"""Transforms of values, and their inverses."""

import pickle

import numpy as np
import pytest

from rlcore import losses
from support import assert_close, assert_equal

NAN, INF = np.nan, np.inf
differentiable = pytest.mark.only("torch", "jax")


@differentiable
def test_slopes_at_zero(lib):
    slopes = {
        losses.signed_logp1: 1,
        losses.signed_expm1: 1,
        losses.signed_hyperbolic: 0.501,
        losses.signed_parabolic: 1 / 0.501,
        losses.huber_loss: 0,
    }
    for function, slope in slopes.items():
        assert_close(lib.grad(function)(lib([0.0])), np.array([slope]))
    assert_close(lib.transforms.grad(lib.transforms.grad(losses.huber_loss))(lib(0.0)), 1.0)


@pytest.mark.parametrize("name", ["logp1", "expm1", "hyperbolic", "parabolic"])
def test_released_pickles_find_the_squashing_functions(name):
    released = f"crlcore.losses._transforms\nsigned_{name}\n.".encode()
    assert pickle.loads(released) is getattr(losses, f"signed_{name}")


def test_transforms_invert(lib):
    x = lib([-1e4, -3.3, -1e-6, 1e-3, 7.0])
    assert_close(losses.signed_parabolic(losses.signed_hyperbolic(x)) / x, np.ones(5))
    assert_close(losses.signed_expm1(losses.signed_logp1(x)) / x, np.ones(5))
    y = lib([-10.0, -3.3, 0, 7, 10])
    assert_close(
        losses.transform_from_2hot(losses.transform_to_2hot(y, -10, 10, 21), -10, 10, 21), y
    )
    assert_close(
        losses.transform_from_hl_gauss(losses.transform_to_hl_gauss(y, -16, 16, 64), -16, 16, 64), y
    )
    assert_equal(
        losses.transform_to_2hot(lib([-INF, INF, NAN]), 0, 1, 2),
        np.array([[1, 0], [0, 1], [NAN, NAN]]),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.transform_to_2hot(0, 1, 1, 5), "above min_value"),
        (lambda: losses.transform_from_2hot([1, 0], 0, 1, 3), "num_bins"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_dreamers_bins_give_back_any_value_and_zero_for_uniform_probabilities(lib):
    half = np.expm1(np.linspace(0, 20, 128))
    bins, values = lib((np.concatenate([-half[:0:-1], half]), [-3e8, -7.5, 0, 1e-3, 42]))
    probs = losses.transform_to_2hot(values, bins=bins)
    assert_close(losses.transform_from_2hot(probs, bins=bins), values)
    assert float(losses.transform_from_2hot(lib(np.full(255, 1 / 255)), bins=bins)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": [0, 1], "num_bins": 2}, "bins replaces"),
        ({"bins": [0, 1, 1]}, "bins must be strictly increasing"),
        ({"bins": [0]}, "at least 2"),
        ({}, "min_value must be"),
    ],
)
def test_bad_bins(options, message):
    for transform in (losses.transform_to_2hot, losses.transform_from_2hot):
        with pytest.raises((TypeError, ValueError), match=message):
            transform([0.5, 0.5], **options)


def test_cross_entropy_with_masked_logits_and_an_empty_row(lib):
    labels, logits = lib(([[2.0, 2, 0], [0, 0, 0], [0, 0, 1]], [[0, 0, -np.inf]] * 3))
    assert_close(losses.categorical_cross_entropy(labels, logits), np.array([np.log(2), 0, np.inf]))
    if lib.differentiates:
        gradient = lib.grad(lambda x: losses.categorical_cross_entropy(labels[:2], x))(logits[:2])
        assert_close(gradient, np.zeros((2, 3)))
