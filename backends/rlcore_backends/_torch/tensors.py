"""When a tensor's memory may be used directly, and converting it to and from NumPy."""

import numpy as np
import torch
from torch.compiler import is_compiling

from .._types import Array
from .private import count_dispatch_modes, has_storage, in_func_or_forward_mode, in_jit_trace

#: The tensor classes that do not override Torch's operations.
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def operations_are_intercepted() -> bool:
    """Say whether a compiler, transform or dispatch mode must see each Torch operation.

    It would miss whatever NumPy or a kernel did with a tensor's memory. Ordinary autograd does not
    count, since `requires_grad` tells for each tensor whether autograd follows it.
    """
    return (
        is_compiling() or in_func_or_forward_mode() or count_dispatch_modes() > 0 or in_jit_trace()
    )


def is_plain(x: Array) -> bool:
    """Say whether `x` has memory of its own, unlike a fake, sharded or batched tensor."""
    return type(x) in PLAIN_TYPES and has_storage(x)


def as_numpy(x: Array) -> Array:
    """Like ``x.numpy(force=True)``, which takes twice as long where no force is needed."""
    if not x.is_cpu or x.is_neg():
        return x.numpy(force=True)
    return x.detach().numpy() if x.requires_grad else x.numpy()


def as_cpu_tensor(x: Array) -> Array:
    """Return a NumPy array or scalar as a tensor, which shares its memory wherever Torch can."""
    if type(x) is not np.ndarray:
        x = np.asarray(x)
    # NumPy counts an array as contiguous despite a negative stride, if the array is empty or that
    # axis has length 1.
    shareable = x.flags.carray and ((x.size and 1 not in x.shape) or min(x.strides) >= 0)
    return torch.from_numpy(x if shareable else x.copy())
