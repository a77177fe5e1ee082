"""A buffer's options, and the geometry of its ring.

Each environment writes to a ring of its own, `length` slots long. The rings are interleaved, so
that position `p` of environment `e` is slot ``p * envs + e``. A step's id is that number with the
position counted from the very first step, modulo `period`. So ``id % slots`` is its slot, the next
step of its environment has ``id + envs``, and a slot's stored id tells whether a given step is
still there.
"""

import dataclasses
import enum
from functools import cached_property
from typing import Any

import numpy as np

from rlcore_backends import HOST

from .. import _args

MAX_CAPACITY = 1 << 29  # ids are int32, and go round the ring at least twice before they repeat
_FLOAT32_MAX = float(np.finfo(np.float32).max)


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

    @cached_property
    def envs(self) -> int:
        return self.num_envs or 1

    @cached_property
    def env_shape(self) -> tuple[int, ...]:
        return () if self.num_envs is None else (self.num_envs,)

    @cached_property
    def length(self) -> int:
        return self.capacity // self.envs

    @cached_property
    def slots(self) -> int:
        return self.length * self.envs

    @cached_property
    def period(self) -> int:
        return 2 * MAX_CAPACITY // self.slots * self.slots

    @cached_property
    def history(self) -> int:
        """How many slots before a step's own hold its `obs`; 0 if frames are not shared."""
        return self.frame_stack or int(self.dedup)

    @cached_property
    def has_tree(self) -> bool:
        """Whether draws need a tree: for priorities, or because the drawable slots have gaps."""
        return bool(self.priority or self.history or self.autoreset == "next_step")

    @cached_property
    def may_vanish(self) -> bool:
        """Whether a TD error of 0 gives a priority of 0 in float32."""
        return (
            self.priority == "proportional" and min(self.epsilon, self.epsilon**self.alpha) < 1e-37
        )

    @cached_property
    def max_error(self) -> float:
        """The largest TD error whose priority cannot make the total overflow."""
        return (_FLOAT32_MAX / (2 * self.slots)) ** min(1.0, 1 / (self.alpha or 1))


def _autoreset(mode: Any, num_envs: int | None) -> str | None:
    if isinstance(mode, enum.Enum):
        mode = mode.name.lower()
    if num_envs is not None:
        return _args.choice("autoreset", mode, ("next_step", "same_step", "disabled"))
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
    num_envs = None if num_envs is None else _args.count("num_envs", num_envs)
    spec = Spec(
        capacity=_args.count("capacity", capacity),
        n_step=_args.count("n_step", n_step),
        gamma=_args.number("gamma", gamma, 0, 1),
        num_envs=num_envs,
        autoreset=_autoreset(autoreset, num_envs),
        dedup=bool(dedup),
        frame_stack=None if frame_stack is None else _args.count("frame_stack", frame_stack),
        float_dtype=_args.choice(
            "float_dtype", _args.dtype_name(HOST, float_dtype), ("float16", "float32", "float64")
        ),
    )
    if capacity > MAX_CAPACITY:
        raise ValueError(f"capacity must be at most 2**29 = {MAX_CAPACITY}, got {capacity}")
    if spec.length < spec.history + spec.n_step:
        least = (spec.history + spec.n_step) * spec.envs
        raise ValueError(
            f"capacity must be at least {least}, to hold n_step steps and the frames before them "
            f"for each environment, got {capacity}"
        )
    return spec


def with_priorities(
    spec: Spec, priority: str, alpha: float, epsilon: float, normalize: str
) -> Spec:
    return dataclasses.replace(
        spec,
        priority=_args.choice("priority", priority, ("proportional", "lap")),
        alpha=_args.number("alpha", alpha, 0, 16),
        epsilon=_args.number("epsilon", epsilon, 0, 1),
        normalize=_args.choice("normalize", normalize, ("batch", "buffer")),
    )
