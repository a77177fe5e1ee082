"""What a step looks like. The first step settles that, and all others are checked against it."""

import functools
import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rlcore_backends import HOST, Array, Backend, Shape, trees

from .. import _checks
from .._array_ops import along
from .fields import (
    SafeInputs,
    check_array,
    check_stacks,
    check_td_errors,
    columns,
    detach,
    is_number,
    is_value,
    numpy_dtype,
)
from .ring.frames import Breaks
from .ring.options import Options
from .ring.stacking import Stacking, map_shared
from .ring.state import Field, State, Step

#: A copy of one step: a number or bytes for each of the schema's leaves, and then any TD error.
Row = list[Any]

_TRUNCATED = Step._fields.index("truncated")
_TIME_LIMIT_NAMES = {"timeout", "timeouts", "timelimit", "timelimits", "timelimit.truncated"}


def warn(message: str) -> None:
    """Warn at the user's own line, however many of rlcore's calls lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("rlcore."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def warn_of_missing_boundary() -> None:
    warn(
        "a step's obs is not the previous step's next_obs, though no flag ended that episode, so "
        "n-step returns and sequences join unrelated steps. Pass truncated=True on the last step "
        "of each episode or fragment, and give each thread or actor a writer() of its own."
    )


def _name(path: trees.Path) -> str:
    return path[0] + "".join([f"[{key!r}]" for key in path[1:]])


def _has_gaps(final_obs: Any, axes: int) -> bool:
    """Say whether `final_obs` is a list or object array with room for None in its first `axes`."""
    if isinstance(final_obs, list) and axes:
        return any(x is None or _has_gaps(x, axes - 1) for x in final_obs)
    return isinstance(final_obs, np.ndarray) and final_obs.dtype == object


def _entries(final_obs: Any, lead: Shape) -> list[Any]:
    """Return one observation or None for each step, given lists or object arrays of them."""
    if final_obs is None:
        return [None] * math.prod(lead)
    if not lead:  # without a None among them, NumPy spreads observations over further axes
        return [tuple(final_obs.tolist()) if _has_gaps(final_obs, 0) else final_obs]
    if not hasattr(final_obs, "__len__") or len(final_obs) != lead[0]:
        raise ValueError(f"final_obs must have {lead[0]} entries, got {final_obs!r:.60}")
    return [entry for part in final_obs for entry in _entries(part, lead[1:])]


def _may_be_set(flags: Any) -> bool:
    """Say False only for flags on the host that are plainly all False."""
    if type(flags) is np.ndarray and flags.dtype == bool:
        return bool(np.count_nonzero(flags))
    return flags is not False and flags is not np.False_


def _ends_no_episode(be: Backend, step: Step, name: str) -> bool:
    """Say whether the extra called `name` is set on a step that neither flag ends."""
    extra, done = step.extras[name], be.known(be.asarray(step.terminated | step.truncated))
    extra = be.known(extra) if be.owns(extra) else None
    if extra is None or done is None or extra.shape != done.shape:
        return False
    return bool((extra.astype(bool) & ~done).any())


class Schema:
    """The one validator of steps. `fields` is a `Step` with a `Field` for each array.

    Throughout, `lead` is the shape that every array has before its field's: time if there are
    several steps, and then the environments if the buffer has `num_envs`.
    """

    def __init__(self, options: Options, obs: Any, action: Any, extras: dict[str, Any]) -> None:
        check_stacks(options, obs)
        dtype = "float64" if options.float_dtype == "float64" else "float32"
        reward = Field(options.reward_shape, dtype)
        flag = Field((), "bool")
        self.options, self.fields = options, Step(obs, action, reward, obs, flag, flag, extras)
        self._paths, self._leaves, self._rebuild = trees.flatten(self.fields)
        self._is_flat = isinstance(obs, Field) and isinstance(action, Field) and not extras
        #: A `Step` that has, for each array, its index in a `Row`.
        self.places: Step = self._rebuild(range(len(self._leaves)))

    @classmethod
    def of_step(cls, be: Backend, options: Options, step: Step, lead: Shape) -> Self:
        """Return the schema that a first step sets."""
        for name in step.extras:
            if name.startswith("trunc"):  # as an extra, the truncation would silently be lost
                raise TypeError(
                    f"{name} is no argument here; steps take truncated=, episodes terminated="
                )
        chosen = columns({"obs": step.obs, "action": step.action, "extras": step.extras})
        paths, values, rebuild = trees.flatten(chosen, is_value)
        fields = []
        for path, value in zip(paths, values, strict=True):
            name = _name(path)
            if not all(isinstance(key, str | int) for key in path):
                raise TypeError(f"{path[0]} must have str or int keys, got {name}")
            holder, x = _checks.array_without_moving(be, name, detach(be, value))
            shape, dtype = tuple(x.shape), holder.dtype_name(x.dtype)
            if shape[: len(lead)] != lead:
                raise ValueError(f"{name} must have the leading axes {lead}, got shape {shape}")
            dtype = options.float_dtype if dtype == "float64" else dtype
            fields.append(Field(shape[len(lead) :], dtype))
        return cls(options, **rebuild(fields))

    @classmethod
    def of_state(cls, be: Backend, options: Options, state: State) -> Self:
        """Return the schema that the arrays of a pure `state` imply."""

        def whole(stacking: Stacking, frame: Field) -> Field:
            return Field(stacking.whole_shape(frame.shape), frame.dtype)

        tables = state.steps.next_obs, state.steps.action, state.steps.extras
        frames, action, extras = trees.map(
            lambda x: Field(tuple(x.shape[1:]), be.dtype_name(x.dtype)), tables
        )
        return cls(options, map_shared(options, whole, frames), action, extras)

    def narrowed_for(self, be: Backend, *, through_numpy: bool = True) -> Self:
        """Return this schema with each dtype replaced by the nearest that `be` has.

        With `through_numpy`, steps pass through NumPy on their way in, so bfloat16 becomes float32.
        """

        def narrowed(field: Field) -> Field:
            name = numpy_dtype(field.dtype) if through_numpy else field.dtype
            return Field(field.shape, be.dtype_name(be.dtype(name)))

        fields = trees.map(narrowed, self.fields)
        return type(self)(self.options, fields.obs, fields.action, fields.extras)

    def _values(self, places: Any, given: Any, *root: str) -> list[Any]:
        """Return the value that the user's tree `given` has for each leaf of `places`."""
        try:
            return trees.leaves_like(places, given)
        except trees.MismatchError as error:
            rule = f"be {error.expected} as in the first step"
            if isinstance(error.template, dict):
                rule = f"have the first step's keys, {list(error.template)}"
            name = _name((*root, *error.path))
            raise ValueError(f"{name} must {rule}, got {error.found}") from None

    def _check(self, be: Backend, step: Step, final_obs: Any, lead: Shape) -> Step:
        leaves = zip(self._paths, self._leaves, self._values(self.places, step), strict=True)
        checked = self._rebuild([check_array(be, _name(p), f, x, lead) for p, f, x in leaves])
        if self.options.autoreset == "same_step":
            if final_obs is not None or step.truncated is not False:
                return checked._replace(next_obs=self._true_next_obs(be, checked, final_obs, lead))
        elif final_obs is not None:
            raise ValueError(
                f"final_obs needs autoreset='same_step', got autoreset={self.options.autoreset!r}"
            )
        return checked

    def check(
        self, be: Backend, step: Step, final_obs: Any, td_error: Any, lead: Shape
    ) -> tuple[Step, Array]:
        """Return `step` and `td_error` as arrays on `be`, with the axes time and environment."""
        options, has_truncated = self.options, step.truncated is not False
        axes = (lead[0] if len(lead) > len(options.env_shape) else 1, options.envs)
        step = self._check(be, step, final_obs, lead)
        for name in step.extras:
            is_time_limit = name.lower().replace("_", "") in _TIME_LIMIT_NAMES
            if is_time_limit and (not has_truncated or _ends_no_episode(be, step, name)):
                warn(f"{name} is stored as an extra and ends no episode; pass it as truncated=")
        if td_error is not None:
            td_error = check_td_errors(be, options, "td_error", td_error, lead)
        return trees.map(
            lambda x: be.xp.reshape(x, (*axes, *x.shape[len(lead) :])), (step, td_error)
        )

    @functools.cached_property
    def _safe_inputs(self) -> list[SafeInputs]:
        return [SafeInputs.for_field(field, self.options.env_shape) for field in self._leaves]

    def copy(self, step: Sequence[Any], final_obs: Any, td_error: Any) -> Row:
        """Like `check`, but copy one step to the host. Every `add` runs this, so it is tuned."""
        options, values = self.options, step
        may_need_final_obs = options.autoreset == "same_step" and _may_be_set(step[_TRUNCATED])
        if final_obs is not None or may_need_final_obs:
            values = trees.leaves(self._check(HOST, Step(*step), final_obs, options.env_shape))
        elif step[-1] or not self._is_flat:
            values = self._values(self.places, step)
        row: Row = []
        for value, (scalar_types, ints, shape, dtypes, dtype) in zip(values, self._safe_inputs):  # noqa: B905
            kind = type(value)
            if kind is np.ndarray and shape and value.shape == shape and value.dtype in dtypes:
                row.append((value if value.dtype is dtype else value.astype(dtype)).tobytes())
            elif kind in scalar_types or (kind is int and value in ints):
                row.append(value)
            else:
                row.append(self._copy_leaf(len(row), value))
        if td_error is not None:
            errors = check_td_errors(HOST, options, "td_error", td_error, options.env_shape)
            row.append(errors.copy())
        return row

    def _copy_leaf(self, place: int, value: Any) -> Any:
        _, _, shape, dtypes, dtype = self._safe_inputs[place]
        if type(value) is bool and place in (self.places.terminated, self.places.truncated):
            return bytes([value]) * self.options.envs  # one flag for all environments
        value = detach(HOST, value)
        if type(value) is not np.ndarray or value.shape != shape or value.dtype not in dtypes:
            name, lead = _name(self._paths[place]), self.options.env_shape
            value = check_array(HOST, name, self._leaves[place], value, lead)
        value = value.astype(dtype, copy=False)
        return value.tobytes() if shape else value[()]

    @np.errstate(all="ignore")
    def stack(self, rows: list[Row]) -> tuple[Step, Array]:
        """Stack `rows` into what `check` returns. All of them have a TD error, or none has."""
        axes, by_leaf, arrays = (len(rows), self.options.envs), list(zip(*rows, strict=True)), []
        for column, field, safe in zip(by_leaf, self._leaves, self._safe_inputs, strict=False):
            if safe.shape:
                x = np.frombuffer(bytearray().join(column), safe.stored_dtype)
            else:
                x = np.array(column, safe.stored_dtype)
            arrays.append(x.reshape(axes + field.shape))
        has_errors = len(by_leaf) > len(arrays)
        return self._rebuild(arrays), np.array(by_leaf[-1]).reshape(axes) if has_errors else None

    def rows(self, steps: Step, td_errors: Array = None, start: int = 0) -> list[Row]:
        """Split checked steps into rows, from time `start` on. This is the inverse of `stack`."""
        by_leaf = []
        for x, to in zip(trees.leaves(steps), self._safe_inputs, strict=True):
            x = x[start:].astype(to.stored_dtype, copy=False)
            by_leaf.append([step.tobytes() for step in x] if to.shape else x[:, 0].tolist())
        if td_errors is not None:
            by_leaf.append(list(td_errors[start:].reshape(-1, *self.options.env_shape).copy()))
        return list(map(list, zip(*by_leaf, strict=True)))

    def _check_obs(self, be: Backend, name: str, obs: Any, lead: Shape) -> Any:
        values = iter(self._values(self.places.obs, obs, name))

        def check(place: int) -> Array:
            path = (name, *self._paths[place][1:])
            return check_array(be, _name(path), self._leaves[place], next(values), lead)

        return trees.map(check, self.places.obs)

    def _rewritten_places(self, fields: dict[str, Any]) -> dict[str, Any]:
        writable = {"reward": self.places.reward, **self.places.extras}
        if not fields or fields.keys() - writable.keys():
            raise TypeError(
                f"only the reward and the extras can be updated, which are {list(writable)}, got "
                f"{list(fields)}"
            )
        return {name: writable[name] for name in fields}

    def rewritten_values(self, fields: dict[str, Any]) -> list[Any]:
        """Return a value for each array that `update` overwrites. A number may fill a tree."""
        values = []
        for name, places in self._rewritten_places(fields).items():
            if is_number(given := fields[name]):
                values += [given] * len(trees.leaves(places))
            else:
                values += self._values(places, given, name)
        return values

    def check_rewrite(self, be: Backend, fields: dict[str, Any], lead: Shape) -> dict[str, Any]:
        """Return the keywords of `update` as parts of a `Step`."""
        values = iter(self.rewritten_values(fields))

        def check(place: int) -> Array:
            name, field, value = _name(self._paths[place]), self._leaves[place], next(values)
            if not is_number(value):
                return check_array(be, name, field, value, lead)
            number = check_array(be, name, Field((), field.dtype), value, ())
            return be.xp.broadcast_to(number, (*lead, *field.shape))

        extras = trees.map(check, self._rewritten_places(fields))
        return {"reward": extras.pop("reward", None), "extras": extras}

    def _true_next_obs(self, be: Backend, step: Step, final_obs: Any, lead: Shape) -> Any:
        """Put `final_obs` where same-step autoreset has given the next episode's first `obs`."""
        needed = be.known(be.asarray(step.truncated & ~step.terminated))
        if final_obs is None:
            if needed is None or needed.any():
                raise ValueError(
                    "final_obs must be given where a step may be truncated, as next_obs is then "
                    "the next episode's; pass final_obs=info.get('final_obs')"
                )
            return step.next_obs
        given = step.terminated | step.truncated
        if lead and _has_gaps(final_obs, len(lead)):
            entries = _entries(final_obs, lead)
            present = np.reshape([x is not None for x in entries], lead)
            if needed is not None and (needed & ~present).any():
                place = np.argwhere(needed & ~present)[0].tolist()
                raise ValueError(f"final_obs must hold each truncated step's, got None at {place}")
            final_obs = trees.map(lambda f: np.zeros((*lead, *f.shape), f.dtype), self.fields.obs)
            for at, entry in zip(np.ndindex(lead), entries, strict=True):
                if entry is not None:
                    entry = self._check_obs(HOST, f"final_obs{list(at)}", entry, ())
                    trees.map(lambda dense, x, at=at: dense.__setitem__(at, x), final_obs, entry)
            given = given & be.asarray(present)
        return trees.map(
            lambda last, first: be.xp.where(along(be, given, first), last, first),
            self._check_obs(be, "final_obs", final_obs, lead),
            step.next_obs,
        )

    def check_breaks(self, be: Backend, breaks: Breaks) -> bool:
        """Raise if steps cannot share frames. Otherwise say whether `breaks` has any `jumps`."""
        jumps, bad_stacks = be.known(breaks.jumps), be.known(breaks.bad_stacks)
        if jumps is None or bad_stacks is None or not self.options.history:
            return jumps is not None and bool(jumps.any())
        if jumps.any():
            flags, rule = jumps, "obs must equal the previous next_obs to share its frames"
            fix = "pass truncated=True on an episode's last step, or call end_episode after a reset"
        elif bad_stacks.any():
            flags = bad_stacks
            rule = "next_obs must be obs with its oldest frame dropped and a new one last"
            fix = "stack frames as Gymnasium's FrameStackObservation does"
        else:
            return False
        step, env = np.argwhere(flags)[0]
        where = f"step {step}" + (f" of environment {env}" if self.options.num_envs else "")
        raise ValueError(f"{rule}, but differs at {where} of this call; {fix}")
