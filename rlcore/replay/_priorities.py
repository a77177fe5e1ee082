"""Priorities, and the trees that hold them."""

from rlcore_backends import Array, Backend

from .._array_ops import clamp, count_true
from .._compile import consuming
from .._primitives.tree import tree_update, tree_write
from ._spec import Spec
from ._state import State


def priorities_of(be: Backend, spec: Spec, td_errors: Array) -> Array:
    size = abs(td_errors)
    return (clamp(be, size, 1.0) if spec.priority == "lap" else size + spec.epsilon) ** spec.alpha


def usable(spec: Spec, td_errors: Array) -> Array:
    return abs(td_errors) <= spec.max_error


def write_leaves(
    be: Backend, spec: Spec, state: State, slots: Array, values: Array
) -> tuple[Array, Array]:
    """Return both trees with new leaves. Slots out of range are dropped."""
    (tree,) = tree_write(be, state.tree, slots, values, capacity=spec.slots, least=0)
    if state.least is None:
        return tree, None
    return tree, *tree_write(be, state.least, slots, values, capacity=spec.slots, least=1)


@consuming
def update(
    be: Backend, state: State, ids: Array, td_errors: Array, *, spec: Spec, checked: bool
) -> State:
    """Set the priorities of the steps that are still there. `checked` errors are all usable."""
    *unchanged, tree, least, rejected = state
    if not checked:
        good = usable(spec, td_errors)
        ids, rejected = be.xp.where(good, ids, -1), rejected + count_true(be, ~good)
    arguments = ids, priorities_of(be, spec, td_errors), state.ids
    (tree,) = tree_update(be, tree, *arguments, capacity=spec.slots, least=0)
    if least is not None:
        (least,) = tree_update(be, least, *arguments, capacity=spec.slots, least=1)
    return State._make((*unchanged, tree, least, rejected))
