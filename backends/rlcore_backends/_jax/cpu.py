"""Running CPU kernels on XLA's buffers."""

from typing import Any

import numpy as np

from rlcore_kernels import Kernel

from .._numpy import kernel_view
from .._types import Options
from .memory import LARGE_BYTES, ask_for_huge_pages


def callback(
    kernel: Kernel, output_ndim: int, overwrites: bool, has_half_precision: bool, options: Options
) -> Any:
    """Return a function for `buffer_callback` that runs `kernel`.

    `output_ndim` is the number of axes of the kernel's first output. Any further leading axes were
    added by `vmap`. If the kernel `overwrites` its first input, XLA passes that as the output.
    """

    def call(context: Any, output_buffers: Any, *input_buffers: Any) -> None:
        if overwrites:
            arrays = list(map(np.asarray, (*output_buffers, *input_buffers[1:])))
        else:
            arrays = list(map(np.asarray, (*input_buffers, *output_buffers)))
        if has_half_precision:
            arrays = list(map(kernel_view, arrays))
        output = arrays[0 if overwrites else len(input_buffers)]
        if output.nbytes >= LARGE_BYTES and not overwrites:
            ask_for_huge_pages(output)
        if output.ndim == output_ndim:
            kernel(None, *arrays, **options)
            return
        for index in np.ndindex(output.shape[: output.ndim - output_ndim]):
            # An input that vmap does not batch has a batch axis of length 1, hence the modulo.
            items = [x[tuple(i % n for i, n in zip(index, x.shape, strict=False))] for x in arrays]
            kernel(None, *items, **options)

    return call
