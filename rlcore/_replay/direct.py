"""The small writes of a training loop, straight into a ring in NumPy.

Such a loop adds a step, draws a batch and updates its priorities. At that size, planning a `Change`
in array calls would cost several times as much as the draw. These writes give the same bytes. Like
a `Change` they only assign, so one that is interrupted can be run again.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import CROSSING, HIGHEST

from .._primitives.tree import tree_update, tree_write
from .log import Apply
from .ring import State
from .ring.write import priorities_of
from .schema import Row, Schema

_MOST_ROWS = 24  # for more, array calls are faster
_ID_BITS = np.array(~CROSSING, np.int32)  # an array, since NumPy converts a scalar at each use

_priorities_of = np.errstate(all="ignore")(priorities_of)


class DirectWriter:
    """Writes to one ring. It keeps views of the ring's arrays, which only ever change in place."""

    def __init__(self, schema: Schema, state: State) -> None:
        self._options = options = schema.options
        self._places, self._ids = schema.places, state.ids
        # Pairs of the tree primitives' `least` option (0 for sums, 1 for minima) and that tree.
        self._trees = [(i, x) for i, x in enumerate((state.tree, state.least)) if x is not None]
        self._most_rows = min(_MOST_ROWS, options.length) if options.shares_cursor else 0
        # For each value in a `Row`: its table as raw bytes and its size in bytes, or for a scalar
        # the table itself and None.
        self._tables: list[tuple[Any, int | None]] = [
            (table.reshape(-1).view(np.uint8).data, table[0].nbytes * options.envs)
            if table.ndim > 1 or options.num_envs
            else (table, None)
            for table in trees.leaves(state.steps)
        ]

    def accepts(self, state: State, rows: list[Row]) -> bool:
        """Say whether this fast path can store `rows`."""
        return len(rows) <= self._most_rows and (type(state) is State or not self._options.num_envs)

    def plan_rows(self, be: Backend, state: State, rows: list[Row]) -> Callable[[bool], State]:
        """Return ``store(with_steps)``, which stores `rows` and returns the new state.

        A forked child that shares its parent's files passes False, and writes only the bookkeeping.
        """
        options, last = self._options, rows[-1]
        envs, length, period = options.envs, options.length, options.position_period
        start, sizes = state.cursor.item(0), state.sizes
        end = start + len(rows)
        cursor = np.array([end if end < period + length else end - period] * envs, np.int32)
        if (size := sizes.item(0)) < length:
            sizes = np.array([min(size + len(rows), length)] * envs, np.int32)
        terminated, truncated = last[self._places.terminated], last[self._places.truncated]
        if options.num_envs:
            running = ~(np.frombuffer(terminated, bool) | np.frombuffer(truncated, bool))
        else:
            running = np.array([not (terminated or truncated)])
        entries = () if type(state) is State else self._index_entries(state, rows, start)
        state = type(state)(state.steps, state.ids, cursor, sizes, running, *state[5:])
        leaves = self._leaves(be, state, rows, start) if self._trees else ()
        return functools.partial(self._store, be, state, rows, start, leaves, entries)

    def _index_entries(
        self, state: Any, rows: list[Row], start: int
    ) -> list[tuple[Array, int, int]]:
        """Return what `rows` assign in the episode index, as (array, index, value)."""
        options, index, entries = self._options, state.episodes, []
        episode, running = index.row.item((start - 1) % options.slots), state.running.item(0)
        for position, row in enumerate(rows, start):
            id = position % options.id_period
            if not running:
                episode = (episode + 1) % options.slots
                entries.append((index.first, episode, id))
            entries += (index.row, id % options.slots, episode), (index.last, episode, id)
            running = not (row[self._places.terminated] or row[self._places.truncated])
        return entries

    def _leaves(
        self, be: Backend, state: State, rows: list[Row], start: int
    ) -> tuple[Array, Array]:
        """Return the slots of `rows`, and their priorities."""
        options, count = self._options, len(rows) * self._options.envs
        first = start % options.length * options.envs
        slots = np.arange(first, first + count, dtype=np.int32)
        if first + count > options.slots:
            slots %= options.slots
        if len(rows[0]) == len(self._tables):  # no TD error follows the fields
            return slots, state.tree[HIGHEST : HIGHEST + 1].repeat(count)
        td_errors = np.array([row[-1] for row in rows], np.float32).reshape(-1)
        return slots, _priorities_of(be, options, td_errors)

    @np.errstate(all="ignore")  # a number may overflow the dtype of its table
    def _store(
        self,
        be: Backend,
        state: State,
        rows: list[Row],
        start: int,
        leaves: Any,
        entries: Any,
        with_steps: bool,
    ) -> State:
        options, envs = self._options, self._options.envs
        for position, row in enumerate(rows, start):
            at, first_id = position % options.length, position * envs % options.id_period
            for (table, size), value in zip(self._tables, row if with_steps else ()):  # noqa: B905
                if size is None:
                    table[at] = value
                else:
                    table[at * size : (at + 1) * size] = value
            if envs == 1:
                self._ids[at] = first_id
            else:
                self._ids[at * envs : (at + 1) * envs] = np.arange(first_id, first_id + envs)
        for array, place, value in entries:
            array[place] = value
        for least, tree in self._trees:
            tree_write(be, tree, *leaves, capacity=options.slots, least=least)
        return state

    def plan_update(self, be: Backend, ids: Array, td_errors: Array) -> Apply:
        """Plan to set priorities, from TD errors that are known to be finite."""
        capacity, priorities = self._options.slots, _priorities_of(be, self._options, td_errors)
        ids = ids & _ID_BITS  # a copy, as a signal handler's write is replayed after it returns

        def apply() -> None:
            for least, tree in self._trees:
                tree_update(be, tree, ids, priorities, self._ids, capacity=capacity, least=least)

        return apply
