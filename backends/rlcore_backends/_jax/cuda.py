"""Launching CUDA kernels on XLA's buffers and stream."""

import itertools
import math
from typing import Any

from .._cuda import Prepared
from .._types import Arrays
from .private import callback_stream


def _address(buffer: Any) -> int:
    return int(buffer.__cuda_array_interface__["data"][0])


def _stream(context: Any, buffer: Any) -> tuple[int, int]:
    """Return the number of the GPU that holds `buffer`, and the address of XLA's stream."""
    return buffer.__dlpack_device__()[1], callback_stream(context)


def _item_offset(buffer: Any, index: tuple[int, ...]) -> int:
    """Return the bytes before ``buffer[index]``, for an `index` over the axes of `vmap`."""
    position, shape = 0, buffer.shape
    for i, length in zip(index, shape, strict=False):
        # An input that vmap does not batch has a batch axis of length 1, hence the modulo.
        position = position * length + i % length
    return int(position * math.prod(shape[len(index) :]) * buffer.dtype.itemsize)


def callback(prepared: Prepared, rank: int, overwrites: bool) -> Any:
    """Return a function for `buffer_callback` that queues a kernel on XLA's stream.

    `rank` is that of the first output, outside any `vmap`. A callback cannot allocate, so its last
    outputs are the kernel's scratch memory. If the kernel `overwrites` its first input, XLA passes
    that as the first output.
    """

    def call(context: Any, outputs: Arrays, *inputs: Any) -> None:
        buffers = (outputs[0], *inputs[1:], *outputs[1:]) if overwrites else (*inputs, *outputs)
        gpu, stream = _stream(context, outputs[0])
        queue, addresses = prepared.queues[gpu], list(map(_address, buffers))
        if not (batch_axes := outputs[0].ndim - rank):
            queue(stream, addresses)
            return
        for index in itertools.product(*map(range, outputs[0].shape[:batch_axes])):
            pairs = zip(addresses, buffers, strict=True)
            queue(stream, [address + _item_offset(x, index) for address, x in pairs])

    return call
