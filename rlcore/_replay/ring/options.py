"""A buffer's options, and the geometry of its ring.

Each environment writes to a ring of its own, `length` slots long. The rings are interleaved, so
that position `p` of environment `e` is slot ``p * envs + e``. A step's id is that number with the
position counted from the very first step, modulo `id_period`. So ``id % slots`` is its slot, the
next step of its environment has ``id + envs``, and a slot's stored id tells whether a given step
is still there.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rlcore_backends import Backend, Shape

from ... import _checks

_MAX_CAPACITY = 1 << 29  # ids are int32, and go round the ring at least twice before they repeat
_MOST_AXES = 64
_PRIORITY_OPTIONS = ("priority", "alpha", "epsilon", "normalize")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _derived() -> Any:
    return dataclasses.field(init=False, repr=False, compare=False)


def _check_autoreset(mode: Any, num_envs: int | None) -> str | None:
    if mode is None and num_envs is None:
        return None
    if isinstance(mode, enum.Enum):
        mode = mode.value
    if isinstance(mode, str):
        mode = _GYMNASIUM_MODES.get(mode, mode)
    return _checks.choice("autoreset", mode, _GYMNASIUM_MODES.values())


def _check_frame_stack(counts: Any) -> int | tuple[tuple[Any, int], ...] | None:
    if not isinstance(counts, Mapping):
        return None if counts is None else _checks.count("frame_stack", counts)
    if not counts or not all(isinstance(key, str | int) for key in counts):
        raise ValueError(f"frame_stack must name some keys of obs, got {counts!r:.60}")
    pairs = [(key, _checks.count(f"frame_stack[{key!r}]", n)) for key, n in counts.items()]
    return tuple(sorted(pairs, key=repr))


def _check_frame_axis(axis: Any, frame_stack: Any) -> int | None:
    if axis is not None and frame_stack is None:
        raise ValueError("frame_axis needs frame_stack, the number of frames along that axis")
    return None if axis is None else _checks.count("frame_axis", axis, -_MOST_AXES)


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked options, as `ReplayBuffer` describes them. `priority` is None for uniform replay."""

    capacity: int
    n_step: int
    gamma: float
    num_envs: int | None
    autoreset: str | None
    dedup: bool
    frame_stack: Any  # None, a count, or pairs of a key of `obs` and a count
    float_dtype: str
    priority: str | None = None
    alpha: float = 0.6
    epsilon: float = 1e-6
    normalize: str = "batch"
    reward_shape: Shape = ()
    frame_axis: int | None = None

    # What follows from the options is worked out once, since every call reads it.
    envs: int = _derived()
    env_shape: tuple[int, ...] = _derived()  # the leading axes of one step: () or (envs,)
    length: int = _derived()
    slots: int = _derived()
    id_period: int = _derived()
    position_period: int = _derived()  # the same period, in steps of one environment
    stacks_by_key: Mapping[Any, int] = _derived()  # empty unless `frame_stack` names keys
    history: int = _derived()  # slots before a step's own that hold its `obs`, if frames are shared
    shares_cursor: bool = _derived()  # whether all environments always write at one position
    has_tree: bool = _derived()  # a sum-tree, for priorities or to skip slots that hold no step
    has_minima: bool = _derived()  # a tree of minima, for weights normalised over the buffer
    priority_formula: tuple[float, float, float] = _derived()  # floor, epsilon and alpha
    priority_can_be_zero: bool = _derived()  # in float32, for a TD error of 0
    max_priority: float = _derived()  # the largest priority whose sum over all slots is finite
    max_td_error: float = _derived()  # the largest TD error whose priority is safely below that

    def __post_init__(self) -> None:
        envs = self.num_envs or 1
        by_key = dict(self.frame_stack) if isinstance(self.frame_stack, tuple) else {}
        history = max(by_key.values()) if by_key else self.frame_stack or int(self.dedup)
        if self.capacity < (needed := (history + self.n_step) * envs):
            raise ValueError(
                f"capacity must be at least {needed}, to hold n_step steps and the frames before "
                f"them for each environment, got {self.capacity}"
            )
        slots = self.capacity // envs * envs
        id_period = 2 * _MAX_CAPACITY // slots * slots
        lowest_priority = min(self.epsilon, self.epsilon**self.alpha)
        floor, epsilon = (1.0, 0.0) if self.priority == "lap" else (0.0, self.epsilon)
        derived = {
            "envs": envs,
            "env_shape": () if self.num_envs is None else (envs,),
            "length": slots // envs,
            "slots": slots,
            "id_period": id_period,
            "position_period": id_period // envs,
            "stacks_by_key": by_key,
            "history": history,
            "shares_cursor": not history and self.autoreset != "next_step",
            "has_tree": bool(self.priority or history or self.autoreset == "next_step"),
            "has_minima": self.priority == "proportional" and self.normalize == "buffer",
            "priority_formula": (floor, epsilon, self.alpha),
            "priority_can_be_zero": self.priority == "proportional" and lowest_priority < 1e-37,
            "max_priority": _FLOAT32_MAX / slots,
            "max_td_error": (_FLOAT32_MAX / (2 * slots)) ** (1 / max(self.alpha, 1)),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def check_capacity(capacity: int) -> int:
        if _checks.count("capacity", capacity) > _MAX_CAPACITY:
            raise ValueError(f"capacity must be at most 2**29 = {_MAX_CAPACITY}, got {capacity}")
        return int(capacity)

    @classmethod
    def check(
        cls,
        capacity: int,
        n_step: int,
        gamma: float,
        num_envs: int | None,
        autoreset: Any,
        dedup: bool,
        frame_stack: Any,
        float_dtype: Any,
        reward_shape: Any = (),
        frame_axis: int | None = None,
    ) -> Self:
        """Return the options of a uniform buffer, given what a user passed."""
        num_envs = None if num_envs is None else _checks.count("num_envs", num_envs)
        dtype_name = _checks.dtype_name(float_dtype, "float_dtype")
        return cls(
            capacity=cls.check_capacity(capacity),
            n_step=_checks.count("n_step", n_step),
            gamma=_checks.number("gamma", gamma, 0, 1),
            num_envs=num_envs,
            autoreset=_check_autoreset(autoreset, num_envs),
            dedup=_checks.switch("dedup", dedup),
            frame_stack=_check_frame_stack(frame_stack),
            float_dtype=_checks.choice(
                "float_dtype", dtype_name, ("float16", "float32", "float64")
            ),
            reward_shape=_checks.dimensions("reward_shape", reward_shape),
            frame_axis=_check_frame_axis(frame_axis, frame_stack),
        )

    def with_priorities(self, priority: str, alpha: float, epsilon: float, normalize: str) -> Self:
        return dataclasses.replace(
            self,
            priority=_checks.choice("priority", priority, ("proportional", "lap")),
            alpha=_checks.number("alpha", alpha, 0, 16),
            epsilon=_checks.number("epsilon", epsilon, 0, 1),
            normalize=_checks.choice("normalize", normalize, ("batch", "buffer")),
        )

    def check_backend(self, be: Backend) -> None:
        if self.float_dtype == "float64" and be.dtype_name(be.dtype("float64")) != "float64":
            raise ValueError(f"float_dtype must be one that {be.name} has, got float64; enable x64")

    def to_dict(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, with every check."""
        saved = dict(saved)
        if isinstance(saved["frame_stack"], list | tuple):
            saved["frame_stack"] = dict(saved["frame_stack"])
        priorities = {name: saved.pop(name) for name in _PRIORITY_OPTIONS}
        options = cls.check(**saved)
        return options if priorities["priority"] is None else options.with_priorities(**priorities)

    def keywords(self) -> dict[str, Any]:
        """Return the options that the class of this kind of buffer takes."""
        frame_stack = dict(self.stacks_by_key) or self.frame_stack
        options = {**self.to_dict(), "frame_stack": frame_stack}.items()
        return {name: x for name, x in options if self.priority or name not in _PRIORITY_OPTIONS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older pickle lacks the newer options, and has other derived fields.
        options = [f for f in dataclasses.fields(self) if f.init]
        vars(self).update({f.name: state.get(f.name, f.default) for f in options})
        self.__post_init__()
