"""Drawing over all shards in one round of messages, and sending priorities back.

Each shard is asked for a little more than the share that its last known total suggests. The replies
bring the true totals, by which the batch is divided, and the surplus is dropped at random. Only if
a total has grown beyond that margin is there another round.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array

from .. import _checks
from ..replay import _intake
from ..replay._fields import apply, local
from ..replay._state import Step
from . import _records
from ._shard import Status
from ._shards import ATTEMPTS, Call, Shards

_MARGIN, _SPARE_ROWS = 1.03, 3
_WAITING_UPDATES = 16  # calls whose updates may wait for a draw to carry them

Round = list[tuple[Call, int]]  # and the rows asked of each
Replies = tuple[list[Status], Array, bytes]  # with the number of rows in each, and all the rows


def _divide(count: int, totals: Array, offset: float) -> Array:
    """Split `count` by stratified sampling: each part's mean over `offset` is its exact share."""
    running = np.cumsum(totals)
    edges = np.minimum(running / running[-1] * count + offset, count).astype(int)
    return np.diff(edges, prepend=0)


class Draws:
    """What one handle has drawn ahead, and its updates that wait for the next round."""

    def __init__(self, shards: Shards, prefetch: int, seed: Any) -> None:
        self._shards, self.prefetch, self._rng = shards, prefetch, np.random.default_rng(seed)
        self._sizes: dict[str, int] = {}
        self._ahead: Round | None = None
        self._ready: list[Array] = []  # for each batch not yet handed out, its rows of `_drawn`
        self._updates: list[list[bytes]] = [[] for _ in shards.actors]

    def _take_updates(self, shard: int) -> bytes:
        packed, self._updates[shard] = b"".join(self._updates[shard]), []
        return packed

    def _request(self, *, in_full: bool = False) -> Round:
        shards, count, requests = self._shards, self._sizes["count"], []
        totals = {shard: shards.statuses[shard].total for shard in shards.require()}
        whole = sum(totals.values())
        for shard, total in totals.items():
            share = 1 if in_full else total / whole if whole else 1 / len(totals)
            rows = min(count, int(share * count * _MARGIN) + _SPARE_ROWS)
            arguments = {**self._sizes, "count": rows}, self._take_updates(shard), shards.highest
            requests.append((shards.call(shard, "draw", *arguments), rows))
        return requests

    def _collect(self, requests: Round) -> Replies | None:
        """Return the replies, if they have enough rows for a batch."""
        pairs = [(self._shards.answer(call), rows) for call, rows in requests]
        given = [(answer, rows) for answer, rows in pairs if answer and answer.result]
        if not given:
            return None
        statuses, rows = [answer.status for answer, _ in given], np.array([n for _, n in given])
        totals, count = np.array([status.total for status in statuses]), self._sizes["count"]
        if (rows < np.minimum(count, (totals / totals.sum() * count).astype(int) + 1)).any():
            return None
        return statuses, rows, b"".join(answer.result for answer, _ in given)

    def _fresh_replies(self) -> Replies:
        """Ask by the totals just heard, and then for a whole batch from every shard."""
        replies = self._collect(self._request())
        for _ in range(ATTEMPTS):
            if replies := replies or self._collect(self._request(in_full=True)):
                return replies
            statuses = [answer.status for answer in self._shards.ask("reply")]
            self._shards.report()
            if not any(status.size for status in statuses):
                raise ValueError(
                    "the buffer must hold a step to sample, but is empty; check len(), and have "
                    "writers call flush()"
                )
            if not any(status.total for status in statuses):
                raise ValueError("the buffer must hold a positive priority; use epsilon > 0")
        raise ConnectionError(
            f"no shard drew a batch within timeout={self._shards.timeout:g}; raise it, or draw less"
        )

    def _rows(self, known_fields: Callable[[], Step]) -> tuple[Any, float]:
        """Deal out a round's rows. Return them with raw priorities, and the buffer's least."""
        ahead, self._ahead = self._ahead, None
        statuses, rows, packed = self._collect(ahead or self._request()) or self._fresh_replies()
        if self.prefetch:
            self._ahead = self._request()
        rng = self._rng
        parts = _divide(self._sizes["count"], np.array([x.total for x in statuses]), rng.random())
        kept = zip(np.cumsum(rows) - rows, rows, parts, strict=True)
        order = np.concatenate([start + rng.permutation(n)[:part] for start, n, part in kept])
        rng.shuffle(order)
        drawn = _records.drawn_layout(known_fields(), self._sizes).unpack(packed)
        lives = np.repeat(np.array([status.life for status in statuses], np.int32), rows)
        drawn = drawn._replace(ids=np.stack([drawn.ids, lives], axis=1))
        self._ready.extend(np.split(order, max(1, self.prefetch)))
        return drawn, min(status.least for status in statuses)

    def batch(self, known_fields: Callable[[], Step], sizes: dict[str, int], beta: float) -> Any:
        """Return a `Batch` or `Sequences` on the host."""
        spec = self._shards.plan.spec
        sizes = {**sizes, "count": sizes["count"] * max(1, self.prefetch)}
        if sizes != self._sizes:
            self._sizes, self._ahead, self._ready = sizes, None, []
        if not self._ready:
            self._drawn, self._least = self._rows(known_fields)
        chosen = self._ready.pop()
        batch = _records.transposed(apply(lambda x: x[chosen], self._drawn))
        priorities, weights = batch.weights, np.ones_like(batch.weights)
        if spec.priority == "proportional":
            # The whole length and total cancel out of (len * P)**-beta over its maximum.
            weights = ((self._least if spec.has_minima else priorities.min()) / priorities) ** beta
        return apply(np.ascontiguousarray, batch._replace(weights=weights))

    def update(self, ids: Any, td_errors: Any) -> None:
        ids = _checks.integers(HOST, "ids", local(HOST, ids))
        if ids.shape[-1:] != (2,):
            raise ValueError(f"ids must be rows of a batch's ids, (..., 2), got shape {ids.shape}")
        spec = self._shards.plan.spec
        own, td_errors = _intake.read_update(HOST, spec, ids[..., 0], td_errors)
        lives = ids[..., 1].reshape(-1).astype(np.int32)
        owners = lives % len(self._updates)
        for shard, waiting in enumerate(self._updates):
            if count := int(np.count_nonzero(here := owners == shard)):
                update = _records.Update(own[here], lives[here], td_errors[here])
                waiting.append(_records.UPDATES.pack(update, count))
        if max(map(len, self._updates)) >= _WAITING_UPDATES:
            self.send()

    def send(self) -> None:
        """Send the updates that no draw has taken along."""
        for shard in range(len(self._updates)):
            if packed := self._take_updates(shard):
                self._shards.post(shard, "update", packed, self._shards.highest)
