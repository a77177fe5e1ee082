"""How a handle waits for the rate limit."""

import time
from collections.abc import Callable
from typing import Any

from ._client import ATTEMPTS, Client

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # in seconds


class Limiter:
    """One handle's side of the rate limit, whose `Balance` is in the first shard that is up.

    A writer leases several inserts at once, to save messages. All methods but `wait` send messages,
    and so must run within the handle's `log.read`.
    """

    def __init__(self, client: Client) -> None:
        self._client, self.limit = client, client.blueprint.limit
        #: The inserts that this handle has been allowed, and has not made yet.
        self.leased = 0

    def ask(self, method: str, amount: Any) -> Any:
        """Call a method of the `Balance`, in the first shard that answers."""
        client = self._client
        for _ in range(ATTEMPTS * len(client.actors)):
            call = client.call(client.require()[0], "balance", method, amount)
            if (answer := client.answer(call)) is not None:
                return answer.result
        raise client.failure()

    def _lacks_steps(self, *, ask: bool) -> bool:
        """Say whether the shards that are up lack their share of `min_size`, and are not full.

        With `ask`, fetch their sizes first. Otherwise go by their last replies.
        """
        client = self._client
        if ask:
            client.ask("reply")
        live = [client.statuses[shard] for shard in client.require()]
        share = self.limit.min_size * len(live) / len(client.actors)
        return sum(x.size for x in live) < share and not all(x.is_full for x in live)

    def may_insert(self, steps: int, send_earlier_steps: Callable[[], None]) -> bool:
        """Try to lease enough inserts for `steps`, and say whether this handle now has them."""
        if (needed := steps - self.leased) > 0:
            if not (granted := self.ask("lease", needed)):
                send_earlier_steps()
                if self._lacks_steps(ask=True):  # so the samplers are waiting for these
                    granted = self.ask("insert", needed)
            self.leased += granted
        return self.leased >= steps

    def may_draw(self, samples: int) -> bool:
        """Say whether `samples` may be drawn now, and if so count them."""
        if self._lacks_steps(ask=False) and self._lacks_steps(ask=True):
            return False
        return self.limit.samples_per_insert is None or self.ask("draw", samples)

    def give_back(self) -> None:
        """Return the unused inserts of the lease, so that they earn the samplers nothing."""
        if self.leased and (live := self._client.live(0)):
            unused, self.leased = self.leased, 0
            self._client.post(live[0], "balance", "insert", -unused)

    def wait(self, allowed: Callable[[], bool], *, writing: bool) -> None:
        deadline, pause = time.monotonic() + self._client.timeout, _FIRST_PAUSE
        while not allowed():
            if time.monotonic() > deadline:
                raise TimeoutError(self._reason(writing))
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _reason(self, writing: bool) -> str:
        rate, min_size, _ = self.limit
        waited = f"after waiting for timeout={self._client.timeout:g} seconds"
        if writing:
            return (
                f"no step was added {waited}: the samplers are behind samples_per_insert={rate:g}. "
                "Sample from another thread or process, or raise tolerance or timeout"
            )
        size = sum(status.size for status in self._client.statuses)
        cause = f"the buffer holds {size} steps, fewer than min_size={min_size}"
        if rate is not None and size >= min_size:
            cause = f"the writers are behind samples_per_insert={rate:g}"
        return f"nothing was drawn {waited}: {cause}. See that writers run, or raise timeout"
