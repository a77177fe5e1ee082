"""The limit on samples per insert, as in Reverb (Cassirer et al. 2021).

The first shard that is up keeps a balance: the samples that the inserts so far have earned, minus
those that were drawn. A call may go ahead if it leaves the balance within the tolerance of 0. An
insert may also go ahead whenever the balance is at most 0, and a draw whenever it is at least 0. So
however large the calls are, the writers or the samplers can always go on.
"""

from typing import Any, NamedTuple, Self

from .. import _checks

_LEASES_IN_THE_TOLERANCE = 8


class RateLimit(NamedTuple):
    samples_per_insert: float | None = None
    min_size: int = 1
    tolerance: float | None = None

    @classmethod
    def check(cls, slots: int, samples_per_insert: Any, min_size: Any, tolerance: Any) -> Self:
        """Return the limit of a buffer with this many `slots`, given what a user passed."""
        if (min_size := _checks.count("min_size", min_size)) > slots:
            raise ValueError(f"min_size must be at most the capacity, {slots}, got {min_size}")
        if samples_per_insert is None:
            if tolerance is not None:
                raise ValueError("tolerance needs samples_per_insert, the rate that it loosens")
            return cls(None, min_size, None)
        rate = _checks.number("samples_per_insert", samples_per_insert, 0, 1e9, positive=True)
        if tolerance is None:
            tolerance = rate * max(min_size / 10, 100)
        return cls(rate, min_size, _checks.number("tolerance", tolerance, 0, 1e18))

    def opening_balance(self, size: int) -> float:
        """Return the starting balance for `size` steps. The first `min_size` earn no samples."""
        return (self.samples_per_insert or 0) * min(size - self.min_size, 0)


class Balance:
    """The count of samples earned minus samples drawn. A shard that takes it over starts from 0."""

    def __init__(self, limit: RateLimit) -> None:
        self._rate, self._tolerance = limit.samples_per_insert or 0, limit.tolerance or 0
        self.value = 0.0

    def lease(self, steps: int) -> int:
        """Grant and count `steps` inserts, and a few spare to save messages. Or grant 0."""
        room = int((self._tolerance - self.value) / self._rate)
        if steps > room and self.value > 0:
            return 0
        spare = int(self._tolerance / _LEASES_IN_THE_TOLERANCE / self._rate)
        return self.insert(max(steps, min(room, spare)))

    def insert(self, steps: int) -> int:
        """Count inserts without asking. A negative number gives back some of a lease."""
        self.value += steps * self._rate
        return steps

    def draw(self, samples: int) -> bool:
        """Allow and count `samples`, or refuse them."""
        if allowed := self.value >= min(0, samples - self._tolerance):
            self.value -= samples
        return allowed

    def read(self, new_value: float | None) -> float:
        """Return the value, after setting any new one."""
        self.value = self.value if new_value is None else new_value
        return self.value
