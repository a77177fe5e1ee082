"""The engine behind a handle, and the ways in which it reads the shards."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlcore_backends import Array, Shape, trees

from .._replay import EpochReader, Placement, require_stored, ring
from . import _ids, _records, _saving
from ._client import Client
from ._sending import Sender


class ShardedReplay(Sender):
    """The engine of one handle: the writes of `Sender`, and all reads.

    `destination` is the `Placement.to_dict` of batches, or None for the current backend.
    """

    def __init__(
        self, client: Client, prefetch: int, destination: dict[str, Any] | None, seed: Any = None
    ) -> None:
        super().__init__(client, prefetch, seed)
        self.destination = destination

    def writer(self) -> "ShardedWriter":
        self.client.check_open()
        return ShardedWriter(*self.client.arguments())

    def _to_results(self, tree: Any) -> Any:
        where = Placement.keywords(self.destination) if self.destination else {}
        placement = Placement(where.get("backend"), None, where.get("sample_device"), on_host=True)
        return placement.to_results(tree)

    def _after_own_writes(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def read() -> Any:
            self._send(wait=False)
            return function(self.client, *arguments)

        return self._call(read)

    def size(self) -> int:
        def ask() -> int:
            self._send_steps()
            answers = self.client.ask("reply")
            self.client.read_confirmations(wait=False)
            self.client.report()
            return sum(answer.status.size for answer in answers)

        return self._call(ask)

    def wait_to_sample(self, request: ring.Request, gamma: float | None) -> None:
        """Return once the rate limit allows a draw."""
        rate, min_size, _ = self.limiter.limit
        if (rate or min_size > 1) and (rows := self.sampler.rows_to_fetch((request, gamma))):
            self._wait_until(lambda: self.limiter.may_draw(rows), writing=False)

    def sample(self, key: Array, beta: float, request: ring.Request, gamma: float | None) -> Any:
        """Draw a batch. `key` is not used, as the shards have random streams of their own."""
        wanted = request, gamma

        def fetch() -> Any:
            self._send_steps()
            self.sampler.fetch(wanted, self._known_fields)
            self.client.report()
            return self.sampler.take(wanted)

        self.client.check_open()
        fetched = self.sampler.take(wanted) or self._call(fetch)
        return self._to_results(fetched.finish(self.options, beta))

    def stored_ids(self) -> Array:
        return self._after_own_writes(_ids.all_ids)

    def ids(self) -> Array:
        return self._to_results(self.stored_ids())

    def _priorities(self, ids: Array) -> Array:
        values = np.full(len(ids), math.nan, np.float32)
        self._after_own_writes(_ids.gather, values, "priorities", ids)
        return values

    def _are_stored(self, ids: Array) -> Array:
        return ~np.isnan(self._priorities(ids))

    def priorities(self, ids: Any) -> Array:
        if ids is None:  # other writers may overwrite some between the two messages
            return self._to_results(self._priorities(self.stored_ids()))
        ids, shape = _ids.check_rows(ids)
        require_stored(values := self._priorities(ids).reshape(shape))
        return self._to_results(values)

    def _batch(
        self, ids: Array, shape: Shape, n_step: int | None, gamma: float | None
    ) -> ring.Batch:
        """Return the steps of `ids` on the host, with NaN weights for those not stored."""
        if not (fields := self.schema.fields if self.schema else self._call(self._known_fields)):
            raise ValueError("ids must be those of stored steps, but the buffer has had none")
        layout = _records.drawn_layout(fields, ring.Request(len(ids)))
        rows = np.zeros(len(ids), layout.dtype)
        batch = layout.columns(rows)._replace(ids=ids)
        batch.weights[:] = math.nan
        self._after_own_writes(_ids.gather, rows, "get", ids, n_step, gamma)
        return trees.map(lambda x: x.reshape((*shape, *x.shape[1:])).copy(), batch)

    def get(self, ids: Any, n_step: int | None, gamma: float | None) -> ring.Batch:
        batch = self._batch(*_ids.check_rows(ids), n_step, gamma)
        require_stored(batch.weights)
        return self._to_results(batch)

    def _epoch_reader(self) -> EpochReader:
        def read(ids: Array, size: int) -> Iterator[ring.Batch]:
            batch = self._batch(ids[:size], (min(size, len(ids)),), None, None)
            if not np.isnan(batch.weights).any():
                yield self._to_results(batch)

        return read

    def save(self, folder: Path, settings: dict[str, Any]) -> None:
        def save() -> None:
            self._send_and_confirm()
            rate = {
                "limit": self.limiter.limit._asdict(),
                "balance": self.limiter.ask("read", None),
            }
            _saving.write(folder, self.client, settings | rate)

        self._call(save)


class ShardedWriter(ShardedReplay):
    """The engine of a handle's `writer()`. It is made, and pickled, from `Client.arguments`."""

    def __init__(self, *client: Any) -> None:
        super().__init__(Client(*client), 0, None)

    def __reduce__(self) -> Any:
        return ShardedWriter, self.client.arguments()

    def flush(self) -> None:
        def truncate() -> None:
            if self._outbox:
                self._outbox.truncate(self._outbox.tail.running)

        with self.log.lock:
            self._newest = None
            self._call(truncate)
            super().flush()
