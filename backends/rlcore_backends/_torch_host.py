"""Running array code on NumPy views of CPU tensors that need no gradient.

A NumPy call costs a third of a Torch call. And after each of Torch's parallel operations its idle
workers spin for a while, on the cores that the next kernel needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ._base import Backend, Options
from ._numpy import HOST
from ._torch_launch import as_numpy, is_plain

#: Beyond this many elements, Torch's threads can make up for its overhead.
SMALL = 1 << 18
_NUMPY_TYPES = (np.ndarray, np.generic)


class _NeedsTorchError(Exception):
    pass


def _rebuilt(node: Any, children: list[Any]) -> Any:
    return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)


def _views(node: Any, limit: float) -> Any:
    if isinstance(node, torch.Tensor):
        tracked = node.requires_grad and torch.is_grad_enabled()
        if tracked or node.dtype is torch.bfloat16 or node.numel() > limit or not is_plain(node):
            raise _NeedsTorchError
        return as_numpy(node)
    if isinstance(node, dict):
        return {key: _views(child, limit) for key, child in node.items()}
    return _rebuilt(node, [child if child is None else _views(child, limit) for child in node])


def _tensors(be: Backend, node: Any) -> Any:
    if isinstance(node, _NUMPY_TYPES):
        return be.from_host(np.asarray(node))
    if isinstance(node, dict):
        return {key: _tensors(be, child) for key, child in node.items()}
    return _rebuilt(node, [child if child is None else _tensors(be, child) for child in node])


def run(
    be: Backend, function: Callable[..., Any], args: Sequence[Any], static: Options, limit: float
) -> Any:
    """Return ``function(be, *args, **static)``, through NumPy if no tensor exceeds `limit`."""
    try:
        views = [x if x is None else _views(x, limit) for x in args]
    except _NeedsTorchError:
        views = None
    if views is None or "bfloat16" in static.values():  # a result that NumPy cannot hold
        return function(be, *args, **static)
    return _tensors(be, HOST.run(function, views, static))
