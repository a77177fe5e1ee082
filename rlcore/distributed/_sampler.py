"""Drawing over all shards in one round of messages, and sending priorities back.

Each shard is asked for a little more than the share that its last known total suggests. The replies
bring the true totals, by which the batch is divided, and the surplus is dropped at random. Only if
a total has grown beyond that margin is there another round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import HOST, Array, trees

from .._replay import check_update, ring
from . import _records
from ._actor import Status
from ._client import ATTEMPTS, Call, Client
from ._ids import check_rows

_MARGIN, _SPARE_ROWS = 1.03, 3
WAITING_UPDATES = 16  # the most calls of `update_priorities` that wait to go along with a draw

Wanted = tuple[ring.Request, float | None]  # a request, and any gamma in place of the buffer's
Round = list[tuple[Call, int]]  # the call to each shard, and the number of rows asked for
Replies = tuple[list[Status], Array, bytes]  # each shard's status and row count, and all the rows


def _divide(count: int, totals: Array, offset: float) -> Array:
    """Split `count` in proportion to `totals`. For a uniform `offset`, the parts are unbiased."""
    running = np.cumsum(totals)
    edges = np.minimum(running / running[-1] * count + offset, count).astype(int)
    return np.diff(edges, prepend=0)


class Fetched(NamedTuple):
    """A batch that has arrived, but has not been handed out."""

    drawn: Any  # all rows of its round, with raw priorities for weights
    rows: Array  # those that are this batch's
    least: float  # the smallest priority in the buffer

    def finish(self, options: ring.Options, beta: float) -> Any:
        """Return the `Batch` or `Sequences`, on the host."""
        batch = _records.transposed(trees.map(lambda x: x[self.rows], self.drawn))
        least = self.least if options.has_minima else batch.weights.min()
        weights = ring.importance_weights(options, least / batch.weights, beta)
        return trees.map(np.ascontiguousarray, batch._replace(weights=weights))


def check_updates(options: ring.Options, ids: Any, td_errors: Any) -> _records.Update:
    """Return a copy of the arguments of `update_priorities`, as vectors."""
    ids, shape = check_rows(ids)
    in_shard, td_errors = check_update(HOST, options, ids[:, 0].reshape(shape), td_errors)
    return _records.Update(in_shard, ids[:, 1], td_errors.copy())


class Sampler:
    """What one handle has drawn ahead, and its updates that wait for the next round."""

    def __init__(self, client: Client, prefetch: int, seed: Any) -> None:
        self._client, self.prefetch, self._rng = client, prefetch, np.random.default_rng(seed)
        self._round = ring.Request(0)  # the sizes of all batches of one round together
        self._gamma: float | None = None  # of that round
        self._in_flight: Round | None = None
        self._fetched: dict[Wanted, list[Fetched]] = {}  # for the last request only
        self._updates: list[list[bytes]] = [[] for _ in client.actors]

    def _take_updates(self, shard: int) -> bytes:
        packed, self._updates[shard] = b"".join(self._updates[shard]), []
        return packed

    def _request(self, *, in_full: bool = False) -> Round:
        """Ask each shard for its expected share of the round, or `in_full` for the whole round."""
        client, count, requests = self._client, self._round.batch_size, []
        totals = {shard: client.statuses[shard].total for shard in client.require()}
        whole = sum(totals.values())
        for shard, total in totals.items():
            share = 1 if in_full else total / whole if whole else 1 / len(totals)
            rows = min(count, int(share * count * _MARGIN) + _SPARE_ROWS)
            sizes = [rows, *self._round[1:]]
            arguments = sizes, self._gamma, self._take_updates(shard), client.highest
            requests.append((client.call(shard, "draw", *arguments), rows))
        return requests

    def _collect(self, requests: Round) -> Replies | None:
        """Wait for the replies. Return None if a shard has sent too few rows for its share."""
        pairs = [(self._client.answer(call), rows) for call, rows in requests]
        given = [(answer, rows) for answer, rows in pairs if answer and answer.result]
        if not given:
            return None
        statuses, rows = [answer.status for answer, _ in given], np.array([n for _, n in given])
        totals, count = np.array([status.total for status in statuses]), self._round.batch_size
        if (rows < np.minimum(count, (totals / totals.sum() * count).astype(int) + 1)).any():
            return None
        return statuses, rows, b"".join(answer.result for answer, _ in given)

    def _fresh_replies(self) -> Replies:
        """Retry a round that fell short: by the new totals, and then in full from each shard."""
        replies = self._collect(self._request())
        for _ in range(ATTEMPTS):
            if replies := replies or self._collect(self._request(in_full=True)):
                return replies
            statuses = [answer.status for answer in self._client.ask("reply")]
            self._client.report()
            if not any(status.size for status in statuses):
                raise ValueError(
                    "the buffer must hold a step to sample, but is empty; check len(), and have "
                    "writers call flush()"
                )
            if not any(status.total for status in statuses):
                raise ValueError("the buffer must hold a positive priority; use epsilon > 0")
        raise ConnectionError(
            f"no shard drew a batch within timeout={self._client.timeout:g}; raise it, or draw less"
        )

    def fetch(self, wanted: Wanted, known_fields: Callable[[], ring.Step]) -> None:
        """Wait for a round, and divide its rows into batches for `take`."""
        (request, gamma), batches = wanted, max(1, self.prefetch)
        in_flight, self._in_flight = self._in_flight, None
        sizes = request._replace(batch_size=request.batch_size * batches)
        if (sizes, gamma) != (self._round, self._gamma):
            self._round, self._gamma, in_flight = sizes, gamma, None
        statuses, rows, packed = (
            self._collect(in_flight or self._request()) or self._fresh_replies()
        )
        if self.prefetch:
            self._in_flight = self._request()
        rng = self._rng
        parts = _divide(sizes.batch_size, np.array([x.total for x in statuses]), rng.random())
        kept = zip(np.cumsum(rows) - rows, rows, parts, strict=True)
        order = np.concatenate([start + rng.permutation(n)[:part] for start, n, part in kept])
        rng.shuffle(order)
        drawn = _records.drawn_layout(known_fields(), request).unpack(packed)
        runs = np.repeat(np.array([status.run for status in statuses], np.int32), rows)
        drawn = drawn._replace(ids=np.stack([drawn.ids, runs], axis=1))
        least = min(status.least for status in statuses)
        self._fetched = {wanted: [Fetched(drawn, x, least) for x in np.split(order, batches)]}

    def take(self, wanted: Wanted) -> Fetched | None:
        """Return a batch that has been fetched, if there is one. This sends no message."""
        try:
            return self._fetched[wanted].pop()
        except LookupError:
            return None

    def rows_to_fetch(self, wanted: Wanted) -> int:
        """Return the size of the round that this draw will start, or 0 if its batch is here."""
        return 0 if self._fetched.get(wanted) else wanted[0].batch_size * max(1, self.prefetch)

    def forget(self) -> None:
        """Drop the batches that were drawn ahead."""
        self._in_flight, self._fetched = None, {}

    def update(self, updates: list[_records.Update]) -> None:
        """Sort updates by their shards, where the next round will carry them."""
        for update in updates:
            owners = update.run % len(self._updates)
            for shard, waiting in enumerate(self._updates):
                if count := int(np.count_nonzero(here := owners == shard)):
                    own = trees.map(lambda x, here=here: x[here], update)
                    waiting.append(_records.UPDATES.pack(own, count))
        if max(map(len, self._updates)) >= WAITING_UPDATES:
            self.send()

    def send(self) -> None:
        """Send the updates that no draw has taken along."""
        for shard in range(len(self._updates)):
            if packed := self._take_updates(shard):
                self._client.post(shard, "update", packed, self._client.highest)
