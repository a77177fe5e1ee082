"""Awkward inputs for the transducer's lattice and cells. See `cases`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .lattice import duration_options
from .loss_cases import Arguments

#: The durations of the blank arcs and of the label arcs.
DURATIONS = {
    "RNN-T": ((1,), (0,)),
    "RNA": ((1,), (1,)),
    "TDT": ((1, 2, 3, 4), (0, 1, 2, 3, 4)),
    "TDT in any order, without 0 or 1": ((3, 2), (3, 2)),
    "multi-blank": ((1, 2, 8), (0,)),
}


def _lattice_of(rng: Any, width: int, durations: Any) -> Arguments:
    """The first sample is full, and the others may have no path or describe no lattice."""
    (blanks, labels), frames = durations, 21 if 15 < width < 100 else 5
    lengths = rng.integers(-1, frames + 1, 4), rng.integers(-1, width + 1, 4)
    samples = np.stack([np.arange(4) * frames * width, [width] * 4, *lengths], axis=1)
    samples[0, 2:], samples[1, 0] = (frames, width - 1), rng.choice([samples[1, 0], -1, 10**6])
    samples[3, 3] //= 4  # few enough labels for long arcs to leave a path
    arcs = rng.normal(-1, 1, (len(blanks) + len(labels), 4 * frames * width))
    arcs[rng.random(arcs.shape) < 1 / (30 + width)] = -np.inf
    options = {name: int(rng.integers(2)) for name in ("ends_with_blank", "best", "flows")}
    options |= {"max_frames": frames, "max_width": width, **duration_options(blanks, labels)}
    return (arcs[: len(blanks)], arcs[len(blanks) :], samples), options


def lattice_with(durations: Any, **fixed: int) -> Callable[[Any, int], Arguments]:
    """Return a case of one topology, in which some options are `fixed`."""

    def make(rng: Any, width: int) -> Arguments:
        inputs, options = _lattice_of(rng, width, durations)
        return inputs, options | fixed

    return make


def lattice(rng: Any, width: int) -> Arguments:
    """A wide lattice has few arcs, since stand-ins for a GPU would take minutes over many."""
    choices = list(DURATIONS.values())[: 2 if width > 100 else None]
    return _lattice_of(rng, width, choices[rng.integers(len(choices))])


def padded_cells(rng: Any, width: int) -> Arguments:
    """The first sample is full. Others may have bad lengths, or a bad last label."""
    labels = rng.integers(2, 9, (6, width - 1), rng.choice([np.int32, np.int64]))
    labels[2:, -1:] = [[0], [1], [-1], [9]]
    frames, lengths = rng.integers(-1, 10, 6), rng.choice([-1, 0, width // 2, width - 1, width], 6)
    frames[0], lengths[0] = 7, width - 1
    options = {"max_frames": 7, "vocabulary": 9, "blank": 1, "big_blanks": int(rng.integers(2))}
    return (labels, frames, lengths), options
