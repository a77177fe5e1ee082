"""`FirstOrder` rules as autograd functions."""

from collections.abc import Callable
from typing import Any

import torch

from .._base import Backend
from .._primitive import FIRST_ORDER_RULES, FirstOrder
from .._types import Array, Arrays, Options
from . import via_numpy
from .lookup import backend_of
from .private import apply_eagerly
from .tensors import is_plain, operations_are_intercepted


class _BoundRule:
    """A rule with its backend and options, as one object that `torch.func` will not flatten."""

    def __init__(self, rule: FirstOrder, be: Backend, options: Options) -> None:
        self.rule, self.be, self.options = rule, be, options

    def run(self, function: Callable[..., Arrays], arrays: Arrays, **extra: bool) -> Arrays:
        be, options = self.be, {**self.options, **extra}
        has_kernels = be.kernels and be.platform == "cpu" and not operations_are_intercepted()
        if has_kernels and self.rule.kernel_bound:  # Torch's threads would not help at any size
            return via_numpy.run(be, function, arrays, options, any_size=True)
        return function(be, *arrays, **options)


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    """A rule's forward pass. Its outputs are the result, then what the backward pass needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bound: _BoundRule, *inputs: Array) -> Arrays:
        return bound.run(bound.rule.forward, inputs, save=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Arrays) -> None:
        ctx.bound = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Array, *_: None) -> Arrays:
        def run(**extra: Any) -> Arrays:
            bound, arrays = ctx.bound, (cotangent, *ctx.saved_tensors)
            if torch.is_grad_enabled() or operations_are_intercepted():
                bound = _BoundRule(bound.rule, bound.be, {**bound.options, **extra})
                return _Backward.apply(bound, *arrays)
            return bound.run(bound.rule.backward, arrays, **extra)  # nothing can differentiate this

        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.bound.rule.gradients(run, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *_: Array) -> None:
        raise ctx.bound.rule.unsupported_derivative()


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass as a node of its own, so that differentiating it raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bound: _BoundRule, *arrays: Array) -> Arrays:
        return bound.run(bound.rule.backward, arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Arrays) -> None:
        ctx.bound = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Array) -> None:
        raise ctx.bound.rule.unsupported_derivative()

    jvp = backward


class _EagerForward(torch.autograd.Function):  # type: ignore[misc]
    """`_Forward` in the older form, which `torch.func` refuses and which takes half as long."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Arrays:
        output = _Forward.forward(*inputs)
        _Forward.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_Forward.backward)


_forward_eagerly = apply_eagerly(_EagerForward)


def first_order(name: str, kernels: bool, *inputs: Array, **options: Any) -> Array:
    """Apply the `FirstOrder` rule of that name. A compiled graph can hold all these arguments."""
    bound = _BoundRule(FIRST_ORDER_RULES[name], backend_of(inputs[0], kernels), options)
    is_eager = not operations_are_intercepted() and all(map(is_plain, inputs))
    return (_forward_eagerly if is_eager else _Forward.apply)(bound, *inputs)[0]
