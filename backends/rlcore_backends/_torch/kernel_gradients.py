"""Eager kernels under autograd, by way of their primitives' `slopes` or `gradient`."""

from typing import Any

import torch

from .._cuda import EagerCudaBackend
from .._primitive import Primitive
from .._types import Array, Arrays, Options
from .launch import Launcher, find_launcher
from .private import apply_eagerly, retains_graph

#: A launch, apart from its inputs. Autograd takes it as one argument, which has no gradient.
_Call = tuple[EagerCudaBackend, Primitive, Launcher, Options]


def _save_inputs(ctx: Any, inputs: Arrays) -> None:
    """Save `inputs`, copying any that was made in inference mode, which autograd would refuse."""
    if any(map(torch.Tensor.is_inference, inputs)):
        inputs = tuple(x.clone() if x.is_inference() else x for x in inputs)
    ctx.save_for_backward(*inputs)


class _WithSlopes(torch.autograd.Function):  # type: ignore[misc]
    """The kernel gives the outputs and their slopes, so the backward pass only multiplies."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Array) -> Arrays:
        _, primitive, launcher, options = ctx.call = call
        written = launcher(inputs, options)
        ctx.slopes = written[primitive.num_outputs :]
        ctx.set_materialize_grads(False)
        _save_inputs(ctx, inputs)
        return written[: primitive.num_outputs]

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Arrays:
        # The slopes are not among the saved tensors, since unpacking those would refuse an input
        # that has been changed in place. So they are freed here, when autograd frees the others.
        slopes, wanted = ctx.slopes, ctx.needs_input_grad[1:]
        if not retains_graph():
            ctx.slopes = None
        if not slopes or torch.is_grad_enabled():
            return None, *_from_definition(ctx.call, ctx.saved_tensors, wanted, cotangents)
        gradients: list[Array] = [None] * len(wanted)
        variables = len(slopes) // len(cotangents)
        for place, slope in enumerate(slopes):
            output, i = divmod(place, variables)
            if wanted[i] and (cotangent := cotangents[output]) is not None:
                while cotangent.ndim < slope.ndim:
                    cotangent = cotangent.unsqueeze(-1)
                if gradients[i] is None:
                    gradients[i] = slope * cotangent
                else:
                    gradients[i] = torch.addcmul(gradients[i], slope, cotangent)
        return None, *gradients


def _from_definition(call: _Call, inputs: Arrays, wanted: Any, cotangents: Arrays) -> list[Array]:
    """Return gradients through the portable definition, which can be differentiated again."""
    (be, primitive, _, options), create_graph = call, torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may have been computed from another. Fresh views keep their gradients apart.
        inputs = tuple(x.view_as(x) for x in inputs)
        outputs = primitive.portable(be, *inputs, **options)
    used = [(x, c) for x, c in zip(outputs, cotangents, strict=True) if c is not None]
    if not used:
        return [None] * len(wanted)
    outputs, cotangents = zip(*used, strict=True)
    variables = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = torch.autograd.grad(
        outputs, variables, cotangents, create_graph=create_graph, allow_unused=True
    )
    gradients = iter(found)
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


class _WithGradient(torch.autograd.Function):  # type: ignore[misc]
    """A kernel in the forward pass, and its primitive's `gradient` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Array) -> Array:
        _, _, launcher, options = ctx.call = call
        _save_inputs(ctx, inputs)  # not the output, which the caller may change in place
        return launcher(inputs, options)[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Arrays:
        (be, primitive, _, _), inputs = ctx.call, ctx.saved_tensors
        return None, *primitive.gradient(be, *inputs, cotangent), *[None] * (len(inputs) - 1)


_with_slopes, _with_gradient = apply_eagerly(_WithSlopes), apply_eagerly(_WithGradient)


def launch(be: EagerCudaBackend, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
    """Return a primitive's outputs for plain tensors, from its kernel if autograd allows."""
    if launcher := find_launcher(be, primitive):
        last_variable = -1
        if primitive.differentiable and torch.is_grad_enabled():
            for i, x in enumerate(inputs):
                if x.requires_grad:
                    last_variable = i
        if last_variable < 0:
            return launcher(inputs, options)
        if last_variable < primitive.slopes:
            return _with_slopes((be, primitive, launcher, options), *inputs)
        if last_variable == 0 and primitive.gradient:
            return (_with_gradient((be, primitive, launcher, options), *inputs),)
    return primitive.portable(be, *inputs, **options)
