"""A buffer's options, and the geometry of its ring.

Each environment writes to a ring of its own, `length` slots long. The rings are interleaved, so
that position `p` of environment `e` is slot ``p * envs + e``. A step's id is that number with the
position counted from the very first step, modulo `period`. So ``id % slots`` is its slot, the next
step of its environment has ``id + envs``, and a slot's stored id tells whether a given step is
still there.
"""

import dataclasses
import enum
from typing import Any

import numpy as np

from rlcore_backends import Backend

from .. import _checks

MAX_CAPACITY = 1 << 29  # ids are int32, and go round the ring at least twice before they repeat
_PRIORITY_OPTIONS = ("priority", "alpha", "epsilon", "normalize")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _derived() -> Any:
    return dataclasses.field(init=False, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Spec:
    """Checked options. `priority` is None for uniform replay."""

    capacity: int
    n_step: int
    gamma: float
    num_envs: int | None
    autoreset: str | None
    dedup: bool
    frame_stack: int | None
    float_dtype: str
    priority: str | None = None
    alpha: float = 0.6
    epsilon: float = 1e-6
    normalize: str = "batch"

    # What follows from the options is worked out once, since every call reads it.
    envs: int = _derived()
    env_shape: tuple[int, ...] = _derived()
    length: int = _derived()
    slots: int = _derived()
    period: int = _derived()
    history: int = _derived()  # slots before a step's own that hold its `obs`, if frames are shared
    has_tree: bool = _derived()  # for priorities, or because the drawable slots have gaps
    has_minima: bool = _derived()  # for weights that are normalised over the buffer
    may_vanish: bool = _derived()  # whether a TD error of 0 gives a float32 priority of 0
    max_priority: float = _derived()  # the largest that cannot make the total overflow
    max_error: float = _derived()  # the largest whose priority is half of that at most

    def __post_init__(self) -> None:
        envs, history = self.num_envs or 1, self.frame_stack or int(self.dedup)
        if self.capacity < (least := (history + self.n_step) * envs):
            raise ValueError(
                f"capacity must be at least {least}, to hold n_step steps and the frames before "
                f"them for each environment, got {self.capacity}"
            )
        slots, lowest = self.capacity // envs * envs, min(self.epsilon, self.epsilon**self.alpha)
        derived = {
            "envs": envs,
            "env_shape": () if self.num_envs is None else (envs,),
            "length": slots // envs,
            "slots": slots,
            "period": 2 * MAX_CAPACITY // slots * slots,
            "history": history,
            "has_tree": bool(self.priority or history or self.autoreset == "next_step"),
            "has_minima": self.priority == "proportional" and self.normalize == "buffer",
            "may_vanish": self.priority == "proportional" and lowest < 1e-37,
            "max_priority": _FLOAT32_MAX / slots,
            "max_error": (_FLOAT32_MAX / (2 * slots)) ** (1 / max(self.alpha, 1)),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    def options(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    def keywords(self) -> dict[str, Any]:
        """Return the options that the class of this kind of buffer takes."""
        options = self.options().items()
        return {name: x for name, x in options if self.priority or name not in _PRIORITY_OPTIONS}


def read_capacity(capacity: int) -> int:
    if _checks.count("capacity", capacity) > MAX_CAPACITY:
        raise ValueError(f"capacity must be at most 2**29 = {MAX_CAPACITY}, got {capacity}")
    return int(capacity)


def _autoreset(mode: Any, num_envs: int | None) -> str | None:
    if isinstance(mode, enum.Enum):
        mode = mode.value
    if isinstance(mode, str):  # the values of Gymnasium's enum
        mode = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}.get(
            mode, mode
        )
    if num_envs is not None:
        return _checks.choice("autoreset", mode, ("next_step", "same_step", "disabled"))
    if mode is not None:
        raise ValueError(
            f"autoreset needs num_envs, got {mode!r} without it; leave it out for one env"
        )
    return None


def read_spec(
    capacity: int,
    n_step: int,
    gamma: float,
    num_envs: int | None,
    autoreset: Any,
    dedup: bool,
    frame_stack: int | None,
    float_dtype: Any,
) -> Spec:
    num_envs = None if num_envs is None else _checks.count("num_envs", num_envs)
    float_dtype = _checks.dtype_name(float_dtype, "float_dtype")
    return Spec(
        capacity=read_capacity(capacity),
        n_step=_checks.count("n_step", n_step),
        gamma=_checks.number("gamma", gamma, 0, 1),
        num_envs=num_envs,
        autoreset=_autoreset(autoreset, num_envs),
        dedup=_checks.switch("dedup", dedup),
        frame_stack=None if frame_stack is None else _checks.count("frame_stack", frame_stack),
        float_dtype=_checks.choice("float_dtype", float_dtype, ("float16", "float32", "float64")),
    )


def with_priorities(
    spec: Spec, priority: str, alpha: float, epsilon: float, normalize: str
) -> Spec:
    return dataclasses.replace(
        spec,
        priority=_checks.choice("priority", priority, ("proportional", "lap")),
        alpha=_checks.number("alpha", alpha, 0, 16),
        epsilon=_checks.number("epsilon", epsilon, 0, 1),
        normalize=_checks.choice("normalize", normalize, ("batch", "buffer")),
    )


def saved_spec(options: dict[str, Any]) -> Spec:
    """The inverse of `Spec.options`, with every check."""
    options = dict(options)
    priorities = {name: options.pop(name) for name in _PRIORITY_OPTIONS}
    spec = read_spec(**options)
    return spec if priorities["priority"] is None else with_priorities(spec, **priorities)


def check_float_dtype(be: Backend, spec: Spec) -> None:
    if spec.float_dtype == "float64" and be.dtype_name(be.dtype("float64")) != "float64":
        raise ValueError(f"float_dtype must be one that {be.name} has, got float64; enable x64")
