"""The way in for steps: checks, then a staging block. The caller holds the buffer's lock."""

import abc
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, Shape

from . import _frames, _intake
from ._fields import apply, leaves, storable
from ._place import Place
from ._signals import SignalsHeld
from ._spec import Spec, check_float_dtype
from ._staging import Staging
from ._state import Step


class Inlet(abc.ABC):
    """Takes steps as callers give them. A subclass says where they go once they are checked."""

    def __init__(self, spec: Spec, place: Place) -> None:
        check_float_dtype(place.results, spec)
        self.spec, self.place = spec, place
        self.fields: Any = None  # until the first step
        self.staging: Staging | None = None
        self._tail: _frames.Tail | None = None  # a host copy, which includes the staged steps
        self._shared: tuple[Array, bytes] = None, b""

    @abc.abstractmethod
    def prepare(self, fields: Step) -> Callable[[], None]:
        """Do what can fail of taking a first step, and return the rest, which sets `fields`."""

    @abc.abstractmethod
    def extend(self, reader: Backend, steps: Step, errors: Array, count: int) -> None:
        """Take the first `count` of `steps`, whose leaves have the axes time and environment."""

    @abc.abstractmethod
    def _stored_tail(self) -> _frames.Tail | None:
        """Return where the steps so far leave off, or None if there are none."""

    @abc.abstractmethod
    def end_episode(self, envs: Any) -> None:
        """Truncate the running episodes of `envs`."""

    def write(
        self,
        reader: Backend,
        step: Step,
        final_obs: Any,
        td_error: Any,
        lead: Shape,
        *,
        new_episode: bool = False,
    ) -> None:
        """Check steps whose leaves have the axes `lead`, and only then store them."""
        spec = self.spec
        if 0 in lead and self.fields is None:
            return
        fields = self.fields or storable(
            self.place.results, _intake.first_fields(reader, spec, step, lead)
        )
        steps = _intake.read_steps(reader, spec, fields, step, final_obs, lead)
        errors = _intake.read_step_errors(reader, spec, td_error, lead)
        if 0 in lead:
            return
        on_host = self.place.is_numpy(reader)
        tail = self._check_frames(steps, new_episode) if spec.history and on_host else None
        start = self.prepare(fields) if self.fields is None else None
        with SignalsHeld():
            if start is not None:
                start()
            if new_episode:
                self.end_episode(None)
            if self.staging is not None and on_host and steps.reward.shape[0] == 1:
                if not self.staging.takes(errors):
                    self._drain()
                self.staging.append(steps, errors)
            else:
                self._drain()
                self.extend(reader, steps, errors, steps.reward.shape[0])
            self._tail = tail

    def notice_shared(self, obs: Any) -> None:
        """Warn of an environment that reuses its array, given one that is both observations."""
        first = next(iter(leaves(obs)), None)
        if isinstance(first, np.ndarray):
            (earlier, content), self._shared = self._shared, (first, first.tobytes())
            if earlier is first and content != self._shared[1]:
                warnings.warn(
                    "obs and next_obs are one array, which the environment overwrites, so obs is "
                    "lost. Make the environment with copy=True, or copy obs before each step.",
                    stacklevel=3,
                )

    def _check_frames(self, steps: Step, new_episode: bool) -> _frames.Tail:
        """Refuse steps that cannot share frames, and return where the others leave off."""
        tail = None if new_episode else self._tail or self._stored_tail()
        if tail is None:
            idle = np.zeros(self.spec.envs, bool)
            tail = _frames.Tail(apply(lambda x: x[0], steps.obs), idle, idle)
        links = _frames.link(HOST, tail, steps, spec=self.spec)
        _frames.check_links(HOST, self.spec, links)
        done = steps.terminated[-1] | steps.truncated[-1]
        return _frames.Tail(
            apply(lambda x: x[-1].copy(), steps.next_obs), links.kept[-1] & ~done, done
        )

    def _drain(self) -> None:
        staging = self.staging
        if staging is not None and staging.count:
            errors = staging.errors if staging.has_errors else None
            self.extend(HOST, staging.steps, errors, staging.count)
            staging.count = 0

    def flush(self) -> Backend:
        """Pass on the staged steps, and return the storage's backend."""
        if self.staging is not None and self.staging.count:
            with SignalsHeld():
                self._drain()
        return self.place.storage
