"""Comparing a kernel's slopes with autograd. The CUDA tests import this too."""

import numpy as np
import torch

from rlcore._primitives.cases import CASES
from support import assert_close

WITH_SLOPES = [name for name, case in CASES.items() if case.primitive.slopes]


def assert_slopes_agree(be, name, dtype):
    """Entries count where the outputs are finite, as a row with NaN has no gradient to speak of."""
    case, compared = CASES[name], 0
    for seed, size in enumerate((1, 2, 17, 17, 33, 33, 70)):
        inputs, options = case.arguments(be, seed, size, dtype)
        variables = [x.requires_grad_() for x in inputs[: case.primitive.slopes]]
        outputs = case.primitive(be, *inputs, **options)
        assert "Slopes" in type(outputs[0].grad_fn).__name__
        cotangents = [torch.rand_like(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, variables, cotangents)
        by_definition = case.primitive.portable(be, *inputs, **options)
        expected = torch.autograd.grad(by_definition, variables, cotangents, materialize_grads=True)
        finite = np.isfinite(be.to_host(outputs[0]))
        for actual, wanted in zip(gradients, expected, strict=True):
            assert_close(be.to_host(actual)[finite], be.to_host(wanted)[finite])
        compared += finite.sum()
    assert compared > 20
