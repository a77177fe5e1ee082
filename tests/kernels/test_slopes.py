"""The gradients that kernels give eager Torch, against those of the primitives' definitions."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import rlcore
from rlcore import distributions, losses
from rlcore._primitives.policy import squashed_sample
from rlcore_backends import current
from slopes import WITH_SLOPES, assert_slopes_agree
from support import assert_close, assert_equal

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import agent_parts
import by_hand

ON_TORCH = pytest.mark.only("torch", kernels=True)


@ON_TORCH
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", WITH_SLOPES)
def test_slopes_equal_the_definitions_gradient(lib, name, dtype):
    assert_slopes_agree(current(), name, dtype)


@pytest.mark.parametrize(
    "pair", [*by_hand.PAIRS.values(), *agent_parts.PAIRS.values()], ids=lambda pair: pair.__name__
)
def test_results_and_gradients_equal_those_of_hand_written_torch(pair):
    by_hand.assert_same_numbers(pair)


@pytest.mark.parametrize("pair", by_hand.PAIRS.values(), ids=lambda pair: pair.__name__)
def test_a_gpu_would_launch_no_more_than_for_hand_written_torch(pair):
    ours, theirs = by_hand.count_operations(pair)
    assert 0 < ours <= theirs


def q_errors(q, next_q):
    return losses.q_learning(q, [1, 0], 1.0, 0.5, next_q)


@ON_TORCH
def test_a_target_may_come_from_inference_mode(lib):
    q = lib([[0.0, 1.0], [5.0, 0.0]]).requires_grad_()
    with torch.inference_mode():
        next_q = q + 0
    loss = losses.huber_loss(q_errors(q, next_q)).sum()
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(loss, q, retain_graph=True, create_graph=create_graph)
        assert_close(gradient, np.array([[0, -0.5], [1, 0]]))


@ON_TORCH
def test_a_retained_graph_outlives_a_change_to_an_input_and_a_freed_one_keeps_no_slopes(lib):
    q, next_q = lib([[0.0, 1.0], [5.0, 0.0]]).requires_grad_(), lib(np.ones((2, 2)))
    errors = q_errors(q, next_q)
    next_q.zero_()
    for retain_graph in (True, False):
        (gradient,) = torch.autograd.grad(errors.sum(), q, retain_graph=retain_graph)
        assert_close(gradient, np.array([[0, -1], [-1, 0]]))
    assert errors.grad_fn.slopes is None


@pytest.mark.only("numpy")
@pytest.mark.on_host
def test_one_transition_gives_a_numpy_scalar(lib):
    error = losses.q_learning(np.ones(2), 0, 1.0, 0.5, np.ones(2))
    assert type(error) is type(losses.huber_loss(error)) is np.float64


@ON_TORCH
def test_a_batch_of_cotangents(lib):
    q = lib([[0.0, 1.0], [5.0, 0.0]]).requires_grad_()
    rows = torch.autograd.grad(q_errors(q, q.detach()), q, lib(np.eye(2)), is_grads_batched=True)
    assert_close(rows[0], -np.array([[[0, 1], [0, 0]], [[0, 0], [1, 0]]]))


@ON_TORCH
def test_a_result_may_be_changed_in_place_before_the_backward_pass(lib):
    x = lib([0.5, -3.0]).requires_grad_()
    assert_close(torch.autograd.grad(losses.huber_loss(x).mul_(2).sum(), x)[0], np.array([1, -2]))


@ON_TORCH
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [0, 1])
def test_only_the_action_or_only_its_log_density_is_used(lib, used, create_graph):
    """`std` is computed from `mean`, and that path must count once."""
    mean, key = lib([[0.3, -2.0]]).requires_grad_(), rlcore.random.key(0)

    def gradient():
        results = distributions.SquashedGaussian(mean, mean.exp()).sample_and_log_prob(key)
        return torch.autograd.grad(results[used].sum(), mean, create_graph=create_graph)

    with rlcore.use_kernels(False):
        expected = gradient()
    assert_close(gradient(), expected)


@pytest.mark.only("numpy", "torch", kernels=True)
@pytest.mark.on_host
def test_the_kernel_squashes_to_the_same_bits_as_the_definition(lib):
    be, rng = current(), np.random.default_rng(0)
    mean, std, noise, low = lib(tuple(rng.normal(size=(4, 999))))
    inputs = mean, abs(std), noise, low, low + 3, be.xp.tanh(mean + abs(std) * noise)
    assert_equal(squashed_sample(be, *inputs)[0], squashed_sample.portable(be, *inputs)[0])


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.only("numpy")
@pytest.mark.on_host
def test_c51_takes_memory_linear_in_the_atoms(lib):
    atoms, logits = np.arange(3000, dtype="f"), np.zeros((2, 3000), "f")
    peak = peak_bytes(
        lambda: losses.categorical_q_learning(atoms, logits, 0, 1, 0.9, atoms, logits)
    )
    assert peak < 100 * atoms.nbytes


@pytest.mark.only("numpy", kernels=True)
@pytest.mark.on_host
def test_the_quantile_kernel_holds_no_pairs(lib):
    x = np.linspace(0, 1, 3000, dtype="f")
    assert peak_bytes(lambda: losses.quantile_regression_loss(x, x, x, 1.0)) < 20 * x.nbytes


@ON_TORCH
def test_a_gradient_with_a_graph_where_the_definition_leaves_an_input_unused(lib):
    """CISPO's ratio is a constant weight."""
    log_probs = lib([[-1.0, -2.0]]).requires_grad_()
    loss = losses.grpo_loss(
        log_probs,
        log_probs.detach(),
        [3.0],
        valid=[[True, True]],
        normalize="token",
        objective="cispo",
    )
    assert_close(torch.autograd.grad(loss, log_probs, create_graph=True)[0], np.full((1, 2), -1.5))


@ON_TORCH
def test_the_inputs_of_grpo_may_change_before_a_gradient_with_a_graph(lib):
    x, reference, advantages = lib(([[-1.0, -2.0]], [[-1.0, -2.0]], [3.0]))
    log_probs = 1 * x.requires_grad_()
    options = {"normalize": "token", "ref_log_probs": reference, "kl_coef": 0.1}
    loss = losses.grpo_loss(log_probs, log_probs, advantages, [[True, True]], **options)
    for array in (log_probs, reference, advantages):
        array.zero_()
    assert_close(torch.autograd.grad(loss, x, create_graph=True)[0], np.full((1, 2), -1.5))
