"""Checking the steps and TD errors that callers pass, before anything is written."""

from typing import Any

import numpy as np

from rlcore_backends import HOST, Array, Backend, Shape

from .. import _checks
from .._array_ops import along
from ._fields import Field, apply, columns, conform, describe, leaves, local
from ._priorities import usable
from ._spec import Spec
from ._state import Step


def first_fields(be: Backend, spec: Spec, step: Step, lead: Shape) -> Step:
    """Return the shapes and dtypes that the first step sets."""
    obs, action, extras = (
        describe(be, name, getattr(step, name), lead, spec.float_dtype)
        for name in ("obs", "action", "extras")
    )
    for name in step.extras:
        if name.startswith("trunc"):  # as an extra, the truncation would silently be lost
            raise TypeError(
                f"{name} is no argument here; steps take truncated=, episodes terminated="
            )
    return step_of(spec, obs, action, extras)


def step_of(spec: Spec, obs: Any, action: Any, extras: dict[str, Any]) -> Step:
    """Return all fields, given those that a caller chooses."""
    if spec.history and not leaves(obs):
        raise ValueError(f"obs must hold an array to share frames, got {obs!r}")
    if spec.frame_stack and any(field.shape[:1] != (spec.frame_stack,) for field in leaves(obs)):
        raise ValueError(
            f"obs must stack {spec.frame_stack} frames on its first axis, as frame_stack says, "
            f"got shapes {[field.shape for field in leaves(obs)]}"
        )
    reward, flag = (
        Field((), "float64" if spec.float_dtype == "float64" else "float32"),
        Field((), "bool"),
    )
    return Step(obs, action, reward, obs, flag, flag, extras)


def time_axis(be: Backend, name: str, value: Any) -> int:
    """Return the length of the first axis of the first leaf."""
    value = local(be, value if name == "reward" else next(iter(leaves(columns(value))), None))
    shape = (
        value.shape
        if hasattr(value, "shape")
        else _checks.array_without_moving(be, name, value)[1].shape
    )
    if not shape:
        raise ValueError(
            f"{name} must have a leading time axis, got a scalar; use add for one step"
        )
    return shape[0]


def _flags(be: Backend, name: str, value: Any, lead: Shape) -> Array:
    flags = _checks.scalar_or_shape(name, _checks.flags(be, name, local(be, value)), lead)
    return flags if flags.ndim == len(lead) else be.xp.broadcast_to(flags, lead)


def read_steps(
    be: Backend, spec: Spec, fields: Step, step: Step, final_obs: Any, lead: Shape
) -> Step:
    """Return `step`, whose leaves have the axes `lead`, with the axes time and environment."""
    truncates = step.truncated is not False
    flags = {
        name: _flags(be, name, getattr(step, name), lead) for name in ("terminated", "truncated")
    }
    step = Step(**{
        name: flags[name] if name in flags else conform(be, name, field, value, lead)
        for name, field, value in zip(Step._fields, fields, step, strict=True)
    })  # fmt: skip
    if spec.autoreset == "same_step":
        if final_obs is not None or truncates:
            step = step._replace(next_obs=_true_next_obs(be, fields.obs, step, final_obs, lead))
    elif final_obs is not None:
        raise ValueError(f"final_obs needs autoreset='same_step', got autoreset={spec.autoreset!r}")
    axes = (lead[0] if len(lead) > len(spec.env_shape) else 1, spec.envs)
    return apply(lambda x: be.xp.reshape(x, (*axes, *x.shape[len(lead) :])), step)


