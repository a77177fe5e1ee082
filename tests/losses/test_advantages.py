"""Normalised and group-relative advantages at the edges."""

import jax
import numpy as np
import pytest
import torch

from rlcore import losses
from support import assert_close, assert_equal

NAN = np.nan


def test_constant_advantages_are_exactly_zero(lib):
    assert_equal(losses.group_advantages(lib(np.full((1, 8), 0.7)), eps=0), np.zeros((1, 8)))
    assert_equal(losses.group_advantages(lib([[0.7]])), np.zeros((1, 1)))
    assert_equal(losses.normalize_advantages(lib([0.7])), np.zeros(1))


def test_advantages_of_an_empty_batch_carry_no_gradient():
    rewards = torch.zeros(0, 4, requires_grad=True)
    for function in (losses.group_advantages, losses.normalize_advantages):
        assert not function(rewards).requires_grad


def test_group_advantages_by_each_scale(lib):
    rewards, centred = lib([[1.0, 0], [10, 0]]), np.array([[0.5, -0.5], [5, -5]])
    by_group, by_batch = np.sign(centred) / np.sqrt(2), centred / np.std([1, 0, 10, 0], ddof=1)
    scales = {"none": centred, False: centred, "group": by_group, True: by_group, "batch": by_batch}
    for scale, expected in scales.items():
        assert_close(losses.group_advantages(rewards, scale=scale, eps=0), expected)


@pytest.mark.on_host
def test_a_missing_reward_is_refused_unless_it_is_left_out(lib):
    rewards = lib([[1, NAN, 0, 0.5]])
    for function in (losses.group_advantages, losses.normalize_advantages):
        with pytest.raises(ValueError, match="valid="):
            function(rewards)
    advantages = losses.group_advantages(rewards, scale=False, valid=[[1, 0, 1, 1]])
    assert_close(advantages, np.array([[0.5, 0, -0.5, 0]]))


def test_exported_programs_take_any_batch_size():
    class Normalize(torch.nn.Module):
        def forward(self, x):
            return losses.normalize_advantages(x, valid=x > 0)

    x = np.linspace(-1, 9, 20000, dtype="f")
    expected, sizes = Normalize()(x), {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Normalize(), (torch.ones(3),), dynamic_shapes=sizes)
    assert_close(program.module()(torch.from_numpy(x)), expected)
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), x.dtype)
    assert_close(jax.export.export(jax.jit(Normalize().forward))(any_size).call(x), expected)
