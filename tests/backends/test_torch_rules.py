"""What Torch's documentation asks of custom operators, and of writes that it cannot see."""

import numpy as np
import pytest
import torch

import rlcore
import rlcore_backends
import rlcore_kernels
from rlcore._primitives.cases import CASES
from support import assert_close

ON_TORCH = pytest.mark.only("torch")


@pytest.mark.parametrize("with_kernel", [True, False])
def test_the_operator_passes_opcheck_on_transposed_input(monkeypatch, with_kernel):
    backend = rlcore_backends.choose("torch", "cpu")
    inputs, options = CASES["perturb"].arguments(backend, 0, 17, "float32")
    inputs = [x.nan_to_num(0, 3, -3) if x.is_floating_point() else x for x in inputs]
    inputs[0] = inputs[0].T.contiguous().T
    if not with_kernel:
        monkeypatch.setattr(rlcore_kernels, "find", lambda *_: None)
    arguments = " ".join(["perturb", *options]), inputs, list(options.values())
    results = torch.library.opcheck(torch.ops.rlcore.launch.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@ON_TORCH
def test_vmap_over_nothing_and_a_vectorized_jacobian(lib):
    def score(logits):
        return rlcore.losses.token_log_probs(logits, [1, 2])

    assert torch.vmap(score)(lib(np.zeros((0, 2, 3)))).shape == (0, 2)
    logits, jacobian = lib(np.arange(6.0).reshape(2, 3)), torch.autograd.functional.jacobian
    assert_close(jacobian(score, logits, vectorize=True), jacobian(score, logits))


@ON_TORCH
def test_a_numpy_mask_may_be_overwritten_before_the_backward_pass(lib):
    logits, mask = lib([0.0, 0.0]).requires_grad_(), np.ones(2, bool)
    log_prob = rlcore.distributions.Categorical(logits, mask=mask).log_prob(0)
    mask[1] = False
    assert_close(torch.autograd.grad(log_prob, logits)[0], np.array([0.5, -0.5]))


@ON_TORCH
def test_autograd_notices_a_write_to_a_state_that_it_saved(lib):
    replay, weight = rlcore.replay.pure.make(4), lib([1.0]).requires_grad_()
    state = replay.init({"obs": lib([0.0]), "action": 0})
    product = (state.steps.obs * weight).sum()
    replay.add(state, [9.0], 0, 0.0, [9.0], False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
