"""How `rlcore` declares primitives and hand-written gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import rlcore_kernels

from ._base import Array, Arrays, Backend, DType, Shape

Specs = Sequence[tuple[Shape, DType]]

# Compiled graphs can hold only text and numbers, so they refer to both kinds by name.
PRIMITIVES: dict[str, "Primitive"] = {}
FIRST_ORDER_RULES: dict[str, "FirstOrder"] = {}


@dataclass(frozen=True, eq=False)
class Primitive:
    """An array function that a kernel of the same name computes instead, where there is one.

    It is called as ``primitive(be, *arrays, **integers)`` and returns a tuple of arrays.

    Attributes
    ----------
    portable
        The definition, in Array API terms.
    outputs
        Takes the same arguments, and lists each output's shape and dtype. None means that the
        primitive overwrites its first input, which is its one output.
    differentiable
        Whether derivatives of any order pass through it, as those of `portable`. Otherwise its
        inputs are constants.
    gradient
        An optional shortcut for eager reverse mode through a primitive of one output:
        ``gradient(be, cotangent, *inputs)`` gives the first input's cotangent, in
        differentiable array code. It serves when no other input needs one.
    fusible
        Whether `portable` is a short chain of steps that a compiler turns into one loop. On small
        arrays that beats leaving the compiled program for a kernel.
    sparse
        Whether much of the output may be 0. An adapter that gets zeroed memory for free may then
        pass the kernel ``cleared=1``, so that it leaves those parts, and their pages, untouched.
    """

    name: str
    portable: Callable[..., Arrays]
    outputs: Callable[..., Specs] | None
    differentiable: bool = False
    gradient: Callable[..., Array] | None = None
    fusible: bool = False
    sparse: bool = False

    def __call__(self, be: Backend, *inputs: Array, **options: int) -> Arrays:
        return be.launch(self, inputs, options)

    def kernel(self, be: Backend) -> rlcore_kernels.Kernel | None:
        return rlcore_kernels.find(self.name, be.platform) if be.kernels and be.platform else None


def primitive(
    outputs: Callable[..., Specs] | None, **traits: Any
) -> Callable[[Callable[..., Arrays]], Primitive]:
    """Declare the decorated function to be the portable definition of a `Primitive`."""

    def declare(portable: Callable[..., Arrays]) -> Primitive:
        PRIMITIVES[portable.__name__] = Primitive(portable.__name__, portable, outputs, **traits)
        return PRIMITIVES[portable.__name__]

    return declare


@dataclass(frozen=True, eq=False)
class FirstOrder:
    """A function with a hand-written gradient, and an error in place of any other derivative.

    It is called as ``rule(be, *arrays, **options)`` and returns one array.

    Attributes
    ----------
    name
        What error messages call it.
    forward
        ``forward(be, *inputs, save, **options)`` gives the result, followed by any arrays that
        `backward` needs if `save` is true.
    backward
        ``backward(be, cotangent, *inputs, *saved, **options)`` gives the gradients of the first
        `variables` inputs. The other inputs are constants.
    """

    name: str
    forward: Callable[..., Arrays]
    backward: Callable[..., Arrays]
    variables: int = 1

    def __post_init__(self) -> None:
        FIRST_ORDER_RULES[self.name] = self

    def __call__(self, be: Backend, *inputs: Array, **options: Any) -> Array:
        return be.first_order(self, inputs, options)

    def value(self, be: Backend, *inputs: Array, **options: Any) -> Array:
        return self.forward(be, *inputs, save=False, **options)[0]

    def refusal(self) -> TypeError:
        return TypeError(
            f"{self.name} has a first derivative in reverse mode only, but forward mode or a "
            "second derivative was asked for. Use plain backpropagation through it."
        )
