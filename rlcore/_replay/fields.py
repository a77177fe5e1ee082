"""One array of a step: what a user may pass for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, Backend, Shape, is_host_data, is_tracing, to_host, trees

from .. import _checks
from .ring.options import Options
from .ring.stacking import stacking_of
from .ring.state import Field

_NUMPY_DTYPES = [np.dtype(code) for code in "?bhilqBHILQefd"]


def is_value(node: Any) -> bool:
    """Say whether a part of a step is one array, as a list is, rather than a dict or tuple."""
    return not isinstance(node, (tuple, dict, Mapping))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (is_value(value) and getattr(value, "ndim", 1) == 0)


def numpy_dtype(name: str) -> str:
    """Return the NumPy dtype that holds values of the dtype `name`, as NumPy lacks bfloat16."""
    return "float32" if name == "bfloat16" else name


def check_stacks(options: Options, obs: Any) -> None:
    """Refuse the fields of an observation that does not hold the frames that `options` say."""
    keys = list(options.stacks_by_key)
    if keys and not (isinstance(obs, dict) and all(key in obs for key in keys)):
        found = f"the keys {list(obs)}" if isinstance(obs, dict) else "no dict"
        raise ValueError(f"obs must be a dict with the keys of frame_stack, {keys}, got {found}")
    for key, part in {key: obs[key] for key in keys}.items() if keys else [(None, obs)]:
        name, stacking = f"obs[{key!r}]" if keys else "obs", stacking_of(options, key)
        shapes = [field.shape for field in trees.leaves(part)]
        if stacking is not None and not shapes:
            raise ValueError(f"{name} must hold an array to share frames, got {part!r}")
        if stacking is not None and not all(map(stacking.fits, shapes)):
            rule = (
                f"stack {stacking.depth} frames on its first axis, as frame_stack says"
                if stacking.axis is None
                else f"join {stacking.depth} equal frames along frame_axis={stacking.axis}"
            )
            raise ValueError(f"{name} must {rule}, got shapes {shapes}")


def columns(tree: Any) -> Any:
    """Return a part of a step in plain dicts and tuples. A list of dicts gives a dict of lists."""

    def transposed(value: Any) -> Any:
        if type(value) is not list or not value or not isinstance(value[0], Mapping):
            return value
        keys = list(value[0].keys())
        if not all(isinstance(row, Mapping) and set(row.keys()) == set(keys) for row in value):
            raise ValueError(f"the dicts in a list must all have the first one's keys, {keys}")
        return {key: transposed([row[key] for row in value]) for key in keys}

    _, values, rebuild = trees.flatten(tree, is_value, plain=True)
    return rebuild([transposed(value) for value in values])


def _from_other_library(value: Any) -> Array:
    try:
        return to_host(value)
    except TypeError as error:
        if not is_tracing():
            raise
        raise TypeError(
            "a buffer or SumTree cannot take traced arrays; return them from the compiled function "
            "and pass them outside it, or use replay.pure"
        ) from error


def detach(be: Backend, value: Any) -> Any:
    """Return an array without its gradient, brought over from any other library or device."""
    if not be.owns(value):
        if type(value) is list and value and not is_host_data(value[0]):
            items = [detach(be, x) for x in value]
            return be.xp.stack([be.asarray(x) for x in items]) if be.owns(value[0]) else items
        return value if is_host_data(value) else _from_other_library(value)
    value = be.stop_gradient(value)
    return value if be.device is None else be.move(value)


def without_column_axis(x: Array, lead: Shape) -> Array:
    """Drop the trailing axis of 1 that some libraries give to rewards and flags."""
    return x[..., 0] if x.shape == (*lead, 1) else x


def check_flags(be: Backend, name: str, value: Any, lead: Shape) -> Array:
    """Return booleans of shape `lead`. One flag may stand for all."""
    flags = without_column_axis(_checks.flags(be, name, detach(be, value)), lead)
    _checks.scalar_or_shape(name, flags, lead)
    return flags if flags.ndim == len(lead) else be.xp.broadcast_to(flags, lead)


def check_rewards(be: Backend, name: str, field: Field, value: Any, lead: Shape) -> Array:
    """Like `check_array`, for rewards."""
    rewards = _checks.array(be, name, detach(be, value), be.dtype(field.dtype))
    if not field.shape:
        rewards = without_column_axis(rewards, lead)
    is_vector = not field.shape and rewards.ndim > len(lead)
    reason = ", or else pass reward_shape to the buffer" if is_vector else ""
    return _checks.has_shape(name, rewards, (*lead, *field.shape), reason)


def check_array(be: Backend, name: str, field: Field, value: Any, lead: Shape) -> Array:
    """Return `value` as a detached array on `be`, which matches `field` after the axes `lead`."""
    if name in ("terminated", "truncated"):
        return check_flags(be, name, value, lead)
    if isinstance(value, Mapping):
        raise TypeError(f"{name} must be an array as in the first step, got a dict")
    if name == "reward":
        return check_rewards(be, name, field, value, lead)
    value, dtype, shape = detach(be, value), be.dtype(field.dtype), (*lead, *field.shape)
    if "float" in field.dtype:
        return _checks.has_shape(name, _checks.array(be, name, value, dtype), shape)
    holder, x = _checks.array_without_moving(be, name, value)
    _checks.has_shape(name, x, shape)
    if holder is be and x.dtype == dtype:
        return x
    if _checks.kind(holder, x) == "float" and 0 not in x.shape:
        raise TypeError(
            f"{name} must hold {field.dtype} as in the first step, got {x.dtype}; "
            "cast it, or give the first step as floats"
        )
    if (known := holder.known(x)) is not None:
        fits = known.astype(np.dtype(field.dtype)) == known
        _checks.require(name, known, fits, f"within {field.dtype}")
    return be.asarray(x, dtype)


def check_td_errors(be: Backend, options: Options, name: str, value: Any, shape: Shape) -> Array:
    """Return TD errors as float32. Their values are checked where they are on the host."""
    if not options.priority:
        raise TypeError(
            f"{name} is for prioritized replay, but this buffer is uniform; leave it out"
        )
    errors = _checks.array(be, name, detach(be, value), be.xp.float32)
    _checks.has_shape(name, errors, shape)
    if (known := be.known(errors)) is not None:
        good = abs(known) <= options.max_td_error
        _checks.require(name, known, good, "finite and of moderate size")
    return errors


class SafeInputs(NamedTuple):
    """The host values that are always valid for one field, so that `add` can skip `check_array`.

    They are scalars of `scalar_types`, Python ints in `ints`, and arrays of `shape` and `dtypes`.
    """

    scalar_types: frozenset[type]
    ints: range
    shape: Shape
    dtypes: frozenset[Any]
    stored_dtype: Any

    @classmethod
    def for_field(cls, field: Field, lead: Shape) -> "SafeInputs":
        stored, shape = np.dtype(field.dtype), (*lead, *field.shape)
        dtypes = frozenset(x for x in _NUMPY_DTYPES if stored.kind == "f" or np.can_cast(x, stored))
        if shape:
            return cls(frozenset(), range(0), shape, dtypes, stored)
        scalar_types: set[type] = {bool, *(dtype.type for dtype in dtypes)}
        if stored.kind == "b":
            return cls(frozenset(scalar_types), range(2), shape, dtypes, stored)
        if stored.kind == "f":
            scalar_types.add(float)
        limits = np.iinfo(np.int64 if stored.kind == "f" else stored)
        return cls(
            frozenset(scalar_types), range(limits.min, limits.max + 1), shape, dtypes, stored
        )
