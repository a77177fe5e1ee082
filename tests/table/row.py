"""What the table says about a function."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

import rlcore


@dataclasses.dataclass
class Row:
    name: str  # below `rlcore`, and optionally a note in brackets
    make: Callable  # (Data) -> the array arguments by name, the one that sets the dtype first
    oracle: Callable | None = None  # of the same arguments, in plain float64
    options: dict = dataclasses.field(default_factory=dict)
    call: Callable | None = None  # if it is not the function itself
    variables: tuple = ()  # the arguments that carry gradient
    constants: tuple = ()  # those that promise to carry none
    shared: tuple = ()  # those without a batch axis
    batch_axis: int | None = 0  # where further batch axes go; None if there is only the one
    follows: tuple = ()  # the outputs that keep half precision
    first_order: bool = False
    bad: dict = dataclasses.field(
        default_factory=dict
    )  # a refused value for an argument's first entry

    def __post_init__(self):
        self.public = self.name.partition("[")[0]
        self.function = self.call or functools.reduce(getattr, self.public.split("."), rlcore)

    def __call__(self, arguments):
        result = self.function(**arguments, **self.options)
        return result if isinstance(result, tuple) else (result,)

    def expected(self, arguments):
        if self.oracle is None:  # what is random has statistical tests instead
            with rlcore.use_kernels(False):
                return self(arguments)
        result = self.oracle(**arguments)
        return tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))

    def arguments(self, seed=0, batch=3, scale=1.0):
        return {name: np.asarray(x) for name, x in self.make(Data(seed, batch, scale)).items()}


class Data:
    """Random arguments with a leading batch axis. Floats are exact in every float type."""

    def __init__(self, seed, batch, scale):
        self.rng, self.batch, self.scale = np.random.default_rng(seed), batch, scale

    def normal(self, *shape):
        # Odd multiples that differ within an array keep clear of ties, kinks and clips.
        size = self.batch * int(np.prod(shape))
        grid = self.rng.permutation(np.resize(self.rng.permutation(np.arange(-255, 256, 2)), size))
        return grid.reshape(self.batch, *shape) / 128 * self.scale

    def unit(self, *shape):
        return self.rng.choice(np.arange(17, 128, 2), (self.batch, *shape)) / 128

    def integers(self, high, *shape, low=0):
        return self.rng.integers(low, high, (self.batch, *shape))

    def flags(self, *shape, chance=0.7):
        return self.rng.random((self.batch, *shape)) < chance

    def mask(self, size):
        """Action 0 is always legal."""
        return self.flags(size) | (np.arange(size) == 0)

    def key(self, *shape):
        return self.rng.integers(1 << 32, size=(*shape, 2), dtype=np.uint32)


def each(function, *shared):
    """Lift an oracle of one example to a batch."""

    def batched(**arguments):
        size = len(next(x for name, x in arguments.items() if name not in shared))
        results = [
            function(**{k: x if k in shared else x[i] for k, x in arguments.items()})
            for i in range(size)
        ]
        if isinstance(results[0], tuple):
            return tuple(np.array(column) for column in zip(*results, strict=True))
        return np.array(results)

    return batched
