"""What only `torch.compile` needs.

Importing this module loads dynamo, the tracer of `torch.compile`, which takes over a second. So the
adapter imports it only while it is being compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import trees
from .._types import Array
from . import autograd
from .private import assert_in_graph, compiling_full_graph

# If dynamo traced into the function, compiling `torch.func.grad` of it would give zeros.
first_order = torch.compiler.allow_in_graph(autograd.first_order)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph_breaks_are_forbidden() -> bool:
    return compiling_full_graph()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _read_while_tracing(x: Array) -> Any:
    return x.item()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_at_a_graph_break(x: Array) -> Any:
    return x.tolist()


def constant_integers(x: Array) -> Any:
    """Return sizes that were given as NumPy integers, which dynamo traces as tensors, as ints."""
    if not _graph_breaks_are_forbidden():
        return _read_at_a_graph_break(x)
    traced = torch.as_tensor(x)
    # Dynamo cannot take the `type` of a constant result. Adding 0 makes it an ordinary int.
    values = [_read_while_tracing(size) + 0 for size in traced.reshape(-1)]
    # The values are now fixed in the graph, and dynamo would not compile again for new ones.
    assert_in_graph(
        (traced == torch.tensor(values)).all(),
        "a size that was given to rlcore as a NumPy integer has changed since "
        "torch.compile(fullgraph=True) read it; pass Python ints",
    )
    return values if x.ndim else values[0]


def while_loop(condition: Callable[[Any], Array], step: Callable[[Any], Any], carry: Any) -> Any:
    """Put `Backend.while_loop` into the graph as one operation."""

    def as_tree(leaves: Sequence[Array]) -> Any:
        remaining = iter(leaves)
        return trees.map(lambda _: next(remaining), carry)

    def copies(tree: Any) -> tuple[Array, ...]:
        # Torch's loop wants the same strides in every turn. And a turn may neither write into its
        # inputs, nor return tensors that share memory with them or with each other.
        leaves = trees.leaves(tree)
        return tuple([x.detach().clone(memory_format=torch.contiguous_format) for x in leaves])

    with torch.no_grad():
        last = torch.while_loop(
            lambda *leaves: condition(as_tree(leaves)),
            lambda *leaves: copies(step(as_tree(copies(leaves)))),
            copies(carry),
        )
    return as_tree(last)
