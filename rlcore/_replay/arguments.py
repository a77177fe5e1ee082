"""Checking a buffer's arguments, apart from steps, which `Schema` checks."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, trees
from rlcore_kernels.shared import tree_levels

from .. import _checks
from .._array_ops import shaped
from .fields import (
    check_array,
    check_flags,
    check_td_errors,
    columns,
    detach,
    is_value,
    numpy_dtype,
    without_column_axis,
)
from .ring.hindsight import Relabelling
from .ring.options import Options
from .ring.sample import Request
from .ring.state import Field, IndexedState, State, Step
from .schema import Schema

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_MOST_STEPS = 1 << 31  # in a batch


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


def check_ids(be: Backend, ids: Any) -> Array:
    """Return `ids` as int32, in their own shape."""
    ids = detach(be, ids)
    if be.owns(ids) and ids.dtype == be.xp.int32:
        return ids
    ids = _checks.integers(be, "ids", ids)
    return check_array(be, "ids", Field((), "int32"), ids, tuple(ids.shape))


def check_window_rewrite(
    be: Backend, schema: Schema, shape: Shape, valid: Any, fields: dict[str, Any]
) -> tuple[dict[str, Any], Array]:
    """Return the checked fields and `valid` of `update_sequences`, given the `shape` of its ids."""
    if len(shape) != 1:
        raise ValueError(f"ids must have one entry for each window, got shape {shape}")
    if valid is not None and "valid" in schema.fields.extras:
        raise TypeError("valid is ambiguous, as an extra has that name too; use update for it")
    given = [*schema.rewritten_values(fields), valid]
    lengths = [
        (len(x),) if type(x) in (list, tuple) else getattr(x, "shape", ())[:1] for x in given
    ]
    if not any(lengths):
        raise ValueError("the fields must have a leading time axis, got scalars; use update")
    lead = (*next(filter(None, lengths), ()), *shape)
    values = schema.check_rewrite(be, fields, lead)
    return values, None if valid is None else check_flags(be, "valid", valid, lead)


def _is_plain_update(options: Options, ids: Any, td_errors: Any) -> bool:
    """Say whether these are already valid NumPy vectors, far faster than the full check would."""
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
        ids = check_ids(be, ids)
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


def _check_batch_size(batch_size: int, steps_each: int) -> int:
    batch_size = _checks.count("batch_size", batch_size)
    if (steps := batch_size * steps_each) >= _MOST_STEPS:
        raise ValueError(f"a batch must have under 2**31 steps, got {steps}; lower batch_size")
    return batch_size


def _require_room(options: Options, name: str, steps: int) -> int:
    if steps > (most := options.length - options.history):
        raise ValueError(
            f"{name} must be at most {most}, the steps that the buffer holds of one environment, "
            f"got {steps}"
        )
    return steps


def check_n_step(options: Options, n_step: int | None) -> int | None:
    """Return the `n_step` of one call, or None for the buffer's."""
    if n_step is None:
        return None
    return _require_room(options, "n_step", _checks.count("n_step", n_step))


def check_request(
    options: Options, batch_size: int, n_step: int | None, hindsight: Relabelling | None
) -> Request:
    """Return the request for a `Batch`."""
    if n_step is None and type(batch_size) is int and 0 < batch_size < _MOST_STEPS:
        return Request(batch_size, None, 0, False, None, hindsight)
    n_step = check_n_step(options, n_step)
    return Request(_check_batch_size(batch_size, n_step or 1), None, 0, False, n_step, hindsight)


def check_window_request(
    options: Options, batch_size: int, length: int, burn_in: int, cross_episodes: bool
) -> Request:
    """Return the request for `Sequences`."""
    length, burn_in = _checks.count("length", length), _checks.count("burn_in", burn_in, 0)
    if cross_episodes := _checks.switch("cross_episodes", cross_episodes):
        _require_room(options, "burn_in + length", burn_in + length)
    return Request(_check_batch_size(batch_size, burn_in + length), length, burn_in, cross_episodes)


