"""What travels between handles and shards: rows of fixed size, in one run of bytes.

A tree of arrays would cost Ray a pickle for every leaf.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, trees

from .._replay import ring


class Sent(NamedTuple):
    """A step on its way to a shard."""

    step: ring.Step
    td_error: Array  # NaN if none was given
    serial: Array  # a number that no other step of any writer has
    previous: Array  # that of the step before it in its episode, or 0


class Update(NamedTuple):
    """A new TD error for a step, which was drawn from the process with this `Status.run`."""

    id: Array
    run: Array
    td_error: Array


@functools.cache
def _dtype(*fields: ring.Field) -> np.dtype[Any]:
    return np.dtype([(str(i), f.dtype, f.shape) for i, f in enumerate(fields)], align=True)


class Layout:
    """The rows that hold a tree of fields."""

    def __init__(self, fields: Any) -> None:
        _, leaves, self._rebuild = trees.flatten(fields)
        self.dtype = _dtype(*leaves)

    def columns(self, rows: Array) -> Any:
        """Return the tree of views of structured `rows`."""
        return self._rebuild([rows[name] for name in self.dtype.names or ()])

    def pack(self, tree: Any, count: int) -> bytes:
        rows = np.zeros(count, self.dtype)
        trees.map(np.copyto, self.columns(rows), tree)
        return rows.tobytes()

    def unpack(self, packed: bytes | Array) -> Any:
        return self.columns(np.frombuffer(packed, self.dtype))


_ID, _FLOAT, _SERIAL = ring.Field((), "int32"), ring.Field((), "float32"), ring.Field((), "int64")
UPDATES = Layout(Update(_ID, _ID, _FLOAT))


def sent_layout(fields: ring.Step) -> Layout:
    return Layout(Sent(fields, _FLOAT, _SERIAL, _SERIAL))


def drawn_layout(fields: ring.Step, request: ring.Request) -> Layout:
    """Return the rows of a batch, which has raw priorities for weights, and time second."""
    obs, action, reward, _, flag, _, extras = fields
    discount = ring.Field((1,) * len(reward.shape), reward.dtype)
    if request.length is None:
        return Layout(ring.Batch(obs, action, reward, obs, discount, flag, extras, _ID, _FLOAT))
    length = request.burn_in + request.length
    step = obs, action, reward, obs, discount, flag, flag, flag, extras
    window = trees.map(lambda field: ring.Field((length, *field.shape), field.dtype), step)
    return Layout(ring.Sequences._make((*window, _ID, _FLOAT)))


def transposed(batch: Any) -> Any:
    """Exchange the time and batch axes of `Sequences`. A `Batch` has no time axis."""
    if isinstance(batch, ring.Batch):
        return batch
    return ring.Sequences._make(trees.map(lambda x: x.swapaxes(0, 1), batch[:-2]) + batch[-2:])
