"""Checking a buffer's arguments other than steps, which are the schema's."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import tree_levels

from .. import _checks
from .._array_ops import shaped
from .fields import check_array, check_flags, check_td_errors, columns, detach, is_value
from .ring.options import Options
from .ring.sample import Request
from .ring.state import Field, State, Step

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


def time_axis(be: Backend, name: str, value: Any) -> int:
    """Return the length of the first axis of `value`, which is one array."""
    value = detach(be, value)
    if not hasattr(value, "shape"):
        _, value = _checks.array_without_moving(be, name, value)
    if not value.shape:
        raise ValueError(
            f"{name} must have a leading time axis, got a scalar; use add for one step"
        )
    return value.shape[0]


def _is_plain_update(options: Options, ids: Any, td_errors: Any) -> bool:
    """Recognise the usual update, on the host, in a fraction of the time that checking it takes."""
    return (
        type(ids) is type(td_errors) is np.ndarray
        and ids.dtype is _INT32
        and td_errors.dtype is _FLOAT32
        and ids.shape == td_errors.shape == (ids.size,)
        and np.count_nonzero(abs(td_errors) <= options.max_td_error) == len(ids)
    )


def check_update(be: Backend, options: Options, ids: Any, td_errors: Any) -> tuple[Array, Array]:
    """Return the arguments of `update_priorities` as vectors."""
    ids, td_errors = detach(be, ids), detach(be, td_errors)
    if options.priority and _is_plain_update(options, ids, td_errors) and be.owns(ids):
        return ids, td_errors
    with be.scope():
        if not be.owns(ids) or ids.dtype != be.xp.int32:
            ids = _checks.integers(be, "ids", ids)
            ids = check_array(be, "ids", Field((), "int32"), ids, tuple(ids.shape))
        td_errors = check_td_errors(be, options, "td_errors", td_errors, ids.shape)
        vector = (math.prod(ids.shape),)
        return shaped(be, ids, vector), shaped(be, td_errors, vector)


def check_envs(be: Backend, options: Options, envs: Any) -> Array:
    """Return a flag for each environment, given flags, indices, or None for all."""
    if envs is None:
        return be.full((options.envs,), True, be.xp.bool)
    holder, envs = _checks.array_without_moving(be, "envs", detach(be, envs))
    if _checks.kind(holder, envs) == "bool":
        _checks.has_shape("envs", envs, options.env_shape)
        return be.xp.reshape(be.asarray(envs), (options.envs,))
    envs = be.xp.reshape(_checks.indices(be, "envs", envs, options.envs), (-1, 1))
    if (known := be.known(envs)) is not None and len(np.unique(known)) < len(known):
        raise ValueError(f"envs must be distinct indices, got {known[:, 0]}; cast flags to bool")
    return be.xp.any(envs == be.arange(options.envs), axis=0)


def check_request(batch_size: int, window: tuple[int, int] | None = None) -> Request:
    """Return the sizes of a draw. `window` is the length and burn-in of sequences."""
    steps = batch_size = _checks.count("batch_size", batch_size)
    length, burn_in = None, 0
    if window is not None:
        length, burn_in = _checks.count("length", window[0]), _checks.count("burn_in", window[1], 0)
        steps *= burn_in + length
    if steps >= 1 << 31:
        raise ValueError(f"a batch must have under 2**31 steps, got {steps}; lower batch_size")
    return Request(batch_size, length, burn_in)


def check_state(options: Options, state: State) -> None:
    """Refuse a state that other options made. Kernels trust the sizes that follow from these."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from init or a writer, got a {type(state).__name__}")
    nodes = (tree_levels(options.slots)[-1],)
    expected = {
        "ids": (options.slots + 1,),
        "cursor": (options.envs,),
        "tree": nodes if options.has_tree else None,
        "least": nodes if options.has_minima else None,
    }
    arrays = {name: getattr(state, name) for name in expected}
    found = {name: None if x is None else tuple(x.shape) for name, x in arrays.items()}
    if found != expected or (state.steps.obs is None) != bool(options.history):
        raise ValueError(
            f"state must come from init with the same options, which give the shapes {expected}, "
            f"got {found}; use vmap for a batch of states"
        )


def episode_steps(
    be: Backend, observations: Any, actions: Any, rewards: Any, terminated: Any, extras: Any
) -> Step:
    """Return the arguments of `add_episode` as those of `extend`."""

    def as_array(name: str, value: Any) -> tuple[Backend, Array]:
        return _checks.array_without_moving(be, name, detach(be, value))

    first_action = next(iter(trees.leaves(columns(actions), is_value)), None)
    count = time_axis(be, "actions", first_action)
    _, values, rebuild = trees.flatten(columns(observations), is_value)
    arrays = [as_array("observations", value)[1] for value in values]
    lengths = {time_axis(be, "observations", x) for x in arrays}
    if count == 0 or lengths != {count + 1}:
        raise ValueError(
            "observations must have one entry more than actions, and actions at least one, got "
            f"{' or '.join(map(str, sorted(lengths))) or 0} and {count}"
        )
    holder, rewards = as_array("rewards", rewards)
    if rewards.ndim == 0:
        on_last = holder.arange(count) == count - 1
        rewards = holder.xp.where(on_last, rewards, holder.xp.zeros_like(rewards))
    _checks.has_shape("rewards", rewards, (count,), " like actions, or be one final score")
    is_last, terminated = (
        be.arange(count) == count - 1,
        check_flags(be, "terminated", terminated, ()),
    )
    obs, next_obs = rebuild([x[:-1, ...] for x in arrays]), rebuild([x[1:, ...] for x in arrays])
    return Step(
        obs, actions, rewards, next_obs, is_last & terminated, is_last & ~terminated, extras
    )
