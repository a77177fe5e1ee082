"""What the engines of local and distributed buffers share: committing writes, and epochs."""

import abc
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, to_host, trees

from .._keys import permutations
from .log import Apply, WriteLog
from .placement import Placement
from .ring import Batch, Options, Request, Sequences, Step, find_breaks
from .schema import Row, Schema
from .stream import DrawStream
from .writer import Writer

#: Given ids and a batch size, yields the batches of a prefix of the ids: at least one batch, or
#: none if that prefix has a step that is no longer stored.
EpochReader = Callable[[Array, int], Iterator[Batch]]

_BATCHES_AHEAD = 256  # once an epoch meets a stale id, it filters this many batches' ids


class Store(Writer):
    """A writer that applies its own log, and reads the steps back.

    By default, any write but that of a single step is committed at once.
    """

    def __init__(self, options: Options, placement: Placement, log: WriteLog) -> None:
        # The proxy avoids a cycle, which would delay freeing the storage.
        plan, proxy = type(self)._plan_rows, weakref.proxy(self)
        super().__init__(
            options, placement, log, [functools.partial(plan, proxy) for _ in range(2)]
        )
        self._window_draws = 0

    @abc.abstractmethod
    def _plan_steps(
        self, schema: Schema, checker: Backend, steps: Step, td_errors: Array, new_episode: bool
    ) -> Apply:
        """Plan `_store_steps`."""

    @abc.abstractmethod
    def _plan_truncation(self, envs: Array) -> Apply:
        """Plan `_truncate`."""

    @abc.abstractmethod
    def stored_ids(self) -> Array:
        """Return, on the host, the ids of all steps that can be drawn."""

    @abc.abstractmethod
    def _are_stored(self, ids: Array) -> Array:
        """Flag the `ids` whose steps are still there. Both are on the host."""

    @abc.abstractmethod
    def _epoch_reader(self) -> EpochReader:
        """Return a reader for an epoch of the steps that are stored now."""

    def _plan_rows(self, rows: list[Row]) -> Apply:
        """Plan to store the steps that `add` has left in the log."""
        schema: Any = self.schema
        steps, td_errors = schema.stack(rows)
        return self._plan_steps(schema, HOST, steps, td_errors, False)

    def _store_steps(
        self, schema: Schema, checker: Backend, steps: Step, td_errors: Array, new_episode: bool
    ) -> None:
        self.log.commit(lambda: self._plan_steps(schema, checker, steps, td_errors, new_episode))

    def _truncate(self, envs: Array) -> None:
        self.log.commit(lambda: self._plan_truncation(envs))

    def key(self, stream: DrawStream, index: int) -> Array:
        """Return the key of draw number `index`, on the backend where `sample` needs it."""
        return stream.key_of_draw(index)

    def epoch(self, key: Array, batch_size: int, drop_last: bool) -> Iterator[Batch]:
        """Return the batches of the steps that are stored now, in the order that `key` gives."""
        with self.log.lock:
            read, ids = self._epoch_reader(), self.stored_ids()
        order = permutations(HOST, key, shape=(len(ids),)) if len(ids) else slice(0)
        return self._batches(read, ids[order], batch_size, drop_last)

    def _batches(
        self, read: EpochReader, ids: Array, size: int, drop_last: bool
    ) -> Iterator[Batch]:
        """Yield the batches of `ids` in order, without the steps that are overwritten meanwhile."""
        while wanted := len(ids) // size * size if drop_last else len(ids):
            taken = 0
            for batch in read(ids[:wanted], size):
                taken += size
                yield batch
            if not taken:
                ahead = ids[: size * _BATCHES_AHEAD]
                kept = ahead[self._are_stored(ahead)]
                taken = len(ahead) - len(kept)
                ids[taken : len(ahead)] = kept
            ids = ids[taken:]

    def check_boundaries(self, key: Array, request: Request, drawn: Any) -> None:
        """Warn if the windows or sums `drawn` with `key` may span a missing episode boundary."""
        if request.length:
            self._check_windows(lambda: drawn)

    def _check_windows(self, windows_of: Callable[[], Sequences]) -> None:
        """Now and then, look for a missing episode boundary in drawn windows, if writes do not."""
        self._window_draws += 1
        is_due = self._window_draws.bit_count() == 1  # draws 1, 2, 4, 8 and so on, to cost little
        if not is_due or self._checks_continuity or self._has_warned:
            return
        if self.placement.results.platform not in ("cpu", None):  # reading would wait for a GPU
            return
        obs, _, _, next_obs, _, terminated, truncated, valid, *_ = trees.map(to_host, windows_of())
        steps = Step(obs, None, None, next_obs, terminated | ~valid, truncated, {})
        options = dataclasses.replace(self.options, autoreset=None, num_envs=None)
        if trees.leaves(obs) and np.any(
            find_breaks(HOST, None, steps, options=options).jumps & valid
        ):
            self._warn_of_missing_boundary()
