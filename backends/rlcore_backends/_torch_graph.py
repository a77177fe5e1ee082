"""What only `torch.compile` needs. Importing this loads dynamo, which takes over a second."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from . import _torch_autograd
from ._base import Array

# If dynamo traced into the function, compiling `torch.func.grad` of it would give zeros.
first_order = torch.compiler.allow_in_graph(_torch_autograd.first_order)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _must_be_one_graph() -> bool:
    return InstructionTranslator.current_tx().one_graph


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _value_while_tracing(x: Array) -> Any:
    return x.item()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _between_graphs(x: Array) -> Any:
    return x.tolist()


def constant_integers(x: Array) -> Any:
    """Read sizes from NumPy integers, which the compiler traces as it does tensors."""
    if not _must_be_one_graph():
        return _between_graphs(x)
    traced = torch.as_tensor(x)
    # Adding 0 gives a plain constant. The compiler cannot take the type of the one returned.
    values = [_value_while_tracing(size) + 0 for size in traced.reshape(-1)]
    torch._assert_async(  # the compiler itself would not notice new values
        (traced == torch.tensor(values)).all(),
        "a size that was given to rlcore as a NumPy integer has changed since "
        "torch.compile(fullgraph=True) read it; pass Python ints",
    )
    return values if x.ndim else values[0]
