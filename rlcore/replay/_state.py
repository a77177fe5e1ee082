"""The trees of arrays that replay works on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType, Shape
from rlcore_kernels.shared import tree_levels

from .._primitives.tree import new_tree, with_highest
from ._fields import Field, apply
from ._spec import Spec


class Step(NamedTuple):
    """The fields of a transition. `obs`, `action` and `next_obs` may be dicts or tuples."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Any]


class State(NamedTuple):
    """All that a buffer holds. Treat it as opaque, apart from `rejected`."""

    # Arrays over slots have one more row, which takes the writes that are masked out. With shared
    # frames `obs` is None, and `next_obs` holds only its newest frame.
    steps: Step
    ids: Array  # -1 where no step can be drawn
    cursor: Array  # each environment's next position; never again below `length` once past it
    sizes: Array  # each environment's steps that can be drawn
    running: Array  # whether each environment is within an episode
    resetting: Array  # whether its next step only resets it
    tree: Array  # sums of priorities and the largest seen so far, or None
    least: Array  # minima of priorities, or None
    rejected: Array


class Batch(NamedTuple):
    """Sampled transitions, for which the target is ``reward + discount * V(next_obs)``.

    Attributes
    ----------
    obs, action, extras
        Those of the step that was drawn.
    reward
        The discounted sum over the ``m <= n_step`` steps that follow within its episode.
    next_obs, terminated
        Those of the last of these steps.
    discount
        ``gamma**m``, or 0 after a termination.
    ids
        For `update_priorities`. Opaque, but may be sliced.
    weights
        Importance weights, at most 1. All 1 for uniform and LAP replay.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    terminated: Any
    extras: dict[str, Any]
    ids: Any
    weights: Any


class Sequences(NamedTuple):
    """Sampled windows of single steps, time first: ``(burn_in + length, batch_size, ...)``.

    Steps outside the episode, or outside what is stored, are zero and not `valid`. `ids` and
    `weights` are per window, and belong to the first step after the burn-in.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    terminated: Any
    truncated: Any
    valid: Any
    extras: dict[str, Any]
    ids: Any
    weights: Any


def stored_fields(spec: Spec, fields: Step) -> Step:
    """Return what one slot holds, given what one step has."""
    if not spec.history:
        return fields
    skip = int(spec.frame_stack is not None)
    frames = apply(lambda field: Field(field.shape[skip:], field.dtype), fields.next_obs)
    return fields._replace(obs=None, next_obs=frames)


def step_fields(be: Backend, spec: Spec, state: State) -> Step:
    """The inverse of `stored_fields`, for a state."""
    fields = apply(lambda x: Field(tuple(x.shape[1:]), be.dtype_name(x.dtype)), state.steps)
    if not spec.history:
        return fields
    stack = () if spec.frame_stack is None else (spec.frame_stack,)
    obs = apply(lambda field: Field((*stack, *field.shape), field.dtype), fields.next_obs)
    return fields._replace(obs=obs, next_obs=obs)


def new_state(
    be: Backend, spec: Spec, fields: Step, zeros: Callable[[Shape, DType], Array]
) -> State:
    xp, rows, envs = be.xp, spec.slots + 1, (spec.envs,)
    tree = with_highest(be, new_tree(be, spec.slots), 1.0) if spec.has_tree else None
    return State(
        steps=apply(
            lambda f: zeros((rows, *f.shape), be.dtype(f.dtype)), stored_fields(spec, fields)
        ),
        ids=be.full((rows,), -1, xp.int32),
        cursor=be.full(envs, 0, xp.int32),
        sizes=be.full(envs, 0, xp.int32),
        running=be.full(envs, False, xp.bool),
        resetting=be.full(envs, False, xp.bool),
        tree=tree,
        least=new_tree(be, spec.slots) if spec.has_minima else None,
        rejected=be.full((), 0, xp.int32),
    )


def check_state(spec: Spec, state: State) -> None:
    """Refuse a state that other options made. Kernels trust the sizes that follow from these."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from init or a writer, got a {type(state).__name__}")
    nodes = (tree_levels(spec.slots)[-1],)
    expected = {
        "ids": (spec.slots + 1,),
        "cursor": (spec.envs,),
        "tree": nodes if spec.has_tree else None,
        "least": nodes if spec.has_minima else None,
    }
    arrays = {name: getattr(state, name) for name in expected}
    found = {name: None if x is None else tuple(x.shape) for name, x in arrays.items()}
    if found != expected or (state.steps.obs is None) != bool(spec.history):
        raise ValueError(
            f"state must come from init with the same options, which give the shapes {expected}, "
            f"got {found}; use vmap for a batch of states"
        )
