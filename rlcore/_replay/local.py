"""A ring in this process, and the ways to read it."""

import math
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from rlcore_backends import Array, Backend

from . import ring
from .arguments import check_goals, check_ids, nothing_to_draw, require_stored
from .episode_writer import EpisodeWriter
from .fields import detach
from .files import SavedBuffer, write_buffer
from .local_writes import RingWriter
from .ring import Batch, Request
from .stream import DrawStream, given_key


class LocalReplay(RingWriter):
    """The steps of a local buffer."""

    def writer(self) -> EpisodeWriter:
        return EpisodeWriter(self)

    def size(self) -> int:
        """Count the steps that can be drawn. Loops ask at each step, so this avoids a flush."""
        options = self.options
        with self.log.lock:
            if options.shares_cursor and not self._captured:
                added, waiting = self._added, self.log.waiting()
                if waiting is not None and added == self._added:
                    return min((added + waiting) * options.envs, options.slots)
            return self.read_number(ring.size)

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
        """Like `key`, from a caller's `rng`."""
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
        self, key: Array, beta: float, request: Request, gamma: float | None = None, **settings: Any
    ) -> Any:
        """Draw with what `key` or `key_from` has given. The caller holds the log's lock."""
        options, placement = self.options, self.placement
        be = placement.storage
        if request.hindsight is not None and self.schema is not None:
            check_goals(self.schema, request.hindsight)
            self.index_episodes()

        def draw() -> Any:
            state = self.state
            # One step may have been added and yet left out, as a reset step.
            in_doubt = self._added < 2 and not self._captured
            if state is None or (in_doubt and not int(ring.size(be, state))):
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
        return placement.to_results(drawn)

    def check_joins(self, key: Array, request: Request, drawn: Any) -> None:
        if request.length:
            super().check_joins(key, request, drawn)
        else:  # a batch does not show which steps it has joined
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
        """Return what a function of the ring reads for `ids`, unless it marks any as stale."""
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

    def _epoch_reader(self) -> Callable[[Array], Batch | None]:
        options, placement = self.options, self.placement
        cursor = self._read(lambda be, state: state and state.cursor)

        def read(ids: Array) -> Batch | None:
            be = placement.storage

            def get() -> Batch | None:
                state = self.state
                if state.cursor is cursor and not self._captured:  # so no step has come or gone
                    return ring.get_stored(be, state, be.operand(ids), options=options)
                batch = ring.get(be, state, be.operand(ids), None, options=options, n_step=None)
                return None if np.isnan(be.to_host(batch.weights)).any() else batch

            with self.log.lock:
                return placement.to_results(self.log.read(get))

        return read

    def save(self, file: IO[bytes], settings: dict[str, Any]) -> None:
        def write(be: Backend, state: Any) -> None:
            file.seek(0)
            file.truncate()
            write_buffer(file, be, self.options, settings, self.schema, state)

        self._read(write)

    def load(self, saved: SavedBuffer) -> None:
        """Take the steps of a saved buffer, before any other use."""
        if saved.has_steps:
            schema = saved.checked_schema().narrowed_for(self.placement.results)
            self.state = saved.load(self.placement.storage, schema, self.directory)
            self._added = saved.steps_held
            self._adopt(schema)