def check_goals(schema: Schema, settings: Relabelling) -> None:
    """Refuse hindsight for observations that lack its two goals."""
    obs, keys = schema.fields.obs, [settings.goal, settings.achieved]
    if not isinstance(obs, dict) or not all(key in obs for key in keys):
        found = f"the keys {list(obs)}" if isinstance(obs, dict) else "no dict"
        raise ValueError(f"obs must be a dict with the keys {keys} for hindsight, got {found}")
    if obs[settings.goal] == obs[settings.achieved]:
        return
    goal, achieved = [trees.map(lambda field: field.shape, obs[key]) for key in keys]
    if goal != achieved:
        raise ValueError(f"the goals {keys} must have equal shapes, got {goal} and {achieved}")

    def check_dtypes(old: Field, new: Field) -> None:
        if "float" not in old.dtype and not np.can_cast(numpy_dtype(new.dtype), old.dtype):
            raise TypeError(
                f"obs[{settings.goal!r}] is stored as {old.dtype}, which cannot hold an achieved "
                f"goal of {new.dtype}; give both in one dtype from the first step on"
            )

    trees.map(check_dtypes, obs[settings.goal], obs[settings.achieved])


def require_stored(values: Array) -> None:
    """Raise if weights or priorities on the host hold NaN, which marks a stale id."""
    if np.count_nonzero(missing := values != values):
        count, place = np.count_nonzero(missing), np.argwhere(missing)[0].tolist()
        which = (
            f"{count} of {missing.size} are not, the first at {place}" if place else "this is not"
        )
        raise ValueError(
            f"ids must be those of stored steps, but {which}; a step goes when it is overwritten, "
            "cleared or lost with its shard"
        )


def nothing_to_draw(request: Request, subject: str) -> ValueError:
    """Return the error for a draw that found no step. `subject` names the buffer in the message."""
    if request.cross_episodes:
        steps = request.burn_in + (request.length or 1)
        return ValueError(
            f"{subject} must hold {steps} consecutive steps of one environment, with a positive "
            "priority where the window starts, to sample with cross_episodes; add steps first"
        )
    return ValueError(f"{subject} must hold a step of positive priority to sample; add steps first")


def check_state(options: Options, state: State) -> None:
    """Refuse a state that other options made. Kernels trust the sizes that follow from these."""
    if not isinstance(state, State | IndexedState):
        raise TypeError(f"state must come from init or a write, got a {type(state).__name__}")
    nodes = (tree_levels(options.slots)[-1],)
    expected: dict[str, Shape | None] = {
        "ids": (options.slots + 1,),
        "cursor": (options.envs,),
        "tree": nodes if options.has_tree else None,
        "least": nodes if options.has_minima else None,
    }
    arrays = {name: getattr(state, name) for name in expected}
    found = {name: None if x is None else tuple(x.shape) for name, x in arrays.items()}
    expected["reward"] = (options.slots + 1, *options.reward_shape)
    found["reward"] = tuple(state.steps.reward.shape)
    has_obs = bool(options.stacks_by_key or not options.history)
    if found != expected or (state.steps.obs is not None) != has_obs:
        raise ValueError(
            f"state must come from init with the same options, which give the shapes {expected}, "
            f"got {found}; use vmap for a batch of states"
        )


def episode_length(be: Backend, actions: Any) -> int:
    return time_axis(be, "actions", next(iter(trees.leaves(columns(actions), is_value)), None))


def episode_steps(
    be: Backend,
    options: Options,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    extras: Any,
) -> Step:
    """Return the arguments of `add_episode` as those of `extend`."""

    def as_array(name: str, value: Any) -> tuple[Backend, Array]:
        return _checks.array_without_moving(be, name, detach(be, value))

    count = episode_length(be, actions)
    _, values, rebuild = trees.flatten(columns(observations), is_value)
    arrays = [as_array("observations", value)[1] for value in values]
    lengths = {time_axis(be, "observations", x) for x in arrays}
    if count == 0 or lengths != {count + 1}:
        raise ValueError(
            "observations must have one entry more than actions, and actions at least one, got "
            f"{' or '.join(map(str, sorted(lengths))) or 0} and {count}"
        )
    holder, rewards = as_array("rewards", rewards)
    if rewards.shape == options.reward_shape:
        on_last = holder.xp.reshape(holder.arange(count) == count - 1, (-1, *[1] * rewards.ndim))
        rewards = holder.xp.where(on_last, rewards, holder.xp.zeros_like(rewards))
    elif not options.reward_shape:
        rewards = without_column_axis(rewards, (count,))
    shape = (count, *options.reward_shape)
    _checks.has_shape("rewards", rewards, shape, " like actions, or be one final score")
    is_last, terminated = (
        be.arange(count) == count - 1,
        check_flags(be, "terminated", terminated, ()),
    )
    obs, next_obs = rebuild([x[:-1, ...] for x in arrays]), rebuild([x[1:, ...] for x in arrays])
    return Step(
        obs, actions, rewards, next_obs, is_last & terminated, is_last & ~terminated, extras
    )
