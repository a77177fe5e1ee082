"""Launching CUDA kernels on XLA's buffers and stream."""

import itertools
import math
from typing import Any

import numpy as np

from rlcore_kernels import Kernel, Stream, View

from ._base import Arrays, Options
from ._cuda import device_view
from ._numpy import dtype_name


def _address(buffer: Any) -> int:
    return int(buffer.__cuda_array_interface__["data"][0])


def _stream(context: Any, buffer: Any) -> tuple[int, int]:
    return buffer.__dlpack_device__()[1], context.stream


def _member(view: View, index: tuple[int, ...]) -> View:
    """Return one member under vmap. An input that it does not map has an axis of length 1."""
    number = 0
    for i, length in zip(index, view.shape, strict=False):
        number = number * length + i % length
    shape = view.shape[len(index) :]
    size = math.prod(shape) * np.dtype(view.dtype).itemsize
    return View(view.address + number * size, shape, view.dtype)


def callback(kernel: Kernel, overwrites: bool, options: Options) -> Any:
    """Return a function that queues `kernel`. Its last output is a vector of scratch bytes."""

    def call(context: Any, outputs: Arrays, *inputs: Any) -> None:
        buffers = (outputs[0], *inputs[1:], outputs[1]) if overwrites else (*inputs, *outputs)
        views = [device_view(_address(x), x.shape, dtype_name(x.dtype)) for x in buffers]
        place = _stream(context, outputs[0])
        for index in itertools.product(*map(range, views[-1].shape[:-1])):
            *members, scratch = [_member(view, index) for view in views] if index else views
            kernel(Stream(*place, lambda size, at=scratch.address: at), *members, **options)  # type: ignore[misc]

    return call
