"""The cells of a padded transducer batch. Each block checks its sample's labels for itself."""

from typing import Any

import numpy as np

from ..interface import Plan, View
from ..shared import NO_CLASS, SKIP_ROW
from ._groups import count_in_block
from ._jit import block_size, cuda, launch

_CELLS_PER_THREAD = 16


def _padded_cells(
    labels: Any, frames_lengths: Any, labels_lengths: Any, samples: Any, classes: Any, sizes: Any
) -> None:
    max_frames, positions, vocabulary, blank, big_blanks, blocks = sizes
    n, block = divmod(np.int64(cuda.blockIdx.x), blocks)
    me, threads = cuda.threadIdx.x, cuda.blockDim.x
    frames, num_labels = np.int64(frames_lengths[n]), np.int64(labels_lengths[n])
    first_label, offset = n * (positions - 1), n * max_frames * positions
    is_good = frames <= max_frames and 0 <= num_labels < positions
    for u in range(me, num_labels if is_good else 0, threads):
        label = np.int64(labels[first_label + u])
        is_good &= 0 <= label < vocabulary and not blank - big_blanks <= label <= blank
    frames = np.int64(0) if count_in_block(not is_good) else frames
    if block == 0 and me == 0:
        samples[4 * n], samples[4 * n + 1] = offset, positions
        samples[4 * n + 2], samples[4 * n + 3] = frames, num_labels
    for cell in range(block * threads + me, max_frames * positions, blocks * threads):
        t, u = divmod(cell, positions)
        if t >= frames or u > num_labels:
            classes[offset + cell] = SKIP_ROW
        else:
            classes[offset + cell] = (
                np.int64(labels[first_label + u]) if u < num_labels else NO_CLASS
            )


def padded_cells(
    plan: Plan,
    labels: View,
    *arrays: View,
    max_frames: int,
    vocabulary: int,
    blank: int,
    big_blanks: int,
) -> None:
    batch, positions = labels.shape[0], labels.shape[1] + 1
    blocks = max_frames * positions // (_CELLS_PER_THREAD * block_size()) + 1
    sizes = max_frames, positions, vocabulary, blank, big_blanks, blocks
    launch(plan, _padded_cells, batch * blocks * block_size(), labels, *arrays, sizes)
