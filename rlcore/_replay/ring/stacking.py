"""How an observation divides into the frames that the ring stores one by one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape, trees

from .options import Options


class Stacking(NamedTuple):
    """How an array holds its frames, oldest first."""

    depth: int | None  # the number of frames, or None if the whole array is one frame
    axis: int | None  # along which they are joined; None if the first axis counts them

    def fits(self, shape: Shape) -> bool:
        if self.depth is None:
            return True
        if self.axis is None:
            return shape[:1] == (self.depth,)
        return -len(shape) <= self.axis < len(shape) and shape[self.axis] % self.depth == 0

    def frame_shape(self, shape: Shape) -> Shape:
        if self.depth is None:
            return shape
        if self.axis is None:
            return shape[1:]
        return _resized(shape, self.axis, shape[self.axis] // self.depth)

    def whole_shape(self, frame: Shape) -> Shape:
        if self.depth is None:
            return frame
        if self.axis is None:
            return (self.depth, *frame)
        return _resized(frame, self.axis, frame[self.axis] * self.depth)

    def frames(self, x: Array, start: int, stop: int) -> Array:
        """Return a run of the frames of `x`, whose leading axes are time and environment."""
        axis = 2 + (self.axis or 0) % (x.ndim - 2)
        width = x.shape[axis] // self.depth
        return x[*[slice(None)] * axis, start * width : stop * width, ...]

    def frame(self, x: Array, age: int) -> Array:
        """Like `frames`, for the one frame `age` before the newest, or the oldest if none is."""
        if self.depth is None:
            return x
        index = max(self.depth - 1 - age, 0)
        return x[:, :, index, ...] if self.axis is None else self.frames(x, index, index + 1)

    def join(self, be: Backend, stacked: Array, lead: int) -> Array:
        """Return whole arrays, given frames that are stacked after `lead` axes."""
        if self.axis is None:
            return stacked
        frame = tuple(stacked.shape[lead + 1 :])
        if (axis := self.axis % len(frame)) == 0:
            return be.reshape(stacked, (*stacked.shape[:lead], *self.whole_shape(frame)))
        return be.xp.concat(be.xp.unstack(stacked, axis=lead), axis=lead + axis)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple([size if i == axis % len(shape) else n for i, n in enumerate(shape)])


def stacking_of(options: Options, key: Any) -> Stacking | None:
    """Return the stacking of one key of a dict observation, or None if it is stored plainly."""
    if not options.stacks_by_key:
        return Stacking(options.frame_stack, options.frame_axis) if options.history else None
    if key in options.stacks_by_key:
        return Stacking(options.stacks_by_key[key], options.frame_axis)
    return Stacking(None, None) if options.dedup else None


def map_parts(options: Options, function: Callable[..., Any], obs: Any, *others: Any) -> Any:
    """Return ``function(stacking, obs, *others)``, key by key if `frame_stack` names keys."""
    if not options.stacks_by_key:
        return function(stacking_of(options, None), obs, *others)
    return {k: function(stacking_of(options, k), obs[k], *[x[k] for x in others]) for k in obs}


def map_shared(options: Options, function: Callable[..., Any], obs: Any) -> Any:
    """Return `obs` with ``function(stacking, x)`` in place of each `x` that shares its frames."""

    def of_part(stacking: Stacking | None, part: Any) -> Any:
        return part if stacking is None else trees.map(functools.partial(function, stacking), part)

    return map_parts(options, of_part, obs)


def plain_part(options: Options, obs: Any) -> Any:
    """Return the part of `obs` that shares no frames, and so needs a table of its own."""
    if options.stacks_by_key:
        return {key: obs[key] for key in obs if stacking_of(options, key) is None}
    return None if options.history else obs
