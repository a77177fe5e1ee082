"""Running array code on NumPy views of CPU tensors that need no gradient.

A NumPy call costs a third of a Torch call. And after each of Torch's parallel operations its idle
workers spin for a while, on the cores that the next kernel needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, bfloat16, is_grad_enabled

from .. import trees
from .._base import Backend
from .._numpy import HOST
from .._types import Array, Options
from .private import has_storage
from .tensors import PLAIN_TYPES, as_cpu_tensor

#: Beyond this many elements, Torch's threads can make up for its overhead.
_SMALL_ELEMENTS = 1 << 18
_PASSED_AS_IS = frozenset((type(None), float, int))


class _NeedsTorchError(Exception):
    """NumPy cannot stand in for Torch on one of the arguments."""


def _viewer(max_elements: float) -> Callable[[Array], Array]:
    # This runs on each tensor of each small call, so it calls none of the helpers in `tensors`.
    def view(x: Array) -> Array:
        if (
            type(x) not in PLAIN_TYPES
            or (x.requires_grad and is_grad_enabled())
            or x.dtype is bfloat16
            or x.numel() > max_elements
            or not has_storage(x)
        ):
            raise _NeedsTorchError
        try:
            return x.numpy()
        except (RuntimeError, TypeError):  # rare: `x` is on another device, or lazily negated
            return x.numpy(force=True)

    return view


_view_if_small, _view = _viewer(_SMALL_ELEMENTS), _viewer(math.inf)


def run(
    be: Backend,
    function: Callable[..., Any],
    args: Sequence[Any],
    static: Options,
    any_size: bool = False,
) -> Any:
    """Return ``function(be, *args, **static)`` for a backend on the CPU, through NumPy if possible.

    Unless `any_size` is true, a call with a large tensor stays in Torch.
    """
    view = _view if any_size else _view_if_small
    try:
        # Most arguments and results are arrays, numbers or None, so those skip the tree walker.
        views = [
            view(x) if type(x) is Tensor else x if type(x) in _PASSED_AS_IS else trees.map(view, x)
            for x in args
        ]
    except _NeedsTorchError:
        views = None
    if views is None or "bfloat16" in static.values():  # NumPy cannot hold a bfloat16 result
        return function(be, *args, **static)
    result = HOST.run(function, views, static)
    return as_cpu_tensor(result) if type(result) is np.ndarray else trees.map(as_cpu_tensor, result)
