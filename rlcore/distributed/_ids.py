"""The ids of a sharded buffer. Each is a pair: the step's id in its shard, and `Status.run`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Shape

from .._replay import check_ids
from ._client import Client


def check_rows(ids: Any) -> tuple[Array, Shape]:
    """Return a copy of `ids` with the shape ``(N, 2)``, and their shape without the last axis."""
    ids = check_ids(HOST, ids)
    if ids.shape[-1:] != (2,):
        raise ValueError(f"ids must be rows of a batch's ids, (..., 2), got shape {ids.shape}")
    return ids.reshape(-1, 2).copy(), ids.shape[:-1]


def by_shard(client: Client, ids: Array) -> Iterator[tuple[int, Array]]:
    """Yield each shard that is up and owns any of `ids`, with the indices of those ids."""
    owners = ids[:, 1] % len(client.actors)
    for shard in client.require():
        if len(places := np.flatnonzero(owners == shard)):
            yield shard, places


def gather(client: Client, into: Array, method: str, ids: Array, *arguments: Any) -> None:
    """Fill `into` with the row that `method` gives for each id. Unanswered rows are skipped."""
    calls = [
        (client.call(shard, method, ids[places], *arguments), places)
        for shard, places in by_shard(client, ids)
    ]
    for call, places in calls:
        if (answer := client.answer(call)) and answer.result:
            into[places] = np.frombuffer(answer.result, into.dtype)
    client.report()


def all_ids(client: Client) -> Array:
    """Return the ids of each shard that is up, oldest first."""
    parts = [(np.frombuffer(x.result, np.int32), x.status.run) for x in client.ask("ids")]
    client.report()
    return np.concatenate([np.stack([ids, np.full_like(ids, run)], axis=1) for ids, run in parts])
