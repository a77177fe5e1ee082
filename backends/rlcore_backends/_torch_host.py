"""Running array code on NumPy views of CPU tensors that need no gradient.

A NumPy call costs a third of a Torch call. And after each of Torch's parallel operations its idle
workers spin for a while, on the cores that the next kernel needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from . import trees
from ._base import Array, Backend, Options
from ._numpy import HOST
from ._torch_launch import as_numpy, is_plain

#: Beyond this many elements, Torch's threads can make up for its overhead.
SMALL = 1 << 18


class _NeedsTorchError(Exception):
    pass


def _view(x: Array, limit: float) -> Array:
    tracked = x.requires_grad and torch.is_grad_enabled()
    if tracked or x.dtype is torch.bfloat16 or x.numel() > limit or not is_plain(x):
        raise _NeedsTorchError
    return as_numpy(x)


def run(
    be: Backend, function: Callable[..., Any], args: Sequence[Any], static: Options, limit: float
) -> Any:
    """Return ``function(be, *args, **static)``, through NumPy if no tensor exceeds `limit`."""
    try:
        views = trees.map(lambda x: _view(x, limit), args)
    except _NeedsTorchError:
        views = None
    if views is None or "bfloat16" in static.values():  # a result that NumPy cannot hold
        return function(be, *args, **static)
    return trees.map(lambda x: be.from_host(np.asarray(x)), HOST.run(function, views, static))