def _has_objects(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _true_next_obs(be: Backend, fields: Any, step: Step, final_obs: Any, lead: Shape) -> Any:
    cut = be.known(be.asarray(step.truncated & ~step.terminated))
    if final_obs is None:
        if cut is None or cut.any():
            raise ValueError(
                "final_obs must be given where a step may be truncated, as next_obs is then the "
                "next episode's; pass final_obs=info.get('final_obs')"
            )
        return step.next_obs
    given = step.terminated | step.truncated
    if isinstance(final_obs, list) and any(x is None or _has_objects(x) for x in final_obs):
        entries, final_obs = final_obs, np.empty((len(final_obs), *lead[1:]), object)
        for i, entry in enumerate(entries):  # one for each environment, or for each step
            final_obs[i] = entry
    if _has_objects(final_obs):
        _checks.has_shape("final_obs", final_obs, lead)
        present = np.array([x is not None for x in final_obs.flat]).reshape(lead)
        if cut is not None and (cut & ~present).any():
            place = np.argwhere(cut & ~present)[0].tolist()
            raise ValueError(f"final_obs must hold each truncated step's, got None at {place}")
        final_obs, given = _dense(fields, final_obs, present), given & be.asarray(present)
    final_obs = conform(be, "final_obs", fields, final_obs, lead)
    return apply(
        lambda last, x: be.xp.where(along(be, given, x), last, x), final_obs, step.next_obs
    )


def _dense(fields: Any, objects: Array, present: Array) -> Any:
    dense = apply(lambda field: np.zeros((*objects.shape, *field.shape), field.dtype), fields)
    for place in map(tuple, np.argwhere(present).tolist()):
        entry = conform(HOST, f"final_obs{list(place)}", fields, objects[place], ())
        for target, value in zip(leaves(dense), leaves(entry), strict=True):
            target[place] = value
    return dense


def read_errors(be: Backend, spec: Spec, name: str, errors: Any, shape: Shape) -> Array:
    """Return TD errors as float32, checking those that are known."""
    errors = _checks.has_shape(
        name, _checks.array(be, name, local(be, errors), be.xp.float32), shape
    )
    if (known := be.known(errors)) is not None:
        _checks.require(name, known, usable(spec, known), "finite and of moderate size")
    return errors


def read_step_errors(be: Backend, spec: Spec, errors: Any, lead: Shape) -> Array:
    """Return the TD errors of new steps with the axes time and environment, or None."""
    if errors is None:
        return None
    if not spec.priority:
        raise TypeError(
            "td_error is for prioritized replay, but this buffer is uniform; leave it out"
        )
    return be.xp.reshape(read_errors(be, spec, "td_error", errors, lead), (-1, spec.envs))


def read_update(be: Backend, spec: Spec, ids: Any, td_errors: Any) -> tuple[Array, Array]:
    """Return the arguments of `update_priorities` as vectors."""
    ids = local(be, ids)
    if not be.owns(ids) or ids.dtype != be.xp.int32:
        ids = _checks.integers(be, "ids", ids)
        ids = conform(be, "ids", Field((), "int32"), ids, tuple(ids.shape))
    td_errors = read_errors(be, spec, "td_errors", td_errors, ids.shape)
    if ids.ndim == 1:
        return ids, td_errors
    return be.xp.reshape(ids, (-1,)), be.xp.reshape(td_errors, (-1,))


def read_envs(be: Backend, spec: Spec, envs: Any) -> Array:
    """Return a flag per environment, given None for all, flags, or indices."""
    if envs is None:
        return be.full((spec.envs,), True, be.xp.bool)
    holder, envs = _checks.array_without_moving(be, "envs", local(be, envs))
    if _checks.kind(holder, envs) == "bool":
        _checks.has_shape("envs", envs, spec.env_shape)
        return be.xp.reshape(be.asarray(envs), (spec.envs,))
    envs = be.xp.reshape(_checks.indices(be, "envs", envs, spec.envs), (-1, 1))
    if (known := be.known(envs)) is not None and len(np.unique(known)) < len(known):
        raise ValueError(f"envs must be distinct indices, got {known[:, 0]}; cast flags to bool")
    return be.xp.any(envs == be.arange(spec.envs), axis=0)


def episode_steps(
    be: Backend,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    extras: dict[str, Any],
) -> tuple[Step, int]:
    """Return an episode as steps, and their number."""

    def arrays(name: str, tree: Any) -> Any:
        if isinstance(tree := columns(tree), tuple | dict):
            return apply(lambda x: arrays(name, x), tree)
        return _checks.array_without_moving(be, name, local(be, tree))[1]

    observations, count = arrays("observations", observations), time_axis(be, "actions", actions)
    lengths = {tuple(x.shape[:1]) for x in leaves(observations)}
    if count == 0 or lengths != {(count + 1,)}:
        raise ValueError(
            "observations must have one entry more than actions, and actions at least one, got "
            f"{time_axis(be, 'observations', observations)} and {count}"
        )
    holder, rewards = _checks.array_without_moving(be, "rewards", local(be, rewards))
    if rewards.ndim == 0:
        on_last = holder.arange(count) == count - 1
        rewards = holder.xp.where(on_last, rewards, holder.xp.zeros_like(rewards))
    last = be.arange(count) == count - 1
    ended = _flags(be, "terminated", terminated, ())
    _checks.has_shape("rewards", rewards, (count,), " like actions, or be one final score")
    obs, next_obs = (
        apply(lambda x, s=s: x[s, ...], observations) for s in (slice(-1), slice(1, None))
    )
    return Step(obs, actions, rewards, next_obs, last & ended, last & ~ended, extras), count


def read_window(batch_size: int, length: int, burn_in: int) -> dict[str, int]:
    return {
        "count": _checks.count("batch_size", batch_size),
        "length": _checks.count("length", length),
        "burn_in": _checks.count("burn_in", burn_in, 0),
    }
