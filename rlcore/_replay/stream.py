"""What changes from one draw of a batch to the next: its key and its beta."""

import dataclasses
from typing import Any, NamedTuple, Self

from rlcore_backends import HOST, Array

from .. import _checks
from .._keys import Generator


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


@dataclasses.dataclass
class DrawStream:
    """The key and the beta of each draw. Both follow from `draws`, so they move on in one step."""

    generator: Generator
    schedule: Any = None  # a `BetaSchedule`, for a prioritized buffer
    draws: int = 0
    other_keys: int = 0  # of the generator's, which went to anything but a draw

    @classmethod
    def from_seed(cls, rng: Any, schedule: BetaSchedule | None = None) -> Self:
        return cls(Generator(HOST.global_key() if rng is None else rng), schedule)

    def key_of_draw(self, index: int) -> Array:
        return self.generator._at(self.other_keys + index)

    def new_seed(self) -> int:
        """Spend a key on the seed of another stream."""
        key, self.other_keys = self.key_of_draw(self.draws), self.other_keys + 1
        return int.from_bytes(key.tobytes(), "little")

    def to_dict(self) -> dict[str, Any]:
        draws = self.draws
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
