"""How `rlcore` declares primitives and hand-written gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import rlcore_kernels

from ._types import Array, Arrays, Options, Specs

# Compiled graphs can hold only text and numbers, so they refer to these objects by name.
PRIMITIVES: dict[str, "Primitive"] = {}
FIRST_ORDER_RULES: dict[str, "FirstOrder"] = {}


class Runner(Protocol):
    """The part of a `Backend` that primitives and gradient rules call."""

    kernels: bool

    @property
    def platform(self) -> str | None: ...

    def launch(self, primitive: "Primitive", inputs: Arrays, options: Options) -> Arrays: ...

    def first_order(self, rule: "FirstOrder", inputs: Arrays, options: Options) -> Array: ...


@dataclass(frozen=True, eq=False)
class Primitive:
    """An array function that a kernel of the same name computes instead, where there is one.

    It is called as ``primitive(be, *arrays, **integers)`` and returns a tuple of arrays. If it is
    `eager_only`, its options may also be floats.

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
    slopes
        A shortcut for eager reverse mode, where each entry of an output depends only on its own
        entry or row of the first `slopes` inputs. After the outputs, the kernel writes each one's
        derivatives with respect to those inputs, in their shapes. It is used when no other input
        needs a gradient. Derivatives of higher order still come from `portable`.
    num_outputs
        How many outputs come before the slopes.
    gradient
        The same shortcut, where slopes would not do or be too large: a differentiable primitive,
        ``gradient(be, *inputs, cotangent)``, that gives the cotangent of the first input.
    fusible
        Whether `portable` is a short chain of steps that a compiler turns into one loop. On small
        arrays, that loop is faster than a call from the compiled program to a kernel.
    eager_only
        Whether compilers get `portable` at any size, so that they can fuse and export it.
    plain_gather
        Whether it only gathers rows. On a GPU, XLA does that as fast, and without a callback.
    sparse
        Whether much of the output may be 0. An adapter that gets zeroed memory for free may then
        pass the kernel ``cleared=1``, so that it leaves those parts, and their pages, untouched.
    """

    name: str
    portable: Callable[..., Arrays]
    outputs: Callable[..., Specs] | None
    differentiable: bool = False
    slopes: int = 0
    num_outputs: int = 1
    gradient: "Primitive | None" = None
    fusible: bool = False
    eager_only: bool = False
    plain_gather: bool = False
    sparse: bool = False

    def __call__(self, be: Runner, *inputs: Array, **options: float) -> Arrays:
        outputs = be.launch(self, inputs, options)
        return outputs[: self.num_outputs] if self.slopes else outputs

    def kernel_outputs(self, be: Runner, inputs: Arrays, options: Options) -> Specs:
        """Return the shape and dtype of each new array that the kernel writes, slopes included."""
        specs = [] if self.outputs is None else list(self.outputs(be, *inputs, **options))
        for x in inputs[: self.slopes] * self.num_outputs:
            specs.append((x.shape, x.dtype))
        return specs

    def kernel(self, be: Runner) -> rlcore_kernels.Kernel | None:
        """Return the kernel for the device of `be`, or None if there is none or they are off."""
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
        `variables` inputs.
    variables
        How many of the inputs, from the first on, carry gradient. The others are constants.
    selective
        Whether `backward` also takes `wanted`, a flag for each variable, and gives only the
        gradients of those that are flagged.
    kernel_bound
        Whether kernels do the heavy work, so that on a CPU any library may run the rest.
    """

    name: str
    forward: Callable[..., Arrays]
    backward: Callable[..., Arrays]
    variables: int = 1
    selective: bool = False
    kernel_bound: bool = True

    def __post_init__(self) -> None:
        FIRST_ORDER_RULES[self.name] = self

    def __call__(self, be: Runner, *inputs: Array, **options: Any) -> Array:
        return be.first_order(self, inputs, options)

    def value(self, be: Runner, *inputs: Array, **options: Any) -> Array:
        """Return the result alone, and save nothing for a backward pass."""
        return self.forward(be, *inputs, save=False, **options)[0]

    def gradients(self, backward: Callable[..., Arrays], wanted: Sequence[bool]) -> list[Array]:
        """Return a gradient or None for each input, given whether autodiff asks for each.

        `backward` runs the backward pass, and passes any keywords on as options.
        """
        given = [i < self.variables and (x or not self.selective) for i, x in enumerate(wanted)]
        options = {"wanted": tuple(given[: self.variables])} if self.selective else {}
        gradients = iter(backward(**options) if any(given) else ())
        return [next(gradients) if is_given else None for is_given in given]

    def unsupported_derivative(self) -> TypeError:
        return TypeError(
            f"{self.name} has a first derivative in reverse mode only, but forward mode or a "
            "second derivative was asked for. Use plain backpropagation through it."
        )
