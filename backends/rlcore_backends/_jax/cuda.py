"""Launching CUDA kernels on XLA's buffers and stream."""

import itertools
import math
from typing import Any

import numpy as np

from rlcore_kernels import Kernel, Stream, View

from .._cuda import device_view
from .._numpy import dtype_name
from .._types import Arrays, Options
from .private import callback_stream


def _address(buffer: Any) -> int:
    return int(buffer.__cuda_array_interface__["data"][0])


def _stream(context: Any, buffer: Any) -> tuple[int, int]:
    """Return the number of the GPU that holds `buffer`, and the address of XLA's stream."""
    return buffer.__dlpack_device__()[1], callback_stream(context)


def _batch_item(view: View, index: tuple[int, ...]) -> View:
    """Return ``view[index]``, where `index` covers the leading axes that `vmap` added."""
    position = 0
    for i, length in zip(index, view.shape, strict=False):
        # An input that vmap does not batch has a batch axis of length 1, hence the modulo.
        position = position * length + i % length
    shape = view.shape[len(index) :]
    item_bytes = math.prod(shape) * np.dtype(view.dtype).itemsize
    return View(view.address + position * item_bytes, shape, view.dtype)


def callback(kernel: Kernel, overwrites: bool, options: Options) -> Any:
    """Return a function for `buffer_callback` that queues `kernel` on XLA's stream.

    A callback cannot allocate, so its last output is a vector of bytes that the kernel uses as
    scratch memory. If the kernel `overwrites` its first input, XLA passes that as the first output.
    """

    def call(context: Any, outputs: Arrays, *inputs: Any) -> None:
        buffers = (outputs[0], *inputs[1:], outputs[1]) if overwrites else (*inputs, *outputs)
        views = [device_view(_address(x), x.shape, dtype_name(x.dtype)) for x in buffers]
        gpu, handle = _stream(context, outputs[0])
        batch_shape = views[-1].shape[:-1]  # the axes that vmap added to the scratch vector
        for index in itertools.product(*map(range, batch_shape)):
            *items, scratch = [_batch_item(view, index) for view in views] if index else views
            stream = Stream(gpu, handle, lambda size, address=scratch.address: address)  # type: ignore[misc]
            kernel(stream, *items, **options)

    return call
