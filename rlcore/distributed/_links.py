"""Episodes in a ring that many writers fill.

Their blocks interleave there, so each step keeps the ids of its neighbours in an extra field, and
windows follow those instead of the ring's order.
"""

from typing import Any

import numpy as np

from rlcore_backends import Array, Backend

from .._replay import Schema, ring
from ._records import Sent

_BEFORE, _AFTER = 0, 1
_NO_STEP = -2  # a slot that holds nothing has the id -1, and must not match


def linked_schema(options: ring.Options, fields: ring.Step) -> Schema:
    """Return the schema of a shard, given the fields of the steps that writers send."""
    extras = {"given": fields.extras, "links": ring.Field((2,), "int32")}
    return Schema(options, fields.obs, fields.action, extras)


def with_links(step: ring.Step) -> ring.Step:
    """Return steps with room for their links."""
    links = np.full((*step.terminated.shape, 2), _NO_STEP, np.int32)
    return step._replace(extras={"given": step.extras, "links": links})


def without_links(steps: Any) -> Any:
    return steps._replace(extras=steps.extras["given"])


def along_links(
    be: Backend, options: ring.Options, state: ring.State, ids: Array, before: int, length: int
) -> Array:
    """Return, time first, the ids of `before` earlier steps and of `length` from `ids` on.

    After a missing step the ids mean nothing, and the window's validity hides them.
    """
    links, window = state.steps.extras["links"], [ids]
    for _ in range(before):
        window.insert(0, links[window[0] % options.slots, _BEFORE])
    for _ in range(length - 1):
        window.append(links[window[-1] % options.slots, _AFTER])
    return be.xp.stack(window)


def _newest_ids(options: ring.Options, state: ring.State, count: int) -> Array:
    """Return the ids of those of the last `count` steps that the ring still holds."""
    reach = min(count * (options.history + 1), options.slots)
    ids = (int(state.cursor[0]) - np.arange(reach, 0, -1)) % options.id_period
    return ids[state.ids[ids % options.slots] == ids][-count:]


class UnfinishedEpisodes:
    """The id of each unfinished episode's last step, by its `Sent.serial`, for linking the next."""

    def __init__(self, options: ring.Options) -> None:
        self._options, self._size_after_sweep = options, 0
        self._ids: dict[int, int] = {}

    def _is_stored(self, state: ring.State, id: int) -> bool:
        return state.ids[id % self._options.slots] == id

    def _pop(self, state: ring.State, serial: int) -> int:
        """Remove this serial, and return its step's id, or `_NO_STEP` if that is not stored."""
        id = self._ids.pop(serial, _NO_STEP)
        return id if self._is_stored(state, id) else _NO_STEP

    def link(self, state: ring.State, sent: Sent) -> None:
        """Join the steps just written to those before them. A lost block leaves a gap."""
        options, links = self._options, state.steps.extras["links"]
        ids = _newest_ids(options, state, len(sent.serial))
        serial, previous = sent.serial[-len(ids) :], sent.previous[-len(ids) :]
        adjacent = previous[1:] == serial[:-1]
        done = (sent.step.terminated | sent.step.truncated)[-len(ids) :]
        unfinished = ~done & np.append(~adjacent, True)
        self._ids.update(zip(serial[unfinished].tolist(), ids[unfinished].tolist(), strict=True))

        before = np.append(_NO_STEP, np.where(adjacent, ids[:-1], _NO_STEP))
        for i in np.flatnonzero((before == _NO_STEP) & (previous != 0)):
            before[i] = self._pop(state, int(previous[i]))
        joined = before != _NO_STEP
        links[ids % options.slots, _BEFORE] = before
        links[before[joined] % options.slots, _AFTER] = ids[joined]
        if (
            len(self._ids) > 2 * self._size_after_sweep
        ):  # drop the episodes of writers that have left
            self._ids = {key: id for key, id in self._ids.items() if self._is_stored(state, id)}
            self._size_after_sweep = len(self._ids)

    def truncate(self, state: ring.State, serials: list[int]) -> None:
        for serial in serials:
            if (id := self._pop(state, serial)) != _NO_STEP:
                state.steps.truncated[id % self._options.slots] = True
