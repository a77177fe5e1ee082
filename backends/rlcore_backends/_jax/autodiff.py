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

    def not_differentiable(function: Callable[..., Any], **extra: bool) -> Any:
        """Wrap one of the rule's two passes, which a second derivative would differentiate."""

        def refuse(*_: Any) -> None:
            raise rule.unsupported_derivative()

        wrapped = jax.custom_jvp(
            lambda *arrays: be.run(function, arrays, {**dict(options), **extra})
        )
        wrapped.defjvp(refuse)
        return wrapped

    def forward(*inputs: Array) -> Any:
        result, *saved = not_differentiable(rule.forward, save=True)(*inputs)
        return result, (inputs, saved)

    def backward(residuals: Any, cotangent: Array) -> Arrays:
        inputs, saved = residuals
        gradients = not_differentiable(rule.backward)(cotangent, *inputs, *saved)
        return *gradients, *[None] * (len(inputs) - rule.variables)

    function = jax.custom_vjp(lambda *inputs: rule.value(be, *inputs, **dict(options)))
    function.defvjp(forward, backward)
    return function
