"""Every private or unstable name of Torch that rlcore uses.

If a new version moves one, the calls that need it raise an error with the name and the version.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._private_names import PrivateNames

NAMES = PrivateNames(torch)

# These are Torch's own functions, not wrappers, because every small call runs several of them.

#: ``()``: whether a `torch.func` transform, such as `vmap` or `grad`, is active.
in_func_transform = NAMES.function("torch._C:_are_functorch_transforms_active")
#: ``()``: whether `torch.jit.trace` is recording.
in_jit_trace = NAMES.function("torch._C:_is_tracing")
#: ``()``: how many dispatch modes are active. Fake tensors and FLOP counters use such modes.
count_dispatch_modes = NAMES.function("torch._C:_len_torch_dispatch_stack")
#: ``(tensor)``: whether it has memory of its own.
has_storage = NAMES.function("torch._C:_has_storage")
#: ``(tensor)``: whether the older vmap, which serves `is_grads_batched`, has batched it.
is_batched_by_old_vmap = NAMES.function("torch._C._functorch:is_legacy_batchedtensor")
#: ``()``: in a backward pass, whether it was told to retain the graph.
retains_graph = NAMES.function("torch._C._autograd:_get_current_graph_task_keep_graph")
#: ``(gpu)``: the address of its current stream, in a tenth of the time that the public way takes.
current_stream: Any = None
if torch.backends.cuda.is_built():
    current_stream = NAMES.function("torch._C:_cuda_getCurrentRawStream")
#: ``(condition, message)``: an assertion that a compiled graph checks each time it runs.
assert_in_graph = NAMES.function("torch:_assert_async")
#: ``(cls, flatten, unflatten)``: lets instances of a class pass through transforms.
register_tree_node = NAMES.function("torch.utils._pytree:register_pytree_node")

#: The name of the class of jagged nested tensors, which Torch does not export.
NESTED_TENSOR_CLASS = "NestedTensor"

_active_func_transforms = NAMES.function("torch._C._functorch:get_interpreter_stack")
_VMAP = NAMES.optional("torch._C._functorch:TransformType.Vmap")


def in_vmap() -> bool:
    """Say whether `torch.vmap` is among the active transforms."""
    transforms = _active_func_transforms()
    if not transforms:
        return False
    if _VMAP is None:
        raise NAMES.error("torch._C._functorch.TransformType.Vmap")
    try:
        return any(transform.key() == _VMAP for transform in transforms)
    except AttributeError as error:
        raise NAMES.error("torch._C._functorch.CInterpreter.key") from error


def in_func_or_forward_mode() -> bool:
    """Say whether a `torch.func` transform or forward-mode differentiation is active."""
    try:
        return in_func_transform() or forward_ad._current_level >= 0
    except AttributeError as error:
        raise NAMES.error("torch.autograd.forward_ad._current_level") from error


def apply_eagerly(function: Any) -> Any:
    """Return an autograd function's `apply`, less its Python wrapper, which serves `torch.func`."""
    return super(torch.autograd.Function, function).apply


def run_while_compiling(function: Any) -> None:
    """Do what `torch.compiler.assume_constant_result` does, without loading the compiler."""
    function._dynamo_marked_constant = True


def compiling_full_graph() -> bool:
    """Say whether the `torch.compile` that is tracing the caller was given ``fullgraph=True``."""
    # Looked up only now, because importing the compiler takes over a second.
    current = NAMES.function("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    translator = current()
    if not hasattr(translator, "one_graph"):
        raise NAMES.error("torch._dynamo.symbolic_convert.InstructionTranslator.one_graph")
    return translator.one_graph


@contextlib.contextmanager
def without_buffer_broadcast(ddp_modules: Sequence[Any]) -> Iterator[None]:
    """Stop these DDP modules from broadcasting their buffers in their next forward pass."""
    try:
        previous = [module.require_forward_param_sync for module in ddp_modules]
    except AttributeError as error:
        raise NAMES.error("DistributedDataParallel.require_forward_param_sync") from error
    for module in ddp_modules:
        module.require_forward_param_sync = False
    try:
        yield
    finally:
        for module, setting in zip(ddp_modules, previous, strict=True):
            module.require_forward_param_sync = setting
