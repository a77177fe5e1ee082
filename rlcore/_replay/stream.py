"""What changes from one draw of a batch to the next: its key and its beta."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from rlcore_backends import HOST, Array, Backend, adapter_of, resolve

from .. import _checks
from .._keys import BLOCK, Generator, block_of_keys, root_key, single_key


class BetaSchedule(NamedTuple):
    """Beta moves linearly from `start` to `end` over `steps` draws, or stays if that is None."""

    start: float
    end: float
    steps: int | None

    @classmethod
    def check(cls, start: float, end: float, steps: int | None) -> Self:
        return cls(
            _checks.number("beta", start, 0, 1),
            _checks.number("beta_end", end, 0, 1),
            None if steps is None else _checks.count("beta_steps", steps),
        )

    def at(self, draws: int) -> float:
        if self.steps is None:
            return self.start
        progress = min(1, draws / self.steps)
        return (1 - progress) * self.start + progress * self.end


def given_key(rng: Any) -> Array:
    """Return the key of a caller's `rng`, on its own device, or from a generator on the host."""
    return single_key(HOST if adapter_of(rng) is None else resolve(rng), rng)


class _GpuKeys:
    """A generator's keys, derived on a GPU so that no draw copies one from the host.

    A CUDA graph repeats a draw without running Python. So from the first draw that a graph captures
    on, the GPU does the counting.
    """

    def __init__(self, be: Backend, generator: Generator) -> None:
        self._be, self._root = be, be.asarray(generator._root)
        # The number of a block of keys, and its keys.
        self._cached: tuple[int, tuple[Array, ...]] = -1, ()
        self._first_captured: int | None = None
        self._draws_since_capture, self._index_zero = (
            be.zeros((1,), be.index),
            be.zeros((1,), be.index),
        )

    def at(self, be: Backend, index: int, capturing: bool) -> Array:
        """Return key number `index`, or once a graph has captured a draw, the GPU's next key."""
        if self._first_captured is None and capturing:
            self._first_captured = index
        if self._first_captured is not None:
            with be.scope():
                number = self._draws_since_capture[0] + self._first_captured
                be.put(self._draws_since_capture, self._index_zero, self._draws_since_capture + 1)
                return be.take(block_of_keys(be, self._root, number // BLOCK), number % BLOCK)
        (block, place), (cached_block, keys) = divmod(index, BLOCK), self._cached
        if block != cached_block:
            with be.scope():
                keys = be.unstack(block_of_keys(be, self._root, be.full((), block, be.index)))
            self._cached = block, keys
        return keys[place]

    def counted(self) -> int | None:
        """Return how many keys have been used, if only the GPU knows. This waits for it."""
        if self._first_captured is None:
            return None
        return self._first_captured + int(self._be.to_host(self._draws_since_capture)[0])


@dataclasses.dataclass
class DrawStream:
    """The key and the beta of each draw. Both follow from `draws`, and so advance together."""

    generator: Generator
    schedule: Any = None  # a `BetaSchedule`, for a prioritized buffer
    draws: int = 0
    # The next key is number `draws + other_keys`. This counts the keys spent on epochs and seeds,
    # minus the draws that used a caller's `rng`.
    other_keys: int = 0
    gpu_keys: _GpuKeys | None = None

    @classmethod
    def from_seed(cls, rng: Any, schedule: BetaSchedule | None = None) -> Self:
        return cls(Generator(HOST.global_key() if rng is None else root_key("rng", rng)), schedule)

    def key_of_draw(self, index: int) -> Array:
        return self.generator._at(self.other_keys + index)

    def key_on_gpu(self, be: Backend, index: int) -> Array:
        """Like `key_of_draw`, on the GPU of `be`, which must be the same each time."""
        capturing = be.is_capturing()
        if capturing and self.schedule is not None and self.schedule.steps is not None:
            raise ValueError(
                "a CUDA graph would keep one beta, but this buffer has beta_steps. Use "
                "replay.pure, and pass beta as an array on the GPU."
            )
        if self.gpu_keys is None:
            self.gpu_keys = _GpuKeys(be, self.generator)
        return self.gpu_keys.at(be, self.other_keys + index, capturing)

    def spend_key(self, key_of: Callable[["DrawStream", int], Array]) -> Array:
        """Return the next key, as `key_of` derives it, for something other than a draw."""
        key, self.other_keys = key_of(self, self.draws), self.other_keys + 1
        return key

    def new_seed(self) -> int:
        """Spend a key on the seed of another stream."""
        return int.from_bytes(self.spend_key(DrawStream.key_of_draw).tobytes(), "little")

    def advance_beta(self) -> None:
        """Move beta on for a draw that used the caller's `rng`, and keep the next key as it is."""
        if self.schedule is not None and self.schedule.steps is not None:
            self.draws, self.other_keys = self.draws + 1, self.other_keys - 1

    def to_dict(self) -> dict[str, Any]:
        used = None if self.gpu_keys is None else self.gpu_keys.counted()
        draws = self.draws if used is None else used - self.other_keys
        rng = {**self.generator.__getstate__(), "used": self.other_keys + draws}
        beta = {} if self.schedule is None else {"beta": self.schedule._asdict()}
        return {"rng": rng, "draws": draws, **beta}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], prioritized: bool) -> Self:
        """The inverse of `to_dict`, with every check."""
        generator = Generator.__new__(Generator)
        generator.__setstate__(saved["rng"])
        draws = _checks.count("draws", saved["draws"], 0)
        schedule = BetaSchedule.check(**saved["beta"]) if prioritized else None
        return cls(generator, schedule, draws, saved["rng"]["used"] - draws)
