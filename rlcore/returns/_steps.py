"""Checking the steps of trajectories, and laying them out for an estimator."""

import math
from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, DType, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, delayed, moved_axes, shaped
from .._compile import fused
from .._reduce import check_valid, zero_invalid

#: Arguments from 0 to 1, which are scalars or have one entry per step.
_FRACTIONS = ("gamma", "lam")
#: Scalars of at least 0.
_CLIPS = ("rho_clip", "c_clip", "pg_rho_clip")


def _check_axis(name: str, x: Array, axis: Any) -> int:
    if x.ndim == 0:
        raise ValueError(f"{name} must have a leading time axis, got a scalar")
    return _checks.axis("axis", axis, x.ndim)


def _check_fraction(
    be: Backend, name: str, x: ArrayLike, dtype: DType, shape: Shape, valid: Array
) -> Array:
    if isinstance(x, int | float):
        return _checks.setting(be, name, x, dtype, 0, 1)
    x = _checks.array(be, name, x, dtype)
    x = _checks.scalar_or_broadcast(be, name, x, shape)
    return _checks.in_range(be, name, x, 0, 1, valid=valid if x.ndim else None)


def estimate(
    estimator: Callable[..., Any],
    axis: int,
    stop_target_gradients: bool,
    steps: dict[str, ArrayLike],
    **options: int,
) -> Any:
    """Check the arguments of a public estimator, and run `estimator` on them.

    `steps` holds the caller's arrays and hyperparameters by their public names. The call is
    ``estimator(be, **steps, **options)``, with each array laid out as ``(T, B)``: time first, and
    all batch axes merged. Scalars have shape ``(1, 1)``, and `valid` may be None. The results get
    the caller's layout back.
    """
    be = resolve(*steps.values())
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    terminated, truncated, valid = (
        steps.pop("terminated"),
        steps.pop("truncated"),
        steps.pop("valid"),
    )
    series = {name: x for name, x in steps.items() if name not in _FRACTIONS + _CLIPS}
    series = dict(zip(series, _checks.floats(be, **series), strict=True))
    shape, dtype = series["rewards"].shape, series["rewards"].dtype
    axis = _check_axis("rewards", series["rewards"], axis)
    valid = check_valid(be, valid, shape)
    series["terminated"] = _checks.flags(be, "terminated", terminated, valid)
    series["truncated"] = series["terminated"]
    if truncated is not None:
        series["truncated"] = _checks.flags(be, "truncated", truncated, valid)
    checked = dict(zip(series, _checks.like_first(be, **series), strict=True))
    for name, x in steps.items():
        if name in _FRACTIONS:
            checked[name] = _check_fraction(be, name, x, dtype, shape, valid)
        elif name in _CLIPS:
            checked[name] = _checks.setting(be, name, x, dtype, allow_bool=False)
    arrays = be.stop_gradients(*checked.values()) if stop else list(checked.values())
    if not stop and valid is not None:  # NaN at a step that is left out must not reach a gradient
        with be.scope():
            arrays = [
                zero_invalid(be, valid, x) if x.ndim and x.dtype == dtype else x for x in arrays
            ]
    return _run_time_first(
        be, valid, *arrays, names=("valid", *checked), axis=axis, estimator=estimator, **options
    )


@fused
def _run_time_first(
    be: Backend,
    *arrays: Array,
    estimator: Callable[..., Any],
    names: tuple[str, ...],
    axis: int,
    **options: int,
) -> Any:
    """Lay out the `arrays`, whose `names` are given, as ``(T, B)``, and call `estimator`."""
    shape = tuple(arrays[names.index("rewards")].shape)
    time_first = (shape[axis], *shape[:axis], *shape[axis + 1 :])
    time_by_batch = (shape[axis], math.prod(time_first[1:]))

    def laid_out(x: Array) -> Array:
        if x.ndim == 0:
            return be.reshape(x, (1, 1))
        return shaped(be, moved_axes(be, x, axis, 1, 0), time_by_batch)

    def restored(x: Array) -> Array:
        x = shaped(be, x, time_first)
        if axis:  # flattening copies, so that the result is contiguous
            x = be.reshape(be.reshape(moved_axes(be, x, 0, 1, axis), (math.prod(shape),)), shape)
        return x

    steps = {name: x if x is None else laid_out(x) for name, x in zip(names, arrays, strict=True)}
    results = estimator(be, **steps, **options)
    return tuple(map(restored, results)) if isinstance(results, tuple) else restored(results)


def valid_steps(
    terminated: ArrayT, truncated: ArrayLike, previous_done: ArrayLike, *, axis: int = 0
) -> ArrayT:
    """Return False on the steps in which a next-step autoreset environment only resets.

    Gymnasium's vector environments spend the step after an episode's end on the reset, by default.
    That step ignores its action, and nothing should be learnt from it::

        valid[t] = not (terminated[t - 1] or truncated[t - 1])

    Parameters
    ----------
    terminated, truncated : bool array (T, ...)
        The flags of `T` steps. The other axes are batch axes. `truncated` may be None.
    previous_done : bool or bool array (...)
        Whether the step before the first one ended an episode. That is False after a reset, and
        otherwise ``terminated[-1] | truncated[-1]`` of the previous rollout.
    axis : int, default 0
        The axis of time, in the flags and the result.

    Returns
    -------
    valid : bool array (T, ...)
        To pass to an estimator, a loss or a normaliser as `valid`.

    Examples
    --------
    >>> rlcore.returns.valid_steps([0, 1, 0, 0], [0, 0, 0, 0], previous_done=False)
    array([ True,  True, False,  True])
    """
    be = resolve(terminated, truncated, previous_done)
    done = _checks.flags(be, "terminated", terminated)
    truncated = done if truncated is None else _checks.flags(be, "truncated", truncated)
    _, truncated = _checks.like_first(be, terminated=done, truncated=truncated)
    axis = _check_axis("terminated", done, axis)
    previous_done = _checks.flags(be, "previous_done", previous_done)
    batch = (*done.shape[:axis], *done.shape[axis + 1 :])
    previous_done = _checks.scalar_or_broadcast(be, "previous_done", previous_done, batch)
    with be.scope():
        done = moved_axes(be, done | truncated, axis, 1, 0)
        return ~moved_axes(be, delayed(be, done, previous_done), 0, 1, axis)
