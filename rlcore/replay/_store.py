"""A state that changes in place, behind a staging block. The caller holds the buffer's lock."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlcore_backends import HOST, Array, Backend

from .._primitives.tree import tree_update
from . import _frames, _intake, _priorities, _read, _write
from ._fields import apply
from ._inlet import Inlet
from ._memory import allocate
from ._place import Place
from ._signals import SignalsHeld
from ._spec import Spec
from ._staging import Staging
from ._state import State, Step


class Store(Inlet):
    """The steps of a buffer. It has no state until the first step has set the fields."""

    def __init__(self, spec: Spec, place: Place, directory: Path | None) -> None:
        super().__init__(spec, place)
        self.directory = directory
        self.state: Any = None
        self._written = 0  # steps of each environment, or at least a ring's worth of them

    def start(self, fields: Step, state: State, written: int = 0) -> None:
        self.fields, self.state, self.staging = fields, state, Staging(self.spec, fields)
        self._written = written

    def prepare(self, fields: Step) -> Callable[[], None]:
        state = allocate(self.place.storage, self.spec, fields, self.directory)
        return functools.partial(self.start, fields, state)

    def _stored_tail(self) -> _frames.Tail | None:
        if self.state is None:
            return None
        be = self.flush()
        tail = _frames.tail_of(be, self.state, spec=self.spec)
        return apply(lambda x: be.to_host(x).copy(), tail)

    def extend(self, reader: Backend, steps: Step, errors: Array, count: int) -> None:
        be, start = self.place.storage, 0
        while start < count:
            # Lengths that are powers of two bound the number of compilations.
            stop = start + (1 << (count - start).bit_length() - 1) if be.compiles else count
            part = apply(lambda x, span=slice(start, stop): x[span, ...], (steps, errors))
            self.state = _write.extend(
                be, self.state, *self.place.store(be, reader, part), spec=self.spec
            )
            start = stop
        self._written += count

    def size(self) -> int:
        """Count the steps that can be drawn, if possible without a flush: loops ask each step."""
        spec = self.spec
        if self.staging is None:
            return 0
        if spec.history or spec.autoreset == "next_step":
            return int(_read.size(self.flush(), self.state))
        return min((self._written + self.staging.count) * spec.envs, spec.slots)

    def end_episode(self, envs: Any) -> None:
        chosen = _intake.read_envs(HOST, self.spec, envs)
        if self.state is not None:
            be = self.flush()
            with SignalsHeld():
                self.state = _write.end_episode(be, self.state, be.operand(chosen), spec=self.spec)
                self._tail = None

    def update_priorities(self, reader: Backend, ids: Array, td_errors: Array) -> None:
        be, spec, checked = self.flush(), self.spec, self.place.is_numpy(reader)
        if self.state is None or ids.shape[0] == 0:
            return
        update = self.place.store(be, reader, (ids, td_errors))
        # One kernel call that writes in place cannot be interrupted half way.
        if self.place.is_numpy(be) and tree_update.kernel(be) and not spec.has_minima:
            self.state = _priorities.update(be, self.state, *update, spec=spec, checked=checked)
            return
        with SignalsHeld():
            self.state = _priorities.update(be, self.state, *update, spec=spec, checked=checked)
