"""A ring in this process, and the ways to read it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rlcore_backends import Array, Backend, trees

from . import ring
from .arguments import check_goals, check_ids, nothing_to_draw, require_stored
from .episode_writer import EpisodeWriter
from .fields import detach
from .files import SavedBuffer, write_buffer
from .local_writes import RingWriter
from .memory import bytes_of
from .rewards import with_new_rewards
from .ring import Batch, Request
from .store import EpochReader
from .stream import DrawStream, given_key

# An epoch on the host gathers this much at once: enough to repay the calls, and still in cache.
_EPOCH_BYTES = 1 << 20


class LocalReplay(RingWriter):
    """The engine of a local buffer: the writes of `RingWriter`, and all reads."""

    def writer(self) -> EpisodeWriter:
        return EpisodeWriter(self)

    def size(self) -> int:
        """Count the steps that can be drawn. Loops ask at each step, so this avoids a flush."""
        options = self.options
        with self.log.lock:
            if options.shares_cursor and not self._captured:
                added, pending = self._added, self.log.count_pending()
                if pending is not None and added == self._added:  # or a signal handler flushed
                    return min((added + pending) * options.envs, options.slots)
            return self.read_number(ring.size)

    def has_overwritten(self) -> bool:
        """Say whether a ring of one environment, without reset steps, has dropped a step."""
        return self.size() < self._added

    def read_number(self, function: Callable[[Backend, ring.State], Array]) -> int:
        """Return the integer that `function` reads from the state, or 0 before the first step."""
        return self._read(lambda be, state: int(function(be, state)) if state else 0)

    def _read(self, function: Callable[[Backend, Any], Any]) -> Any:
        be = self.placement.storage
        with self.log.lock:
            return self.log.read(lambda: function(be, self.state))

    def key(self, stream: DrawStream, index: int) -> Array:
        be = self.placement.storage
        if not self.placement.launches_eagerly:
            return be.operand(stream.key_of_draw(index))
        key = stream.key_on_gpu(be, index)
        self._captured = self._captured or be.is_capturing()
        return key

    def key_from(self, rng: Any) -> Array:
        """Return the key of a caller's `rng`, on the storage's backend."""
        placement, key = self.placement, given_key(rng)
        be, checker = placement.storage, placement.checker(key)
        if placement.launches_eagerly and be.is_capturing():
            if placement.is_numpy(checker):
                raise ValueError(
                    "rng must be a key on the GPU, or a CUDA graph would keep one draw"
                )
            self._captured = True
        return placement.to_storage(be, checker, detach(checker, key))

    def sample(
        self,
        key: Array,
        beta: float,
        request: Request,
        gamma: float | None = None,
        compute_reward: Any = None,
        **settings: Any,
    ) -> Any:
        """Draw `request` with a key from `key` or `key_from`. The caller holds the log's lock."""
        options, placement = self.options, self.placement
        be = placement.storage
        if request.hindsight is not None and self.schema is not None:
            check_goals(self.schema, request.hindsight)
            self.index_episodes()

        def draw() -> Any:
            state = self.state
            # The only step so far may have been a reset step, which is not stored.
            may_be_empty = self._added < 2 and not self._captured
            if state is None or (may_be_empty and not int(ring.size(be, state))):
                raise ValueError("the buffer must hold a step to sample, but is empty; check len()")
            if options.priority_can_be_zero and not (placement.on_accelerator or state.tree[0] > 0):
                raise ValueError(
                    "the buffer must hold a positive priority to sample; use epsilon > 0"
                )
            return ring.sample(
                be, state, key, float(beta), gamma, options=options, request=request, **settings
            )

        drawn = self.log.read(draw)
        if request.cross_episodes and not placement.on_accelerator and math.isnan(drawn.weights[0]):
            raise nothing_to_draw(request, "the buffer")
        if request.hindsight is not None:
            drawn = with_new_rewards(be, drawn, lambda *x: compute_reward(*placement.to_results(x)))
        return placement.to_results(drawn)

    def check_boundaries(self, key: Array, request: Request, drawn: Any) -> None:
        if request.length:
            super().check_boundaries(key, request, drawn)
        else:  # a `Batch` hides the steps inside its sums, so check windows of two steps
            self._check_windows(lambda: self.sample(key, 0.0, Request(request.batch_size, 2)))

    def stored_ids(self) -> Array:
        return self._read(
            lambda be, state: (
                ring.stored_ids(be, self.options, state) if state else np.zeros(0, np.int32)
            )
        )

    def ids(self) -> Array:
        return self.placement.results.asarray(self.stored_ids())

    def _are_stored(self, ids: Array) -> Array:
        return self._read(lambda be, state: be.to_host(state.ids)[ids % self.options.slots] == ids)

    def _read_ids(
        self, function: Callable[..., Any], ids: Any, *operands: Any, **static: Any
    ) -> Any:
        """Return ``function(be, state, ids, *operands)``, and raise if its NaNs mark a stale id."""
        placement = self.placement
        checker = placement.checker(ids)
        with checker.scope():
            ids = check_ids(checker, ids)

        def read(be: Backend, state: Any) -> Any:
            if state is None:
                raise ValueError("ids must be those of stored steps, but the buffer has had none")
            on_storage = placement.to_storage(be, checker, ids)
            result = function(be, state, on_storage, *operands, options=self.options, **static)
            if placement.launches_eagerly and be.is_capturing():
                self._captured = True
            else:
                require_stored(be.to_host(getattr(result, "weights", result)))
            return result

        return placement.to_results(self._read(read))

    def get(self, ids: Any, n_step: int | None, gamma: float | None) -> Batch:
        return self._read_ids(ring.get, ids, gamma, n_step=n_step)

    def priorities(self, ids: Any) -> Array:
        if ids is None and not len(ids := self.stored_ids()):
            return self.placement.results.asarray(np.zeros(0, np.float32))
        return self._read_ids(ring.priorities, ids)

    def _epoch_reader(self) -> EpochReader:
        options, placement, log = self.options, self.placement, self.log
        cursor = self._read(lambda be, state: state and state.cursor)
        last_version = log.version

        def get(ids: Array, be: Backend, state: Any) -> tuple[Batch | None, int]:
            if state.cursor is cursor and not self._captured:  # so no step has come or gone
                return ring.get_stored(be, state, be.operand(ids), options=options), log.version
            batch = ring.get(be, state, be.operand(ids), None, options=options, n_step=None)
            return None if np.isnan(be.to_host(batch.weights)).any() else batch, log.version

        def read(ids: Array, size: int) -> Iterator[Batch]:
            """While nothing is being written, gather several batches at once on the host."""
            nonlocal last_version
            schema: Any = self.schema
            is_unchanged = log.version == last_version and not log.writes
            gathers_ahead = is_unchanged and placement.is_numpy(placement.storage)
            count = max(1, _EPOCH_BYTES // (bytes_of(schema.fields) * size)) if gathers_ahead else 1
            ids = ids[: count * size]
            batches, last_version = self._read(functools.partial(get, ids))
            if batches is not None and count == 1:
                yield placement.to_results(batches)
            elif batches is not None:
                for batch in _split(batches, len(ids), size):
                    yield placement.to_results(batch)
                    if log.version != last_version or log.writes:
                        return

        return read

    def save(self, file: IO[bytes], settings: dict[str, Any]) -> None:
        def write(be: Backend, state: Any) -> None:
            file.seek(0)
            file.truncate()
            write_buffer(file, be, self.options, settings, self.schema, state)

        self._read(write)

    def load(self, saved: SavedBuffer) -> None:
        """Fill this new, unused buffer with the steps of a saved one."""
        if saved.has_steps:
            schema = saved.checked_schema().narrowed_for(self.placement.results)
            self.state = saved.load(self.placement.storage, schema, self.directory)
            self._added = saved.steps_held
            self._set_schema(schema)


def _split(tree: Any, length: int, size: int) -> Iterator[Any]:
    """Yield a tree of arrays on the host in parts of `size` rows."""
    _, leaves, rebuild = trees.flatten(tree)
    whole = length // size * size
    yield from map(
        rebuild,
        zip(*[x[:whole].reshape(whole // size, size, *x.shape[1:]) for x in leaves], strict=True),
    )
    if whole < length:
        yield rebuild([x[whole:] for x in leaves])
