"""The custom operator `rlcore::launch`, through which compilers and transforms run any kernel.

An operator takes only tensors, text and numbers. So its arguments are `call`, which is the name of
the primitive followed by the names of its options, then the input tensors, and then `values`, the
value of each integer option. A float option comes last in `call`, as ``name=value``.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

from .._primitive import PRIMITIVES, Primitive
from .._types import Array, Arrays, Options
from .launch import find_launcher
from .lookup import backend_of
from .private import in_func_transform, is_batched_by_old_vmap


def suits(primitive: Primitive, inputs: Arrays) -> bool:
    """Say whether to use the operator for this call, and not the portable definition."""
    # The operator has no derivative, and may not overwrite an input.
    if primitive.differentiable or primitive.eager_only or primitive.outputs is None:
        return False
    # The older vmap behind `is_grads_batched` accepts no batching rules for new operators.
    if not is_compiling() and any(map(is_batched_by_old_vmap, inputs)):
        return False
    # Under vmap the operator loops over the batch, which is slower than a short definition.
    return not (primitive.fusible and in_func_transform())


def _parse(call: str, values: list[int]) -> tuple[Any, Options]:
    """Return the primitive and the options that `as_operator` encoded."""
    name, *keys = call.split()
    floats = [key.split("=") for key in keys[len(values) :]]
    integers = dict(zip(keys, values, strict=False))
    return PRIMITIVES[name], integers | {key: float(text) for key, text in floats}


def _compute(call: str, inputs: list[Array], values: list[int]) -> list[Array]:
    primitive, options = _parse(call, values)
    be = backend_of(inputs[0])
    if launcher := find_launcher(be, primitive):
        outputs = launcher(tuple(inputs), options)
    else:
        outputs = primitive.portable(be, *inputs, **options)
    # `_empty_outputs` promises contiguous tensors, which a portable definition need not return.
    return [x.contiguous() for x in outputs]


def _empty_outputs(call: str, inputs: list[Array], values: list[int]) -> list[Array]:
    """Tell a compiler the shapes and dtypes of the outputs, without computing them."""
    primitive, options = _parse(call, values)
    specs = primitive.kernel_outputs(backend_of(inputs[0]), tuple(inputs), options)
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in specs]


def _vmap_rule(info: Any, in_dims: Any, call: str, inputs: list[Array], values: list[int]) -> Any:
    """Launch once for each item of the batch. Return the outputs, and the batch axis of each."""
    with_axes = list(zip(inputs, in_dims[1], strict=True))  # an unbatched input's axis is None
    if info.batch_size == 0:
        # There is no item to select, but a sum over the empty batch axis has an item's shape.
        item = [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in with_axes]
        outputs = [x[None][:0] for x in _empty_outputs(call, item, values)]
    else:
        results = []
        for i in range(info.batch_size):
            item = [x if axis is None else x.select(axis, i) for x, axis in with_axes]
            results.append(torch.ops.rlcore.launch(call, item, values))
        outputs = [torch.stack(column) for column in zip(*results, strict=True)]
    return outputs, [0] * len(outputs)


_LIBRARY = torch.library.Library("rlcore", "DEF")
_LIBRARY.define("launch(str call, Tensor[] inputs, SymInt[] values) -> Tensor[]")
_LIBRARY.impl("launch", _compute, "CPU")
_LIBRARY.impl("launch", _compute, "CUDA")
torch.library.register_fake("rlcore::launch", _empty_outputs, lib=_LIBRARY)
torch.library.register_vmap("rlcore::launch", _vmap_rule, lib=_LIBRARY)
