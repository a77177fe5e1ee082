"""Hand-written gradients as `jax.custom_vjp` functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .._base import Backend
from .._primitive import FirstOrder
from .._types import Array, Arrays


@functools.lru_cache(maxsize=256)
def with_gradient(be: Backend, rule: FirstOrder, options: tuple[tuple[str, Any], ...]) -> Any:
    """Return a JAX function for `rule`. `options` are pairs, so that the cache can hash them."""

    def not_differentiable(function: Callable[..., Any], **extra: Any) -> Any:
        """Wrap one of the rule's two passes, which a second derivative would differentiate."""

        def refuse(*_: Any) -> None:
            raise rule.unsupported_derivative()

        wrapped = jax.custom_jvp(
            lambda *arrays: be.run(function, arrays, {**dict(options), **extra})
        )
        wrapped.defjvp(refuse)
        return wrapped

    def forward(*primals: Any) -> Any:
        inputs = [x.value for x in primals]
        result, *saved = not_differentiable(rule.forward, save=True)(*inputs)
        # Residuals must be a tree of arrays, so each flag is kept in the tree's structure.
        return result, (inputs, saved, [() if x.perturbed else None for x in primals])

    def backward(residuals: Any, cotangent: Array) -> Arrays:
        inputs, saved, flags = residuals
        if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            return (None,) * len(inputs)

        def run(**extra: Any) -> Arrays:
            return not_differentiable(rule.backward, **extra)(cotangent, *inputs, *saved)

        return tuple(rule.gradients(run, [flag is not None for flag in flags]))

    function = jax.custom_vjp(lambda *inputs: rule.value(be, *inputs, **dict(options)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
